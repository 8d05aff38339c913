"""Keeps its scores through backward, or drops them. It prints each step's loss, and then the allocator's peak."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

device, keeps = sys.argv[1], sys.argv[2] == "keeps"
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 4096)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs, labels = torch.randn(1024, 16, device=device), torch.randint(4096, (1024,), device=device)


def step_keeping():
    scores = model(inputs)
    loss = nn.functional.cross_entropy(scores, labels)
    loss.backward()
    return loss.item()


def step_dropping():
    loss = nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    return loss.item()


for _ in DataLoader(range(6), num_workers=1):  # a worker is forked while the allocations are being recorded
    optimizer.zero_grad()
    print(step_keeping() if keeps else step_dropping())
    optimizer.step()
print(torch.cuda.max_memory_allocated())
