"""What is kept stays the same size, but each step leaves a piece of it in another segment. 1 GiB is allowed."""

import collections
import sys

import torch

device, leaky, steps = sys.argv[1], sys.argv[2] == "leaky", int(sys.argv[3])
torch.cuda.set_per_process_memory_fraction((1 << 30) / torch.cuda.get_device_properties(0).total_memory)


def block(mebibytes):
    return torch.empty(mebibytes << 20, dtype=torch.uint8, device=device)


def last_state(length):
    """A longer sequence fills every free piece, and its last state lands in a new segment."""
    return list(map(block, [4] * length))[-1]


weight = torch.ones(64, device=device, requires_grad=True)
recent = collections.deque(map(block, [4] * 50), maxlen=50)
for step in range(steps):
    weight.square().sum().backward()
    if leaky:
        recent.append(last_state(5 * step + 1))  # the leak
    else:
        recent[step % 50].copy_(last_state(5 * step + 1))
block(int(sys.argv[4]))
print("done")
