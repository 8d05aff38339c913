"""The peak is inside one line of the forward pass, which makes two large temporaries."""

import sys

import torch

device = sys.argv[1]
layer = torch.nn.Linear(64, 64).to(device)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
tokens = torch.randn(4096, 64, device=device)

for _ in range(6):
    mixed = (tokens @ tokens.T).softmax(-1) @ tokens  # the peak
    loss = (layer(tokens) - mixed).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(torch.cuda.max_memory_allocated())
