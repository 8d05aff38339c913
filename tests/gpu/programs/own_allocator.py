"""A pluggable allocator has no statistics, and frees through the driver."""

import ctypes
import sys
from ctypes import c_int, c_size_t, c_void_p

import torch

device, leaky = sys.argv[1], sys.argv[2] == "leaky"
runtime = ctypes.CDLL(None)


@ctypes.CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)
def allocate(size, index, stream):
    runtime.cudaMalloc(ctypes.byref(address := c_void_p()), c_size_t(size))
    return address.value


functions = (ctypes.cast(function, c_void_p).value for function in (allocate, runtime.cudaFree))
torch._C._cuda_changeCurrentAllocator(torch._C._cuda_customAllocator(*functions))
weight = torch.ones((), device=device, requires_grad=True)
losses = []

for _ in range(30):
    loss = (torch.ones(1 << 18, device=device) * weight).tanh().mean()
    if leaky:
        losses.append(loss)  # the leak
print("done")
