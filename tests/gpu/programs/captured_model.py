"""A leak beside a model that is captured into a CUDA graph. Reading a value during the capture would spoil it."""

import sys

import torch
from torch import nn

device = sys.argv[1]
torch.manual_seed(0)
body, head = nn.Linear(256, 1024).to(device).requires_grad_(False), nn.Linear(1024, 10).to(device)
inputs, graph = torch.zeros(256, 256, device=device), torch.cuda.CUDAGraph()
body(inputs)
with torch.cuda.graph(graph):
    features = body(inputs)

scores = []
for _ in range(30):
    graph.replay()
    scores.append(head(features.relu()).mean())
print(len(scores))
