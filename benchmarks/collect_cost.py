"""How long `unleak.collect()` takes in an ordinary training process, beside `gc.collect()`."""

import gc
import statistics
import time

import torch
from torch import nn

import unleak

model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 12)
optimizer = torch.optim.AdamW(model.parameters())
times = {gc.collect: [], unleak.collect: []}
for _ in range(7):
    model(torch.randn(4, 16, 64)).sum().backward()
    optimizer.step()
    loss = model(torch.randn(4, 16, 64)).sum()  # a live graph, which collect() has to walk
    for collector, seconds in times.items():
        started = time.perf_counter()
        collector()
        seconds.append(time.perf_counter() - started)

print(f"{len(gc.get_objects()):,} objects")
for collector, seconds in times.items():
    print(f"{collector.__module__:18} median {statistics.median(seconds):.2f} s, most {max(seconds):.2f} s")
