"""Explains a cycle: the shortest way round it, and the reference that closes it."""

from collections import defaultdict, deque
from types import MethodType

from unleak.diagnosis import advice
from unleak.diagnosis.blame import Blame, Blamer
from unleak.diagnosis.chains import Chains
from unleak.diagnosis.recognise import recognise
from unleak.findings import Finding, Kind, Severity
from unleak.heap.python_shapes import CAPTURED, LOCAL
from unleak.heap.shape import Cure, Role
from unleak.heap.walk import Heap, Step

_MOST_TRIES = 40


def explain_cycle(heap: Heap, blamer: Blamer, references: list[Step], is_hidden: bool) -> tuple[Finding, Step]:
    """The finding, and the reference that closes the cycle."""
    loop = shortest_loop(heap, references, is_hidden)
    index, blame = _closing(heap, blamer, loop)
    loop = loop[index:] + loop[:index]
    words = advice.cycle(_cure(heap, loop, blame), blame and blame.quoted, is_hidden)
    finding = Finding(
        Severity.LEAK,
        Kind.HIDDEN_CYCLE if is_hidden else Kind.WAITING_CYCLE,
        *words,
        blame=blame and blame.location,
        chain=tuple(Chains(heap, blamer.made_at).around(loop)),
        cycle=True,
    )
    return recognise(finding, heap, loop, blamer), loop[0]


def shortest_loop(heap: Heap, references: list[Step], is_hidden: bool) -> list[Step]:
    """For a hidden cycle it goes through a reference that the collector cannot see, since that is the trouble."""
    outgoing: dict[int, list[Step]] = defaultdict(list)
    for step in references:
        outgoing[id(step.source)].append(step)
    starts = [s for s in references if not (_is_node(heap, s.source) and _is_node(heap, s.target))]
    if is_hidden:
        starts = [s for s in starts if not heap.shape(s.source).collector_sees(s.source, s.target)] or starts
    return min((_way_back(outgoing, start) for start in starts[:_MOST_TRIES]), key=len)


def _way_back(outgoing: dict[int, list[Step]], first: Step) -> list[Step]:
    arrivals = {id(first.target): first}
    queue = deque([first.target])
    while id(first.source) not in arrivals:
        for step in outgoing[id(queue.popleft())]:
            if id(step.target) not in arrivals:
                arrivals[id(step.target)] = step
                queue.append(step.target)
    steps = [arrivals[id(first.source)]]
    while steps[-1] is not first:
        steps.append(arrivals[id(steps[-1].source)])
    return steps[::-1]


def _closing(heap: Heap, blamer: Blamer, loop: list[Step]) -> tuple[int, Blame | None]:
    """The last reference that the program made itself, or else the one that came with the newest graph node."""
    stores = [(i, blame) for i, step in enumerate(loop) if (blame := blamer.for_reference(step, [step.target]))]
    if stores:
        return max(stores, key=lambda pair: (pair[1].direct, pair[1].order))
    for index, step in enumerate(loop):
        if heap.shape(step.source).role is Role.CONTAINER and (blame := blamer.for_growth([loop[index - 1]], [step])):
            return (index - 1) % len(loop), blame
    index = max(range(len(loop)), key=lambda i: heap.shape(loop[i].target).birth(loop[i].target) or -1)
    return index, blamer.origin(loop[index].target)


def _cure(heap: Heap, loop: list[Step], blame: Blame | None) -> Cure:
    closing = loop[0]
    shape, target = heap.shape(closing.source), heap.shape(closing.target)
    name = shape.spell(closing.source, closing.label, closing.target).removeprefix(".")
    if closing.label.startswith(CAPTURED):
        variable = closing.label.removeprefix(CAPTURED)
        return advice.recursion_cure(variable) if len(loop) == 1 else advice.closure_cure(variable)
    if closing.label.startswith(LOCAL) and issubclass(type(closing.target), BaseException):
        return advice.exception_cure(closing.label.removeprefix(LOCAL))
    for step in loop[:1] if blame and blame.direct else loop:
        if cure := heap.shape(step.source).cure(step.source, step.label):
            return cure
    if not name.isidentifier():
        name = next((step.label[1:] for step in reversed(loop) if step.label.startswith(".")), shape.name)
    if type(closing.target) is MethodType and closing.target.__self__ is closing.source:
        return advice.bound_method_cure(name)
    if target.role is Role.ARRAY and any(_is_node(heap, step.target) for step in loop):
        return advice.stored_result_cure(name, target.dialect)
    return advice.plain_cycle_cure(name)


def _is_node(heap: Heap, obj: object) -> bool:
    return heap.shape(obj).role is Role.NODE
