"""Nothing leaks here, but the logits stay in memory through backward, which has no use for them."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(8000, 64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8000))
optimizer = torch.optim.AdamW(model.parameters())

for step in range(100):
    tokens, targets = torch.randint(8000, (2, 1024))
    logits = model(tokens)
    loss = cross_entropy(logits, targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
