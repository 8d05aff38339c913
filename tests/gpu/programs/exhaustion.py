"""Runs out of memory in the way that its second argument names."""

import ctypes
import sys

import torch

device, way = sys.argv[1:]
if way == "no context":  # the stand-in's contexts take no memory
    torch.cuda.init()
    raise torch.OutOfMemoryError("CUDA error: out of memory")
weight = torch.ones((), device=device, requires_grad=True)
capacity = torch.cuda.mem_get_info()[1]
driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
if way == "outside":
    driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(capacity // 2))


def block(share):
    return torch.empty(int(share * capacity), dtype=torch.uint8, device=device)


if way == "pinned segment":
    block(0.6)
    table = block(0.01)  # the leak
kept = []
for step in range(100):
    weight.square().backward()
    if way in ("leak", "quick leak"):
        kept.append(block(0.02 if way == "leak" else 0.21))  # the leak
    elif way == "second step":  # as with an optimizer's state
        activations = block(0.3), block(0.3)
        kept = kept or [block(0.3)]
    elif way == "driver leak":
        driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(capacity // 50))  # the leak
        block(0.001 if step < 45 else 0.2)
    else:
        kept.append(block(1e-5))  # too little to matter
        block(0.001 if step < 20 else 1.2 if way == "large step" else 0.7)
