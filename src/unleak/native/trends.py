"""Puts what a call stack holds in each interval before the estimator, and measures the growth that it finds."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from unleak.series import Answer, Point, Trend, estimate
from unleak.thresholds import native as thresholds


@dataclass(frozen=True)
class StackTrend:
    """The stretch in which it grew, in intervals. A flat one grew and then stopped, or else has no rate."""

    answer: Answer
    start: int
    end: int
    rate: float
    bound: float  # the highest rate at the end that is not ruled out
    doubles: bool = False
    has_slowed: bool = False

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def gain(self) -> float:
        return self.rate * self.length


def measure(values: Sequence[int], work: Sequence[int] = ()) -> StackTrend:
    """`work` is a running count of what the program has done. It excuses a program that merely ran more slowly."""
    held = before_drop(values)
    was_dropped_early = len(held) < (1 - thresholds.DROP_END_SHARE) * len(values)
    if table := _table(held, len(values)):
        return replace(table, answer=Answer.FLAT) if was_dropped_early else table
    judged = values if was_dropped_early else held
    trend = estimate(_points(judged))
    if trend.answer is Answer.GROWS:
        return _growing(judged, trend)
    if under_swings := _under_swings(judged):
        return under_swings
    if trend.answer is Answer.UNDECIDED:
        return _undecided(judged, trend, work)
    return _stopped(held if was_dropped_early else held[: trend.start + 1], trend.high)


def _points(values: Sequence[int]) -> list[Point]:
    return list(map(Point, itertools.count(), values))


def _is_even(trend: Trend, share: float = thresholds.EVEN_SHARE) -> bool:
    return trend.answer is Answer.GROWS and trend.low >= share * trend.rate


def _growing(values: Sequence[int], trend: Trend) -> StackTrend:
    """Growth that began faster is a leak after a warm-up only if it has become even. Or a pool may be filling."""
    floor, end = kept(values), len(values) - 1
    middle = (trend.start + end) // 2
    if floor[end] - floor[middle] >= thresholds.SLOWED_SHARE * (floor[middle] - floor[trend.start]):
        return StackTrend(Answer.GROWS, trend.start, end, trend.rate, trend.high)
    late = estimate(_points(values[middle:]))
    if _is_even(late):
        return StackTrend(Answer.GROWS, trend.start, end, late.rate, late.high, has_slowed=True)
    return replace(_undecided(values, trend), has_slowed=True)


def _undecided(values: Sequence[int], trend: Trend, work: Sequence[int] = ()) -> StackTrend:
    floor, end = kept(values), len(values) - 1
    start = max(trend.start, int((1 - thresholds.UNDECIDED_SHARE) * end))
    rate = (floor[end] - floor[start]) / max(1, end - start)
    by_work = estimate(list(map(Point, work, values)))
    if rate and _is_even(by_work):
        return StackTrend(Answer.GROWS, by_work.start, end, rate, trend.high)
    return StackTrend(Answer.UNDECIDED, start, end, rate, trend.high)


def _stopped(values: Sequence[int], bound: float) -> StackTrend:
    """`values` are those before it was level."""
    floor = kept(values)
    end = floor.index(floor[-1])
    trend = estimate(_points(floor[: end + 1]))
    has_grown = trend.answer is not Answer.FLAT and trend.steps >= thresholds.FEWEST_CHANGES
    return StackTrend(Answer.FLAT, trend.start, end, trend.gain / trend.steps if has_grown else 0.0, bound)


def _under_swings(values: Sequence[int]) -> StackTrend | None:
    """Growth that is small beside a sawtooth or noise shows in the least or the mean of each long part."""
    swing = max(peak - value for peak, value in zip(itertools.accumulate(values, max), values, strict=True))
    for count, even_share in thresholds.PARTS:
        if not swing or len(values) < thresholds.PART_INTERVALS * count:
            continue
        edges = [len(values) * part // count for part in range(1, count + 1)]  # the first part may be warm-up
        parts = [range(start, end) for start, end in itertools.pairwise(edges)]
        lows = [Point(index, values[index]) for index in (min(part, key=values.__getitem__) for part in parts)]
        means = [Point(statistics.fmean(part), statistics.fmean(values[part.start : part.stop])) for part in parts]
        for trend in (estimate(lows), estimate(means, noise=thresholds.MEAN_SWINGS * swing)):
            if _is_even(trend, even_share) and trend.share == 1 and trend.gain <= thresholds.HIDDEN_SWINGS * swing:
                return StackTrend(Answer.GROWS, edges[0], len(values) - 1, trend.rate, trend.high)
    return None


def kept(values: Sequence[int]) -> list[int]:
    """What is held at each moment and not given back later."""
    return list(itertools.accumulate(reversed(values), min))[::-1]


def hardly_falls(values: Sequence[int]) -> bool:
    falls = sum(after < before for before, after in itertools.pairwise(values))
    return falls <= thresholds.FALLING_SHARE * len(values)


def before_drop(values: Sequence[int]) -> Sequence[int]:
    """A container that is dropped at the end has still grown."""
    top = len(values) - 1
    while top and values[top - 1] >= values[top]:
        top -= 1
    if not values[top] - values[-1] > thresholds.DROP_SHARE * (values[top] - values[0]) > 0:
        return values
    while values[top + 1] == values[top]:
        top += 1
    return values[: top + 1]


def _table(values: Sequence[int], length: int) -> StackTrend | None:
    """A table shows nothing between resizes. So it is judged up to the last one, and grows until the next is late."""
    resizes = _resizes(kept(values))
    if len(resizes) < 3:
        return None
    (first, small), (second, middle), (third, large) = resizes[-3:]
    factor, wait = large / middle, third - second
    low, high = thresholds.SAME_RESIZE_FACTOR
    if factor < thresholds.LEAST_RESIZE_FACTOR or not low <= factor * small / middle <= high:
        return None
    if not hardly_falls(values[first:]) or wait < thresholds.LEAST_WAIT_FACTOR * (second - first):
        return None
    # Steady growth is cut into ever larger "resizes" too, but is never level for long.
    level = max(len(list(run)) for _, run in itertools.groupby(kept(values)[second:third]))
    if level < thresholds.LEVEL_WAIT_SHARE * wait:
        return None
    times = [0, *(time for time, _ in resizes)]
    peaks = [Point(time, max(values[before : time + 1])) for before, time in itertools.pairwise([0, *times])]
    trend = estimate(peaks)
    if trend.answer is not Answer.GROWS:
        return None
    rate = middle / wait  # what the second resize added was used up by the time of the third
    if length - third > thresholds.LATE_RESIZE * min(factor, thresholds.MOST_RESIZE_FACTOR) * wait:
        return StackTrend(Answer.FLAT, times[trend.start], third, rate, large / (length - third), doubles=True)
    return StackTrend(Answer.GROWS, times[trend.start], len(values) - 1, rate, rate, doubles=True)


def _resizes(floor: Sequence[int]) -> list[tuple[int, int]]:
    """The time and the size of each. Those at nearly the same time count as one."""
    resizes: list[tuple[int, int]] = []
    for time, (before, after) in enumerate(itertools.pairwise(floor), 1):
        if after == before:
            continue
        if resizes and time - resizes[-1][0] <= thresholds.SAME_RESIZE_SHARE * (time - resizes[0][0]):
            resizes[-1] = resizes[-1][0], resizes[-1][1] + after - before
        else:
            resizes.append((time, after - before))
    return resizes
