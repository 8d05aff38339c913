"""What each call stack holds, as time goes by."""

import itertools
from array import array
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from unleak.native.recording import Change, Recording

_WIDTH = len(Change._fields)


@dataclass(frozen=True)
class HeldMemory:
    """What some stacks hold, in each interval of the whole run."""

    levels: list[int]  # at its end
    floors: list[int]  # at its lowest, which is free of what a step allocates and frees again
    counts: list[int]  # the allocations that make up the floor


class StackHistory:
    """Of the stacks that changed during the work. One stands for all that differ from it only by recursion."""

    def __init__(self, recording: Recording, working: Sequence[int]) -> None:
        self._length = len(recording.intervals)
        active = {stack for index in working for stack in recording.intervals[index].stacks}
        self._representatives = representatives = _fold_recursion(recording, sorted(active))
        # The fields of each `Change`, with its interval in the place of the stack.
        self._changes = {stack: array("q") for stack in representatives.values()}
        for index, interval in enumerate(recording.intervals):
            for stack, *figures in interval.changes(among=active):
                changes = self._changes[representatives[stack]]
                if changes and changes[-_WIDTH] == index:
                    for place, figure in enumerate(figures, 1 - _WIDTH):
                        changes[place] += figure
                else:
                    changes.extend((index, *figures))

    @property
    def stacks(self) -> list[int]:
        return list(self._changes)

    def represented(self, stacks: Container[int]) -> frozenset[int]:
        return frozenset(stack for stack, first in self._representatives.items() if first in stacks)

    def change_count(self, stacks: Iterable[int]) -> int:
        return sum(len(self._changes[stack]) for stack in stacks) // _WIDTH

    def gained(self, stack: int, after: int, until: int) -> int:
        changes = self._changes[stack]
        pairs = zip(changes[::_WIDTH], changes[1::_WIDTH], strict=True)
        return sum(gain for index, gain in pairs if after < index <= until)

    def held(self, stacks: Iterable[int]) -> HeldMemory:
        gains, counts, dips, dip_counts = ([0] * self._length for _ in range(4))
        for stack in stacks:
            for index, gain, count, dip, dip_count in zip(*[iter(self._changes[stack])] * _WIDTH, strict=True):
                gains[index] += gain
                counts[index] += count
                dips[index] += dip
                dip_counts[index] += dip_count
        return HeldMemory(list(itertools.accumulate(gains)), _lowest(gains, dips), _lowest(counts, dip_counts))


def _lowest(gains: list[int], dips: list[int]) -> list[int]:
    return [start + dip for start, dip in zip(itertools.accumulate(gains, initial=0), dips, strict=False)]


def _fold_recursion(recording: Recording, stacks: list[int]) -> dict[int, int]:
    """For each stack, the first with the same route: the same addresses in the same order, once repeats are dropped.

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
