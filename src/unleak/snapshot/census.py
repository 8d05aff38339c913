"""For `unleak peak`: every way in which a variable holds each block of an array's memory, at one moment."""

import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import NamedTuple

from unleak.frameworks import AUTHORS, Readers, training
from unleak.heap import interpreter, passive
from unleak.heap.authors import Author
from unleak.heap.roots import Anchor, Root
from unleak.heap.shape import STORAGE, Buffer, Edge, Role
from unleak.heap.sites import Reference
from unleak.heap.walk import Heap, is_followed
from unleak.peak_data import Address, Census, Hold, HoldKind, Part, Sighted, Variable
from unleak.snapshot.chains import Chains
from unleak.snapshot.main import roots
from unleak.thresholds import peak as thresholds

MAIN = 0  # among the ids of frames, it stands for the globals of the main module
Known = Mapping[int, Mapping[str, Variable]]  # by the id of the frame


class _Arrival(NamedTuple):
    reference: Reference
    before: "_Arrival | None"
    hold: Hold
    viewed: Address | None = None  # the block of which an array on the way shows a small part


def take(known: Known, subjects: Sequence[Root], user: object, copied: dict[int, FrameType]) -> Census:
    """In a copy. `user` is what backward was called on, or the optimizer that has stepped."""
    readers = Readers()
    with readers.reading(forked=True):
        taker = _CensusTaker(readers.new_heap())
        interpreter.retain(id(taker))  # a walked graph may be too deep to free
        starts = [start for tier in roots(copied, subjects) for root in tier for start in _starts(root, known)]
        return taker.census(starts, user)


def _starts(root: Root, known: Known) -> Iterator[_Arrival]:
    main = os.path.basename(str(passive.attributes(sys.modules["__main__"]).get("__file__")))
    is_main = root.anchor is Anchor.GLOBAL and root.name == main
    variables = known.get(MAIN if is_main else id(root.frame), {})
    for name, value in root.edges:
        yield _Arrival(Reference(root, name, value), None, Hold(variables.get(name) or Variable(name)))


class _CensusTaker:
    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._edges: dict[int, tuple[object, list[Edge]]] = {}  # it keeps the objects, so their ids stay valid
        self._sighted: dict[Address, Sighted] = {}
        self._views: set[int] = set()
        self._largest: dict[tuple[Variable, HoldKind, bool], tuple[int, Address, _Arrival]] = {}
        plain = training.PLAIN_ARRAYS
        self._is_plain = plain().shape if plain.is_loaded() else lambda _: None

    def census(self, starts: list[_Arrival], user: object) -> Census:
        """What a live variable reaches is walked once. Dead ones may share memory, so each has a walk of its own."""
        live = self._walk([start for start in starts if not start.hold.variable.dead_after], set())
        for start in starts:
            if start.hold.variable.dead_after:
                self._walk([start], live)
        chains = Chains(self._heap)
        links = {
            (address, arrival.hold): tuple(chains.from_root(_route(arrival), [])[0])
            for _, address, arrival in self._largest.values()
        }
        return Census(self._sighted, links, *self._used_by(user))

    def _walk(self, starts: list[_Arrival], live: set[tuple[int, bool]]) -> set[tuple[int, bool]]:
        """It returns what it has reached without passing a node, and the nodes."""
        seen: set[tuple[int, bool]] = set()
        nodes: deque[_Arrival] = deque()
        for start in starts:
            self._spread([start], nodes, seen, live)
        while nodes:
            arrival = nodes.popleft()
            node = arrival.reference.target
            if (key := (id(node), False)) not in seen and key not in live:
                seen.add(key)
                # Several nodes may save one array, and backward must pass them all before it is free.
                self._spread(self._from_node(arrival), nodes, set(), live, seen)
        return seen

    def _spread(
        self,
        starts: Iterable[_Arrival],
        nodes: deque[_Arrival],
        seen: set[tuple[int, bool]],
        *done: set[tuple[int, bool]],
    ) -> None:
        pending = deque(starts)
        while pending:
            arrival = pending.popleft()
            obj = arrival.reference.target
            key = id(obj), arrival.viewed is not None
            if key in seen or any(key in other for other in done) or not self._is_entered(obj):
                continue
            if (shape := self._heap.shape(obj)).role is Role.NODE:
                nodes.append(arrival)
                continue
            seen.add(key)
            if shape.role is Role.ARRAY:
                arrival = self._sight(arrival)
            else:
                self._give_roles(obj)
            for label, target in self._edges_of(obj):
                is_gradient = label == shape.gradient_label and arrival.hold.kind is HoldKind.DIRECT
                hold = arrival.hold._replace(kind=HoldKind.GRADIENT) if is_gradient else arrival.hold
                if label != STORAGE:
                    pending.append(_Arrival(Reference(obj, label, target), arrival, hold, arrival.viewed))

    def _from_node(self, arrival: _Arrival) -> Iterator[_Arrival]:
        node = arrival.reference.target
        shape = self._heap.shape(node)
        birth = shape.birth(node)
        for label, target in self._edges_of(node):
            kind, place = training.hold_kind(label), None
            if kind is HoldKind.ATTRIBUTE and label.startswith("."):
                place = training.stored_at(node, shape.spell(node, label, target)[1:])
                place = place if place and AUTHORS.of_code(place[0], {}) is Author.USER else None
            hold = Hold(arrival.hold.variable, kind, -1 if birth is None else birth, place)
            yield _Arrival(Reference(node, label, target), arrival, hold)

    def _sight(self, arrival: _Arrival) -> _Arrival:
        array = arrival.reference.target
        for buffer in self._buffers(array):
            address, shown = buffer[:2], self._heap.shape(array).shown(array)
            sighted = self._sighted.setdefault(address, Sighted(buffer.nbytes))
            if address != arrival.viewed:  # or else this is the view's base
                is_small = 0 < shown <= thresholds.LARGEST_VIEW_SHARE * buffer.nbytes
                arrival = arrival._replace(
                    hold=arrival.hold._replace(view=shown * is_small), viewed=address if is_small else None
                )
                sighted.in_views += arrival.hold.view * (id(array) not in self._views)
                self._views.add(id(array))
            sighted.holds.add(arrival.hold)
            if arrival.hold.kind is HoldKind.GRADIENT:
                sighted.part, sighted.version = sighted.part or Part.GRADIENTS, training.version(array)
            key = arrival.hold.variable, arrival.hold.kind, bool(arrival.hold.view)
            if key not in self._largest or self._largest[key][0] < buffer.nbytes:
                self._largest[key] = buffer.nbytes, address, arrival
        self._give_roles(array)
        return arrival

    def _give_roles(self, obj: object) -> None:
        for part, array in training.roles(obj):
            for buffer in self._buffers(array):
                self._sighted.setdefault(buffer[:2], Sighted(buffer.nbytes)).part = part

    def _buffers(self, array: object) -> list[Buffer]:
        """Its own, or those of its storages."""
        if self._heap.shape(array).role is not Role.ARRAY or self._is_plain(type(array)):
            return []
        owners = [array, *(target for label, target in self._edges_of(array) if label == STORAGE)]
        try:
            found = [self._heap.shape(owner).buffer(owner) for owner in owners]
        except RuntimeError:  # it has no data
            return []
        return [buffer for buffer in found if buffer and buffer.nbytes and buffer.address]

    def _is_entered(self, obj: object) -> bool:
        return is_followed(obj) and obj not in self._heap and not self._heap.is_boundary(obj)

    def _edges_of(self, obj: object) -> list[Edge]:
        if id(obj) not in self._edges:
            edges = self._heap.edges(obj)
            self._edges[id(obj)] = obj, []
            if len(edges) < thresholds.LARGE_CONTAINER or self._has_arrays(edges):
                self._edges[id(obj)] = obj, [edge for edge in edges if is_followed(edge[1])]
        return self._edges[id(obj)][1]

    def _has_arrays(self, edges: list[Edge]) -> bool:
        sample = [target for _, target in edges[:: len(edges) // thresholds.PROBED_ITEMS | 1]]
        return any(self._buffers(obj) for obj in self._reached(sample, thresholds.PROBED_OBJECTS))

    def _reached(self, starts: list[object], most: int = sys.maxsize) -> Iterator[object]:
        pending, seen = deque(starts), set[int]()
        while pending and len(seen) < most:
            if id(obj := pending.popleft()) not in seen and self._is_entered(obj):
                seen.add(id(obj))
                yield obj
                pending += (target for _, target in self._edges_of(obj))

    def _used_by(self, user: object) -> tuple[set[int], set[Address]]:
        nodes, gradients = set[int](), set[Address]()
        for obj in self._reached([user]):
            shape = self._heap.shape(obj)
            if shape.role is Role.NODE and (birth := shape.birth(obj)) is not None:
                nodes.add(birth)
            own = (target for label, target in self._edges_of(obj) if label == shape.gradient_label)
            gradients.update(buffer[:2] for gradient in own for buffer in self._buffers(gradient))
        return nodes, gradients


def _route(last: _Arrival) -> list[Reference]:
    route = []
    arrival: _Arrival | None = last
    while arrival is not None:
        route.append(arrival.reference)
        arrival = arrival.before
    return route[::-1]
