"""The teacher runs with gradients on, and backward is told to retain the graph."""

import torch
from torch import nn


def encoder(layers):
    layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)


def main():
    torch.manual_seed(0)
    teacher, student = encoder(6), encoder(2)
    optimizer = torch.optim.Adam(student.parameters())
    for _ in range(30):
        batch = torch.randn(16, 96, 64)
        optimizer.zero_grad()
        wanted = teacher(batch)
        loss = nn.functional.mse_loss(student(batch), wanted.detach())
        loss.backward(retain_graph=True)
        optimizer.step()
        print("loss", loss.item())


main()
