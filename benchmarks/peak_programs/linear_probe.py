"""A head on the first token of a frozen encoder, trained with accumulated gradients and mixed precision."""

import torch
from torch import nn

torch.manual_seed(0)
backbone = nn.Embedding(1000, 256).requires_grad_(False)
head = nn.Sequential(nn.Linear(256, 2048), nn.ReLU(), nn.Linear(2048, 10))
optimizer = torch.optim.Adam(head.parameters())


def features(tokens):
    return backbone(tokens)[:, 0]


for step in range(60):
    tokens, labels = torch.randint(1000, (64, 256)), torch.randint(10, (64,))
    first = features(tokens)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = nn.functional.cross_entropy(head(first), labels)
    loss.backward()
    if step % 2:
        optimizer.step()
        optimizer.zero_grad()
        print("loss", loss.item())
