"""Keeps a score that PyTorch computes for Dr.Jit. Under `dr.wrap` it pins a graph, and under `unleak.wrap` it does not."""

import gc
import sys

import drjit as dr
import torch

import unleak

device, leaky = sys.argv[1], sys.argv[2] == "leaky"
arrays = dr.cuda.ad if device == "cuda" else dr.llvm.ad


@(dr.wrap if leaky else unleak.wrap)(source="drjit", target="torch")
def score(image):
    assert image.device.type == device
    return torch.exp(image).mean()


image = arrays.TensorXf(dr.linspace(arrays.Float, 0, 1, 1 << 18))
scores = []
for _ in range(30):
    with dr.suspend_grad():
        value = score(image)
    print(f"{value.array[0]:.4f}")
    scores.append(value)  # the leak
    gc.collect(0)  # `dr.wrap` also leaves cycles, which are another finding
