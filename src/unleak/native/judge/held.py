"""The memory that a set of call stacks has allocated, over time."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from unleak.native.events import AllocationHistory

_WIDTH = 5  # numbers for each interval, in `StackChanges.changes`


@dataclass(frozen=True)
class HeldMemory:
    """Each list has one value for every interval of the run."""

    levels: list[int]  # bytes at the interval's end
    floors: list[int]  # bytes at its lowest point, which leaves out what a step allocates and frees again
    counts: list[int]  # blocks at that point


def held_by(history: AllocationHistory, stacks: Iterable[int]) -> HeldMemory:
    gains, counts, dips, dip_counts = ([0] * len(history.activity.intervals) for _ in range(4))
    for stack in stacks:
        for index, gain, count, dip, dip_count in _rows(history, stack):
            gains[index] += gain
            counts[index] += count
            dips[index] += dip
            dip_counts[index] += dip_count
    return HeldMemory(list(itertools.accumulate(gains)), _lowest(gains, dips), _lowest(counts, dip_counts))


def change_count(history: AllocationHistory, stacks: Iterable[int]) -> int:
    return sum(len(history.stacks[stack].changes) for stack in stacks) // _WIDTH


def gained(history: AllocationHistory, stack: int, after: int, until: int) -> int:
    """The bytes that one stack gained between the ends of two intervals."""
    return sum(gain for index, gain, *_ in _rows(history, stack) if after < index <= until)


def _rows(history: AllocationHistory, stack: int) -> Iterator[tuple[int, ...]]:
    return zip(*[iter(history.stacks[stack].changes)] * _WIDTH, strict=True)


def _lowest(gains: list[int], dips: list[int]) -> list[int]:
    return [start + dip for start, dip in zip(itertools.accumulate(gains, initial=0), dips, strict=False)]
