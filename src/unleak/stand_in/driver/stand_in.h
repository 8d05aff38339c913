/* A stand-in for the parts of libcudart, libcuda, cuBLAS, NCCL and NVML that PyTorch's CUDA 13 build calls.
 *
 * Memory is kept and copied. Kernels do nothing. docs/gpu.md says what that is good for.
 * No header of CUDA's is included, so a C compiler is all that it takes to build, and a function can leave out the
 * trailing parameters that it ignores. The numbers and offsets in these files are those of CUDA 13's interface. */

#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_DEVICES 8
#define MIB ((size_t)1 << 20)
#define VERSION 13000

enum {
    OUT_OF_MEMORY = 2,
    INITIALIZATION_ERROR = 3,
    INVALID_DEVICE = 101,
    NOT_SUPPORTED = 801,
    ILLEGAL_IN_CAPTURE = 900,
    CAPTURE_SPOILED = 901,
};

#pragma GCC visibility push(hidden)
extern struct settings {
    int devices, is_tracing, hides_pinned, hides_pid, lacks_nvml;
    size_t capacity, others; /* each device's memory, and what another process has taken of it */
} settings;
extern __thread int current; /* the thread's device */
extern char has_context[MAX_DEVICES];
extern size_t used[MAX_DEVICES]; /* by this process */

void read_settings(void);
int is_forked(const char *function);
int fail(int error);
void start_context(int device);
void *new_handle(void);
size_t free_on(int device);
void copy(char *to, const char *from, size_t size);
#pragma GCC visibility pop

/* Each defines a function of CUDA's, which returns 0 unless its body returns an error. */
#define DOES(name, parameters, ...) \
    int name parameters { if (is_forked(#name)) return fail(INITIALIZATION_ERROR); __VA_ARGS__; return 0; }
#define IDLE(name) DOES(name, (void), )
#define CREATES(name) DOES(name, (void **handle), *handle = new_handle())

/* The field of a structure of CUDA's that lies at this offset. */
#define FIELD(type, structure, offset) (*(type *)((char *)(structure) + (offset)))
