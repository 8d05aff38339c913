"""Finds the call stacks whose live memory grows, and gathers them by the function that asks for it."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from unleak.native import shapes
from unleak.native.ledger import Ledger
from unleak.native.modules import Modules
from unleak.native.recording import Recording
from unleak.native.shapes import Course, Trend
from unleak.native.stacks import Origin, Stacks

_FEWEST_CHANGES = 3
_FEWEST_ITEMS, _MANY_ITEMS = 10, 50
_NEARBY_LINES = 2
_CROWD = 3


@dataclass(frozen=True)
class Growth:
    """Of one stack, or of several that show it only together. Its trend counts in working intervals."""

    stacks: tuple[int, ...]
    origin: Origin
    trend: Trend
    allocation_rate: float
    gives_back: bool  # it often shrinks, even as it grows


class Growths:
    def __init__(self, recording: Recording, working: Sequence[int], modules: Modules) -> None:
        self._working = working
        self._work = list(itertools.accumulate(recording.intervals[index].frees for index in working))
        self.ledger = Ledger(recording, working)
        stacks = Stacks(recording, modules, self.ledger.stacks)
        self._origins = {stack: stacks.origin(stack) for stack in self.ledger.stacks}

    def by_cause(self) -> list[list[Growth]]:
        functions = _grouped(self._origins, lambda stack: _function(self._origins[stack]))
        found = [growths for stacks in functions if (growths := self._in_function(stacks))]
        everything = [growth for growths in found for growth in growths]
        losses = [loss for stacks in functions if (loss := self._loss(stacks))] if found else []
        found = [[growth for growth in growths if not _table_is_full(growth, everything)] for growths in found]
        return _with_containers([growths for growths in found if growths and not _replaces(growths, losses)])

    def gainers(self) -> list[list[Growth]]:
        """For a run too short to show a shape: by function, the stacks that gained many allocations."""
        found: dict[Hashable, list[Growth]] = defaultdict(list)
        first, last, length = self._working[0], self._working[-1], len(self._working)
        for stack, origin in self._origins.items():
            curve = self.ledger.curve([stack])
            peak = max(last, last + 1, key=curve.counts.__getitem__)  # the end may already be freeing
            gain, added = (series[peak] - series[first] for series in (curve.floors, curve.counts))
            if added >= _FEWEST_ITEMS and shapes.hardly_falls(curve.counts[first : peak + 1]):
                trend = Trend(Course.STEADY, 0, length, gain / length)
                found[_function(origin)].append(Growth((stack,), origin, trend, added / length, gives_back=False))
        return list(found.values())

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
        return [] if rate and 0.75 * rate <= self._loss(others) <= 1.33 * rate else _without_strays(found)

    def _growth(self, stacks: tuple[int, ...]) -> Growth | None:
        if self.ledger.change_count(stacks) < _FEWEST_CHANGES:
            return None
        curve = self.ledger.curve(stacks)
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
        gives_back = not shapes.hardly_falls(levels[late : trend.end + 1])
        if gives_back and not (is_piling_up or trend.doubles):
            return None
        since, until = self._working[late], self._working[trend.end]
        largest = max(stacks, key=lambda stack: self.ledger.gained(stack, since, until))
        allocation_rate = trend.rate * added / gain if is_piling_up else 0.0
        return Growth(stacks, self._origins[largest], trend, allocation_rate, gives_back)

    def _loss(self, stacks: Iterable[int]) -> float:
        """The rate at which they shrink, if they do so steadily."""
        trend = shapes.climb([-level for level in self._at_work(self.ledger.curve(stacks).levels)], self._work)
        return trend.rate if trend and trend.course is not Course.STOPPED else 0.0

    def _at_work(self, series: list[int]) -> list[int]:
        return [series[index] for index in self._working]


def _grouped(stacks: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for stack in stacks:
        groups[key(stack)].append(stack)
    return list(groups.values())


def _function(origin: Origin) -> Hashable:
    """Without symbols, a whole module is one function. So is all Python code."""
    call = origin.calls[0]
    return None if origin.is_python_code else (call.module, call.file, call.function)


def _steady_rate(growths: list[Growth]) -> float:
    return sum(growth.trend.rate for growth in growths if growth.trend.course is not Course.STOPPED)


def _without_strays(growths: list[Growth]) -> list[Growth]:
    """Many stacks may feed one cache. While most of them level off, a few keep their pace by chance."""
    caching = [growth for growth in growths if growth.gives_back or growth.trend.fell_off]
    strays = [growth for growth in caching if growth.trend.course is Course.STEADY]
    if len(caching) - len(strays) < max(_CROWD, len(strays)):
        return growths
    return [replace(g, trend=replace(g.trend, course=Course.SLOWING)) if g in strays else g for g in growths]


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


def _with_containers(functions: list[list[Growth]]) -> list[list[Growth]]:
    """In `nodes.insert(id, Node::new())` two functions allocate, but there is one cause."""
    causes: list[list[Growth]] = []
    for growths in functions:
        related = [
            cause
            for cause in causes
            if any(_stores(one, other) or _stores(other, one) for one in growths for other in cause)
        ]
        causes = [cause for cause in causes if cause not in related]
        causes.append([*itertools.chain(*related), *growths])
    return causes


def _stores(container: Growth, items: Growth) -> bool:
    """Whether it grows where the function that makes the items is called. With no line to go by, only a table does."""
    if {container.trend.course, items.trend.course} != {Course.STEADY} or not items.allocation_rate:
        return False
    site = container.origin.calls[0]
    return any(
        (caller.module, caller.function) == (site.module, site.function)
        and (abs(caller.line - site.line) <= _NEARBY_LINES if site.line else container.trend.doubles)
        for caller in items.origin.calls[1:2]
    )
