"""Collects again and again beside a thread that trains: python benchmarks/collect_soak.py [SECONDS].

Threads switch every 10 us and freed memory is overwritten, so a read at the wrong moment soon crashes or hangs.
"""

import contextlib
import faulthandler
import gc
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import unleak

KINDS = ("plain", "packed", "custom", "views")
STRICT_ALLOCATORS = {"MALLOC_PERTURB_": "165", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0", "PYTHONMALLOC": "debug"}


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad * b, grad * a


def gradient(weight, kind):
    packing = torch.autograd.graph.saved_tensors_hooks(lambda tensor: [tensor.detach()], lambda packed: packed[0])
    with contextlib.nullcontext() if kind == "plain" else packing:
        x = weight
        for index in range(3):
            x = Product.apply(x, x.sin()) if kind == "custom" else x * x.sin()
            if kind == "views":
                x[index].sin_()
    time.sleep(3e-4)  # so that a collection often meets the whole graph
    x.sum().backward()
    x.detach_()
    found, weight.grad = weight.grad.tolist(), None
    return found


def soak(kind, seconds):
    def train():
        steps = 0
        while time.monotonic() < end:
            assert gradient(weight, kind) == expected
            steps += 1
        return steps

    faulthandler.enable()
    faulthandler.dump_traceback_later(seconds + 60, exit=True)
    weight = torch.ones(4, requires_grad=True)
    expected = gradient(weight, kind)
    unleak.collect()
    gc.freeze()
    sys.setswitchinterval(1e-5)
    end, collections = time.monotonic() + seconds, 0
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        while not training.done():
            unleak.collect()
            collections += 1
    print(f"{kind}: {collections:,} collections beside {training.result():,} steps")


if __name__ == "__main__":
    seconds, *chosen = sys.argv[1:] or ["60"]
    if chosen:
        soak(chosen[0], float(seconds))
    else:
        runs = [
            subprocess.run([sys.executable, __file__, seconds, k], env=os.environ | STRICT_ALLOCATORS) for k in KINDS
        ]
        sys.exit(any(run.returncode for run in runs))
