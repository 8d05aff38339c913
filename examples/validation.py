"""A validation loop that leaks. Try `unleak run examples/validation.py`."""

import torch
from torch import nn


def evaluate(model, batches):
    losses = []
    for images, labels in batches:
        logits = model(images)
        batch_loss = nn.functional.cross_entropy(logits, labels)
        losses.append(batch_loss)
    return sum(losses) / len(losses)


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 10))
batches = ((torch.randn(256, 784), torch.randint(10, (256,))) for _ in range(40))
print(f"validation loss {evaluate(model, batches):.3f}")
