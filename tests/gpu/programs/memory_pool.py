"""A thread allocates in a MemPool whose allocator is written in Python.

PyTorch calls that allocator with its own lock held. So whoever asks PyTorch for statistics just then, and keeps the GIL
while waiting, waits for ever. Each step of the main loop ends at such a moment. That loop stays on the host, so that
the program cannot deadlock by itself.
"""

import ctypes
import sys
import threading
import time
from ctypes import c_int, c_size_t, c_void_p

import torch

STEPS, SIZE = 30, 1 << 20
device = sys.argv[1]
library = ctypes.CDLL("libcuda.so.1")
entered = threading.Semaphore(0)
calls = 0


@ctypes.CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)
def allocate(size, index, stream):
    global calls
    calls += 1
    entered.release()
    time.sleep(0.03)  # hands the GIL to the main thread, and needs it back
    address = c_void_p()
    library.cuMemAlloc_v2(ctypes.byref(address), c_size_t(size))
    return address.value


@ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)
def release(address, size, index, stream):
    library.cuMemFree_v2(c_void_p(address))


def allocate_once():
    torch.cuda.synchronize()  # gives this thread the context that the driver's calls need
    pool = torch.cuda.MemPool(allocator)  # a new one has no cached block to answer with
    with torch.cuda.use_mem_pool(pool):
        torch.empty(SIZE, dtype=torch.uint8, device=device)


def keep_allocating():
    for _ in range(STEPS):
        allocate_once()


resident = torch.ones(SIZE, device=device)
# What CUDAPluggableAllocator does with two functions from a shared library, which would need a compiler.
allocator = torch._C._cuda_customAllocator(*(ctypes.cast(f, c_void_p).value for f in (allocate, release)))
thread = threading.Thread(target=keep_allocating)
thread.start()

weight = torch.ones(64)
layer = torch.nn.Linear(64, 64)
for _ in range(STEPS):
    layer(weight).sum().backward()
    if not entered.acquire(timeout=20):
        sys.exit("the pool did not call its allocator")
thread.join()
print(f"{calls} allocations")
