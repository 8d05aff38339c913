"""One loop runs eagerly, then is captured into a CUDA graph, then replays that graph. Most calls of the driver would
spoil the capture. The CPU has no graphs, so there every step is eager."""

import sys

import torch

device, leaky = sys.argv[1], sys.argv[2] == "leaky"
begin, end = map(int, sys.argv[3:])
streams = torch.get_device_module(device)
graph = torch.cuda.CUDAGraph() if device == "cuda" else None
losses = []

with streams.stream(streams.Stream()):  # the default stream cannot be captured
    weight = torch.ones((), device=device, requires_grad=True)
    inputs = torch.linspace(0, 1, 1 << 18, device=device)
    total = torch.zeros((), device=device)
    for step in range(30):
        if graph is not None and step == begin:
            torch.cuda.synchronize()
            graph.capture_begin()
        if graph is not None and step == end:
            graph.capture_end()
        if graph is not None and step >= end:
            graph.replay()
        loss = (inputs * weight).tanh().mean()
        total += loss.detach()
        if leaky:
            losses.append(loss)  # the leak
    print(total.item())
