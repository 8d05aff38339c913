"""Keeps a timing event beside each loss. Freeing an event calls the driver."""

import sys

import torch

device, leaky = sys.argv[1], sys.argv[2] == "leaky"
weight = torch.ones((), device=device, requires_grad=True)
log = []

for _ in range(30):
    finished = torch.cuda.Event(enable_timing=True)
    loss = (torch.ones(1 << 18, device=device) * weight).mean()
    finished.record()
    if leaky:
        log.append((finished, loss))  # the leak
print("done")
