"""The generator records a graph for the discriminator's step too, and nothing uses it."""

import torch
from torch import nn

torch.manual_seed(0)
generator = nn.Sequential(
    nn.ConvTranspose2d(32, 64, 8), nn.BatchNorm2d(64), nn.ReLU(),
    nn.ConvTranspose2d(64, 48, 4, 2, 1), nn.BatchNorm2d(48), nn.ReLU(),
    nn.ConvTranspose2d(48, 3, 4, 2, 1), nn.Tanh(),
)  # fmt: skip
critic = nn.Sequential(nn.Conv2d(3, 48, 3, 1, 1), nn.LeakyReLU(0.2), nn.AvgPool2d(8), nn.Flatten(), nn.Linear(768, 1))
generator_optimizer = torch.optim.Adam(generator.parameters(), 2e-4)
critic_optimizer = torch.optim.Adam(critic.parameters(), 2e-4)
softplus = nn.functional.softplus

for _ in range(30):
    real = torch.randn(32, 3, 32, 32)
    critic_optimizer.zero_grad()
    fake = generator(torch.randn(32, 32, 1, 1))
    critic_loss = softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean()
    critic_loss.backward()
    critic_optimizer.step()

    generator_optimizer.zero_grad()
    generator_loss = softplus(-critic(generator(torch.randn(32, 32, 1, 1)))).mean()
    generator_loss.backward()
    generator_optimizer.step()
    print("loss", critic_loss.item(), generator_loss.item())
