"""Frees the unreachable cycles that pass through PyTorch's autograd graph."""

import contextlib
import functools
import gc
import sys
import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from unleak.collector import cuts
from unleak.collector.census import Census, Count
from unleak.frameworks.pytorch import PyTorch
from unleak.frameworks.pytorch.counts import NodeCounts
from unleak.frameworks.pytorch.nodes import NODE_BYTES
from unleak.frameworks.pytorch.ownership import Ownership, Sort
from unleak.frameworks.pytorch.pins import Pin
from unleak.heap import passive
from unleak.heap.orphans import cyclic_components, reachable

_UNRELIABLE = "this PyTorch version does not let unleak count the references to a graph node"
_NATIVE_OWNER = "something in C++, which Python cannot see, also holds it"
_FINALIZER = "an object with a __del__ method reaches it, and would find it emptied"
_UNCUTTABLE = "none of its references can be changed from Python"
_CHANGING = "its references changed while they were being counted"

_lock = threading.Lock()


@dataclass(frozen=True)
class Collection:
    """What `collect` did.

    `bytes` are those of tensors' storages, on all devices, and of graph nodes. `left` maps each reason for leaving
    cycles alone to their number, which is 0 if it could not even look.
    """

    bytes: int = 0
    cycles: int = 0
    left: dict[str, int] = field(default_factory=dict)


def collect() -> Collection:
    """Free the unreachable cycles that pass through the autograd graph, which `gc.collect()` never frees.

    It runs Python's collector too. An object is changed only if every reference to it comes from other garbage,
    so a graph that anything else holds, in Python, in C++ or in another thread, is left as it is.
    """
    gc.collect()
    if not PyTorch.is_loaded():
        return Collection()
    if not _lock.acquire(blocking=False):
        return Collection(left={"another collection is running": 0})
    try:
        reader = PyTorch()
        with reader.reading(), passive.collector_off():
            counts = _node_counts()
            if not counts.is_reliable:
                return Collection(left={_UNRELIABLE: 0})
            sweep = _Sweep(reader.library, Census(Ownership(reader.library, counts)))
            sweep.run()
        return sweep.finish()
    finally:
        _lock.release()


@functools.cache
def _node_counts() -> NodeCounts:
    """Probed in a thread of its own, where none of the program's modes or saved-tensor hooks are active."""
    found: list[NodeCounts] = []
    prober = threading.Thread(target=lambda: found.append(NodeCounts(sys.modules["torch"])))
    prober.start()
    prober.join()
    return found[0]


class _Sweep:
    def __init__(self, torch: Any, census: Census) -> None:
        self._torch = torch
        self._census = census
        self._left: Counter[str] = Counter()
        self._cycles = self._nodes = 0
        self._storages: dict[int, int] = {}  # bytes, by weak reference

    def run(self) -> None:
        count = self._census.gather()
        garbage = count.garbage
        unsure = count.unreachable_from(count.held_from_python) - garbage
        self._left[_NATIVE_OWNER] += len(cyclic_components(count.graph, unsure))
        cycles = cyclic_components(count.graph, garbage)
        if cycles and len(sys._current_frames()) > 1:
            # Garbage cannot change, so it counts the same every time. Another thread's objects would not.
            count = self._census.recount(self._census.recount(garbage).garbage)
            found, garbage = len(cycles), count.garbage
            cycles = cyclic_components(count.graph, garbage)
            self._left[_CHANGING] += max(found - len(cycles), 0)
        self._cut(count, cycles, garbage)

    def finish(self) -> Collection:
        """Let go of the garbage, and see how much memory goes with it."""
        self._census.objects.clear()
        del self._census
        if self._cycles:
            gc.collect(1)  # what the cuts made is young; the rest dies by its counts
        storage = self._torch.UntypedStorage
        freed = sum(nbytes for weak, nbytes in self._storages.items() if storage._expired(weak))
        for weak in self._storages:
            storage._free_weak_ref(weak)
        return Collection(freed + self._nodes * NODE_BYTES, self._cycles, dict(+self._left))

    def _cut(self, count: Count, cycles: list[list[int]], garbage: set[int]) -> None:
        objects = self._census.objects
        finalized = reachable(count.graph, {key for key in garbage if _has_finalizer(objects[key])}, garbage)
        doomed: list[int] = []
        for cycle in cycles:
            if cycle[0] in finalized:
                self._left[_FINALIZER] += 1
            elif not self._comes_apart(count, cycle):
                self._left[_UNCUTTABLE] += 1
            else:
                doomed += cycle
                self._cycles += 1
        for key in reachable(count.graph, set(doomed), garbage):
            self._weigh(objects[key])
        for key in doomed:
            if self._census.sort(objects[key]) is not Sort.NODE and not _belongs_to_pin(count, objects, key):
                with contextlib.suppress(RuntimeError):
                    cuts.cut(objects[key], self._torch)

    def _comes_apart(self, count: Count, cycle: list[int]) -> bool:
        objects = self._census.objects
        remaining = {}
        for key in cycle:
            survives = cuts.survives_cut(objects[key], lambda obj: self._census.sort(obj) is Sort.NODE, self._torch)
            remaining[key] = [target for target in count.graph[key] if survives(objects[target])]
        return not cyclic_components(remaining, set(cycle))

    def _weigh(self, obj: object) -> None:
        sort = self._census.sort(obj)
        self._nodes += sort is Sort.NODE
        if sort is Sort.TENSOR:
            with contextlib.suppress(RuntimeError):  # it has no storage
                storage = self._torch._C.TensorBase.untyped_storage(obj)
                if storage._cdata not in self._storages and storage.device.type != "meta":
                    self._storages[storage._weak_ref()] = storage.nbytes()


def _has_finalizer(obj: object) -> bool:
    return type(obj) is not Pin and any("__del__" in passive.class_namespace(base) for base in passive.bases(type(obj)))


def _belongs_to_pin(count: Count, objects: dict[int, object], key: int) -> bool:
    """Pins must stay whole, or a deep graph would be freed by recursion."""
    obj = objects[key]
    return type(obj) is Pin or any(type(objects[target]) is Pin for target in count.graph[key])
