"""One look at the heap, and the summary of it that is compared with the others."""

import functools
import heapq
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from unleak.findings import Location
from unleak.frameworks import AUTHORS, Readers
from unleak.heap.libraries import LibraryIndex
from unleak.heap.orphans import Orphans
from unleak.heap.roots import Root, library_namespaces, library_root
from unleak.heap.shape import HOST, Role
from unleak.heap.walk import Heap

_SMALLEST_SITE = 100
_MOST_SITES = 20_000
_MOST_STRAYS = 20_000


@dataclass(frozen=True)
class LoopState:
    location: Location
    parent: int | None
    iterations: int  # estimated for the time between two windows
    steps_per_pass: int


@dataclass(frozen=True)
class Moment:
    """When a snapshot was taken. A nest is an outermost loop together with the loops inside it."""

    nest: int
    pacer: int  # the loop that had just finished an iteration
    loops: dict[int, LoopState]
    window: int  # step counts are exact between two moments of one window
    closing: bool = False  # the pacer has just ended
    work: int = 0  # 2 if the nest records graphs, 1 if it only calls models
    seconds: float = 0.0
    runs_backward: bool = True
    in_worker_thread: bool = False
    free_memory: dict[str, int] = field(default_factory=dict)  # on each device
    is_well_traced: bool = True  # the window has seen enough whole steps to tell how one leads to the next
    collections: int = 0  # by --collect, so far


class Totals(NamedTuple):
    """One site. `own` and `shown` are its objects' alone; `total` and `buffers` include every site below it."""

    parent: int | None
    label: str
    role: Role
    objects: int
    length: int
    shown: int
    own: int
    total: int
    buffers: dict[str, int]


@dataclass(frozen=True)
class Summary:
    moment: Moment
    sites: dict[int, Totals]
    unexplained: dict[str, int] = field(default_factory=dict)  # what each meter shows beyond the sites
    limits: frozenset[str] = frozenset()
    is_walked: bool = True  # or else it has only the meters


class Snapshot:
    """The program's heap: what its roots reach, and the young objects that they do not."""

    def __init__(self, readers: Readers, young: list[object], roots: Iterable[list[Root]]) -> None:
        self._readers = readers
        self.heap = readers.new_heap()
        readers.meet(young)
        self.heap.meet(young)
        self._roots = [*roots, readers.roots()]
        self._young = young
        self.heap.walk(self._roots)
        self._programs_own = self.heap.mark()
        self.orphans = Orphans(self.heap, self._without_libraries_own(young))
        self.heap.walk([root] for root in self.orphans.roots())

    @functools.cached_property
    def libraries(self) -> LibraryIndex:
        walked = self.heap.ids_until(self._programs_own) | {id(sys.modules)}
        return LibraryIndex(library_namespaces(AUTHORS), walked)

    def _without_libraries_own(self, young: list[object]) -> list[object]:
        """A full collection can shuffle most of the libraries' old objects in among the young ones.

        Sorting those would take many seconds. What a library holds of the program's still shows, by its arrays.
        """
        strays = [obj for obj in young if obj not in self.heap]
        if len(strays) < _MOST_STRAYS:
            return strays
        reached = self.libraries.ids
        classes = {id(cls): cls for cls in map(type, strays)}
        known = {key for key, cls in classes.items() if self._readers.shape(cls)}
        return [obj for obj in strays if id(obj) not in reached or id(type(obj)) in known]

    def without(self, objects: list[object]) -> Heap:
        """What the program's roots would reach if these held nothing."""
        heap = self._readers.new_heap()
        heap.meet(self._young)
        heap.leave_out(objects)
        heap.walk(self._roots)
        return heap

    def from_library(self, obj: object) -> Heap | None:
        """A walk from the library that holds `obj`, if one does."""
        namespace = self.libraries.namespace_holding(obj)
        if namespace is None:
            return None
        for enter_libraries in (False, True):
            heap = self._readers.new_heap()
            heap.enter_libraries = enter_libraries
            heap.walk([[library_root(namespace)]])
            if obj in heap:
                return heap
        return None

    def summary(self, moment: Moment, meters: dict[str, int]) -> Summary:
        sites = site_totals(self.heap)
        roots = [site for site in sites.values() if site.parent is None]
        on_host = sum(site.total - sum(n for device, n in site.buffers.items() if device != HOST) for site in roots)
        large = [pair for pair in sites.items() if pair[1].total >= _SMALLEST_SITE]
        # A parent is never smaller than its child, and comes first among equals, so no kept site loses its parent.
        largest = heapq.nlargest(_MOST_SITES, large, key=lambda pair: pair[1].total)
        unexplained = {name: reading - on_host for name, reading in meters.items()}
        return Summary(moment, dict(largest), unexplained, frozenset(self._readers.limits))


def site_totals(heap: Heap) -> dict[int, Totals]:
    """Every site with its retained bytes, parents first."""
    below: Counter[int] = Counter()
    buffers_below: dict[int, Counter[str]] = {}
    totals = []
    for site in reversed(heap.sites.values()):
        own = site.overhead + sum(site.buffers.values())
        buffers = buffers_below.pop(site.key, None) or Counter()
        buffers.update(site.buffers)
        parent = site.parent and site.parent.key
        total = own + below[site.key]
        if parent is not None:
            below[parent] += total
            if buffers:
                buffers_below.setdefault(parent, Counter()).update(buffers)
        counts = (len(site.objects), site.length, site.shown)
        totals.append((site.key, Totals(parent, site.label, site.role, *counts, own, total, dict(buffers))))
    return dict(reversed(totals))
