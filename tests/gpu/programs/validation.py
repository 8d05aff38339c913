"""The README's example, with the model and the batches on the device."""

import sys

import torch
from torch import nn

device, leaky = sys.argv[1], sys.argv[2] == "leaky"


def evaluate(model, batches):
    losses = []
    for images, labels in batches:
        batch_loss = nn.functional.cross_entropy(model(images), labels)
        if leaky:
            losses.append(batch_loss)  # the leak
        else:
            losses.append(batch_loss.item())
    return [loss.item() for loss in losses] if leaky else losses


def allocator():
    backend = torch.cuda.get_allocator_backend()
    expands = backend == "native" and any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    return "expandable" if expands else backend


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 10)).to(device)
batches = ((torch.randn(256, 784, device=device), torch.randint(10, (256,), device=device)) for _ in range(30))
print(evaluate(model, batches))
print(allocator())
