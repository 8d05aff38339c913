"""A short, leaky loop in a process with many objects and a long graph: python large_heap.py OBJECTS NODES."""

import os
import sys

import torch


class Sample:
    def __init__(self, index):
        self.tokens = [index, index + 1]
        self.fields = {"span": (index, float(index))}


objects, nodes = map(int, sys.argv[1:])
samples = list(map(Sample, range(objects // 4)))  # an instance, a list, a dict and a tuple each
weight = torch.ones(100_000, requires_grad=True)


def long_graph():
    total = torch.zeros((), requires_grad=True)
    return sum([1] * nodes, total)


chain = long_graph()
losses = []
for _ in range(12):
    losses.append(weight.exp().sum())
os._exit(0)  # taking all this apart is no part of the diagnosis
