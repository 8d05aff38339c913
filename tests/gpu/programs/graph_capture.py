"""One loop runs eagerly, then is captured into a CUDA graph, then replays that graph. Most calls of the driver would
spoil the capture."""

import sys

import torch

device, leaky = sys.argv[1], sys.argv[2] == "leaky"
begin, end = map(int, sys.argv[3:])
graph = torch.cuda.CUDAGraph()
losses = []

with torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot be captured
    weight = torch.ones((), device=device, requires_grad=True)
    inputs = torch.linspace(0, 1, 1 << 18, device=device)
    total = torch.zeros((), device=device)
    for step in range(30):
        if step == begin:
            torch.cuda.synchronize()
            graph.capture_begin()
        if step == end:
            graph.capture_end()
        if step >= end:
            graph.replay()
        loss = (inputs * weight).tanh().mean()
        total += loss.detach()
        if leaky:
            losses.append(loss)  # the leak
    print(total.item())
