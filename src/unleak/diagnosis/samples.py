"""Picks one concrete way through the heap to stand for a path that grows."""

from dataclasses import dataclass

from unleak.diagnosis.chains import heaviest_route, payload
from unleak.diagnosis.growth import Growth
from unleak.heap.roots import Root
from unleak.heap.shape import ITEM, Role
from unleak.heap.walk import Heap, Site, Step

_CANDIDATES = 4


@dataclass(frozen=True)
class Sample:
    """`route` leads from a root to the holder, and `kept` on from there into one of the things that it gained."""

    heap: Heap
    route: list[Step]
    kept: list[Step]

    @property
    def steps(self) -> list[Step]:
        return self.route + self.kept

    @property
    def root(self) -> Root:
        root = self.steps[0].source
        assert isinstance(root, Root)
        return root

    def first(self, role: Role, steps: list[Step] | None = None) -> object:
        """The first object with this role in `steps`, or by default in what is kept."""
        targets = (step.target for step in (self.kept if steps is None else steps))
        return next((target for target in targets if self.heap.shape(target).role is role), None)

    def held_by(self, holder: object) -> "Sample":
        steps = self.steps
        end = next(index for index, step in enumerate(steps) if step.target is holder) + 1
        return Sample(self.heap, steps[:end], steps[end:])


def of_site(heap: Heap, site: Site, growth: Growth) -> Sample:
    members = [heap.sites[key] for key in growth.members if key != site.key and key in heap.sites]
    if not members:
        holder = max(site.objects, key=lambda obj: (heap.shape(obj).length(obj), payload(heap, obj)))
        route = heap.route(holder)
        if route[-1].label == "storage":
            return Sample(heap, route[:-1], route[-1:])
        held = [Step(holder, label, target) for label, target in heap.edges(holder) if label == ITEM]
        return Sample(heap, route, held[-1:])
    largest = max(members, key=lambda member: growth.gains[member.key].total if member.key in growth.gains else 0)
    holders = set(map(id, site.objects))
    items = [item for item in largest.objects if id(heap.holder(item)) in holders] or largest.objects[:1]
    newest_of_each = list({id(heap.holder(item)): item for item in items}.values())[:_CANDIDATES]
    samples = [through(heap, item) for item in [*reversed(items[-_CANDIDATES:]), *newest_of_each]]
    return max(samples, key=lambda s: (payload(heap, s.kept[-1].target), s.first(Role.NODE) is not None))


def through(heap: Heap, item: object) -> Sample:
    route = heap.route(item)
    return Sample(heap, route[:-1], route[-1:] + heaviest_route(heap, item))


def in_library(heap: Heap, orphan: object) -> Sample:
    """A library's paths were not compared, so the holder is taken to be the last container with a few items."""
    sample = through(heap, orphan)
    containers = [step.target for step in sample.route if heap.shape(step.target).length(step.target) >= 3]
    return sample.held_by(containers[-1]) if containers else sample if sample.route else sample.held_by(orphan)
