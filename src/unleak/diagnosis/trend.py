"""Decides whether a series of sizes grows steadily, and how fast.

The samples are few and unevenly spaced. Warm-up, a jump, a buffer that fills and a sawtooth must all fail the
test, while a leak that starts late or strikes every tenth step must pass.
"""

import itertools
import statistics
from typing import NamedTuple

ENOUGH_RISES = 3


class Point(NamedTuple):
    step: float
    value: float
    window: int = 0


class Trend(NamedTuple):
    rate: float  # per step
    start: int  # index of the last point before the growth
    steps: float
    gain: float
    share: float  # of all the intervals in the series, those in which it rose


class _Interval(NamedTuple):
    steps: float
    gain: float
    exact: bool  # the steps were counted, not estimated


def steady(points: list[Point]) -> Trend | None:
    start, earlier_peak = _last_reset(points)
    while start + 1 < len(points) and points[start + 1].value <= points[start].value:
        start += 1
    intervals = _intervals(points[start:])
    gains = [interval.gain for interval in intervals if interval.gain > 0]
    gain = points[-1].value - points[start].value
    if len(gains) < ENOUGH_RISES or gain <= 2 * earlier_peak:
        return None

    last_rise = max(index for index, interval in enumerate(intervals) if interval.gain > 0)
    idle_steps = sum(interval.steps for interval in intervals[last_rise + 1 :])
    # The first rise covers only part of its interval, or includes warm-up.
    growing = _without_jump(intervals[min(1, last_rise) : last_rise + 1])
    counted = [interval for interval in growing if interval.exact]
    basis = counted if counted and all(interval.gain > 0 for interval in counted) else growing
    rate = _slope(basis)
    patience = 1.25 if all(interval.exact for interval in basis) else 5  # estimated steps may be several times too few
    negligible = 0.01 * statistics.median_high(gains)
    lump = min(gain for gain in gains if gain > negligible)  # growth that comes in lumps may be late by one
    if rate <= 0 or rate * idle_steps > patience * lump or _slows_down(growing, lump):
        return None
    return Trend(rate, start, points[-1].step - points[start].step, gain, len(gains) / (len(points) - 1))


def piling_up(points: list[Point]) -> Trend | None:
    """For garbage, which the collector removes now and then: it counts if many steps' worth waits at once."""
    if trend := steady(points):
        return trend
    slopes = [interval.gain / interval.steps for interval in _intervals(points) if interval.gain > 0]
    if len(slopes) < ENOUGH_RISES:
        return None
    rate = statistics.median_high(slopes)  # a collection only ever lowers an interval's slope
    peak = max(point.value for point in points)
    steps = points[-1].step - points[0].step
    return Trend(rate, 0, steps, peak, len(slopes) / (len(points) - 1)) if peak >= 8 * rate else None


def is_unbroken(points: list[Point], trend: Trend) -> bool:
    """A stricter test for noisy measures: each of the latest intervals keeps up a fair part of the rate."""
    return all(interval.gain >= 0.3 * trend.rate * interval.steps for interval in _intervals(points)[-ENOUGH_RISES:])


def _last_reset(points: list[Point]) -> tuple[int, float]:
    """The index after the last real drop, and the most that had built up before any drop."""
    start, peak = 0, 0.0
    for index, (before, after) in enumerate(itertools.pairwise(points), 1):
        built = before.value - points[start].value
        if before.value - after.value > 0.25 * max(built, 0):
            start, peak = index, max(peak, built)
    return start, peak


def _intervals(points: list[Point]) -> list[_Interval]:
    return [_Interval(b.step - a.step, b.value - a.value, a.window == b.window) for a, b in itertools.pairwise(points)]


def _slope(intervals: list[_Interval]) -> float:
    return sum(interval.gain for interval in intervals) / sum(interval.steps for interval in intervals)


def _without_jump(intervals: list[_Interval]) -> list[_Interval]:
    """Where every interval rises, one that is far steeper than the rest holds a one-off jump."""
    if len(intervals) < 2 or any(interval.gain <= 0 for interval in intervals):
        return intervals
    steepest = max(intervals, key=lambda interval: interval.gain / interval.steps)
    others = [interval for interval in intervals if interval is not steepest]
    return others if _slope([steepest]) > 4 * _slope(others) else intervals


def _slows_down(intervals: list[_Interval], lump: float) -> bool:
    """Whether the last interval, or the last half, falls well short of the pace before it."""
    half = sum(interval.steps for interval in intervals) / 2
    middle = sum(steps <= half for steps in itertools.accumulate(interval.steps for interval in intervals))
    for split in {middle, len(intervals) - 1} - {0}:
        early, late = intervals[:split], intervals[split:]
        counted = [interval for interval in early if interval.exact]
        if counted and all(interval.exact for interval in late):  # too few steps would make an early pace look high
            early = counted
        least = 0.55 if all(interval.exact for interval in intervals) else 0.2
        if sum(i.gain for i in late) + lump < least * _slope(early) * sum(i.steps for i in late):
            return True
    return False


def by_count(sizes: list[Point], counts: list[Point], counting: Trend) -> Trend | None:
    """For items that come steadily but vary much in size. None if the latest are only shadows of the first."""
    gain, items = (series[-1].value - series[counting.start].value for series in (sizes, counts))
    pairs = zip(_intervals(sizes), _intervals(counts), strict=True)
    latest = [(size.gain, count.gain) for size, count in pairs if count.gain > 0][-2:]
    is_kept_up = all(size / count >= 0.05 * gain / items for size, count in latest)
    return counting._replace(rate=counting.rate * gain / items, gain=gain) if gain > 0 and is_kept_up else None
