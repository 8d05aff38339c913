"""Finds the call stacks whose allocated memory grows, and groups those that have one cause."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from unleak.native.events import AllocationHistory, BlamedStack
from unleak.native.judge import trends
from unleak.native.judge.held import change_count, gained, held_by
from unleak.native.judge.trends import StackTrend
from unleak.series import Answer
from unleak.thresholds import native as thresholds
from unleak.thresholds.series import ENOUGH_RISES


@dataclass(frozen=True)
class StackGrowth:
    """The growth of one call stack, or of several whose growth shows only in their sum."""

    stacks: tuple[int, ...]
    blamed: BlamedStack
    trend: StackTrend
    allocation_rate: float  # blocks gained per interval: 0 for a buffer that is enlarged
    gives_back: bool  # it often frees memory, even as it grows

    @property
    def allocations(self) -> float:
        return self.allocation_rate * self.trend.length

    def in_doubt(self) -> "StackGrowth":
        is_growing = self.trend.answer is Answer.GROWS
        return replace(self, trend=replace(self.trend, answer=Answer.UNDECIDED)) if is_growing else self


class GrowthFinder:
    def __init__(self, history: AllocationHistory, working: Sequence[int]) -> None:
        self.bound = 0.0  # after `by_cause`: the highest rate not ruled out for a stack that it did not return
        self._history, self._working = history, working
        self._work = list(itertools.accumulate(history.activity.intervals[index].frees for index in working))
        self._blamed = {index: history.blamed[stack.blamed] for index, stack in enumerate(history.stacks)}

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
            held = held_by(self._history, [stack])
            peak = max(last, last + 1, key=held.counts.__getitem__)  # the end may already be freeing
            gain, added = (series[peak] - series[first] for series in (held.floors, held.counts))
            if added >= thresholds.FEWEST_ITEMS and trends.hardly_falls(held.counts[first : peak + 1]):
                trend = StackTrend(Answer.UNDECIDED, 0, length, gain / length, bound=math.inf)
                found[_function(blamed)].append(StackGrowth((stack,), blamed, trend, added / length, gives_back=False))
        return list(found.values())

    def _in_function(self, stacks: list[int]) -> list[StackGrowth]:
        """Judge each stack alone first, so that a noisy one hides no other. Then sum the rest by line and by function.

        Inlining spreads one allocation over many stacks, and a table is charged to whichever stack last resized it.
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
        """Judge the stacks of one line by their sum, if they only gain blocks and that sum grows evenly.

        One leak may reach its line through several callers in turn, so that each stack grows only in bursts.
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
        if change_count(self._history, [stack]) < ENOUGH_RISES:
            return False
        counts = self._at_work(held_by(self._history, [stack]).counts)
        return counts == sorted(counts) and counts[-1] - counts[0] >= thresholds.FEWEST_ITEMS

    def _growth(self, stacks: tuple[int, ...]) -> StackGrowth | None:
        if change_count(self._history, stacks) < ENOUGH_RISES:
            return None
        held = held_by(self._history, stacks)
        levels, floors, counts = (self._at_work(series) for series in (held.levels, held.floors, held.counts))
        trend = trends.measure(floors, self._work)
        if trend.answer is not Answer.GROWS and levels != floors:
            # The floor of a buffer that `realloc` extends dips to nothing each time, so its level is tried too.
            by_level = trends.measure(levels, self._work)
            if by_level.answer is Answer.GROWS or (not trend.rate and trends.hardly_falls(levels)):
                trend = by_level
        late = trends.late_part(trend.start, trend.end)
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
        largest = max(stacks, key=lambda stack: gained(self._history, stack, since, until))
        allocation_rate = trend.rate * added / gain if is_piling_up else 0.0
        return StackGrowth(stacks, self._blamed[largest], trend, allocation_rate, gives_back)

    def _loss(self, stacks: Iterable[int]) -> StackTrend:
        """The trend of the memory that these stacks lose."""
        return trends.measure([-level for level in self._at_work(held_by(self._history, stacks).levels)], self._work)

    def _at_work(self, series: list[int]) -> list[int]:
        return [series[index] for index in self._working]


def _grouped(stacks: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for stack in stacks:
        groups[key(stack)].append(stack)
    return list(groups.values())


def _function(blamed: BlamedStack) -> Hashable:
    """Without symbols, a whole module counts as one function. So does all Python code."""
    call = blamed.calls[0]
    return None if blamed.is_python_code else (call.module, call.file, call.function)


def _is_settled(growth: StackGrowth) -> bool:
    """False for one buffer that does not grow steadily, which may be a table that another stack has since resized."""
    return growth.trend.answer is Answer.GROWS or growth.allocations >= thresholds.FEWEST_ITEMS


def _take_turns(parts: list[StackTrend], whole: StackTrend) -> bool:
    """Whether the sum grows evenly, and more so than any part that grew throughout, which would be a leak by itself."""
    if whole.answer is not Answer.GROWS or whole.has_slowed or whole.rate < thresholds.EVEN_SHARE * whole.bound:
        return False
    # Turns that get longer look like a table's doublings.
    steady = (part for part in parts if part.answer is Answer.GROWS and part.rate and not part.doubles)
    lasting = (part for part in steady if part.length >= thresholds.LATE_SHARE * whole.length)
    return all(whole.bound / whole.rate <= part.bound / part.rate for part in lasting)


def _steady_rate(growths: list[StackGrowth]) -> float:
    return sum(growth.trend.rate for growth in growths if growth.trend.answer is not Answer.FLAT)


def _by_majority(growths: list[StackGrowth]) -> list[StackGrowth]:
    """Doubt a few steady stacks among many that slow down: they probably fill one cache, and are steady by chance."""
    reusing = [growth for growth in growths if growth.gives_back or growth.trend.has_slowed]
    steady = [growth for growth in reusing if growth.trend.answer is Answer.GROWS]
    if len(reusing) - len(steady) < max(thresholds.FEWEST_SLOWING, len(steady)):
        return growths
    return [growth.in_doubt() if growth in steady else growth for growth in growths]


def _replaces(growths: list[StackGrowth], losses: list[StackTrend]) -> bool:
    """Whether the stacks gain just what is lost elsewhere, as when new entries push old ones out of a full cache."""
    if not (rate := _steady_rate(growths)):
        return False
    # Among hundreds of functions, one that is freeing just now has the same rate by chance.
    least = thresholds.SAME_LENGTH_SHARE * max(growth.trend.length for growth in growths)
    rates = [loss.rate for loss in losses if loss.answer is not Answer.FLAT and loss.length >= least]
    return any(trends.are_alike(loss, rate) for loss in (*rates, sum(rates)))


def _table_is_full(table: StackGrowth, everything: list[StackGrowth]) -> bool:
    """Whether a table's items, which are allocated close by, have stopped growing. The table shows that much later."""
    if not table.trend.doubles:
        return False
    start, last_resize = table.trend.start, table.trend.last_resize
    answers = {
        other.trend.answer
        for other in everything
        if other.allocations >= thresholds.FEWEST_ITEMS
        and other.trend.end - start >= thresholds.SAME_RATE * (last_resize - start)  # or they did not fill this table
        and _are_close(table.blamed, other.blamed)
    }
    return bool(answers) and Answer.GROWS not in answers


def _are_close(table: BlamedStack, items: BlamedStack) -> bool:
    functions = {call.function for call in table.calls[: thresholds.NEARBY_CALLS]}
    item_calls = items.calls[: 1 + thresholds.NEARBY_CALLS]  # the item's constructor comes first
    return any(call.function in functions for call in item_calls)


def _with_containers(functions: list[list[StackGrowth]]) -> list[list[StackGrowth]]:
    """In `nodes.insert(id, Node::new())` two functions allocate, but there is one cause.

    An item that is stored on another line is joined with its container later, when both turn out to have one holder.
    """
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
    """Whether `container` grows on the line that has the items allocated. Without line numbers it must be a table."""
    if {container.trend.answer, items.trend.answer} != {Answer.GROWS} or not items.allocation_rate:
        return False
    store, (maker, *callers) = container.blamed.calls[0], items.blamed.calls
    # The first call outside a recursion. Without symbols a recursion cannot be seen.
    caller = next((call for call in callers if call.function != maker.function or not call.function), None)
    if caller is None or (caller.module, caller.function) != (store.module, store.function):
        return False
    return caller.line == store.line if store.line else container.trend.doubles
