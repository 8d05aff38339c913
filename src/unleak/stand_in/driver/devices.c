/* The devices and their contexts. Each looks like an A100. */

#include "stand_in.h"
#include <dlfcn.h>

enum { MAJOR = 8, PROCESSORS = 108, WARP = 32, BLOCK_THREADS = 1024, PROCESSOR_THREADS = 2048, GRID_SIDE = 65535 };
enum { BLOCK_SHARED = 48 << 10, MOST_SHARED = 163 << 10, REGISTERS = 65536 };

static int attribute(int which) {
    switch (which) {
    case 1: return BLOCK_THREADS;
    case 5: return INT32_MAX; /* the grid's first side */
    case 6: case 7: return GRID_SIDE;
    case 8: return BLOCK_SHARED;
    case 10: return WARP;
    case 16: return PROCESSORS;
    case 39: return PROCESSOR_THREADS;
    case 41: case 115: return 1; /* unified addresses, and memory pools */
    case 75: return MAJOR;
    case 81: case 97: return MOST_SHARED;
    default: return 0;
    }
}

/* The last byte is the device's number, by which NVML finds it again. */
static void write_uuid(char *uuid, int device) {
    memset(uuid, 0x5a, 15);
    uuid[15] = device;
}

static void write_properties(char *properties, int device) {
    static const int numbers[][2] = {
        {304, REGISTERS}, {308, WARP}, {320, BLOCK_THREADS}, {324, BLOCK_THREADS}, {328, BLOCK_THREADS},
        {332, 64} /* a block's third side */, {336, INT32_MAX}, {340, GRID_SIDE}, {344, GRID_SIDE}, {360, MAJOR},
        {384, PROCESSORS}, {588, 1} /* unified addresses */, {596, 40 << 20} /* the L2 cache */,
        {604, PROCESSOR_THREADS}, {632, REGISTERS}, {688, 32} /* blocks on a processor */,
    };
    memset(properties, 0, 1008);
    strcpy(properties, "Stand-in");
    write_uuid(properties + 256, device);
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) FIELD(int, properties, numbers[i][0]) = numbers[i][1];
    FIELD(size_t, properties, 288) = settings.capacity;
    FIELD(size_t, properties, 296) = BLOCK_SHARED;
    FIELD(int, properties, 568) = device; /* the PCI bus */
    FIELD(size_t, properties, 624) = MOST_SHARED + 1024; /* for a whole processor */
    FIELD(size_t, properties, 672) = MOST_SHARED;
}

DOES(cudaGetDeviceProperties, (char *properties, int device), write_properties(properties, device))
DOES(cudaSetDevice, (int device),
     if (device < 0 || device >= settings.devices) return fail(INVALID_DEVICE);
     start_context(current = device))
DOES(cudaGetDevice, (int *device), *device = current)
DOES(cudaGetDeviceCount, (int *count), *count = settings.devices)
DOES(cudaDeviceGetAttribute, (int *value, int which), *value = attribute(which))
DOES(cudaDeviceGetPCIBusId, (char *text, int size, int device), snprintf(text, size, "0000:%02x:00.0", device))
DOES(cudaDeviceCanAccessPeer, (int *can), *can = 0)
int cudaDriverGetVersion(int *version) { *version = VERSION; return 0; }
int cudaRuntimeGetVersion(int *version) { *version = VERSION; return 0; }

IDLE(cuInit)
DOES(cuDeviceGetCount, (int *count), *count = settings.devices)
DOES(cuDeviceGet, (int *device, int ordinal), *device = ordinal)
DOES(cuDeviceGetAttribute, (int *value, int which), *value = attribute(which))
DOES(cuDevicePrimaryCtxGetState, (int device, unsigned *flags, int *active), *flags = 0; *active = has_context[device])
DOES(cuDevicePrimaryCtxRetain, (void **context, int device), start_context(device); *context = has_context + device)
DOES(cuCtxGetCurrent, (void **context), *context = has_context[current] ? has_context + current : NULL)
DOES(cuDeviceGetUuid_v2, (char *uuid, int device), write_uuid(uuid, device))
IDLE(cuCtxSetCurrent)

static int unsupported(void) { return NOT_SUPPORTED; }

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, uint64_t flags, int *status) {
    *function = dlsym(RTLD_DEFAULT, name) ?: (void *)unsupported;
    if (status) *status = 0;
    return 0;
}
