"""Finds the call stacks whose live memory grows, and gathers them by the function that asks for it."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from unleak.native import trends
from unleak.native.history import StackHistory
from unleak.native.modules import Modules
from unleak.native.recording import Recording
from unleak.native.stacks import BlamedStack, Stacks
from unleak.native.trends import StackTrend
from unleak.series import Answer
from unleak.thresholds import native as thresholds


@dataclass(frozen=True)
class StackGrowth:
    """Of one stack, or of several that show it only together. Its trend counts in working intervals."""

    stacks: tuple[int, ...]
    blamed: BlamedStack
    trend: StackTrend
    allocation_rate: float
    gives_back: bool  # it often shrinks, even as it grows

    @property
    def allocations(self) -> float:
        return self.allocation_rate * self.trend.length

    def in_doubt(self) -> "StackGrowth":
        is_growing = self.trend.answer is Answer.GROWS
        return replace(self, trend=replace(self.trend, answer=Answer.UNDECIDED)) if is_growing else self


class GrowthFinder:
    def __init__(self, recording: Recording, working: Sequence[int], modules: Modules) -> None:
        self.bound = 0.0  # after `by_cause`: the highest rate not ruled out for a stack that it did not return
        self._working = working
        self._work = list(itertools.accumulate(recording.intervals[index].frees for index in working))
        self.history = StackHistory(recording, working)
        self.stacks = Stacks(recording, modules, self.history.stacks)
        self._blamed = {stack: self.stacks.blamed(stack) for stack in self.history.stacks}

    def by_cause(self) -> list[list[StackGrowth]]:
        functions = _grouped(self._blamed, lambda stack: _function(self._blamed[stack]))
        found = [growths for stacks in functions if (growths := self._in_function(stacks))]
        everything = [growth for growths in found for growth in growths]
        losses = list(map(self._loss, functions)) if found else []
        found = [[growth for growth in growths if not _table_is_full(growth, everything)] for growths in found]
        return _with_containers([growths for growths in found if growths and not _replaces(growths, losses)])

    def gainers(self) -> list[list[StackGrowth]]:
        """For a run too short to show a trend: by function, the stacks that gained many allocations."""
        found: dict[Hashable, list[StackGrowth]] = defaultdict(list)
        first, last, length = self._working[0], self._working[-1], len(self._working)
        for stack, blamed in self._blamed.items():
            held = self.history.held([stack])
            peak = max(last, last + 1, key=held.counts.__getitem__)  # the end may already be freeing
            gain, added = (series[peak] - series[first] for series in (held.floors, held.counts))
            if added >= thresholds.FEWEST_ITEMS and trends.hardly_falls(held.counts[first : peak + 1]):
                trend = StackTrend(Answer.UNDECIDED, 0, length, gain / length, bound=math.inf)
                found[_function(blamed)].append(StackGrowth((stack,), blamed, trend, added / length, gives_back=False))
        return list(found.values())

    def _in_function(self, stacks: list[int]) -> list[StackGrowth]:
        """Each stack alone first, so that a noisy one hides no other. Then the rest of each line, and of the function:
        inlining and recursion spread a site over many stacks, and a table moves to whichever of them makes it double.
        """
        found: list[StackGrowth] = []
        tried: set[tuple[int, ...]] = set()
        for key in (lambda stack: stack, lambda stack: self._blamed[stack].calls[0], lambda stack: None):
            settled = {stack for growth in found if _is_settled(growth) for stack in growth.stacks}
            groups = {tuple(group) for group in _grouped((s for s in stacks if s not in settled), key)} - tried
            tried |= groups
            for wider in filter(None, map(self._growth, sorted(groups))):
                found = [*(growth for growth in found if growth.stacks[0] not in wider.stacks), wider]
        found = self._with_turns_joined(found, stacks)
        # Stacks can take turns in a bounded buffer, so that one gains what another loses.
        others = set(stacks) - {stack for growth in found for stack in growth.stacks}
        return [] if _steady_rate(found) and _replaces(found, [self._loss(others)]) else _by_majority(found)

    def _with_turns_joined(self, found: list[StackGrowth], stacks: list[int]) -> list[StackGrowth]:
        """One leak may reach its line by several ways in turn, as it does while Python's lines are being marked.

        Each stack then grows by fits, and only their sum is even.
        """
        for line in dict.fromkeys(growth.blamed.calls[0] for growth in found if not growth.gives_back):
            on_line = (stack for stack in stacks if self._blamed[stack].calls[0] == line)
            piling = set(filter(self._only_gains_items, on_line))
            parts = [growth for growth in found if piling.issuperset(growth.stacks)]
            others = [growth for growth in found if growth not in parts]
            piling.difference_update(*(growth.stacks for growth in others))
            whole = self._growth(tuple(sorted(piling))) if parts and len(piling) > 1 else None
            if whole and _take_turns([part.trend for part in parts], whole.trend):
                found = [*others, whole]
        return found

    def _only_gains_items(self, stack: int) -> bool:
        if self.history.change_count([stack]) < thresholds.FEWEST_CHANGES:
            return False
        counts = self._at_work(self.history.held([stack]).counts)
        return counts == sorted(counts) and counts[-1] - counts[0] >= thresholds.FEWEST_ITEMS

    def _growth(self, stacks: tuple[int, ...]) -> StackGrowth | None:
        if self.history.change_count(stacks) < thresholds.FEWEST_CHANGES:
            return None
        held = self.history.held(stacks)
        levels, floors, counts = (self._at_work(series) for series in (held.levels, held.floors, held.counts))
        trend = trends.measure(floors, self._work)
        if trend.answer is not Answer.GROWS and levels != floors:
            # The floor of a buffer that `realloc` extends dips to nothing each time, so its level is tried too.
            by_level = trends.measure(levels, self._work)
            if by_level.answer is Answer.GROWS or (not trend.rate and trends.hardly_falls(levels)):
                trend = by_level
        late = trend.end - math.ceil(thresholds.LATE_SHARE * trend.length)
        gain, added = (values[trend.end] - min(values[late : trend.end + 1]) for values in (floors, counts))
        is_piling_up = gain > 0 and added > 0 and not trend.doubles
        # A fixed number of allocations grows only if they are extended. A full queue's size merely wanders.
        gives_back = not trends.hardly_falls(levels[late : trend.end + 1])
        if gives_back and trend.rate and not trend.doubles:
            is_piling_up = is_piling_up and trends.measure(counts, self._work).rate > 0
        if not trend.rate or (gives_back and not (is_piling_up or trend.doubles)):
            self.bound = max(self.bound, trend.bound)
            return None
        since, until = self._working[late], self._working[trend.end]
        largest = max(stacks, key=lambda stack: self.history.gained(stack, since, until))
        allocation_rate = trend.rate * added / gain if is_piling_up else 0.0
        return StackGrowth(stacks, self._blamed[largest], trend, allocation_rate, gives_back)

    def _loss(self, stacks: Iterable[int]) -> StackTrend:
        """Their shrinking, as growth."""
        return trends.measure([-level for level in self._at_work(self.history.held(stacks).levels)], self._work)

    def _at_work(self, series: list[int]) -> list[int]:
        return [series[index] for index in self._working]


def _grouped(stacks: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for stack in stacks:
        groups[key(stack)].append(stack)
    return list(groups.values())


def _function(blamed: BlamedStack) -> Hashable:
    """Without symbols, a whole module is one function. So is all Python code."""
    call = blamed.calls[0]
    return None if blamed.is_python_code else (call.module, call.file, call.function)


def _is_settled(growth: StackGrowth) -> bool:
    """One buffer that does not grow steadily may be a table that has moved on to another stack."""
    return growth.trend.answer is Answer.GROWS or growth.allocations >= thresholds.FEWEST_ITEMS


def _take_turns(parts: list[StackTrend], whole: StackTrend) -> bool:
    """Whether their sum is as even as any of them, and has a rate that they miss."""
    if whole.answer is not Answer.GROWS or whole.has_slowed or whole.rate < thresholds.EVEN_SHARE * whole.bound:
        return False
    # The last turn alone is even, and turns that get longer look like a table's doublings.
    lasting = (part for part in parts if part.length >= thresholds.CERTAIN_SHARE * whole.length and not part.doubles)
    growing = [part for part in lasting if part.answer is Answer.GROWS and part.rate]
    slack = thresholds.SAME_SUM_SHARE
    is_as_even = all(whole.bound / whole.rate <= part.bound / part.rate + slack for part in growing)
    return is_as_even and not math.isclose(sum(part.rate for part in growing), whole.rate, rel_tol=slack)


def _steady_rate(growths: list[StackGrowth]) -> float:
    return sum(growth.trend.rate for growth in growths if growth.trend.answer is not Answer.FLAT)


def _is_same_rate(loss: float, gain: float) -> bool:
    low, high = thresholds.SAME_RATE
    return low * gain <= loss <= high * gain


def _by_majority(growths: list[StackGrowth]) -> list[StackGrowth]:
    """Many stacks may feed one cache. While most of them level off, a few keep their pace by chance."""
    reusing = [growth for growth in growths if growth.gives_back or growth.trend.has_slowed]
    steady = [growth for growth in reusing if growth.trend.answer is Answer.GROWS]
    if len(reusing) - len(steady) < max(thresholds.FEWEST_SLOWING, len(steady)):
        return growths
    return [growth.in_doubt() if growth in steady else growth for growth in growths]


def _replaces(growths: list[StackGrowth], losses: list[StackTrend]) -> bool:
    """Whether it gains just what is lost elsewhere, as when new entries push old ones out of a full cache."""
    if not (rate := _steady_rate(growths)):
        return False
    # Among hundreds of functions, one that is freeing just now has the same rate by chance.
    least = thresholds.SAME_LENGTH_SHARE * max(growth.trend.length for growth in growths)
    rates = [loss.rate for loss in losses if loss.answer is not Answer.FLAT and loss.length >= least]
    return any(_is_same_rate(loss, rate) for loss in (*rates, sum(rates)))


def _table_is_full(table: StackGrowth, everything: list[StackGrowth]) -> bool:
    """A table shows nothing between doublings. Its items, which are made close by, show sooner that it has stopped."""
    if not table.trend.doubles:
        return False
    answers = {
        other.trend.answer
        for other in everything
        if other.allocations >= thresholds.TABLE_ITEMS
        and other.trend.end >= table.trend.start + thresholds.TABLE_ITEMS_SHARE * table.trend.length
        and _are_close(table.blamed, other.blamed)
    }
    return bool(answers) and Answer.GROWS not in answers


def _are_close(table: BlamedStack, items: BlamedStack) -> bool:
    functions = {call.function for call in table.calls[: thresholds.TABLE_CALLERS]}
    return any(call.function in functions for call in items.calls[: thresholds.ITEM_CALLERS])


def _with_containers(functions: list[list[StackGrowth]]) -> list[list[StackGrowth]]:
    """In `nodes.insert(id, Node::new())` two functions allocate, but there is one cause."""
    causes: list[list[StackGrowth]] = []
    for growths in functions:
        related = [
            cause
            for cause in causes
            if any(_stores(one, other) or _stores(other, one) for one in growths for other in cause)
        ]
        causes = [cause for cause in causes if cause not in related]
        causes.append([*itertools.chain(*related), *growths])
    return causes


def _stores(container: StackGrowth, items: StackGrowth) -> bool:
    """Whether it grows where the function that makes the items is called. With no line to go by, only a table does."""
    if {container.trend.answer, items.trend.answer} != {Answer.GROWS} or not items.allocation_rate:
        return False
    site = container.blamed.calls[0]
    return any(
        (caller.module, caller.function) == (site.module, site.function)
        and (abs(caller.line - site.line) <= thresholds.NEARBY_LINES if site.line else container.trend.doubles)
        for caller in items.blamed.calls[1:2]
    )
