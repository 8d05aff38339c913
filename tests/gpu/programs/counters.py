"""Compares unleak's reading of the allocator's memory with PyTorch's own statistics, after random allocations."""

import random
import sys

import torch

from unleak.frameworks.pytorch import statistics

device = sys.argv[1]
torch.cuda.init()
assert statistics.read() == {}
random.seed(0)
blocks = []
for turn in range(300):
    blocks.append(torch.empty(int(2 ** random.uniform(0, 25)), dtype=torch.uint8, device=device))
    if random.random() < 0.45:
        del blocks[random.randrange(len(blocks))]
    if turn % 100 == 99:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    if blocks:
        use, own = statistics.read()[0], torch.cuda.memory_stats()
        names = ("allocated", "requested", "reserved", "inactive_split")
        read = [use.allocated, use.allocated - use.rounding, use.reserved, use.fragments]
        assert read == [own[f"{name}_bytes.all.current"] for name in names]
print("equal")
