"""Finds garbage by counting: an object is alive if it has more references than the objects around it explain."""

import gc
import sys
from collections import Counter
from collections.abc import Iterable
from types import CodeType, ModuleType
from typing import NamedTuple

from unleak.frameworks.pytorch.ownership import Owned, Ownership, Sort
from unleak.frameworks.pytorch.pins import pin_deep_graphs
from unleak.heap.orphans import Graph, reachable
from unleak.heap.roots import module_namespaces

_FAR_REACHING = (type, ModuleType, CodeType)


class Count(NamedTuple):
    graph: Graph
    held_from_python: set[int]
    held_from_native: set[int]

    def unreachable_from(self, roots: set[int]) -> set[int]:
        everything = set(self.graph)
        return everything - reachable(self.graph, roots, everything)

    @property
    def garbage(self) -> set[int]:
        return self.unreachable_from(self.held_from_python | self.held_from_native)


class Census:
    """Everything that the tensors and contexts lead to. It holds exactly one reference to each, in `objects`."""

    def __init__(self, ownership: Ownership) -> None:
        self.objects: dict[int, object] = {}
        self._ownership = ownership
        self._pinned: set[int] = set()
        self._boundary = set(map(id, module_namespaces())) | {id(sys.modules)}

    def gather(self) -> Count:
        """Looking at a node creates its wrapper, so everything is gathered before anything is counted."""
        try:
            references = self._explore(self._seeds())
        finally:
            self._pinned = pin_deep_graphs([obj for obj in self.objects.values() if self.sort(obj) is Sort.NODE])
        for pinned in self._pinned:
            references |= self._explore_pin(pinned)
        return self._tally(references)

    def recount(self, members: Iterable[int]) -> Count:
        """A fresh count of some objects, as if nothing else were known."""
        return self._tally({member: _ids(self._references(self.objects[member])) for member in members})

    def sort(self, obj: object) -> Sort:
        return self._ownership.sort(type(obj))

    def _seeds(self) -> list[object]:
        everything = gc.get_objects()
        classes = list(map(type, everything))
        distinct = dict(zip(map(id, classes), classes, strict=True))
        wanted = {key for key, cls in distinct.items() if self._ownership.sort(cls) in (Sort.TENSOR, Sort.NODE)}
        seeds = [obj for obj, key in zip(everything, map(id, classes), strict=True) if key in wanted]
        everything.clear()  # it has this very frame, if a profiler or another thread has looked at the stack
        return seeds

    def _explore(self, seeds: list[object]) -> dict[int, "_Ids"]:
        references = {}
        pending = [seed for seed in seeds if self._admit(seed)]
        while pending:
            owned = self._references(obj := pending.pop())
            references[id(obj)] = _ids(owned)
            pending += filter(self._admit, owned.python + owned.native)
        return references

    def _explore_pin(self, pinned: int) -> dict[int, "_Ids"]:
        owned = self._references(self.objects[pinned])
        return self._explore(owned.python) | {pinned: _ids(owned)}

    def _references(self, obj: object) -> Owned:
        owned = self._ownership.references(obj)
        if id(obj) in self._pinned:
            owned.python.append(obj.metadata)  # type: ignore[attr-defined]
        return owned

    def _admit(self, obj: object) -> bool:
        if obj is None or id(obj) in self.objects or id(obj) in self._boundary or issubclass(type(obj), _FAR_REACHING):
            return False
        if not gc.is_tracked(obj) and self.sort(obj) is Sort.PYTHON:
            return False
        self.objects[id(obj)] = obj
        return True

    def _tally(self, references: dict[int, "_Ids"]) -> Count:
        objects, ownership = self.objects, self._ownership
        nodes = {ownership.address(objects[key]): key for key in references if self.sort(objects[key]) is Sort.NODE}
        nodes.pop(0, None)
        python: Counter[int] = Counter()
        native: Counter[int] = Counter()
        graph: Graph = {}
        for key, ids in references.items():
            in_cpp = ids.native + [nodes[address] for address in ids.addresses if address in nodes]
            python.update(ids.python)
            native.update(in_cpp)
            graph[key] = [target for target in ids.python + in_cpp if target in references]

        probe = {0: object()}
        ours = sys.getrefcount(probe[0])
        count = Count(graph, set(), set())
        for key in references:
            in_cpp_count = ownership.native_count(objects[key])
            unexplained = sys.getrefcount(objects[key]) - ours - (in_cpp_count > 0) - python[key]
            if unexplained:  # too few would mean a miscount, which is no proof of anything either
                count.held_from_python.add(key)
            if in_cpp_count != native[key]:
                count.held_from_native.add(key)
        return count


class _Ids(NamedTuple):
    python: list[int]
    native: list[int]
    addresses: list[int]


def _ids(owned: Owned) -> _Ids:
    return _Ids(list(map(id, owned.python)), list(map(id, owned.native)), owned.addresses)
