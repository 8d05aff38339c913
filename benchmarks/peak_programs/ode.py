"""A neural ODE whose loss needs only the end of the trajectory."""

import torch
from torch import nn
from torchdiffeq import odeint_adjoint


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64))

    def forward(self, t, y):
        return self.net(y)


torch.manual_seed(0)
field, true_field, times = Field(), Field(), torch.linspace(0, 1, 16)
optimizer = torch.optim.Adam(field.parameters())
for _ in range(30):
    start = torch.randn(1024, 64)
    with torch.no_grad():
        truth = odeint_adjoint(true_field, start, times, method="euler")
    target = truth[-1]
    path = odeint_adjoint(field, start, times, method="euler")
    loss = (path[-1] - target).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print("loss", loss.item())
