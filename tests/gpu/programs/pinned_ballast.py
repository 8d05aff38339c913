"""A healthy loop beside much pinned memory, which a fork may have to copy. Its longest step goes to stderr."""

import sys
import time

import torch

BLOCKS = 16
device, size = sys.argv[1], int(sys.argv[2])
ballast = [torch.empty(size // BLOCKS, dtype=torch.uint8, pin_memory=True).fill_(1) for _ in range(BLOCKS)]
weight = torch.ones(1024, device=device, requires_grad=True)


def train(block):
    (block[:1024].to(device, non_blocking=True) * weight).sum().backward()
    return weight.grad[0].item()


train(ballast[0])  # the first step loads the kernels, and is not timed
longest, before = 0.0, time.perf_counter()
for step in range(40):
    print(train(ballast[step % BLOCKS]))
    time.sleep(0.02)  # so that the snapshots live beside the program for long enough to be weighed
    now = time.perf_counter()
    longest, before = max(longest, now - before - 0.02), now
print(f"longest step: {longest * 1000:.0f} ms", file=sys.stderr)
