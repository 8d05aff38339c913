"""Condenses heaptrack's recording into the `AllocationHistory` that the judge reads."""

import bisect
from array import array
from collections.abc import Container, Iterator

from unleak.native.events import Activity, AllocationHistory, BlamedStack, IntervalTotals, StackChanges
from unleak.native.judge import phases
from unleak.native.modules import Modules
from unleak.native.recording import Change, Recording
from unleak.native.stacks import Stacks

_WIDTH = len(Change._fields)
_IMPORT, _EXIT = "PyImport_ImportModuleLevelObject", "Py_FinalizeEx"


class CondensedRecording:
    """The history, and the way back from its call stacks to heaptrack's.

    Importing a large framework makes millions of call stacks, so those that change only during start-up or exit are
    left out. Stacks that differ only by recursion become one.
    """

    def __init__(self, recording: Recording, modules: Modules) -> None:
        activity = _activity(recording)
        active = {stack for index in phases.working_intervals(activity) for stack in recording.intervals[index].stacks}
        self._representatives = _fold_recursion(recording, sorted(active))
        changes = _changes(recording, self._representatives)
        self._numbers = {stack: number for number, stack in enumerate(changes)}
        self.stacks = Stacks(recording, modules, changes)
        blamed: dict[BlamedStack, int] = {}
        stacks = tuple(
            StackChanges(blamed.setdefault(self.stacks.blamed(stack), len(blamed)), tuple(own))
            for stack, own in changes.items()
        )
        self.history = AllocationHistory(activity, tuple(blamed), stacks)

    def original_stacks(self, numbers: Container[int]) -> frozenset[int]:
        """heaptrack's numbers for the stacks that have these indices in the history."""
        return frozenset(stack for stack, first in self._representatives.items() if self._numbers[first] in numbers)


def _activity(recording: Recording) -> Activity:
    in_import, totals, known_addresses = _in_import(recording), [], 0
    for index, interval in enumerate(recording.intervals):
        imported = [count for stack, count in zip(interval.stacks, interval.counts, strict=True) if in_import[stack]]
        totals.append(
            IntervalTotals(
                allocations=interval.allocations,
                frees=interval.frees,
                gained_bytes=interval.gain,
                resident_bytes=interval.resident,
                new_addresses=interval.known_addresses - known_addresses,
                known_stacks=interval.known_stacks,
                changed_stacks=len(interval.stacks),
                importing_stacks=len(imported),
                imported_blocks=sum(imported),
                is_stalled=index in recording.stalled,
            )
        )
        known_addresses = interval.known_addresses
    return Activity(recording.milliseconds, recording.interval_ms, tuple(totals), _python_exit(recording))


def _python_exit(recording: Recording) -> int | None:
    address = next(_addresses_in(_EXIT, recording), None)
    return address and bisect.bisect(recording.intervals, address, key=lambda interval: interval.known_addresses)


def _addresses_in(function: str, recording: Recording) -> Iterator[int]:
    name = recording.texts.index(function) if function in recording.texts else None
    return (index for index, numbers in enumerate(recording.addresses) if name in numbers[2::3])


def _in_import(recording: Recording) -> bytearray:
    """For each stack, whether it runs through Python's import."""
    flags = bytearray(1)
    if imports := set(_addresses_in(_IMPORT, recording)):
        for address, caller in zip(recording.stack_addresses[1:], recording.stack_callers[1:], strict=False):
            flags.append(flags[caller] or address in imports)
    return flags.ljust(len(recording.stack_addresses), b"\0")


def _changes(recording: Recording, representatives: dict[int, int]) -> dict[int, "array[int]"]:
    """`StackChanges.changes` for each representative, summed over the stacks that it stands for."""
    found = {stack: array("q") for stack in representatives.values()}
    for index, interval in enumerate(recording.intervals):
        for stack, *figures in interval.changes(among=representatives):
            changes = found[representatives[stack]]
            if changes and changes[-_WIDTH] == index:
                for place, figure in enumerate(figures, 1 - _WIDTH):
                    changes[place] += figure
            else:
                changes.extend((index, *figures))
    return found


def _fold_recursion(recording: Recording, stacks: list[int]) -> dict[int, int]:
    """Map each stack to the first one that has the same addresses in the same order, once repeats are dropped.

    A walk over a random graph makes a new stack for almost every node, and among so many some would grow by chance.
    """
    addresses, callers = recording.stack_addresses, recording.stack_callers
    routes = {0: 0}  # by stack
    last_steps = [(0, 0)]  # by route: the route before its last address, and that address
    onward: dict[tuple[int, int], int] = {}

    def extend(route: int, address: int) -> int:
        earlier = route
        while earlier and last_steps[earlier][1] != address:
            earlier = last_steps[earlier][0]
        if earlier:
            return route
        last_steps.append((route, address))
        return len(last_steps) - 1

    firsts: dict[tuple[int, int], int] = {}
    representatives = {}
    for stack in stacks:
        unknown, outer = [], stack
        while outer not in routes:
            unknown.append(outer)
            outer = callers[outer]
        for inner in reversed(unknown):
            step = routes[callers[inner]], addresses[inner]
            if step not in onward:
                onward[step] = extend(*step)
            routes[inner] = onward[step]
        representatives[stack] = firsts.setdefault((routes[stack], addresses[stack]), stack)
    return representatives
