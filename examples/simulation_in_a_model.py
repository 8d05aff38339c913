"""Learn to throw. A PyTorch network picks the velocity, and Warp flies the ball through the air."""

import torch
import warp as wp
from torch import nn

import unleak

wp.config.log_level = wp.LOG_WARNING
FRAMES, DT, DRAG = 20, 0.05, 0.3


@wp.kernel
def advance(
    position: wp.array(dtype=wp.vec2),
    velocity: wp.array(dtype=wp.vec2),
    next_position: wp.array(dtype=wp.vec2),
    next_velocity: wp.array(dtype=wp.vec2),
):
    i = wp.tid()
    v = velocity[i] + DT * (wp.vec2(0.0, -9.8) - DRAG * wp.length(velocity[i]) * velocity[i])
    next_velocity[i] = v
    next_position[i] = position[i] + DT * v


@unleak.wrap(source="torch", target="warp")
def fly(velocity):
    velocity = velocity.view(wp.vec2)
    position = wp.zeros_like(velocity)
    for _ in range(FRAMES):
        following = [wp.empty_like(velocity, requires_grad=True) for _ in range(2)]
        wp.launch(advance, len(velocity), inputs=[position, velocity], outputs=following, device=velocity.device)
        position, velocity = following
    return position


torch.manual_seed(0)
thrower = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))
optimizer = torch.optim.Adam(thrower.parameters(), lr=0.05)
for step in range(150):
    targets = torch.rand(64, 2) * torch.tensor([2.0, 1.0])
    miss = (fly(thrower(targets)) - targets).norm(dim=1).mean()
    optimizer.zero_grad()
    miss.backward()
    optimizer.step()
    if step in (0, 149):
        print(f"mean miss at the {'end' if step else 'start'} {miss.item():.3f}")
