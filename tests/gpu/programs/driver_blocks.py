"""Takes memory straight from the driver, as a compiled extension can."""

import ctypes
import sys

import torch

device, leaky = sys.argv[1], sys.argv[2] == "leaky"
driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
layer = torch.nn.Linear(64, 64).to(device)

flat_steps = int(sys.argv[3]) if sys.argv[3:] else 0
for step in range(flat_steps + 40 + flat_steps // 5):
    layer(torch.ones(8, 64, device=device)).sum().backward()
    driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(8 << 20))  # the leak
    if not leaky or step < flat_steps:
        driver.cuMemFree_v2(address)
print("done")
