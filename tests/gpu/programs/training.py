"""A healthy loop that draws random numbers on the device, and prints every bit of every loss."""

import sys

import torch
from torch import nn

device = sys.argv[1]
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 256), nn.LayerNorm(256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 8)).to(device)
optimizer = torch.optim.AdamW(model.parameters())

for _ in range(100):
    inputs = torch.randn(128, 64, device=device)
    loss = nn.functional.mse_loss(model(inputs), inputs[:, :8])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item().hex())
