"""Finds the other variables and containers that keep the same memory alive as the one that a finding names."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from unleak.heap.graph import Search
from unleak.heap.queries import paths_avoiding
from unleak.heap.roots import Root
from unleak.heap.shape import Role
from unleak.heap.sites import Reference
from unleak.heap.walk import Heap
from unleak.snapshot.chains import payload

FEWEST_ITEMS = 3  # of one kind, that make an object a collection of them


class OtherHolders:
    """Iterates over the route to each further holder of `kept`, as if `first` and the earlier holders were gone.

    A holder that reaches under `least` bytes is left out.
    """

    def __init__(self, heap: Heap, kept: list[object], first: list[object], least: float) -> None:
        self._heap = heap
        self._kept = kept
        self._weights = {id(obj): payload(heap, obj) or heap.shape(obj).size(obj) for obj in kept}
        self._gone = list(first)
        self._least = least
        self._items: dict[int, set[int]] = {}

    def __iter__(self) -> Iterator[tuple[list[Reference], Search[object]]]:
        """Each route comes with the paths on which it was found. Memory counts for one holder per round."""
        while True:
            paths = paths_avoiding(self._heap, self._kept, self._gone)
            shares = self._shares(paths)
            holders = [obj for obj in paths if id(obj) in shares and shares[id(obj)] >= self._least]
            if not holders:
                return
            self._gone += holders
            yield from ((self._heap.along(paths.path(holder)), paths) for holder in holders)

    def is_kept(self, obj: object) -> bool:
        return id(obj) in self._weights

    def _shares(self, paths: Search[object]) -> Counter[int]:
        """The bytes below each holder, by its id.

        On a path, the holder is the first object that has many items or a graph. If none has, it is the variable.
        """
        variables: dict[int, int] = {}
        holders: dict[int, int] = {}
        shares: Counter[int] = Counter()
        for obj in paths:  # each comes after its parent
            key, parent = id(obj), paths.parent(obj)
            if parent is None:
                continue
            if type(parent) is Root:
                variables[key] = key
            elif id(parent) in holders:
                holders[key] = holders[id(parent)]
            elif self._heap.shape(obj).role is Role.NODE or key in self._items_of(parent):
                holders[key] = id(parent)
            else:
                variables[key] = variables[id(parent)]
            shares[holders.get(key) or variables[key]] += self._weights.get(key, 0)
        return shares

    def _items_of(self, obj: object) -> set[int]:
        """The ids of the targets of which `obj` has many, with the same class and under the same label."""
        if id(obj) not in self._items:
            alike: dict[tuple[str, int], set[int]] = defaultdict(set)
            for label, target in self._heap.edges(obj):
                alike[label, id(type(target))].add(id(target))
            self._items[id(obj)] = {key for keys in alike.values() if len(keys) >= FEWEST_ITEMS for key in keys}
        return self._items[id(obj)]
