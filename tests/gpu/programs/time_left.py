"""Leaks 4 MiB a step. With `pool` a MemPool exists, and with `share` the process may use only 1 GiB of the card."""

import sys

import torch

device, way = sys.argv[1:]
torch.cuda.init()
if way == "pool":
    pool = torch.cuda.MemPool()
else:
    torch.cuda.set_per_process_memory_fraction((1 << 30) / torch.cuda.get_device_properties(0).total_memory)
weight = torch.ones((), device=device, requires_grad=True)
losses = []

for _ in range(30):
    losses.append((torch.ones(1 << 20, device=device) * weight).mean())  # the leak
print(torch.cuda.mem_get_info()[0] if way == "pool" else (1 << 30) - torch.cuda.memory_allocated())
