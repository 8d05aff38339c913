"""Explains a cycle: the shortest way round it, and the reference that closes it."""

from collections import defaultdict
from dataclasses import replace
from types import MethodType

from unleak.findings import Advice, Finding, Kind
from unleak.heap.graph import Search
from unleak.heap.python_shapes import CAPTURED, LOCAL
from unleak.heap.shape import Role
from unleak.heap.sites import Reference
from unleak.heap.walk import Heap
from unleak.snapshot import advice
from unleak.snapshot.blame import Blame, Blamer
from unleak.snapshot.chains import Chains
from unleak.snapshot.recognise import recognise

_MOST_TRIES = 40


def explain_cycle(
    heap: Heap, blamer: Blamer, references: list[Reference], is_hidden: bool
) -> tuple[Finding, Reference]:
    """The finding, and the reference that closes the cycle."""
    loop = shortest_loop(heap, references, is_hidden)
    index, blame = _closing(heap, blamer, loop)
    loop = loop[index:] + loop[:index]
    words = advice.cycle(_advice(heap, loop, blame), blame and blame.quoted, is_hidden)
    finding = Finding.of(
        Kind.HIDDEN_CYCLE if is_hidden else Kind.WAITING_CYCLE,
        words,
        blame=blame and blame.location,
        chain=tuple(Chains(heap, blamer.made_at).around(loop)),
        cycle=True,
    )
    return recognise(finding, heap, loop, blamer), loop[0]


def in_library(cycle: Finding, library: str, blamer: Blamer, references: list[Reference]) -> Finding:
    """For a cycle of a library's objects alone, which the program cannot break."""
    blame = blamer.for_handover([ref.target for ref in references])
    words = advice.librarys_cycle(library)
    return replace(cycle, library=library, blame=cycle.blame or (blame and blame.location), **words._asdict())


def shortest_loop(heap: Heap, references: list[Reference], is_hidden: bool) -> list[Reference]:
    """The shortest way round a cycle. For a hidden one, it passes a reference that the collector cannot see."""
    targets: dict[int, list[object]] = defaultdict(list)
    for ref in references:
        targets[id(ref.source)].append(ref.target)
    starts = [s for s in references if not (_is_node(heap, s.source) and _is_node(heap, s.target))]
    if is_hidden:
        starts = [s for s in starts if not heap.shape(s.source).collector_sees(s.source, s.target)] or starts
    ways_back = (
        (ref, Search([ref.target], lambda obj: targets[id(obj)], goal=ref.source).path(ref.source))
        for ref in starts[:_MOST_TRIES]
    )
    first, way_back = min(ways_back, key=lambda pair: len(pair[1]))
    return [first, *heap.along(way_back)]


def _closing(heap: Heap, blamer: Blamer, loop: list[Reference]) -> tuple[int, Blame | None]:
    """Which reference closed the cycle: the last that the program stored, or else that to the newest graph node."""
    stores = [(i, blame) for i, ref in enumerate(loop) if (blame := blamer.for_reference(ref, [ref.target]))]
    gradients = [(i, blame) for i, blame in stores if loop[i].label == heap.shape(loop[i].source).gradient_label]
    if stores:  # a gradient comes after all of its graph
        return max(gradients or stores, key=lambda pair: (pair[1].direct, pair[1].order))
    for index, ref in enumerate(loop):
        if heap.shape(ref.source).role is Role.CONTAINER and (blame := blamer.for_growth([loop[index - 1]], [ref])):
            return (index - 1) % len(loop), blame
    index = max(range(len(loop)), key=lambda i: heap.shape(loop[i].target).birth(loop[i].target) or -1)
    return index, blamer.origin(loop[index].target)


def _advice(heap: Heap, loop: list[Reference], blame: Blame | None) -> Advice:
    closing = loop[0]
    shape, target = heap.shape(closing.source), heap.shape(closing.target)
    name = shape.spell(closing.source, closing.label, closing.target).removeprefix(".")
    if closing.label.startswith(CAPTURED):
        variable = closing.label.removeprefix(CAPTURED)
        return advice.recursion_advice(variable) if len(loop) == 1 else advice.closure_advice(variable, target.wording)
    if closing.label.startswith(LOCAL) and issubclass(type(closing.target), BaseException):
        return advice.exception_advice(closing.label.removeprefix(LOCAL))
    for ref in loop[:1] if blame and blame.direct else loop:
        if own := heap.shape(ref.source).cycle_advice(ref.source, ref.label):
            return own
    if not name.isidentifier():
        name = next((ref.label[1:] for ref in reversed(loop) if ref.label.startswith(".")), shape.name)
    if type(closing.target) is MethodType and closing.target.__self__ is closing.source:
        return advice.bound_method_advice(name)
    if target.role is Role.ARRAY and any(_is_node(heap, ref.target) for ref in loop):
        return advice.stored_result_advice(name, target.wording)
    return advice.plain_cycle_advice(name)


def _is_node(heap: Heap, obj: object) -> bool:
    return heap.shape(obj).role is Role.NODE
