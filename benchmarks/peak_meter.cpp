// Counts the blocks that PyTorch's CPU allocator takes from libc, without PyTorch's help. It is preloaded.
#include <dlfcn.h>

#include <cstring>
#include <mutex>
#include <unordered_map>

extern "C" void *__libc_memalign(size_t alignment, size_t size);
extern "C" void __libc_free(void *block);

static std::recursive_mutex lock;  // the table itself frees memory
static std::unordered_map<void *, size_t> *sizes;
static size_t in_use, highest;

static bool is_pytorchs(void *caller) {
  Dl_info info;
  return dladdr(caller, &info) && strstr(info.dli_fname, "libc10.so");
}

extern "C" int posix_memalign(void **block, size_t alignment, size_t size) {
  if (!(*block = __libc_memalign(alignment, size))) return 12;
  if (is_pytorchs(__builtin_return_address(0))) {
    std::lock_guard<std::recursive_mutex> guard(lock);
    if (!sizes) sizes = new std::unordered_map<void *, size_t>(1 << 18);
    (*sizes)[*block] = size;
    if ((in_use += size) > highest) highest = in_use;
  }
  return 0;
}

extern "C" void free(void *block) {
  if (sizes) {
    std::lock_guard<std::recursive_mutex> guard(lock);
    if (auto entry = sizes->extract(block)) in_use -= entry.mapped();
  }
  __libc_free(block);
}

// The peak since the last call.
extern "C" size_t take_peak() {
  size_t peak = highest;
  highest = in_use;
  return peak;
}
