"""Sorts the orphans: the objects that none of the program's variables reaches.

An orphan is in a reference cycle, or else a library or C code holds it. Each group gets a root, and is walked from it.
"""

import gc
from collections import deque
from collections.abc import Iterable
from types import CellType, FrameType, MethodType

from unleak.heap.authors import Author
from unleak.heap.graph import Graph, Search, cyclic_components, reachable, strong_components
from unleak.heap.roots import Anchor, Root
from unleak.heap.shape import ITEM, Opaque, Role
from unleak.heap.sites import Reference
from unleak.heap.walk import Heap

_PLAIN_CONTAINERS = frozenset(map(id, (dict, tuple, list, set, deque)))
_CALL_PARTS = frozenset(map(id, (tuple, CellType, MethodType)))  # arguments, a captured variable, a bound method


class Orphans:
    """The graph of everything that `seeds` reach and that `heap` has not walked."""

    def __init__(self, heap: Heap, seeds: list[object]) -> None:
        self._heap = heap
        self._objects: dict[int, object] = {}
        self._graph: Graph = {}
        self._cycles: dict[int, list[int]] = {}  # by the member that stands for each
        self._gather(seeds)

    def roots(self) -> list[Root]:
        """One root for all that is held from elsewhere, and one for each kind of cycle."""
        components = list(strong_components(self._graph))
        component_of = {member: index for index, members in enumerate(components) for member in members}
        held = {
            component_of[target]
            for source, targets in self._graph.items()
            for target in targets
            if component_of[target] != component_of[source]
        }
        elsewhere = Root(Anchor.ELSEWHERE, "", [])
        cycles: dict[str, Root] = {}
        for index, members in enumerate(components):
            if index in held:
                continue
            if len(members) == 1 and members[0] not in self._graph[members[0]]:
                elsewhere.edges.append((ITEM, self._objects[members[0]]))
                continue
            names = {member: self._name(member) for member in members}
            signature = " ".join(sorted(set(names.values())))
            if signature not in cycles:
                anchor = Anchor.WAITING_CYCLE if self._is_collectable(members) else Anchor.HIDDEN_CYCLE
                cycles[signature] = Root(anchor, signature, [])
            entry = min(members, key=lambda member: (names[member] == "graph", names[member]))
            self._cycles[entry] = members
            cycles[signature].edges.append((ITEM, self._objects[entry]))
        return [elsewhere, *cycles.values()]

    def references_within(self, entry: object) -> list[Reference]:
        """Every reference between the members of the cycle that `entry` stands for."""
        members = set(self._cycles[id(entry)])
        return [
            Reference(source, label, target)
            for source in map(self._objects.__getitem__, self._cycles[id(entry)])
            for label, target in self._heap.edges(source)
            if id(target) in members
        ]

    def in_cycles_from(self, entries: Iterable[object]) -> list[object]:
        """The members of these cycles, and of those that they alone hold."""
        below = reachable(self._graph, set(map(id, entries)), set(self._graph))
        return [self._objects[member] for members in cyclic_components(self._graph, below) for member in members]

    def is_held_from_outside(self, entry: object) -> bool:
        """Whether an older object that the walk has not seen refers to the cycle. If so, it is not garbage."""
        referrers = gc.get_referrers(*map(self._objects.__getitem__, self._cycles[id(entry)][:50]))
        recent = set(map(id, gc.get_objects(0)))  # unleak's own lists are among these
        heap = self._heap
        return any(id(obj) in heap.skipped or (id(obj) not in recent and obj not in heap) for obj in referrers)

    def _gather(self, seeds: list[object]) -> None:
        heap = self._heap
        ours = self._unleaks_own(seeds)
        pending = [seed for seed in seeds if seed not in ours and self._admit(seed)]
        namespaces: set[int] = set()
        while pending:
            obj = pending.pop()
            namespace = heap.shape(obj).namespace(obj)
            if namespace is not None:
                namespaces.add(id(namespace))
            targets = [target for _, target in heap.edges(obj)]
            pending += [target for target in targets if self._admit(target)]
            self._graph[id(obj)] = [id(target) for target in targets if id(target) in self._objects]
        # A namespace is part of its object, although the collector lists it as a dict of its own.
        namespaces -= {target for targets in self._graph.values() for target in targets}
        for namespace_id in namespaces:
            self._graph.pop(namespace_id, None)

    def _unleaks_own(self, seeds: list[object]) -> Search[object]:
        """unleak's objects, its calls in progress, and their containers. No root of the program reaches them either."""
        heap = self._heap

        def is_ours(obj: object) -> bool:
            parts = gc.get_referents(obj) if id(type(obj)) in _CALL_PARTS else ()
            return heap.is_unleaks(obj) or any(map(heap.is_unleaks, parts))

        def containers(obj: object) -> Iterable[object]:
            parts = gc.get_referents(obj) if heap.is_unleaks(obj) or id(type(obj)) in _PLAIN_CONTAINERS else ()
            return (part for part in parts if id(type(part)) in _PLAIN_CONTAINERS and part not in heap)

        return Search(filter(is_ours, seeds), containers)

    def _admit(self, obj: object) -> bool:
        heap = self._heap
        if id(obj) in self._objects or obj in heap or heap.is_boundary(obj) or isinstance(heap.shape(obj), Opaque):
            return False
        # The tracer's frames lead to the value that the program is returning, but are not what keeps it.
        if type(obj) is FrameType and heap.authors.of_frame(obj) is Author.UNLEAK:
            return False
        if type(obj) is MethodType and heap.is_unleaks(obj.__self__):
            return False
        self._objects[id(obj)] = obj
        return True

    def _name(self, member: int) -> str:
        shape = self._heap.shape(self._objects[member])
        return "graph" if shape.role is Role.NODE else shape.name

    def _is_collectable(self, members: list[int]) -> bool:
        """Whether `gc.collect()` would free the cycle. It keeps the target of any reference that it cannot see."""
        alive = set(members)
        edges = [(source, target) for source in members for target in self._graph[source] if target in alive]
        unseen = [(source, target) for source, target in edges if not self._collector_sees(source, target)]
        while alive:
            survivors = reachable(self._graph, {target for source, target in unseen if source in alive}, alive)
            if survivors == alive:
                return False
            alive = survivors
        return True

    def _collector_sees(self, source: int, target: int) -> bool:
        obj = self._objects[source]
        return self._heap.shape(obj).collector_sees(obj, self._objects[target])
