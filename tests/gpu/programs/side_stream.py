"""Keeps tensors that two streams have used. Freeing one makes the allocator record an event, through the driver."""

import sys

import torch

device, leaky = sys.argv[1], sys.argv[2] == "leaky"
streams = torch.cuda
side = streams.Stream()
weight = torch.ones((), device=device, requires_grad=True)
seen = []

for step in range(30):
    with streams.stream(side):
        batch = torch.full((1 << 18,), float(step), device=device)
    streams.current_stream().wait_stream(side)
    batch.record_stream(streams.current_stream())
    (batch * weight).mean().backward()
    if leaky:
        seen.append(batch)  # the leak
print(weight.grad.item())
