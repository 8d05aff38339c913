"""A classifier with a wide head, which clears its gradients after the forward pass."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def block(before, after):
    return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2))


def train(model, loader, optimizer):
    for images, labels in loader:
        scores = model(images)
        loss = nn.functional.cross_entropy(scores, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print("loss", loss.item())


torch.manual_seed(0)
net = nn.Sequential(block(3, 16), block(16, 32), nn.Flatten(), nn.Linear(2048, 1024), nn.ReLU(), nn.Linear(1024, 10))
data = TensorDataset(torch.randn(512, 3, 32, 32), torch.randint(10, (512,)))
sgd = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)
for _ in range(8):
    train(net, DataLoader(data, batch_size=64, shuffle=True), sgd)
