"""A short loop in a process with many static objects: python large_heap.py DATA OBJECTS LEAK.

It prints the time at which the loop starts.
"""

import os
import sys
import time

import torch


class Sample:
    def __init__(self, index):
        self.tokens = [index, index + 1]
        self.fields = {"span": (index, float(index))}


def row(index):
    return {"tokens": [index, index + 1], "span": (index, float(index)), "text": f"row {index}"}


def loaded(objects):
    """By a loop, which unleak watches too."""
    rows = []
    for index in range(objects // 4):
        rows.append(row(index))
    time.sleep(0.5)  # as building a model would take. unleak needs a moment to notice that a long loop has ended
    return rows


# Numbers are not counted as objects.
DATA = {
    "dicts": lambda objects: list(map(row, range(objects // 4))),  # a dict, a list, a tuple and a string each
    "instances": lambda objects: list(map(Sample, range(objects // 4))),  # with a list, a dict and a tuple each
    "tuples": lambda objects: list(enumerate(map(str, range(objects // 2)))),
    "words": lambda objects: dict(zip(map(str, range(objects)), range(objects), strict=True)),
    "loaded": loaded,
    "nodes": lambda objects: sum([1] * objects, torch.zeros((), requires_grad=True)),  # one long graph
}

kind, objects, leak = sys.argv[1:]
data = DATA[kind](int(objects))
weight = torch.ones(100_000, requires_grad=True)
losses = []
print(time.monotonic(), flush=True)
for step in range(12):
    features = weight.exp()
    if leak == "beside":
        losses.append(features.sum())
    elif leak == "appended":
        data.append({"loss": features.sum()})
    elif leak == "tensors":
        data[step * 997]["loss"] = features.sum()
    elif leak == "arrays":
        data[step * 997]["features"] = features.detach().numpy().copy()
os._exit(0)  # taking all this apart is no part of the diagnosis
