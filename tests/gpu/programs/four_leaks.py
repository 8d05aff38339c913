"""Memory that Python holds and memory that nothing holds, on the device and on the host. No one may hide another."""

import ctypes
import sys

import torch

device, leaky = sys.argv[1], sys.argv[2] == "leaky"
libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
weight = torch.ones(64, device=device, requires_grad=True)
on_device, on_host = [], []

for _ in range(40):
    weight.square().sum().backward()
    on_device.append(torch.empty(2_900_000, device=device))  # held on the device, in a block that is rounded up
    on_host.append(torch.zeros(1 << 19))  # held on the host
    block = torch.cuda.caching_allocator_alloc(256 << 10)  # unheld on the device
    pointer = libc.malloc(3 << 20)  # unheld on the host
    if not leaky:
        del on_device[:], on_host[:]
        torch.cuda.caching_allocator_delete(block)
        libc.free(pointer)
print("done")
