"""Finds the call stacks whose live memory grows, and gathers them by the function that asks for it."""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from unleak.native import shapes
from unleak.native.modules import Modules
from unleak.native.recording import Change, Recording
from unleak.native.shapes import Course, Trend
from unleak.native.stacks import Origin, Stacks

_FEWEST_CHANGES = 3
_MANY_ITEMS = 50


@dataclass(frozen=True)
class Curve:
    """What some stacks hold, in each interval of the whole run."""

    levels: list[int]  # at its end
    floors: list[int]  # at its lowest, which is free of what a step allocates and frees again
    counts: list[int]  # the allocations that make up the floor


@dataclass(frozen=True)
class Growth:
    """Of one stack, or of several that show it only together. Its trend counts in working intervals."""

    stacks: tuple[int, ...]
    origin: Origin
    trend: Trend
    allocation_rate: float


class Growths:
    def __init__(self, recording: Recording, working: Sequence[int], modules: Modules) -> None:
        self._recording = recording
        self._working = working
        self._work = list(itertools.accumulate(recording.intervals[index].frees for index in working))
        # For each stack that changed during the work: its changes, each with its interval in the place of the stack.
        active = {stack for index in working for stack in recording.intervals[index].stacks}
        self._changes = {stack: array("q") for stack in active}
        for index, interval in enumerate(recording.intervals):
            for change in interval.changes(among=active):
                self._changes[change.stack].extend((index, *change[1:]))
        stacks = Stacks(recording, modules, active)
        self._origins = {stack: stacks.origin(stack) for stack in sorted(active)}

    def by_function(self) -> list[list[Growth]]:
        functions = _grouped(self._origins, lambda stack: _function(self._origins[stack]))
        found = [growths for stacks in functions if (growths := self._in_function(stacks))]
        everything = [growth for growths in found for growth in growths]
        losses = [loss for stacks in functions if (loss := self._loss(stacks))] if found else []
        found = [[growth for growth in growths if not _table_is_full(growth, everything)] for growths in found]
        return [growths for growths in found if growths and not _replaces(growths, losses)]

    def curve(self, stacks: Iterable[int]) -> Curve:
        length = len(self._recording.intervals)
        gains, counts, dips, dip_counts = ([0] * length for _ in range(4))
        for stack in stacks:
            for index, gain, count, dip, dip_count in zip(*[iter(self._changes[stack])] * 5, strict=True):
                gains[index] += gain
                counts[index] += count
                dips[index] += dip
                dip_counts[index] += dip_count
        return Curve(list(itertools.accumulate(gains)), _lowest(gains, dips), _lowest(counts, dip_counts))

    def _in_function(self, stacks: list[int]) -> list[Growth]:
        """Each stack alone first, so that a noisy one hides no other. Then the rest of each line, and of the function:
        inlining and recursion spread a site over many stacks, and a table moves to whichever of them makes it double.
        """
        found: list[Growth] = []
        tried: set[tuple[int, ...]] = set()
        for key in (lambda stack: stack, lambda stack: self._origins[stack].calls[0], lambda stack: None):
            settled = {stack for growth in found for stack in growth.stacks}
            groups = {tuple(group) for group in _grouped((s for s in stacks if s not in settled), key)} - tried
            tried |= groups
            found += filter(None, map(self._growth, sorted(groups)))
        # Stacks can take turns in a bounded buffer, so that one gains what another loses.
        rate = _steady_rate(found)
        others = set(stacks) - {stack for growth in found for stack in growth.stacks}
        return [] if rate and 0.75 * rate <= self._loss(others) <= 1.33 * rate else found

    def _growth(self, stacks: tuple[int, ...]) -> Growth | None:
        if sum(len(self._changes[stack]) for stack in stacks) < _FEWEST_CHANGES * len(Change._fields):
            return None
        curve = self.curve(stacks)
        levels, floors, counts = (self._at_work(series) for series in (curve.levels, curve.floors, curve.counts))
        # The floor of a buffer that `realloc` extends dips to nothing each time, so its level is tried too.
        trend = (
            shapes.climb(floors, self._work)
            or shapes.doubling(levels)
            or shapes.climb(levels, self._work)
            or shapes.drift(floors)
        )
        if trend is None:
            return None
        late = trend.start + trend.length * 3 // 5
        gain, added = (kept[-1] - kept[min(late, len(kept) - 1)] for kept in map(shapes.kept, (floors, counts)))
        is_piling_up = gain > 0 and added > 0 and not trend.doubles
        # A fixed number of allocations grows only if they are extended. A full queue's size merely wanders.
        if not (is_piling_up or trend.doubles or shapes.hardly_falls(levels[late : trend.end + 1])):
            return None
        since, until = self._working[late], self._working[trend.end]
        largest = max(stacks, key=lambda stack: self._gained(stack, since, until))
        return Growth(stacks, self._origins[largest], trend, trend.rate * added / gain if is_piling_up else 0.0)

    def _gained(self, stack: int, after: int, until: int) -> int:
        changes = self._changes[stack]
        return sum(gain for index, gain in zip(changes[::5], changes[1::5], strict=True) if after < index <= until)

    def _loss(self, stacks: Iterable[int]) -> float:
        """The rate at which they shrink, if they do so steadily."""
        trend = shapes.climb([-level for level in self._at_work(self.curve(stacks).levels)], self._work)
        return trend.rate if trend and trend.course is not Course.STOPPED else 0.0

    def _at_work(self, series: list[int]) -> list[int]:
        return [series[index] for index in self._working]


def _lowest(gains: list[int], dips: list[int]) -> list[int]:
    return [start + dip for start, dip in zip(itertools.accumulate(gains, initial=0), dips, strict=False)]


def _grouped(stacks: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for stack in stacks:
        groups[key(stack)].append(stack)
    return list(groups.values())


def _function(origin: Origin) -> Hashable:
    """Without symbols, a whole module is one function. So is all Python code."""
    return None if origin.is_python_code else (origin.calls[0].module, origin.calls[0].function)


def _steady_rate(growths: list[Growth]) -> float:
    return sum(growth.trend.rate for growth in growths if growth.trend.course is not Course.STOPPED)


def _replaces(growths: list[Growth], losses: list[float]) -> bool:
    """Whether it gains just what is lost elsewhere, as when new entries push old ones out of a full cache."""
    rate = _steady_rate(growths)
    return rate > 0 and any(0.75 * rate <= loss <= 1.33 * rate for loss in (*losses, sum(losses)))


def _table_is_full(table: Growth, everything: list[Growth]) -> bool:
    """A table is silent between doublings. Its items, which are made close by, tell sooner that it has stopped."""
    if not table.trend.doubles:
        return False
    courses = {
        other.trend.course
        for other in everything
        if other.allocation_rate * other.trend.length >= _MANY_ITEMS
        and 2 * other.trend.end >= table.trend.start + 0.85 * table.trend.end
        and _are_close(table.origin, other.origin)
    }
    return bool(courses) and Course.STEADY not in courses


def _are_close(one: Origin, other: Origin) -> bool:
    return not {call.function for call in one.calls[:2]}.isdisjoint(call.function for call in other.calls[:3])
