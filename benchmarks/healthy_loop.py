"""A loop that does not leak: python healthy_loop.py KIND STEPS [BALLAST_MB]. It prints its own measurements."""

import json
import mmap
import os
import sys
import time

import psutil
import torch
from torch import nn

kind, steps, *ballast_mb = sys.argv[1], *map(int, sys.argv[2:])
ballast = torch.ones(sum(ballast_mb) * 250_000)
torch.manual_seed(0)
torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
weight = torch.ones(4, requires_grad=True)


def training():
    loss = model(torch.randn(64, 128)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 32_000

    def __getitem__(self, index):
        return torch.randn(64, 128).mean(0)


def epochs(persistent):
    loader = torch.utils.data.DataLoader(Samples(), 64, num_workers=4, persistent_workers=persistent)
    while True:
        yield from loader


batches = epochs(kind == "workers")


def workers():
    model(next(batches)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


new_workers = workers


def tiny():
    return (weight * 2).sum()


def move(position, speed):
    return position + 0.01 * speed, speed - 0.01 * position


def python():
    state = 1.0, 0.0
    for _ in range(5_000):
        state = move(*state)
    return tiny()


def memory():
    """The resident bytes of this process and of its parent, which may be unleak's supervisor."""
    return [process.memory_info().rss for process in (psutil.Process(), psutil.Process().parent())]


step, longest, early, counter = globals()[kind], 0.0, None, [0]
if path := os.environ.get("STEP_COUNTER"):  # another process starts the loop, and reads how far it has come
    counter = memoryview(mmap.mmap(os.open(path, os.O_RDWR), 8)).cast("Q")
    print("ready", flush=True)
    sys.stdin.read()
previous = time.perf_counter()
for number in range(steps):
    step()
    counter[0] = number + 1
    if number == steps // 10:
        early = memory()
    now = time.perf_counter()
    longest, previous = max(longest, now - previous) if number else 0.0, now
print(json.dumps({"longest": longest, "early": early, "late": memory()}))
