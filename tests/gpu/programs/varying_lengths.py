"""Healthy training on batches of random lengths, whose free blocks come and go."""

import random
import sys

import torch
from torch import nn

device = sys.argv[1]
random.seed(int(sys.argv[2]))
model = nn.Sequential(nn.Linear(512, 4096), nn.GELU(), nn.Linear(4096, 512)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

for _ in range(int(sys.argv[3])):
    batch = torch.ones(16, random.randint(16, 1024), 512, device=device)
    loss = model(batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("done")
