"""Frees the unreachable cycles that pass through an autograd graph."""

import contextlib
import gc
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unleak import frameworks
from unleak.collector.counting import Count, Tally
from unleak.frameworks.ownership import Ownership
from unleak.frameworks.reader import Reader
from unleak.heap import cuts, interpreter, passive
from unleak.heap.graph import cyclic_components, reachable
from unleak.heap.shape import Role

_NATIVE_OWNER = "C++ code also holds the cycle, so it may still be in use"
_FINALIZER = "an object with a __del__ method refers to the cycle, and could fail if it were broken"
_UNCUTTABLE = "none of the references in the cycle can be changed from Python"
_CHANGING = "another thread changed the cycle while its references were being counted"

# `find_unreachable` takes a container for a data set, and skips it, if it has this many items besides its nodes.
_DATA_SET_ITEMS = 1000

_lock = threading.Lock()


@dataclass(frozen=True)
class Collection:
    """What `collect` did.

    `bytes` are those of tensors' storages, on all devices, and of graph nodes. `left` maps each reason why cycles
    were not freed to their number, which is 0 if the reason kept `collect` from searching at all.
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
    if interpreter.UNSUPPORTED:
        return Collection(left={"this is a free-threaded build of Python, in which references cannot be counted": 0})
    if refusal := frameworks.refusal():
        return Collection(left={refusal.removesuffix("."): 0})
    if not _lock.acquire(blocking=False):
        return Collection(left={"another collection is running": 0})
    try:
        return next(filter(None, map(_collect, frameworks.loaded())), Collection())
    finally:
        _lock.release()


class Unreachable(NamedTuple):
    """What `find_unreachable` found, and how many objects of each kind it visited."""

    nodes: tuple[weakref.ref[Any], ...] = ()  # not ids: a node may be freed, and a new one may get its address
    garbage_objects: int = 0
    live_objects: int = 0


def find_unreachable(nodes: Sequence[weakref.ref[Any]]) -> Unreachable:
    """Which of these graph nodes only garbage refers to. It visits just what they lead to, and frees nothing."""
    if not nodes or interpreter.UNSUPPORTED or frameworks.refusal() or not _lock.acquire(blocking=False):
        return Unreachable()
    try:
        return next(filter(None, (_find_unreachable(reader, nodes) for reader in frameworks.loaded())), Unreachable())
    finally:
        _lock.release()


def _find_unreachable(reader: Reader, nodes: Sequence[weakref.ref[Any]]) -> Unreachable | None:
    with reader.reading(), passive.collector_off():
        if (ownership := reader.ownership()) is None or ownership.obstacle:
            return None
        tally = Tally(ownership, longest=_DATA_SET_ITEMS + len(nodes))
        garbage = tally.confirm(tally.gather(lambda: [node() for node in nodes])).garbage
        found = tuple(node for node in nodes if id(node()) in garbage)
        return Unreachable(found, len(garbage), len(tally.objects) - len(garbage))


def _collect(reader: Reader) -> Collection | None:
    """None if the framework has no hidden cycles that can be freed."""
    with reader.reading(), passive.collector_off():
        if (ownership := reader.ownership()) is None:
            return None
        if ownership.obstacle:
            return Collection(left={ownership.obstacle: 0})
        cutter = _CycleCutter(reader, ownership)
        del ownership  # it may hold graphs that other threads are using
        freed = cutter.run()
    cycles, left = cutter.cycles, dict(+cutter.left)
    cutter.tally.objects.clear()
    del cutter
    if cycles:
        gc.collect(1)  # what the cuts made is young; the rest dies by its counts
    return Collection(freed(), cycles, left)


class _CycleCutter:
    def __init__(self, reader: Reader, ownership: Ownership) -> None:
        self.tally = Tally(ownership)
        self.left: Counter[str] = Counter()
        self.cycles = 0
        self._reader = reader
        self._ownership = ownership

    def run(self) -> Callable[[], int]:
        """Break the cycles. Call the result for the bytes freed, after dropping the tally's references."""
        count = self.tally.gather(self.tally.arrays_and_nodes)
        garbage = count.garbage
        unsure = count.unreachable_from(count.held_from_python) - garbage
        self.left[_NATIVE_OWNER] += len(cyclic_components(count.graph, unsure))
        cycles = cyclic_components(count.graph, garbage)
        if cycles and (confirmed := self.tally.confirm(count)) is not count:
            found, count, garbage = len(cycles), confirmed, confirmed.garbage
            cycles = cyclic_components(count.graph, garbage)
            self.left[_CHANGING] += max(found - len(cycles), 0)
        return self._cut(count, cycles, garbage)

    def _cut(self, count: Count, cycles: list[list[int]], garbage: set[int]) -> Callable[[], int]:
        objects, is_protection = self.tally.objects, self._ownership.is_protection
        finalizers = {key for key in garbage if _has_finalizer(objects[key]) and not is_protection(objects[key])}
        finalized = reachable(count.graph, finalizers, garbage)
        members: list[int] = []
        for cycle in cycles:
            if cycle[0] in finalized:
                self.left[_FINALIZER] += 1
            elif not self._comes_apart(count, cycle):
                self.left[_UNCUTTABLE] += 1
            else:
                members += cycle
                self.cycles += 1
        freed = self._ownership.watch(objects[key] for key in reachable(count.graph, set(members), garbage))
        for key in members:
            protects = any(is_protection(objects[other]) for other in (key, *count.graph[key]))
            if self.tally.role(objects[key]) is not Role.NODE and not protects:
                with contextlib.suppress(RuntimeError):
                    self._reader.cut(objects[key])
                    cuts.cut(objects[key])
        return freed

    def _comes_apart(self, count: Count, cycle: list[int]) -> bool:
        objects = self.tally.objects
        remaining = {key: count.graph[key] for key in cycle}  # a node's attributes are in a dict, which is cut itself
        for key in cycle:
            if (role := self.tally.role(objects[key])) is not Role.NODE:
                survives = (self._ownership.survives_cut if role is Role.ARRAY else cuts.survives_cut)(objects[key])
                remaining[key] = [target for target in remaining[key] if survives(objects[target])]
        return not cyclic_components(remaining, set(cycle))


def _has_finalizer(obj: object) -> bool:
    return any("__del__" in passive.class_namespace(base) for base in passive.bases(type(obj)))
