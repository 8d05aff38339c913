"""Takes a block straight from the allocator at each step, so that no Python object stands for it."""

import sys

import torch

device, leaky = sys.argv[1], sys.argv[2] == "leaky"
weight = torch.ones(64, device=device, requires_grad=True)
for _ in range(60):
    weight.square().sum().backward()
    workspace = torch.cuda.caching_allocator_alloc(1 << 20)  # the leak
    if not leaky:
        torch.cuda.caching_allocator_delete(workspace)
print(weight.grad.sum().item())
