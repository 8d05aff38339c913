"""A training loop that does not leak. It prints the loop's time, its longest step and the peak resident memory."""

import json
import resource
import sys
import time

import torch
from torch import nn

steps = int(sys.argv[1])
torch.manual_seed(0)
torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

longest = 0.0
start = previous = time.perf_counter()
for _ in range(steps):
    loss = model(torch.randn(64, 128)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    now = time.perf_counter()
    longest, previous = max(longest, now - previous), now

peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
print(json.dumps({"seconds": previous - start, "longest": longest, "peak": peak}))
