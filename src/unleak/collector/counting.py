"""Finds garbage by counting: an object is alive if it has more references than the objects around it explain."""

import gc
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from unleak.frameworks.ownership import Owned, Ownership
from unleak.heap import tracked
from unleak.heap.graph import Graph, reachable
from unleak.heap.other_threads import is_alone
from unleak.heap.roots import module_namespaces
from unleak.heap.shape import Role

_FAR_REACHING = (type, ModuleType, CodeType)
_CONTAINERS: tuple[Any, ...] = (dict, list, tuple, set, frozenset, deque)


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


class Tally:
    """Counts the references among the objects that some starting objects lead to.

    It holds exactly one reference to each, in `objects`. A reference from an object that it has not visited keeps its
    target alive, so leaving objects out can only hide garbage. Containers longer than `longest` are left out.
    """

    def __init__(self, ownership: Ownership, longest: int | None = None) -> None:
        self.objects: dict[int, object] = {}
        self._ownership = ownership
        self._longest = longest
        self._boundary = set(map(id, module_namespaces())) | {id(sys.modules)}

    def gather(self, starts: Callable[[], list[object]]) -> Count:
        """Looking at a node creates its wrapper, so everything is gathered before anything is counted."""
        references = self._protected(lambda: self._explore(starts()))
        count = self._tally(references)
        if postponed := self._ownership.read_in_full(count.unreachable_from(count.held_from_python)):
            count = self._tally(references | self._protected(lambda: self._explore_again(postponed)))
        return count

    def confirm(self, count: Count) -> Count:
        """Count the garbage twice more if other threads run. Real garbage cannot change, and their objects can."""
        return count if is_alone() else self._recount(self._recount(count.garbage).garbage)

    def _recount(self, members: Iterable[int]) -> Count:
        """A fresh count of some objects, as if nothing else were known."""
        return self._tally({member: _ids(self._ownership.references(self.objects[member])) for member in members})

    def role(self, obj: object) -> Role | None:
        return self._ownership.role(type(obj))

    def arrays_and_nodes(self) -> list[object]:
        wanted = {id(cls) for cls in tracked.classes() if self._ownership.role(cls) in (Role.ARRAY, Role.NODE)}
        return tracked.of_classes(wanted.__contains__)

    def _protected(self, explore: Callable[[], "_References"]) -> "_References":
        try:
            references = explore()
        finally:
            protected = self._ownership.protect([obj for obj in self.objects.values() if self.role(obj) is Role.NODE])
        return references | self._explore_again(protected)

    def _explore_again(self, keys: set[int]) -> "_References":
        references: _References = {}
        for key in keys:
            owned = self._ownership.references(self.objects[key])
            references |= self._explore(owned.python + owned.native) | {key: _ids(owned)}
        return references

    def _explore(self, seeds: list[object]) -> "_References":
        references = {}
        pending = [seed for seed in seeds if self._admit(seed)]
        while pending:
            owned = self._ownership.references(obj := pending.pop())
            references[id(obj)] = _ids(owned)
            pending += filter(self._admit, owned.python + owned.native)
        return references

    def _admit(self, obj: object) -> bool:
        if obj is None or id(obj) in self.objects or id(obj) in self._boundary or issubclass(type(obj), _FAR_REACHING):
            return False
        if not gc.is_tracked(obj) and self.role(obj) is None:
            return False
        if self._longest is not None and _length(obj) > self._longest:
            return False
        self.objects[id(obj)] = obj
        return True

    def _tally(self, references: "_References") -> Count:
        objects, ownership = self.objects, self._ownership
        nodes = {ownership.address(objects[key]): key for key in references if self.role(objects[key]) is Role.NODE}
        nodes.pop(0, None)
        python: Counter[int] = Counter()
        native: Counter[int] = Counter()
        graph: Graph = {}
        for key, ids in references.items():
            natively = ids.native + [nodes[address] for address in ids.addresses if address in nodes]
            python.update(ids.python)
            native.update(natively)
            graph[key] = [target for target in ids.python + natively if target in references]

        probe = {0: object()}
        ours = sys.getrefcount(probe[0])
        count = Count(graph, set(), set())
        for key in references:
            native_count = ownership.native_count(objects[key])
            unexplained = sys.getrefcount(objects[key]) - ours - (native_count > 0) - python[key]
            if unexplained:  # too few would mean a miscount, which is no proof of anything either
                count.held_from_python.add(key)
            if native_count != native[key]:
                count.held_from_native.add(key)
        return count


class _Ids(NamedTuple):
    python: list[int]
    native: list[int]
    addresses: list[int]


_References = dict[int, _Ids]  # by the id of the object that owns them


def _length(obj: object) -> int:
    """The length of a built-in container, without calling a subclass's `__len__`. It is 0 for any other object."""
    for base in _CONTAINERS:
        if issubclass(type(obj), base):
            return int(base.__len__(obj))
    return 0


def _ids(owned: Owned) -> _Ids:
    return _Ids(list(map(id, owned.python)), list(map(id, owned.native)), owned.addresses)
