/* The settings, the log, the errors, and the guard that every call passes. */

#include "stand_in.h"
#include <fcntl.h>
#include <sys/stat.h>

struct settings settings;
__thread int current;
char has_context[MAX_DEVICES];

static pid_t owner; /* the process that started CUDA */
static __thread int last_error;
static char *log_file; /* a count of bytes, and then the text */
static size_t log_size;

static long setting(const char *name, long otherwise) {
    const char *text = getenv(name);
    return text && *text ? atol(text) : otherwise;
}

static void load(void) {
    long devices = setting("STAND_IN_DEVICES", 1);
    settings = (struct settings){
        .devices = devices > MAX_DEVICES ? MAX_DEVICES : devices,
        .is_tracing = setting("STAND_IN_TRACE", 0),
        .hides_pinned = setting("STAND_IN_HIDE_PINNED", 0),
        .hides_pid = setting("STAND_IN_HIDE_PID", 0),
        .lacks_nvml = setting("STAND_IN_NO_NVML", 0),
        .capacity = setting("STAND_IN_CAPACITY_MIB", 16384) * MIB,
        .others = setting("STAND_IN_OTHERS_MIB", 0) * MIB,
    };
    const char *path = getenv("STAND_IN_LOG");
    int file = path ? open(path, O_RDWR) : -1;
    struct stat about;
    if (file >= 0 && !fstat(file, &about)) {
        char *mapped = mmap(NULL, log_size = about.st_size, PROT_READ, MAP_SHARED, file, 0);
        log_file = mapped == MAP_FAILED ? NULL : mapped;
    }
    if (file >= 0) close(file);
}

/* At the first call, and not when the library loads, so that a process can still set them after importing PyTorch. */
void read_settings(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
}

/* unleak's copies lose their files and their writable shared mappings. So the log is a mapping that is writable only
 * for a moment. Nothing here takes a lock or calls malloc in a child. */
static void note(const char *what, const char *name) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    char line[200];
    size_t length = snprintf(line, sizeof line, "cuda-stand-in: %s %s (process %d)\n", what, name, getpid());
    if (!log_file) return;
    int shares_mapping = owner == getpid(); /* with other threads */
    if (shares_mapping) pthread_mutex_lock(&lock);
    mprotect(log_file, log_size, PROT_READ | PROT_WRITE);
    size_t at = sizeof at + __atomic_fetch_add((size_t *)log_file, length, __ATOMIC_RELAXED);
    if (at + length <= log_size) memcpy(log_file + at, line, length);
    mprotect(log_file, log_size, PROT_READ);
    if (shares_mapping) pthread_mutex_unlock(&lock);
}

int fail(int error) { return last_error = error; }

int is_forked(const char *function) {
    read_settings();
    if (!owner) owner = getpid();
    if (owner != getpid()) return note("FORKED CHILD CALLED", function), 1;
    if (settings.is_tracing) note("call", function);
    return 0;
}

void start_context(int device) {
    char name[] = {'0' + device, 0};
    if (!has_context[device] && settings.is_tracing) note("context on device", name);
    has_context[device] = 1;
}

void *new_handle(void) {
    static uintptr_t last = 0x1000;
    return (void *)__atomic_add_fetch(&last, 16, __ATOMIC_RELAXED);
}

/* These work without a driver. */
int cudaPeekAtLastError(void) { return last_error; }
int cudaGetLastError(void) { int error = last_error; last_error = 0; return error; }

const char *cudaGetErrorString(int error) {
    switch (error) {
    case 0: return "no error";
    case OUT_OF_MEMORY: return "out of memory";
    case INITIALIZATION_ERROR: return "initialization error";
    case INVALID_DEVICE: return "invalid device ordinal";
    case ILLEGAL_IN_CAPTURE: return "operation not permitted when stream is capturing";
    case CAPTURE_SPOILED: return "operation failed due to a previous error during capture";
    default: return "not supported by the stand-in";
    }
}
const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }
int cuGetErrorString(int error, const char **text) { *text = cudaGetErrorString(error); return 0; }
