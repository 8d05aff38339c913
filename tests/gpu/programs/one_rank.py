"""Trains under DDP or FSDP in a group of one rank, over NCCL or gloo, and keeps each step's prediction."""

import sys

import torch
import torch.distributed as dist
from torch import nn

device, leaky, wrapper = sys.argv[1], sys.argv[2] == "leaky", sys.argv[3]
if device == "cuda":
    torch.cuda.set_device(0)
dist.init_process_group("nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1024)).to(device)
if wrapper == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
else:
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=dist.init_device_mesh(device, (1,)))

predictions = []
for _ in range(30):
    prediction = model(torch.randn(256, 64, device=device))
    loss = prediction.square().mean()
    model.zero_grad()
    loss.backward()
    mean = loss.detach().clone()
    dist.all_reduce(mean)  # with one rank, FSDP makes no collective call of its own
    print(mean.item())
    if leaky:
        predictions.append(prediction.detach())  # the leak
dist.destroy_process_group()
