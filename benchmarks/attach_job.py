"""A busy, threaded training job for `attach_soak.py`. It runs so many steps, or else until the file `stop` exists."""

import ctypes
import os
import queue
import signal
import sys
import threading

os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # or its idle threads would take the processors from unleak
import torch
from torch import nn

ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1))  # a sibling may trace it, whatever Yama's scope
torch.manual_seed(0)
torch.set_num_threads(2)
batches = queue.Queue(4)


def produce():
    generator = torch.Generator().manual_seed(1)
    while True:
        batches.put(torch.randn(64, 32, generator=generator))


def allocate():
    while not threading.Event().wait(0.002):
        [bytearray(size) for size in range(1_000, 40_000, 1_000)]


def train(steps):
    model = nn.Sequential(nn.Linear(32, 128), nn.Dropout(0.1), nn.ReLU(), nn.Linear(128, 1))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for step in range(steps):
        batch = batches.get()
        loss = (model(batch) - batch.sin().sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(loss.item().hex(), flush=not step)
        if os.path.exists("stop"):
            break


signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
for work in (produce, allocate):
    threading.Thread(target=work, daemon=True).start()
train(int(sys.argv[1]) if sys.argv[1:] else sys.maxsize)
signal.setitimer(signal.ITIMER_REAL, 0)
sys.stdout.flush()
os._exit(0)  # the other threads may be inside PyTorch
