"""PyTorch keeps a cuBLAS workspace for each of its 32 streams."""

import sys

import torch

device, leaky = sys.argv[1], sys.argv[2] == "leaky"
layer = torch.nn.Linear(256, 256).to(device)
stream = torch.cuda.Stream()

for _ in range(25):
    if leaky:
        stream = torch.cuda.Stream()  # the leak
    with torch.cuda.stream(stream):
        layer(torch.ones(64, 256, device=device)).sum().item()
print("done")
