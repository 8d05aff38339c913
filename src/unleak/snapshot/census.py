"""For `unleak peak`: every way in which the program's variables hold each block of tensor memory, at one moment.

A peak needs many of these, and none of them needs sizes by path. So a census searches the heap's references directly,
without the full walk, and stays out of large containers that have no arrays.
"""

import os
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import NamedTuple

from unleak.frameworks import AUTHORS, Readers, training
from unleak.heap import interpreter, passive
from unleak.heap.authors import Author
from unleak.heap.graph import Search
from unleak.heap.roots import Anchor, Root
from unleak.heap.shape import STORAGE, Buffer, Edge, Role
from unleak.heap.sites import Reference
from unleak.heap.walk import Heap, is_followed
from unleak.peak_data import Address, Census, Hold, HoldKind, Part, Sighted, Variable
from unleak.snapshot.chains import Chains
from unleak.snapshot.main import roots
from unleak.thresholds import peak as thresholds
from unleak.thresholds.diagnosis import VIEW_FACTOR

MAIN = 0  # among the ids of frames, it stands for the globals of the main module
Known = Mapping[int, Mapping[str, Variable]]  # by the id of the frame


class _Arrival(NamedTuple):
    """A reference that the search has followed, and how the variable at the start holds what it leads to."""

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
        """What a live variable reaches is searched once. Dead variables may share memory, so each gets a search."""
        starts = [start for start in starts if self._is_entered(start.reference.target)]
        live = self._follow([start for start in starts if not start.hold.variable.dead_after], set())
        for start in starts:
            if start.hold.variable.dead_after:
                self._follow([start], live)
        chains = Chains(self._heap)
        links = {
            (address, arrival.hold): tuple(chains.from_root(_route(arrival), [])[0])
            for _, address, arrival in self._largest.values()
        }
        return Census(self._sighted, links, *self._used_by(user))

    def _follow(self, starts: list[_Arrival], live: set[Hashable]) -> set[Hashable]:
        """Notes the arrays that `starts` reach outside `live`. Returns the nodes, and what was reached before any."""
        direct = self._up_to_nodes([], live, set())
        for start in starts:
            direct.extend([start] if self._is_new(start, live, set()) else [])
        seen = set(direct.keys())

        def next_nodes(node: _Arrival) -> Iterable[_Arrival]:
            # A search of its own: several nodes may save one array, which is free only once backward has passed all.
            return filter(self._is_node, self._up_to_nodes(self._from_node(node), live, seen))

        return seen.union(Search(filter(self._is_node, direct), next_nodes, self._key).keys())

    def _up_to_nodes(self, starts: Iterable[_Arrival], live: set[Hashable], seen: set[Hashable]) -> Search[_Arrival]:
        def new(arrivals: Iterable[_Arrival]) -> list[_Arrival]:
            return [arrival for arrival in arrivals if self._is_new(arrival, live, seen)]

        return Search(new(starts), lambda arrival: new(self._visit(arrival)), self._key)

    def _is_new(self, arrival: _Arrival, live: set[Hashable], seen: set[Hashable]) -> bool:
        return (key := self._key(arrival)) not in live and key not in seen

    def _key(self, arrival: _Arrival) -> Hashable:
        """An object is visited once as it is, and once more through a small view of it."""
        return id(arrival.reference.target), arrival.viewed is not None and not self._is_node(arrival)

    def _is_node(self, arrival: _Arrival) -> bool:
        return self._heap.shape(arrival.reference.target).role is Role.NODE

    def _visit(self, arrival: _Arrival) -> Iterator[_Arrival]:
        """Notes the memory of the object arrived at, and gives its references. It stops at a graph node."""
        obj = arrival.reference.target
        if (shape := self._heap.shape(obj)).role is Role.NODE:
            return
        if shape.role is Role.ARRAY:
            arrival = self._sight(arrival)
        self._give_roles(obj)
        for label, target in self._edges_of(obj):
            is_gradient = label == shape.gradient_label and arrival.hold.kind is HoldKind.DIRECT
            hold = arrival.hold._replace(kind=HoldKind.GRADIENT) if is_gradient else arrival.hold
            if label != STORAGE:
                yield _Arrival(Reference(obj, label, target), arrival, hold, arrival.viewed)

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
                is_small = 0 < VIEW_FACTOR * shown < buffer.nbytes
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
                self._edges[id(obj)] = obj, [edge for edge in edges if self._is_entered(edge[1])]
        return self._edges[id(obj)][1]

    def _has_arrays(self, edges: list[Edge]) -> bool:
        sample = [target for _, target in edges[:: len(edges) // thresholds.PROBED_ITEMS | 1]]
        return any(self._buffers(obj) for obj in self._reached(sample, thresholds.LARGE_CONTAINER))

    def _reached(self, starts: list[object], most: int = sys.maxsize) -> Search[object]:
        def targets(obj: object) -> Iterable[object]:
            return (target for _, target in self._edges_of(obj))

        return Search(filter(self._is_entered, starts), targets, most=most)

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
