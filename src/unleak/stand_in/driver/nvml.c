/* NVML, which needs no context and works in a forked child. A device's handle is its number plus one. */

#include "stand_in.h"

enum { NO_SUCH_FEATURE = 3, TOO_FEW_ENTRIES = 7 };
enum { OTHER_PID = 4194305 }; /* above any that Linux gives out */

/* The first version of the list has only the first two fields. */
struct process { unsigned pid; size_t bytes; unsigned instances[2]; };

static int list_processes(uintptr_t handle, unsigned *count, char *entries, size_t entry_size) {
    struct process found[2];
    unsigned length = 0, room = *count;
    if (settings.others) found[length++] = (struct process){OTHER_PID, settings.others};
    if (has_context[handle - 1])
        found[length++] = (struct process){settings.hides_pid ? OTHER_PID + 1 : getpid(), used[handle - 1]};
    if ((*count = length) > room) return TOO_FEW_ENTRIES;
    for (unsigned i = 0; i < length; i++) memcpy(entries + i * entry_size, found + i, entry_size);
    return 0;
}

int nvmlInit_v2(void) { return read_settings(), settings.lacks_nvml ? NO_SUCH_FEATURE : 0; }
int nvmlInit(void) { return nvmlInit_v2(); }
int nvmlDeviceGetCount_v2(int *count) { *count = settings.devices; return 0; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { *version = VERSION; return 0; }

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, uintptr_t *handle) {
    *handle = strtol(strchr(bus, ':') + 1, NULL, 16) + 1;
    return 0;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, uintptr_t *handle) {
    *handle = strtol(uuid + strlen(uuid) - 2, NULL, 16) + 1;
    return 0;
}

int nvmlDeviceGetMemoryInfo(uintptr_t handle, size_t total_free_used[3]) {
    total_free_used[0] = settings.capacity;
    total_free_used[1] = free_on(handle - 1);
    total_free_used[2] = settings.capacity - total_free_used[1];
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses(uintptr_t handle, unsigned *count, char *entries) {
    return list_processes(handle, count, entries, 16);
}

int nvmlDeviceGetComputeRunningProcesses_v2(uintptr_t handle, unsigned *count, char *entries) {
    return list_processes(handle, count, entries, sizeof(struct process));
}

/* PyTorch insists that these exist. */
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NO_SUCH_FEATURE; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NO_SUCH_FEATURE; }
