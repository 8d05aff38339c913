/* Device memory, pinned memory, and copies between them.
 *
 * A device's addresses are never readable, in any process. The bytes are in a file in memory, at the same offset, so
 * they count towards no process's resident size and no fork copies them. Addresses are not used twice. */

#include "stand_in.h"
#include <fcntl.h>

#define MAX_BLOCKS 65536
#define GRANULE (2 * MIB)
#define ARENA (MIB << 20) /* each device's addresses */

enum { MOST_RESERVED = 6, MOST_USED = 8 }; /* among a pool's attributes */
enum { HOST_MEMORY = 1, DEVICE_MEMORY = 2 };
struct pointer { int type, device; void *on_device, *on_host; };

static char *arenas;
static int contents;
size_t used[MAX_DEVICES];
static size_t next[MAX_DEVICES], in_pool[MAX_DEVICES], pool_peak[MAX_DEVICES];
static struct block { char *start; size_t size; } blocks[MAX_BLOCKS];
static int block_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static size_t all_arenas(void) { return settings.devices * ARENA; }
static int is_on_device(const void *address) { return arenas && (size_t)((char *)address - arenas) < all_arenas(); }
static off_t offset_of(const void *address) { return (char *)address - arenas; }
static int device_of(const void *address) { return offset_of(address) / ARENA; }
static size_t rounded(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

static void make_arenas(void) {
    arenas = mmap(NULL, all_arenas() + GRANULE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    contents = memfd_create("cuda-stand-in", MFD_CLOEXEC); /* process/segments.py leaves it out by this name */
    if (arenas == MAP_FAILED || ftruncate(contents, all_arenas())) abort();
    arenas = (char *)rounded((size_t)arenas, GRANULE);
}

static char *reserve(size_t size) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_arenas);
    size_t start = __atomic_fetch_add(&next[current], rounded(size, GRANULE), __ATOMIC_RELAXED);
    if (start + size > ARENA) abort();
    return arenas + current * ARENA + start;
}

static int charge(int device, size_t size) {
    start_context(device);
    if (__atomic_add_fetch(&used[device], size, __ATOMIC_RELAXED) + settings.others <= settings.capacity) return 0;
    __atomic_sub_fetch(&used[device], size, __ATOMIC_RELAXED);
    return OUT_OF_MEMORY;
}

size_t free_on(int device) { return settings.capacity - settings.others - used[device]; }

static void erase(void *address, size_t size) {
    fallocate(contents, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset_of(address), size);
}

static void remember(void *start, size_t size) {
    pthread_mutex_lock(&lock);
    if (block_count == MAX_BLOCKS) abort();
    blocks[block_count++] = (struct block){start, size};
    pthread_mutex_unlock(&lock);
}

/* The size of the block that has this address in it, or 0. */
static size_t look_up(const void *address, int forget) {
    size_t size = 0;
    pthread_mutex_lock(&lock);
    for (int i = block_count - 1; i >= 0 && !size; i--)
        if ((size_t)((char *)address - blocks[i].start) < blocks[i].size) {
            size = blocks[i].size;
            if (forget) blocks[i] = blocks[--block_count];
        }
    pthread_mutex_unlock(&lock);
    return size;
}

static int allocate(void **address, size_t size) {
    if (charge(current, size)) return OUT_OF_MEMORY;
    *address = size ? reserve(size) : NULL;
    if (size) remember(*address, size);
    return 0;
}

static size_t release(void *address) {
    size_t size = look_up(address, 1);
    if (size) erase(address, size), __atomic_sub_fetch(&used[device_of(address)], size, __ATOMIC_RELAXED);
    return size;
}

DOES(cudaMalloc, (void **address, size_t size), if (allocate(address, size)) return fail(OUT_OF_MEMORY))
DOES(cudaFree, (void *address), start_context(current); release(address))
DOES(cuMemAlloc_v2, (void **address, size_t size), return allocate(address, size))
DOES(cuMemFree_v2, (void *address), release(address))
DOES(cudaMemGetInfo, (size_t *left, size_t *total),
     start_context(current); *left = free_on(current); *total = settings.capacity)

/* For `backend:cudaMallocAsync`. Each device has one pool, which caches nothing. */
DOES(cudaDeviceGetDefaultMemPool, (size_t **pool, int device), *pool = in_pool + device)
DOES(cudaMallocAsync, (void **address, size_t size),
     if (allocate(address, size)) return fail(OUT_OF_MEMORY);
     size_t now = __atomic_add_fetch(&in_pool[current], size, __ATOMIC_RELAXED);
     if (now > pool_peak[current]) pool_peak[current] = now)
DOES(cudaFreeAsync, (void *address),
     __atomic_sub_fetch(&in_pool[device_of(address)], release(address), __ATOMIC_RELAXED))
DOES(cudaMemPoolGetAttribute, (size_t *pool, int which, uint64_t *value),
     int is_peak = which == MOST_USED || which == MOST_RESERVED;
     *value = is_peak ? pool_peak[pool - in_pool] : *pool)
DOES(cudaDeviceGetGraphMemAttribute, (int device, int which, uint64_t *value), *value = 0)
IDLE(cudaMemPoolSetAttribute) IDLE(cudaMemPoolSetAccess) IDLE(cudaMemPoolTrimTo) IDLE(cudaDeviceSetGraphMemAttribute)

/* For `expandable_segments:True`. A handle is its size, with its device in the lowest bits. */
DOES(cuMemGetAllocationGranularity, (size_t *granularity), *granularity = GRANULE)
DOES(cuMemAddressReserve, (void **address, size_t size), *address = reserve(size))
DOES(cuMemCreate, (size_t *handle, size_t size), *handle = size + current; return charge(current, size))
DOES(cuMemRelease, (size_t handle),
     __atomic_sub_fetch(&used[handle % GRANULE], handle - handle % GRANULE, __ATOMIC_RELAXED))
DOES(cuMemUnmap, (void *address, size_t size), erase(address, size))
IDLE(cuMemMap) IDLE(cuMemSetAccess) IDLE(cuMemAddressFree)

/* Pinned memory is a shared mapping of /dev/zero, and is all resident from the start. */
DOES(cudaHostAlloc, (void **address, size_t size),
     *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
     if (*address == MAP_FAILED) return fail(OUT_OF_MEMORY);
     if (settings.hides_pinned) madvise(*address, size, MADV_DONTFORK);
     remember(*address, size))
DOES(cudaFreeHost, (void *address), munmap(address, look_up(address, 1)))
DOES(cudaHostRegister, (void *address, size_t size), remember(address, size))
DOES(cudaHostUnregister, (void *address), look_up(address, 1))
DOES(cudaPointerGetAttributes, (struct pointer *about, void *address),
     *about = (struct pointer){.on_device = address};
     if (is_on_device(address)) about->type = DEVICE_MEMORY, about->device = device_of(address);
     else if (look_up(address, 0)) about->type = HOST_MEMORY, about->on_host = address)

void copy(char *to, const char *from, size_t size) {
    char buffer[1 << 16];
    for (size_t done = 0, part; done < size; done += part) {
        part = size - done < sizeof buffer ? size - done : sizeof buffer;
        if (!is_on_device(from)) memcpy(buffer, from + done, part);
        else if (pread(contents, buffer, part, offset_of(from + done)) < 0) abort();
        if (!is_on_device(to)) memcpy(to + done, buffer, part);
        else if (pwrite(contents, buffer, part, offset_of(to + done)) < 0) abort();
    }
}

static void fill(char *to, int value, size_t size) {
    if (!value && is_on_device(to)) return erase(to, size);
    char buffer[4096];
    memset(buffer, value, sizeof buffer);
    for (size_t done = 0; done < size; done += sizeof buffer)
        copy(to + done, buffer, size - done < sizeof buffer ? size - done : sizeof buffer);
}

DOES(cudaMemcpy, (char *to, char *from, size_t size), copy(to, from, size))
DOES(cudaMemcpyAsync, (char *to, char *from, size_t size), copy(to, from, size))
DOES(cudaMemcpyPeerAsync, (char *to, int to_device, char *from, int from_device, size_t size), copy(to, from, size))
DOES(cudaMemcpy2DAsync, (char *to, size_t to_pitch, char *from, size_t from_pitch, size_t width, size_t height),
     for (size_t row = 0; row < height; row++) copy(to + row * to_pitch, from + row * from_pitch, width))
DOES(cudaMemset, (char *to, int value, size_t size), fill(to, value, size))
DOES(cudaMemsetAsync, (char *to, int value, size_t size), fill(to, value, size))
