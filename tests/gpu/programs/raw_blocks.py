"""Takes a block straight from the allocator at each step, so that no Python object stands for it."""

import ctypes
import sys

import torch

device, leaky = sys.argv[1], sys.argv[2] == "leaky"
if device == "cuda":
    allocate, release = torch.cuda.caching_allocator_alloc, torch.cuda.caching_allocator_delete
else:
    allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", ctypes.CDLL(None)))
    release = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("free", ctypes.CDLL(None)))

weight = torch.ones(64, device=device, requires_grad=True)
for _ in range(60):
    weight.square().sum().backward()
    workspace = allocate(1 << 20)
    if not leaky:
        release(workspace)
print(weight.grad.sum().item())
