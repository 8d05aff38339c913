"""Captures a CUDA graph at every step. Each has a private pool, which stays reserved although nothing is allocated."""

import sys

import torch

device, leaky = sys.argv[1], sys.argv[2] == "leaky"
weight = torch.ones(64, device=device, requires_grad=True)
static = torch.ones(3 << 20, device=device)
graphs, inputs = [], []

for _ in range(25):
    weight.square().sum().backward()
    if leaky or not graphs:
        inputs.append(torch.ones(int(sys.argv[3]), device=device))
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            static.copy_(static * 2)  # the leak
    graphs[-1].replay()
print("done")
