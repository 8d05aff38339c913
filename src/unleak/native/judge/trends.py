"""Decides whether the memory of a call stack grows, by asking `series.estimate`.

The estimator expects growth at an even pace that stands out from the noise. Native memory often grows otherwise, so
this module chooses the points to show it: every interval, or a table's resizes, or a summary of each long part of a
noisy run, or every interval against the work done in place of the time.
"""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from unleak.series import Answer, Point, Trend, estimate
from unleak.thresholds import native as thresholds
from unleak.thresholds import series


@dataclass(frozen=True)
class StackTrend:
    """A period of growth, in intervals. A flat trend with a rate grew and then stopped."""

    answer: Answer
    start: int
    end: int
    rate: float
    bound: float  # the highest rate at the end of the run that is not ruled out
    last_resize: int = 0  # only for a table that doubles
    has_slowed: bool = False

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def gain(self) -> float:
        return self.rate * self.length

    @property
    def doubles(self) -> bool:
        return self.last_resize > 0


class _Resize(NamedTuple):
    start: int
    end: int
    added: int  # bytes


def measure(values: Sequence[int], work: Sequence[int] = ()) -> StackTrend:
    """`work` is a running count of what the program has done, so that a leak that slows it down is still steady."""
    held = before_drop(values)
    was_dropped_early = len(held) < (1 - series.LEVEL_SHARE) * len(values)
    if table := _at_resizes(held, len(values)):
        return replace(table, answer=Answer.FLAT) if was_dropped_early else table
    judged = values if was_dropped_early else held
    trend = estimate(_points(judged))
    if trend.answer is Answer.GROWS:
        return _growing(judged, trend)
    if under_noise := _in_long_parts(judged):
        return under_noise
    if trend.answer is Answer.UNDECIDED:
        return _undecided(judged, trend, work)
    return _stopped(held if was_dropped_early else held[: trend.start + 1], trend.high)


def are_alike(one: float, other: float) -> bool:
    """Whether two rates are the same, as far as a run's noise lets us tell."""
    return min(one, other) >= thresholds.SAME_RATE * max(one, other)


def late_part(start: int, end: int) -> int:
    """Where the last part of a period begins, which is taken to be free of warm-up."""
    return int(end - thresholds.LATE_SHARE * (end - start))


def _points(values: Sequence[int]) -> list[Point]:
    return list(map(Point, itertools.count(), values))


def _is_even(trend: Trend, share: float = thresholds.EVEN_SHARE) -> bool:
    return trend.answer is Answer.GROWS and trend.low >= share * trend.rate


def _growing(values: Sequence[int], trend: Trend) -> StackTrend:
    """Growth that slowed down is a leak after a warm-up only if it has become even. Otherwise a cache is filling."""
    floor, end = kept(values), len(values) - 1
    middle = (trend.start + end) // 2
    if floor[end] - floor[middle] >= thresholds.SAME_RATE * (floor[middle] - floor[trend.start]):
        return StackTrend(Answer.GROWS, trend.start, end, trend.rate, trend.high)
    late = estimate(_points(values[middle:]))
    if _is_even(late):
        return StackTrend(Answer.GROWS, trend.start, end, late.rate, late.high, has_slowed=True)
    return replace(_undecided(values, trend), has_slowed=True)


def _undecided(values: Sequence[int], trend: Trend, work: Sequence[int] = ()) -> StackTrend:
    floor, end = kept(values), len(values) - 1
    start = max(trend.start, late_part(0, end))
    rate = (floor[end] - floor[start]) / max(1, end - start)
    by_work = estimate(list(map(Point, work, values)))
    if rate and _is_even(by_work):
        return StackTrend(Answer.GROWS, by_work.start, end, rate, trend.high)
    return StackTrend(Answer.UNDECIDED, start, end, rate, trend.high)


def _stopped(values: Sequence[int], bound: float) -> StackTrend:
    """Measure the growth in `values`, which end where the memory levelled off."""
    floor = kept(values)
    end = floor.index(floor[-1])
    trend = estimate(_points(floor[: end + 1]))
    has_grown = trend.answer is not Answer.FLAT and trend.steps >= series.ENOUGH_RISES
    return StackTrend(Answer.FLAT, trend.start, end, trend.gain / trend.steps if has_grown else 0.0, bound)


def _in_long_parts(values: Sequence[int]) -> StackTrend | None:
    """Growth that is small beside a sawtooth or noise shows in the minimum or the mean of each long part of the run."""
    swing = max(peak - value for peak, value in zip(itertools.accumulate(values, max), values, strict=True))
    # The estimator sees a gain of MARGIN swings unaided. Clearly above that, its answer for the whole series stands.
    most_hidden = series.MARGIN * (series.MARGIN * swing)
    for count, even_share in thresholds.PARTS:
        if not swing or len(values) < count:
            continue
        edges = [len(values) * part // count for part in range(1, count + 1)]  # the first part may be warm-up
        parts = [range(start, end) for start, end in itertools.pairwise(edges)]
        lows = [Point(index, values[index]) for index in (min(part, key=values.__getitem__) for part in parts)]
        means = [Point(statistics.fmean(part), statistics.fmean(values[part.start : part.stop])) for part in parts]
        # The means of a plain sawtooth creep a little, as its teeth slide through the parts.
        for trend in (estimate(lows), estimate(means, noise=series.RISE_SWINGS * swing)):
            if _is_even(trend, even_share) and trend.share == 1 and trend.gain <= most_hidden:
                return StackTrend(Answer.GROWS, edges[0], len(values) - 1, trend.rate, trend.high)
    return None


def kept(values: Sequence[int]) -> list[int]:
    """For each moment, the memory that is allocated then and never given back later."""
    return list(itertools.accumulate(reversed(values), min))[::-1]


def hardly_falls(values: Sequence[int]) -> bool:
    falls = sum(after < before for before, after in itertools.pairwise(values))
    return falls <= thresholds.FALLING_SHARE * len(values)


def before_drop(values: Sequence[int]) -> Sequence[int]:
    """Cut off a large final fall: a container that is destroyed at the end has still grown."""
    top = len(values) - 1
    while top and values[top - 1] >= values[top]:
        top -= 1
    if not values[top] - values[-1] > thresholds.DROP_SHARE * (values[top] - values[0]) > 0:
        return values
    while values[top + 1] == values[top]:
        top += 1
    return values[: top + 1]


def _at_resizes(values: Sequence[int], length: int) -> StackTrend | None:
    """The trend of a hash table or a vector that doubles, or None if the values do not look like one.

    Its size is constant between resizes. So it is judged at those, and counts as growing until the next is overdue.
    """
    resizes = _resizes(kept(values))
    if len(resizes) < series.ENOUGH_RISES:
        return None
    first, second, third = resizes[-3:]
    factor, wait = third.added / second.added, third.start - second.start
    if factor < thresholds.LEAST_RESIZE_FACTOR or not are_alike(factor, second.added / first.added):
        return None
    # A larger table takes longer to fill, and the wait for a resize is longer than the resize itself.
    if wait <= second.start - first.start or third.start - second.end <= third.end - third.start:
        return None
    if not hardly_falls(values[first.start :]):
        return None
    times = [0, *(resize.start for resize in resizes)]
    trend = estimate([Point(time, max(values[before : time + 1])) for before, time in itertools.pairwise([0, *times])])
    if trend.answer is not Answer.GROWS:
        return None
    rate = second.added / wait  # the room that the second resize added was used up by the time of the third
    start, idle = times[trend.start], length - third.start
    # A resize so large that it is an outlier does not excuse a wait that is longer still.
    if idle > thresholds.LATE_RESIZE * min(factor, series.OUTLIER_FACTOR) * wait:
        return StackTrend(Answer.FLAT, start, third.start, rate, third.added / idle, last_resize=third.start)
    return StackTrend(Answer.GROWS, start, len(values) - 1, rate, rate, last_resize=third.start)


def _resizes(floor: Sequence[int]) -> list[_Resize]:
    """The rises of a series that never falls.

    Tables that fill side by side resize at nearly the same time. So rises count as one unless the pause between them
    is at least half as long as any table would wait. Steady growth then makes just one long rise.
    """
    least_pause = (thresholds.LEAST_RESIZE_FACTOR - 1) / 2  # as a share of the time since the first rise
    resizes: list[_Resize] = []
    for time, (before, after) in enumerate(itertools.pairwise(floor), 1):
        if after == before:
            continue
        if resizes and time - resizes[-1].end <= least_pause * (time - resizes[0].start):
            resizes[-1] = _Resize(resizes[-1].start, time, resizes[-1].added + after - before)
        else:
            resizes.append(_Resize(time, time, after - before))
    return resizes
