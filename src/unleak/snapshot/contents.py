"""One snapshot of the heap, and its summary of bytes by reference path, which the judge compares across steps."""

import functools
import gc
import heapq
import itertools
import sys
from collections import Counter
from collections.abc import Iterable
from types import GeneratorType

from unleak.device_memory import Portion, rows
from unleak.frameworks import AUTHORS, Readers, pooled_bytes
from unleak.heap import passive
from unleak.heap.libraries import LibraryIndex
from unleak.heap.missed import missed_root
from unleak.heap.orphans import Orphans
from unleak.heap.roots import Root, library_namespaces, library_root
from unleak.heap.shape import HOST
from unleak.heap.sites import Skipped
from unleak.heap.skips import SkipCounts, Skips
from unleak.heap.walk import Heap
from unleak.host_memory import ALLOCATED, HostUse, split
from unleak.process import pages
from unleak.protocol import Moment, Summary, Totals
from unleak.snapshot.backward import witnesses
from unleak.thresholds import growth as thresholds

_MOST_SITES = 20_000
_MOST_ORPHANS = 20_000
_PROBES = 8
_QUEUE_MODULES = ("queue", "_queue")


class Snapshot:
    """The program's heap: what its roots reach, and the young objects that they do not."""

    def __init__(
        self, readers: Readers, young: list[object], roots: Iterable[list[Root]], skips: Skips | None = None
    ) -> None:
        self._readers = readers
        self.heap = readers.new_heap()
        self.heap.skips = skips or Skips({})
        readers.meet(young)
        self.heap.meet(young)
        self._roots = [*roots, readers.roots()]
        self._young = young
        self.heap.walk(self._roots)
        self.skips: SkipCounts = self.heap.skips.counts
        self.heap.skips = Skips({})  # orphans come and go, so none of their containers is static
        self._programs_own = len(self.heap.ids())
        orphans = [obj for obj in young if obj not in self.heap]
        self.orphans = Orphans(self.heap, self._without_libraries_own(self._without_skipped(orphans)))
        self.heap.walk([root] for root in self.orphans.roots())

    @functools.cached_property
    def libraries(self) -> LibraryIndex:
        walked = {*itertools.islice(self.heap.ids(), self._programs_own), id(sys.modules)}
        return LibraryIndex(library_namespaces(AUTHORS), walked)

    @functools.cached_property
    def in_full(self) -> Heap:
        """All that the program's roots reach, with nothing skipped."""
        heap = self._readers.new_heap()
        heap.meet(self._young)
        heap.walk(self._roots)
        return heap

    @functools.cached_property
    def _young_ids(self) -> set[int]:
        return set(map(id, self._young))

    def is_young(self, obj: object) -> bool:
        return id(obj) in self._young_ids

    def has_young_items(self) -> bool:
        """Whether the young objects are largely items that the walk has passed over."""
        return bool(self._with_young_items())

    def _with_young_items(self) -> list[Skipped]:
        return [skipped for skipped in self.heap.skipped.values() if any(map(self.is_young, self._last_items(skipped)))]

    def _last_items(self, skipped: Skipped) -> list[object]:
        edges = self.heap.shape(skipped.container).edges_after(skipped.container, max(skipped.items - _PROBES, 0))
        return [item for _, item in itertools.islice(edges, min(_PROBES, skipped.items))]

    def _without_skipped(self, orphans: list[object]) -> list[object]:
        """Leaves out the skipped items of large containers, which would take many seconds to sort.

        They look young if their container is rebuilt at each step, or a collection has moved them. What they gain
        still shows in allocated memory.
        """
        if len(orphans) < _MOST_ORPHANS or not (holders := self._with_young_items()):
            return orphans
        left, level = set(map(id, orphans)), [skipped.container for skipped in holders]
        while level:
            level = [obj for obj in gc.get_referents(*level) if id(obj) in left]
            left.difference_update(map(id, level))
        return [obj for obj in orphans if id(obj) in left]

    def _without_libraries_own(self, orphans: list[object]) -> list[object]:
        """Leaves out the libraries' own objects, which would take many seconds to sort.

        A full collection can make most of them look young. Arrays stay in, since those may be the program's.
        """
        if len(orphans) < _MOST_ORPHANS:
            return orphans
        reached = self.libraries.ids
        classes = {id(cls): cls for cls in map(type, orphans)}
        known = {key for key, cls in classes.items() if self._readers.shape(cls)}
        return [obj for obj in orphans if id(obj) not in reached or id(type(obj)) in known]

    def from_library(self, obj: object) -> Heap | None:
        """A walk from the library that holds `obj`, or else from the object in C's hands that does, if there is one."""
        namespace = self.libraries.namespace_holding(obj)
        root = missed_root(self.heap, obj, self._young_ids) if namespace is None else library_root(namespace)
        if root is None:
            return None
        for enter_libraries in (False, True):
            heap = self._readers.new_heap()
            heap.enter_libraries = enter_libraries
            heap.walk([[root]])
            if obj in heap:
                return heap
        return None

    def summary(self, moment: Moment, use: HostUse, is_exact: bool) -> Summary:
        """`is_exact` says that `use` has all memory in use, and that no earlier walk has added to it."""
        sites = site_totals(self.heap)
        roots = [site for site in sites.values() if site.parent is None]
        on_host = sum(site.on_host for site in roots)
        large = [pair for pair in sites.items() if pair[1].total >= thresholds.SMALLEST_SITE]
        # A parent is never smaller than its child, and comes first among equals, so no kept site loses its parent.
        largest = heapq.nlargest(_MOST_SITES, large, key=lambda pair: pair[1].total)
        unexplained, account = split(use, moment.cached_pinned, on_host, self.heap.buffers.on(HOST), pages.absent)
        unexplained |= rows(moment.on_devices, sum((Counter(site.buffers) for site in roots), Counter[str]()))
        uncounted, small_objects = None, use.small_objects.in_use if is_exact and use.small_objects else None
        if small_objects is not None:
            metered = sum(each.parts()[Portion.IN_USE] for each in moment.on_devices.values())
            on_devices = sum(site.total for site in roots) - on_host
            uncounted = unexplained[ALLOCATED] + small_objects + pooled_bytes() + metered - on_devices
            if self.skips:  # or the small objects that skipped items gain would show nowhere
                unexplained[ALLOCATED] += small_objects
        limits = frozenset(self._readers.limits)
        left_out = 0 if self.skips else small_objects or 0
        return Summary(moment, dict(largest), unexplained, limits, True, self.skips, uncounted, left_out, account)


def site_totals(heap: Heap) -> dict[int, Totals]:
    """Every site with its retained bytes, parents first."""
    below: Counter[int] = Counter()
    buffers_below: dict[int, Counter[str]] = {}
    totals = []
    tops = (site.root.innermost for site in heap.sites.values() if site.parent is None)
    has_threads = len(set(filter(None, tops))) > 1  # a loader with worker processes has threads too
    for site in reversed(heap.sites.values()):
        own_buffers = {device: round(nbytes * site.scale) for device, nbytes in site.buffers.items()}
        own = round(site.overhead * site.scale * site.item_scale) + sum(own_buffers.values())
        buffers = buffers_below.pop(site.key, None) or Counter()
        buffers.update(own_buffers)
        parent = site.parent and site.parent.key
        total = own + below[site.key]
        if parent is not None:
            below[parent] += total
            if buffers:
                buffers_below.setdefault(parent, Counter()).update(buffers)
        counts = [round(count * site.scale) for count in (len(site.objects), site.length, site.shown)]
        sizes = (counts[0], counts[1], counts[2], own, total, dict(buffers))
        flags = (parent is None and site.root.is_library_call, has_threads and any(map(_is_feed, site.objects[:1])))
        totals.append((site.key, Totals(parent, site.label, site.role, *sizes, witnesses(heap, site), *flags)))
    return dict(reversed(totals))


def _is_feed(obj: object) -> bool:
    """A generator is left out: its variables are a function's, and may hold anything."""
    return type(obj) is not GeneratorType and any(
        "__next__" in passive.class_namespace(base) or passive.module_name(base) in _QUEUE_MODULES
        for base in passive.bases(type(obj))
    )
