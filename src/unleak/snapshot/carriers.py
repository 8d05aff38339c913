"""In a graph that spans many steps, finds the value that carries it from one step to the next.

Every tensor of the latest step reaches the whole history, the loss included, so reaching it proves nothing. The
carrier is the one whose counterpart in the step before was used by this step.
"""

from collections.abc import Sequence
from typing import NamedTuple

from unleak.heap.graph import Search
from unleak.heap.shape import Operation, Role
from unleak.heap.sites import Site
from unleak.heap.walk import Heap
from unleak.journal.lines import Origins
from unleak.snapshot.blame import Blamer


class Carrier(NamedTuple):
    array: object
    node: object
    operations: frozenset[Operation]  # of the nodes between its old value and its new one
    is_only_source: bool = False  # no graph but that of its old value goes into those nodes
    others: tuple[object, ...] = ()  # arrays that carry the same graph, as an LSTM's cell state does beside its output


def find_carrier(heap: Heap, graph: Site, blamer: Blamer, origins: Origins, marks: Sequence[int]) -> Carrier:
    """`marks` are the framework's count of graph nodes at the end of each of the last three steps."""
    entry = max(graph.objects, key=lambda node: _birth(heap, node))
    while heap.shape(holder := heap.holder(entry)).role is Role.NODE:
        entry = holder
    members = {id(node) for node in graph.objects}
    if _birth(heap, entry) < 0 or len(marks) < 3:
        # Without such a count, the carrier is the array that the program computes from itself.
        results = [(array, node) for array, node in _visible_results(heap, -1) if id(node) in members]
        carriers = (pair for pair in results if blamer.feeds_itself(heap.route(pair[0])))
        return Carrier(*next(carriers, (holder, entry)), frozenset([Operation.OTHER]))

    fallback = Carrier(holder, entry, frozenset([heap.shape(entry).operation(entry)]))
    before, start, end = marks[-3:]
    recent = [node for node in heap.nodes if _birth(heap, node) >= start]
    inputs = (child for node in recent for child in heap.targets(node, Role.NODE))
    carried = {id(child): child for child in inputs if before <= _birth(heap, child) < start}
    ranked = []
    for array, node in _visible_results(heap, start):
        for old in carried.values():
            birth, old_birth = _birth(heap, node), _birth(heap, old)
            if id(old) in members and type(old) is type(node) and origins.line(old_birth) is origins.line(birth):
                between = _nodes_between(heap, recent, old, node)
                operations = frozenset(heap.shape(each).operation(each) for each in between.values())
                sources = {
                    id(child) for each in between.values() for child in heap.targets(each, Role.NODE)
                } - between.keys()
                # State comes before a total that is fed from it, since cutting the history cures both.
                is_state = Operation.OTHER in operations
                rank = (bool(between), end - birth == start - old_birth, is_state, array is holder)
                ranked.append((rank, Carrier(array, node, operations or fallback.operations, sources == {id(old)})))
    best = max(ranked, key=lambda pair: pair[0])[1] if ranked else fallback
    certain = {id(carrier.array): carrier.array for rank, carrier in ranked if rank[0] and rank[1]}
    return best._replace(others=tuple(array for array in certain.values() if array is not best.array))


def _birth(heap: Heap, obj: object) -> int:
    birth = heap.shape(obj).birth(obj)
    return -1 if birth is None else birth


def _visible_results(heap: Heap, since: int) -> list[tuple[object, object]]:
    """The arrays of the latest step that the program can name, each with its node."""
    sites = [
        s for s in heap.sites.values() if s.role is Role.ARRAY and all(x.role is not Role.NODE for x in s.lineage())
    ]
    arrays = [array for site in sites for array in site.objects if _birth(heap, array) >= since]
    return [(array, node) for array in arrays[:200] for node in heap.targets(array, Role.NODE)]


def _nodes_between(heap: Heap, recent: list[object], old: object, new: object) -> dict[int, object]:
    """The nodes on the paths from `new` back to `old`, without `old`, by id."""
    dependent = {id(old)}
    for node in sorted(recent, key=lambda node: _birth(heap, node)):
        if any(id(child) in dependent for child in heap.targets(node, Role.NODE)):
            dependent.add(id(node))
    dependent.remove(id(old))

    def inputs(node: object) -> list[object]:
        return [child for child in heap.targets(node, Role.NODE) if id(child) in dependent]

    return {id(node): node for node in Search([new] if id(new) in dependent else [], inputs)}
