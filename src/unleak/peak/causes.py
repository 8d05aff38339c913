"""The recognisers of `unleak peak`: the reasons why memory stays allocated after its last use.

Only a few steps were recorded, so code that did not run may still need the memory. If it might, no cause is reported.
"""

import ast
import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from unleak.edits import Action, Edit
from unleak.findings import PlacedEdit
from unleak.frameworks.training import VOCABULARY
from unleak.journal import blocks, source
from unleak.journal.blocks import Unit
from unleak.kinds import Kind
from unleak.peak.timeline import SAVED_KINDS, Timeline
from unleak.peak_data import NEVER, Block, Hold, HoldKind, Mark, Part, Phase, Place, StepKind
from unleak.thresholds.diagnosis import VIEW_FACTOR

_WORDING = VOCABULARY.wording
_KEEP_GRAPH = f"{VOCABULARY.keeping_argument}=True"


@dataclass(eq=False)
class Cause:
    """A statement that keeps memory for too long, and the edits that would free it sooner."""

    kind: Kind
    place: Place
    explanation: str
    fix: str
    changes: tuple[PlacedEdit, ...]
    ends: Callable[[Block, Hold], int]  # when the edits would drop this reference. `NEVER` if they would not
    cost: Callable[[Block], int] = lambda _: 0  # bytes that the edits allocate instead, such as a copy


def causes(timeline: Timeline) -> list[Cause]:
    """Every cause in the recording, most specific kind first. A finding with several is named after the first."""
    if timeline.recording.has_events and not timeline.recording.failure:
        recognisers = [_unused_graphs, _retained_graphs, _node_attributes, _views, _old_gradients, _dead_variables]
    else:  # without a log of whole steps, there is no telling which graphs and gradients would have been used
        recognisers = [_views, _dead_variables]
    return [cause for recognise in recognisers for cause in recognise(timeline)]


def _holds(timeline: Timeline) -> set[Hold]:
    return {hold for census in timeline.censuses for sighted in census.sighted.values() for hold in sighted.holds}


def _first_seen(timeline: Timeline, block: Block) -> int:
    return timeline.censuses[next(iter(timeline.sightings[block]))].time


def _change(place: Place, edit: Edit, last_line: int = 0) -> PlacedEdit:
    return PlacedEdit(source.locate(*place), edit, last_line)


def _dead_variables(timeline: Timeline) -> Iterator[Cause]:
    def cause(name: str, place: Place, is_bound: bool) -> Cause:
        def ends(block: Block, hold: Hold) -> int:
            is_this = hold.variable.name == name and hold.variable.dead_after == place
            return _first_seen(timeline, block) if is_this else NEVER

        code, unit = f"del {name}" if is_bound else f"{name} = None", blocks.at(*place)
        where = f"the block at line {place[1]}" if unit and unit.children else f"line {place[1]}"
        return Cause(
            Kind.DEAD_VARIABLE,
            place,
            f"is the last use of this value of `{name}`, but the variable keeps it in memory.",
            f"Add `{code}` after {where}.",
            (_change(place, Edit(Action.FOLLOW, code)),),
            ends,
        )

    dead = {(v.name, v.dead_after, v.is_bound) for v in (hold.variable for hold in _holds(timeline)) if v.dead_after}
    return itertools.starmap(cause, sorted(dead))


def _views(timeline: Timeline) -> Iterator[Cause]:
    def cause(place: Place, shown: dict[Block, int]) -> Cause:
        unit = blocks.at(*place)
        match unit and unit.node:
            case ast.Assign(targets=[ast.Name() | ast.Attribute() | ast.Subscript()]) | ast.Expr(ast.Call(args=[_])):
                changes: tuple[PlacedEdit, ...] = (_change(place, Edit(Action.WRAP, _WORDING.copy)),)
            case _:
                changes = ()
        return Cause(
            Kind.PINNED_BASE,
            place,
            "keeps a small view of a large tensor, and the view keeps the whole tensor in memory.",
            f"Call `{_WORDING.copy.format('')}` on the view at line {place[1]}.",
            changes,
            lambda block, hold: _first_seen(timeline, block) if hold.view and block in shown else NEVER,
            lambda block: shown.get(block, 0),
        )

    by_place: dict[Place, dict[Block, int]] = defaultdict(dict)
    for block, sightings in timeline.sightings.items() if timeline.recording.has_events else ():
        holds = (hold for sighted in sightings.values() for hold in sighted.holds)
        owners = [hold.variable for hold in holds if hold.view and hold.node < 0 and hold.variable.last_use]
        shown = max(sighted.in_views for sighted in sightings.values())
        if len({owner.name for owner in owners}) == 1 and VIEW_FACTOR * shown < block.nbytes:
            assert owners[0].last_use
            by_place[owners[0].last_use][block] = shown
    return itertools.starmap(cause, by_place.items())


def _unrun(timeline: Timeline, stack: tuple[Place, ...]) -> Iterator[tuple[Unit, str]]:
    """The statements in the enclosing loops that did not run, with their source.

    If the steps have no backward, it may come after the loop, so the whole function is searched.
    """
    for file, line in stack:
        if unit := blocks.at(file, line):
            outer = list(unit.around())
            loops = [each for each in outer if each.is_loop and timeline.recording.kind > StepKind.FORWARD]
            scope = loops[-1] if loops else outer[-1].parent
            for other in scope.inside() if scope else ():
                if not other.children and (file, other.first) not in timeline.recording.ran:
                    yield other, ast.unparse(other.node)


def _may_run_backward(timeline: Timeline, stack: tuple[Place, ...]) -> bool:
    return any(word in text for _, text in _unrun(timeline, stack) for word in VOCABULARY.gradient_words)


def _unused_graphs(timeline: Timeline) -> Iterator[Cause]:
    def cause(file: str, units: list[Unit]) -> Cause:
        own = {node for unit in units for node in made[file, unit.first]}

        def ends(block: Block, hold: Hold) -> int:
            """Without a graph, an input is freed when its operation ends, and a result when the next one does."""
            if hold.node not in own:
                return NEVER
            last_user = hold.node + (hold.kind is HoldKind.SAVED_RESULT)
            found = timeline.maker(last_user) or timeline.maker(hold.node)
            later = map(results.__getitem__, range(bisect.bisect_right(results, (last_user, NEVER)), len(results)))
            has_gone_on = next((born for _, born in later if born > block.born), NEVER)
            return min(found[1], has_gone_on, _first_seen(timeline, block)) if found else NEVER

        place, last = (file, units[0].first), units[-1].first
        lines = f"lines {place[1]} to {units[-1].last}" if units[-1].last > place[1] else f"line {last}"
        return Cause(
            Kind.UNUSED_GRAPH,
            place,
            "records a graph and saves tensors for it, but backward never runs on that graph.",
            f"Put {lines} under `with {_WORDING.no_grad}:`.",
            (_change(place, Edit(Action.ENCLOSE, _WORDING.no_grad), last),),
            ends,
        )

    # There is one mark per line. Within a line, the allocation of a node's result shows that earlier nodes are done.
    seen = ((block, sighted) for block, sightings in timeline.sightings.items() for sighted in sightings.values())
    results = sorted(
        {(h.node, block.born) for block, each in seen for h in each.holds if h.kind is HoldKind.SAVED_RESULT}
    )
    used = set(timeline.runs).union(*(census.used_nodes for census in timeline.censuses))
    stacks = {mark.stack for mark in timeline.marks_between(timeline.start, timeline.end)}
    # Skip calls that are on every stack, such as `main()`, because they go on to run code that was not recorded.
    shared = sum(1 for _ in itertools.takewhile(lambda places: len(set(places)) == 1, zip(*stacks, strict=False)))
    made: dict[Place, set[int]] = defaultdict(set)
    making = set()
    for mark, following in itertools.pairwise(timeline.marks):
        if following.clock > mark.clock:
            making.add(mark.stack)
            for place in mark.stack:
                made[place].update(range(mark.clock, following.clock))
    unused = set()
    for stack in making & stacks:
        depth = next((depth for depth in range(shared, len(stack)) if used.isdisjoint(made[stack[depth]])), None)
        if depth is not None and _can_go_without_graph(timeline, stack[: depth + 1]):
            unused.add(stack[depth])
    for file, line in sorted(unused):
        if (file, line) in unused and (unit := blocks.at(file, line)):
            units = [unit, *itertools.takewhile(lambda other: (file, other.first) in unused, unit.following())]  # noqa: B023
            unused -= {(file, each.first) for each in units}
            yield cause(file, units)


def _can_go_without_graph(timeline: Timeline, stack: tuple[Place, ...]) -> bool:
    unit = blocks.at(*stack[-1])
    if unit is None or unit.children or _may_run_backward(timeline, stack):
        return False
    nodes = list(ast.walk(unit.node))
    if any(isinstance(node, ast.Yield | ast.YieldFrom | ast.Await) for node in nodes):
        return False
    targets = (getattr(node, "targets", None) or [getattr(node, "target", None)] for node in nodes)
    parts = (part for found in targets for target in filter(None, found) for part in ast.walk(target))
    results = {part.id for part in parts if isinstance(part, ast.Name)}
    for other, text in _unrun(timeline, stack[-1:]):
        is_printed = text.startswith("print(") or any(call in text for call in VOCABULARY.without_graph)
        if not is_printed and results & {node.id for node in ast.walk(other.node) if isinstance(node, ast.Name)}:
            return False
    return True


def _retained_graphs(timeline: Timeline) -> Iterator[Cause]:
    def cause(place: Place, own: set[int]) -> Cause:
        return Cause(
            Kind.RETAINED_GRAPH,
            place,
            "keeps the graph and its saved tensors for a second backward pass, which never runs.",
            f"Remove `{_KEEP_GRAPH}` from line {place[1]}.",
            (_change(place, Edit(Action.OMIT, subject=VOCABULARY.keeping_argument)),),
            lambda _, hold: timeline.runs[hold.node][0] if hold.node in own and hold.kind in SAVED_KINDS else NEVER,
        )

    saving = {hold.node for hold in _holds(timeline) if hold.kind in SAVED_KINDS}
    nodes: dict[Place, set[int]] = defaultdict(set)
    needed = set()
    for node, times in timeline.runs.items():
        for time in times:
            if (mark := timeline.mark_at(time)).keeps_graph and mark.stack:
                nodes[mark.stack[-1]].add(node)
                if time != times[-1] and node in saving:
                    needed.add(mark.stack[-1])
    stacks = {mark.stack for mark in timeline.marks if mark.keeps_graph and mark.stack}
    needed |= {stack[-1] for stack in stacks if _may_run_backward(timeline, stack)}
    for place in nodes.keys() - needed:
        if (unit := blocks.at(*place)) and _KEEP_GRAPH in ast.unparse(unit.node):
            yield cause(place, nodes[place])


def _node_attributes(timeline: Timeline) -> Iterator[Cause]:
    def cause(place: Place) -> Cause:
        def ends(block: Block, hold: Hold) -> int:
            runs = timeline.runs.get(hold.node) if hold.stored_at == place else None
            return runs[-1] if runs and not timeline.mark_at(runs[-1]).keeps_graph else NEVER

        return Cause(
            Kind.CTX_STATE,
            place,
            "stores an attribute that backward does not free, so it stays in memory for as long as the graph does.",
            VOCABULARY.release_attribute,
            tuple(_change(place, edit) for edit in _WORDING.release_edits),
            ends,
        )

    return map(cause, sorted({hold.stored_at for hold in _holds(timeline) if hold.stored_at}))


def _old_gradients(timeline: Timeline) -> Iterator[Cause]:
    def cause(clearing: Place, forward: Place, can_move: bool, dead: dict[Block, int]) -> Cause:
        unit = blocks.at(*clearing)
        assert unit
        code = ast.unparse(unit.node)
        changes = _change(forward, Edit(Action.PRECEDE, code)), _change(clearing, Edit(Action.REMOVE))
        return Cause(
            Kind.OLD_GRADIENTS,
            clearing,
            "frees the previous step's gradients only after the forward pass, which does not need them.",
            f"{'Move' if can_move else 'Also call'} `{code}` before line {forward[1]}.",
            changes[: 1 + can_move],
            lambda block, hold: dead.get(block, NEVER) if hold.kind is HoldKind.GRADIENT else NEVER,
        )

    found: dict[tuple[Place, Place, bool], dict[Block, int]] = defaultdict(dict)
    for block, sightings in timeline.sightings.items():
        if block.freed == NEVER or all(sighted.part is not Part.GRADIENTS for sighted in sightings.values()):
            continue
        stepped = [number for number in sightings if block.address in timeline.censuses[number].used_gradients]
        pairs = itertools.pairwise(sightings.items())
        added_to = [number for (_, before), (number, after) in pairs if before.version != after.version]
        if stepped:
            marks = timeline.marks_between(timeline.censuses[max(*stepped, *added_to, 0)].time, block.freed)
            if earlier := _earlier_clearing(marks):
                found[earlier[1:]][block] = earlier[0]
    return (cause(*key, dead) for key, dead in found.items())


def _earlier_clearing(marks: list[Mark]) -> tuple[int, Place, Place, bool] | None:
    """Look for a forward pass in `marks`, which run from a gradient's last use to the statement that frees it.

    Returns when the forward pass starts, that statement, the forward pass's statement, and whether the freeing can
    simply move there. It cannot if a backward runs in between.
    """
    stack = marks[-1].stack if marks else ()
    clearing = blocks.at(*stack[-1]) if stack else None
    if clearing is None or clearing.children:
        return None
    depth, file = len(stack) - 1, stack[-1][0]
    earlier = clearing.siblings[: clearing.siblings.index(clearing)]

    def sibling(mark: Mark) -> Unit | None:
        is_beside = len(mark.stack) > depth and mark.stack[:depth] == stack[:depth] and mark.stack[depth][0] == file
        return next((unit for unit in earlier if unit.covers(mark.stack[depth][1])), None) if is_beside else None

    began: dict[Unit | None, int] = {sibling(marks[0]): -1}  # the last use is inside that one
    for index, (mark, following) in enumerate(itertools.pairwise(marks)):
        start = began.setdefault(unit := sibling(mark), index)
        if unit and start >= 0 and (mark.phase is Phase.FORWARD or following.clock > mark.clock):
            if any(re.search(VOCABULARY.gradient_use, ast.unparse(u.node)) for u in earlier[earlier.index(unit) :]):
                continue
            can_move = all(later.phase is not Phase.BACKWARD for later in marks[start:])
            return marks[start].time, stack[-1], (file, unit.first), can_move
    return None
