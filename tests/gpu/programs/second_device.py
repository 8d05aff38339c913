"""Leaks on the second of two devices, and never uses the first."""

import torch

torch.cuda.set_device(1)
weight = torch.ones((), device="cuda", requires_grad=True)
losses = []
for _ in range(30):
    losses.append((torch.ones(1 << 18, device="cuda") * weight).mean())  # the leak
print("done")
