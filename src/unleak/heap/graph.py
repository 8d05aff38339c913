"""The graph algorithms that all questions about the heap share: breadth-first search, and finding cycles."""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")
Graph = dict[int, list[int]]  # the id of each object, and the ids of the objects that it refers to


class Search(Generic[T]):
    """Everything that can be reached from `starts`, nearest first, with a shortest path to each.

    `neighbours` gives the vertices to go on to, so it also decides where the search stops. Vertices are told apart by
    `key`. The default, `id`, runs none of the program's code. The search ends early once it has found `goal`, or
    `most` vertices.
    """

    def __init__(
        self,
        starts: Iterable[T],
        neighbours: Callable[[T], Iterable[T]],
        key: Callable[[T], Hashable] = id,
        most: int = sys.maxsize,
        goal: T | None = None,
    ) -> None:
        self._neighbours = neighbours
        self._key = key
        self._most = most
        self._goal = None if goal is None else key(goal)
        self._found: dict[Hashable, T] = {}  # holds the objects, so that their ids stay valid
        self._parents: dict[Hashable, T] = {}
        self.extend(starts)

    def __iter__(self) -> Iterator[T]:
        return iter(self._found.values())

    def __contains__(self, vertex: T) -> bool:
        return self._key(vertex) in self._found

    def keys(self) -> Iterable[Hashable]:
        return self._found.keys()

    def extend(self, starts: Iterable[T]) -> None:
        """Search on from more starts. What was found before keeps its path."""
        found, key_of = self._found, self._key
        queue = []
        for start in starts:
            if (key := key_of(start)) not in found:
                found[key] = start
                queue.append(start)
        for vertex in queue:  # grows as it goes
            for neighbour in self._neighbours(vertex):
                if len(found) >= self._most or self._goal in found:
                    return
                if (key := key_of(neighbour)) not in found:
                    found[key], self._parents[key] = neighbour, vertex
                    queue.append(neighbour)

    def parent(self, vertex: T) -> T | None:
        """The vertex from which `vertex` was found. None for a start."""
        return self._parents.get(self._key(vertex))

    def path(self, vertex: T) -> list[T]:
        """The vertices from a start to `vertex`, both included."""
        path = [vertex]
        while (key := self._key(path[-1])) in self._parents:
            path.append(self._parents[key])
        return path[::-1]


def reachable(graph: Graph, starts: set[int], within: set[int]) -> set[int]:
    """The vertices that `starts` reach without leaving `within`."""
    return set(Search(starts & within, lambda vertex: within.intersection(graph[vertex]), key=int))


def cyclic_components(graph: Graph, within: set[int]) -> list[list[int]]:
    """The groups of vertices in `within` that form reference cycles."""
    part = {vertex: [target for target in graph[vertex] if target in within] for vertex in within}
    return [members for members in strong_components(part) if len(members) > 1 or members[0] in part[members[0]]]


def strong_components(graph: Graph) -> Iterator[list[int]]:
    """Tarjan's algorithm without recursion, since a chain of nodes can be very long."""
    order: dict[int, int] = {}
    lowest: dict[int, int] = {}  # only for vertices that belong to no component yet
    open_vertices: list[int] = []
    for start in graph:
        if start in order:
            continue
        path = [(start, iter(graph[start]), len(open_vertices))]
        order[start] = lowest[start] = len(order)
        open_vertices.append(start)
        while path:
            vertex, targets, position = path[-1]
            for target in targets:
                if target not in order:
                    path.append((target, iter(graph[target]), len(open_vertices)))
                    order[target] = lowest[target] = len(order)
                    open_vertices.append(target)
                    break
                if target in lowest:
                    lowest[vertex] = min(lowest[vertex], order[target])
            else:
                path.pop()
                if lowest[vertex] < order[vertex]:
                    lowest[path[-1][0]] = min(lowest[path[-1][0]], lowest[vertex])
                    continue
                members = open_vertices[position:]
                del open_vertices[position:]
                for member in members:
                    del lowest[member]
                yield members
