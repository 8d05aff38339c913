"""Picks one concrete chain of objects as the example of a reference path that grows."""

from dataclasses import dataclass

from unleak.heap.roots import Root
from unleak.heap.shape import ITEM, STORAGE, Role
from unleak.heap.sites import Reference, Site
from unleak.heap.walk import Heap
from unleak.protocol import Growth
from unleak.snapshot.chains import heaviest_route, payload
from unleak.thresholds import diagnosis as thresholds
from unleak.thresholds.series import ENOUGH_RISES

_CANDIDATES = 4
_MOST_SIBLINGS = 32


@dataclass(frozen=True)
class Sample:
    """`route` leads from a root to the holder, and `kept` on from there into one of the things that it gained."""

    heap: Heap
    route: list[Reference]
    kept: list[Reference]

    @property
    def references(self) -> list[Reference]:
        return self.route + self.kept

    @property
    def root(self) -> Root:
        root = self.references[0].source
        assert isinstance(root, Root)
        return root

    def first(self, role: Role, refs: list[Reference] | None = None) -> object:
        """The first object with this role in `refs`, or by default in what is kept."""
        targets = (ref.target for ref in (self.kept if refs is None else refs))
        return next((target for target in targets if self.heap.shape(target).role is role), None)

    def held_by(self, holder: object) -> "Sample":
        refs = self.references
        end = next(index for index, ref in enumerate(refs) if ref.target is holder) + 1
        return Sample(self.heap, refs[:end], refs[end:])


def of_site(heap: Heap, site: Site, growth: Growth) -> Sample:
    members = [heap.sites[key] for key in growth.members if key != site.key and key in heap.sites]
    if not members:
        holder = max(site.objects, key=lambda obj: (heap.shape(obj).length(obj), payload(heap, obj)))
        route = heap.route(holder)
        if route[-1].label == STORAGE:
            return Sample(heap, route[:-1], route[-1:])
        held = [Reference(holder, label, target) for label, target in heap.edges(holder) if label == ITEM]
        return Sample(heap, route, held[-1:])
    largest = max(members, key=lambda member: growth.gains[member.key].total if member.key in growth.gains else 0)
    if growth.is_orphan and site.parent is None and (inner := _items_of_one(heap, largest, growth)):
        site, largest = largest, inner
    holders = set(map(id, site.objects))
    items = [item for item in largest.objects if id(heap.holder(item)) in holders] or largest.objects[:1]
    newest_of_each = list({id(heap.holder(item)): item for item in items}.values())[:_CANDIDATES]
    samples = [through(heap, item) for item in [*reversed(items[-_CANDIDATES:]), *newest_of_each]]
    if all(sample.first(Role.NODE) is None for sample in samples):  # only some of the items may have a graph
        graphs = (below for below in largest.children.values() if below.role is Role.NODE and below.length > 1)
        samples += [through(heap, heap.holder(graph.objects[0])) for graph in graphs]
    return max(samples, key=lambda s: (payload(heap, s.kept[-1].target), s.first(Role.NODE) is not None))


def _items_of_one(heap: Heap, orphans: Site, growth: Growth) -> Site | None:
    """The items of the one orphan that has most of the growth, if there is such a one.

    Orphans are grouped by class alone, so a few unrelated tuples can make one that fills look like many that pile up.
    """
    for items in orphans.children.values():
        gain = growth.gains[items.key].total if items.key in growth.gains else 0
        is_growth = len(items.objects) > ENOUGH_RISES and gain >= thresholds.CONTAINER_SHARE * growth.trend.gain
        if is_growth and items.label == ITEM and len({id(heap.holder(item)) for item in items.objects}) == 1:
            return items
    return None


def through(heap: Heap, item: object) -> Sample:
    route = heap.route(item)
    return Sample(heap, route[:-1], route[-1:] + heaviest_route(heap, item))


def siblings(heap: Heap, holder: object) -> list[object]:
    """The other non-empty containers at the same reference path as `holder`. Nothing if there are many."""
    few = (site.objects for site in heap.sites.values() if len(site.objects) <= _MOST_SIBLINGS)
    alike = next((objects for objects in few if any(obj is holder for obj in objects)), [])
    return [obj for obj in alike if obj is not holder and heap.shape(obj).length(obj)]


def pins_base(heap: Heap, array: object) -> bool:
    """Whether the array is a small view of a large one."""
    parts = [part for _, part in heap.edges(array) if heap.shape(part).role is not Role.NODE]
    held = max((payload(heap, part) for part in parts), default=0)
    return held > thresholds.VIEW_FACTOR * heap.shape(array).shown(array) > 0


def in_library(heap: Heap, orphan: object, which: int = -1) -> Sample:
    """The example for an object that a library holds.

    Libraries are not compared across snapshots, so the holder is a guess: the last container with a few items on the
    way, or with `which=0` the first.
    """
    sample = through(heap, orphan)
    containers = [ref.target for ref in sample.route if heap.shape(ref.target).length(ref.target) >= 3]
    if not containers:
        return sample if sample.route else sample.held_by(orphan)
    holder = containers[which]
    if heap.holder(orphan) is holder:  # the journal knows only the latest, and orphans have no order
        alike = (item for label, item in reversed(heap.edges(holder)) if label == ITEM and type(item) is type(orphan))
        sample = through(heap, next((item for item in alike if heap.holder(item) is holder), orphan))
    return sample.held_by(holder)
