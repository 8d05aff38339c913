"""A non-blocking copy to the host lands in pinned memory, whose blocks are rounded up to a power of two."""

import sys

import torch

device, leaky = sys.argv[1], sys.argv[2] == "leaky"
layer = torch.nn.Linear(64, 1100).to(device).requires_grad_(False)
outputs = []

for _ in range(30):
    output = layer(torch.ones(256, 64, device=device)).to("cpu", non_blocking=True)
    torch.cuda.synchronize()
    if leaky:
        outputs.append(output)  # the leak
print("done")
