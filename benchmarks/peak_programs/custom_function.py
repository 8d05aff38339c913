"""An activation that keeps its input on `ctx`."""

import torch
from torch import nn


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        gate = ctx.x.sigmoid()
        return gradient * gate * (1 + ctx.x * (1 - gate))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(128, 128) for _ in range(8))

    def forward(self, x):
        for layer in self.layers:
            x = Swish.apply(layer(x))
        return x


torch.manual_seed(0)
network = Network()
optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
for _ in range(30):
    optimizer.zero_grad()
    loss = network(torch.randn(4096, 128)).square().mean()
    loss.backward()
    optimizer.step()
    print("loss", loss.item())
