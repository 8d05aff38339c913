"""Sorts the growth in a history into leaks and lesser things, and picks the leaks that deserve a closer look."""

import functools
import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from unleak.findings import Advice, Finding, Kind
from unleak.judge.fingerprints import stamped
from unleak.native.events import AllocationHistory, BlamedStack, BlockAges, NativeCall
from unleak.native.judge import phases
from unleak.native.judge.growth import GrowthFinder, StackGrowth
from unleak.native.judge.trends import StackTrend
from unleak.series import Answer
from unleak.thresholds import native as thresholds

# Growth must last at least as long as the part after warm-up of the shortest run that gets a verdict.
SHORTEST_LEAK_SECONDS = thresholds.LATE_SHARE * thresholds.FEWEST_SECONDS
_MOST_INSPECTED = 30  # more than a report shows, because leaks with one holder are merged afterwards


@dataclass(frozen=True)
class Work:
    """The intervals between start-up and exit. Trends count in these."""

    intervals: list[int]
    interval_ms: int

    @property
    def tick(self) -> float:
        """The seconds in one interval."""
        return self.interval_ms / 1000

    @property
    def seconds(self) -> float:
        return len(self.intervals) * self.tick

    @property
    def is_too_short(self) -> bool:
        return self.seconds < thresholds.FEWEST_SECONDS

    def millisecond(self, index: int) -> int:
        return self.intervals[index] * self.interval_ms

    def has_lasted(self, trend: StackTrend, share: float = thresholds.UNCERTAIN_SHARE) -> bool:
        """Whether the growth lasted for this share of the work, or for long enough in any case."""
        return trend.length >= min(share * len(self.intervals), thresholds.CERTAIN_SECONDS / self.tick)

    def is_steady(self, trend: StackTrend) -> bool:
        is_long = trend.length * self.tick >= SHORTEST_LEAK_SECONDS
        return trend.answer is Answer.GROWS and is_long and self.has_lasted(trend, thresholds.CERTAIN_SHARE)


class FoundGrowth(NamedTuple):
    work: Work
    causes: list[list[StackGrowth]]  # each becomes one finding at most
    bound: float  # the highest rate, per interval, that is not ruled out for a stack in none of the causes


class SuspectedLeak(NamedTuple):
    """What the recorder needs to know to make an `Inspection`. Stacks are indices into the history."""

    call: NativeCall
    stacks: frozenset[int]  # whose blocks to find the holder of. Empty if no holder is wanted
    allocations: float  # the blocks that they gained
    pool: tuple[frozenset[int], int, int] | None  # the stacks and the milliseconds for `BlockAges`, if they are wanted


@functools.lru_cache(maxsize=4)  # the recorder asks for suspects first, and then the judge needs the same analysis
def find_growth(history: AllocationHistory) -> FoundGrowth:
    work = Work(phases.working_intervals(history.activity), history.activity.interval_ms)
    if not work.intervals:
        return FoundGrowth(work, [], 0.0)
    finder = GrowthFinder(history, work.intervals)
    causes = finder.gainers() if work.is_too_short else finder.by_cause()
    return FoundGrowth(work, causes, finder.bound)


def last_working_millisecond(history: AllocationHistory) -> int:
    work = find_growth(history).work
    return work.millisecond(-1) if work.intervals else 0


def suspected_leaks(history: AllocationHistory, accepted: Collection[str]) -> list[SuspectedLeak]:
    work, causes, _ = find_growth(history)
    leaks = [leak for cause in causes if (leak := leaking_part(cause, work))]
    leaks.sort(key=lambda leak: -total_rate(leak))
    suspects, searches = [], 0
    for leak in leaks:
        blamed = largest(leak).blamed
        wants_holder = not (blamed.is_python_code or _is_accepted(blamed, accepted))
        searches += wants_holder
        line = items_line(leak) if wants_holder and searches <= _MOST_INSPECTED else []
        allocations = sum(growth.allocations for growth in line)
        suspects.append(SuspectedLeak(blamed.calls[0], stacks_of(line), allocations, _possible_pool(leak, work)))
    return suspects


def leaking_part(cause: list[StackGrowth], work: Work) -> list[StackGrowth]:
    """The stacks of one cause that grow steadily, if together they gain enough to report."""
    steady = [growth for growth in cause if work.is_steady(growth.trend)]
    gain, blocks = total_gain(steady), sum(growth.allocations for growth in steady)
    if gain < thresholds.LEAST_LEAK and blocks < thresholds.FEWEST_ITEMS:
        return []
    may_be_a_log = is_one_buffer(steady) or largest(steady).blamed.is_python_object
    return [] if may_be_a_log and gain < thresholds.LEAST_DATA else steady


def _possible_pool(leak: list[StackGrowth], work: Work) -> tuple[frozenset[int], int, int] | None:
    """A pool that is filling slows down, but chance can hide that. The ages of its blocks tell it from a leak."""
    items = [growth for growth in leak if growth.allocation_rate]
    if not any(growth.gives_back or growth.trend.has_slowed for growth in items):
        return None
    trend = largest(items).trend
    return stacks_of(items), work.millisecond(trend.start), work.millisecond(trend.end)


def is_pool(ages: BlockAges | None) -> bool:
    """A pool frees old blocks, and a leak does not. A growing backlog does, but the oldest first."""
    if ages is None or ages.is_in_order:
        return False
    return ages.freed >= max(thresholds.FEWEST_ITEMS, thresholds.REPLACED_SHARE * ages.old)


def items_line(leak: list[StackGrowth]) -> list[StackGrowth]:
    """The stacks of the line that makes the items. The path to an item also leads through its container."""
    items = [growth for growth in leak if growth.allocation_rate] or leak
    call = largest(items).blamed.calls[0]
    return [growth for growth in items if growth.blamed.calls[0] == call]


def fingerprint_parts(blamed: BlamedStack) -> list[str]:
    """A fingerprint is made from the function's name, since not every build has line numbers."""
    frame = blamed.calls[0].frame()
    return [Kind.NATIVE_GROWTH.value, *([] if blamed.is_python_code else [frame.function or frame.module])]


def _is_accepted(blamed: BlamedStack, accepted: Collection[str]) -> bool:
    return (
        stamped(Finding.of(Kind.NATIVE_GROWTH, Advice("", "")), fingerprint_parts(blamed), ()).fingerprint in accepted
    )


def largest(growths: list[StackGrowth]) -> StackGrowth:
    """The fastest-growing stack of the fastest-growing line."""
    lines: dict[NativeCall, list[StackGrowth]] = {}
    for growth in growths:
        lines.setdefault(growth.blamed.calls[0], []).append(growth)
    return max(max(lines.values(), key=total_rate), key=lambda growth: growth.trend.rate)


def is_one_buffer(growths: list[StackGrowth]) -> bool:
    return not any(growth.allocation_rate for growth in growths)


def total_gain(growths: Iterable[StackGrowth]) -> float:
    return sum(growth.trend.gain for growth in growths)


def total_rate(growths: Iterable[StackGrowth]) -> float:
    return sum(growth.trend.rate for growth in growths)


def stacks_of(growths: Iterable[StackGrowth]) -> frozenset[int]:
    return frozenset(itertools.chain.from_iterable(growth.stacks for growth in growths))
