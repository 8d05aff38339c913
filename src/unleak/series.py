"""Decides whether a series of sizes grows, is flat, or is undecided, and gives its rate or a bound on it.

It is a trend test on the series' floor: the least value from each point on, which is the memory that is never given
back. The floor must rise several times, by more than the series swings above it, and keep its pace to the end. The
rate is a Theil-Sen slope. The points may be few and unevenly spaced, or many and noisy.
"""

import bisect
import itertools
import math
import statistics
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from unleak.thresholds import series as thresholds


class Answer(Enum):
    GROWS = "grows"
    FLAT = "flat"
    UNDECIDED = "undecided"


class Point(NamedTuple):
    step: float
    value: float
    gaps: int = 0  # between points that differ in this, the steps are an estimate and may be several times too few


class Trend(NamedTuple):
    """Rates are per step. Unless it grows, `rate` and `low` are 0 and `high` is the most that cannot be ruled out."""

    rate: float
    start: int  # index of the last point before the growth, or of the point from which a flat series' bound holds
    steps: float  # from there
    gain: float  # from there
    share: float  # of all the intervals in the series, those in which it rose
    answer: Answer = Answer.GROWS
    low: float = 0.0
    high: float = 0.0

    @property
    def steady_gain(self) -> float:
        """Without any jump."""
        return min(self.gain, self.rate * self.steps)

    def scaled(self, factor: float) -> "Trend":
        """The rate and its interval, in another unit."""
        return self._replace(rate=self.rate * factor, low=self.low * factor, high=self.high * factor)


class _Result(NamedTuple):
    answer: Answer
    start: Point
    high: float
    rate: float = 0.0
    low: float = 0.0


def estimate(points: Sequence[Point], least_rate: float = 0.0, noise: float = 0.0) -> Trend:
    """Growth slower than `least_rate` is flat, and so is a gain within `noise`, the known drift of the measure.

    The steps must not fall. With no two different steps nothing is ruled out, and `high` is infinite.
    """
    if not points or points[0].step == points[-1].step:
        return Trend(0.0, max(0, len(points) - 1), 0.0, 0.0, 0.0, Answer.UNDECIDED, high=math.inf)
    rises = sum(after.value > before.value for before, after in itertools.pairwise(points))
    if not rises:
        answer = Answer.FLAT if len(points) >= thresholds.ENOUGH_RISES else Answer.UNDECIDED
        found = _Result(answer, points[0], noise / (points[-1].step - points[0].step))
    else:
        found = _Floor(points).judge(least_rate, noise)
    start = points.index(found.start)
    while found.answer is Answer.GROWS and start + 2 < len(points) and points[start + 1].value == found.start.value:
        start += 1
    steps, gain = points[-1].step - points[start].step, points[-1].value - points[start].value
    return Trend(found.rate, start, steps, gain, rises / (len(points) - 1), found.answer, found.low, found.high)


def slope(points: Sequence[Point]) -> float:
    """The Theil-Sen slope of points at different steps, whether or not they grow steadily. 0 for a single point."""
    return _theil_sen([list(points)])[0]


def straight_floor(points: Sequence[Point]) -> list[Point]:
    """The points on one rising line that no other lies below, from warm-up to the end. Empty if too few are.

    Memory that other threads use for a moment can lift most readings, and by more than all the growth. Chance does
    not put the rest on a line. A series that never falls has no such readings.
    """
    for index, first in enumerate(points[: 1 - thresholds.LINE_POINTS]):
        later, span = points[index:], points[-1].step - first.step
        if not span or span < (1 - thresholds.WARM_UP_SHARE) * (points[-1].step - points[0].step):
            break
        distant = (point for point in later if point.step - first.step >= span / 2)
        rate = min((point.value - first.value) / (point.step - first.step) for point in distant)
        margin = thresholds.LINE_MARGIN * rate * span
        heights = [point.value - first.value - rate * (point.step - first.step) for point in later]
        near = [point for point, height in zip(later, heights, strict=True) if height <= margin]
        if min(heights) > -margin and max(_swings(later)) > margin and len(near) >= thresholds.LINE_POINTS:
            longest_gap = max(b.step - a.step for a, b in itertools.pairwise([*near, points[-1]]))
            if longest_gap <= thresholds.LINE_GAP * span:
                return near
    return []


class _Floor:
    """The lower envelope of a series. Indices count its own points, of which a dense series has one for each block."""

    def __init__(self, points: Sequence[Point]) -> None:
        points = _without_spike(list({point.step: point for point in points}.values()))
        self.swing = max(_swings(points))
        if len(points) > 2 * thresholds.BLOCKS:
            # Where the samples slide along a sawtooth, the least of a block creeps by as much as neighbours differ.
            creep = statistics.median(abs(b.value - a.value) for a, b in itertools.pairwise(points))
            points = _block_minima(points, self.swing)
            self.swing = max(*_swings(points), min(creep, self.swing))
        self.points = points
        self.steps = [point.step for point in points]
        self.levels = suffix_minima(points)
        self.last = len(points) - 1
        self.rises = self._latest_rises()

    def judge(self, least_rate: float, noise: float) -> _Result:
        if self.last < thresholds.ENOUGH_RISES:
            return _Result(Answer.UNDECIDED, self.points[0], max(self._bound(0, noise), self._latest_pace()))
        if not self.rises:
            return self._flat(noise)
        start = self.rises[0] - 1
        has_stopped = self._is_level_from(self.rises[-1])
        if len(self.rises) >= thresholds.ENOUGH_RISES:
            rate, error, _ = self._rate(self.last)
            lateness = self._lateness()
            # Not the gain itself, which may hold a jump.
            gain = min(self._gain(start), rate * self._steps(start))
            if lateness < 1 and gain > max(noise, thresholds.MARGIN * self.swing) and self._keeps_pace(rate):
                if rate < least_rate:
                    return _Result(Answer.FLAT, self.points[start], rate + error)
                return _Result(Answer.GROWS, self.points[start], rate + error, rate, max(0.0, rate - error))
            has_stopped = has_stopped and lateness >= thresholds.MARGIN
        if has_stopped or self._ends_nearly_level(noise):
            return self._flat(noise)
        pace = self._latest_pace()
        answer = Answer.FLAT if pace < least_rate else Answer.UNDECIDED
        return _Result(answer, self.points[start], max(pace, self._flat(noise).high))

    def _gain(self, start: int, end: int = -1) -> float:
        return self.levels[end] - self.levels[start]

    def _steps(self, start: int, end: int = -1) -> float:
        return self.steps[end] - self.steps[start]

    def _pace(self, start: int, end: int = -1) -> float:
        return self._gain(start, end) / self._steps(start, end)

    def _latest_pace(self) -> float:
        return self._pace(self.rises[-1] - 1) if self.rises else 0.0

    def _pauses(self, rises: list[int]) -> list[float]:
        """The steps for which the floor was seen to stay level, between each rise and the next."""
        return [self._steps(before, after - 1) for before, after in itertools.pairwise(rises)]

    def _latest_rises(self) -> list[int]:
        """The points that the floor has risen to, since it last stayed level for long."""
        rises: list[int] = []
        for index in range(1, self.last + 1):
            if self._gain(rises[-1] if rises else 0, index) > thresholds.RISE_SWINGS * self.swing:
                rises.append(index)
        while pauses := self._pauses(rises):
            *_, second, longest = sorted([0.0, *pauses])
            if longest <= max(thresholds.BREAK_SHARE * self._steps(rises[0]), thresholds.BREAK_FACTOR * second):
                break
            del rises[: pauses.index(longest) + 1]
        return rises

    def _rate(self, end: int) -> tuple[float, float, bool]:
        """The rate up to this point, its error, and whether the steps behind it were counted."""
        first = self.rises[0]  # the rise to it covers only part of its interval, or includes warm-up
        span = (1 - thresholds.WARM_UP_SHARE) * self._steps(first)
        warm = max(
            index for index in range(first, self.rises[-thresholds.ENOUGH_RISES] + 1) if self._steps(index) >= span
        )
        points, jump = self.points[: end + 1], self._jump(warm)
        rate, error = _theil_sen([points[warm:jump], points[jump:]])
        if points[warm].gaps == points[end].gaps:
            return rate, error, True
        for start in (warm, max(0, first - 1)):
            counted, counted_error = _theil_sen(_split_at_gaps([points[start:jump], points[jump:]]))
            if 0 < counted <= thresholds.MARGIN * rate:
                return counted, counted_error, True
        return rate, max(error, rate * (1 - 1 / thresholds.ESTIMATE_FACTOR)), False

    def _jump(self, start: int) -> int:
        """The point after a one-off jump, or the index past the end if there is none."""
        ends = [start, *(rise for rise in self.rises if rise > start)]
        *_, (second, _), (steepest, end) = sorted((self._pace(a, b), b) for a, b in itertools.pairwise(ends))
        is_jump = steepest > thresholds.OUTLIER_FACTOR * second and self._gain(end - 1, end) > self.swing
        return end if is_jump else self.last + 1

    def _lump(self) -> float:
        """The most that one lump can be, if the growth comes in lumps."""
        return min(self._gain(before, after) for before, after in itertools.pairwise([self.rises[0] - 1, *self.rises]))

    def _lateness(self) -> float:
        """The steps since the last rise, in units of the longest wait that the growth before it explains."""
        idle = self._steps(self.rises[-1])
        if not idle:
            return 0.0
        rate, _, is_counted = self._rate(self.rises[-1])
        if rate <= 0:
            return math.inf
        pause = max(self._pauses(self.rises))
        has_paused = pause > 0 or self.rises[0] > 1
        wait = max(self._lump() / rate, pause) * (thresholds.MARGIN if has_paused else 1)
        wait += thresholds.LEVEL_SWINGS * self.swing / rate
        return idle / wait / (1 if is_counted else thresholds.ESTIMATE_FACTOR)

    def _keeps_pace(self, rate: float) -> bool:
        """Compares the last part with the slowest before it, since warm-up, jumps and large items only add."""
        ends, least = [self.rises[-1]], thresholds.PART_SHARE * self._steps(self.rises[0], self.rises[-1])
        for rise in reversed(self.rises[:-1]):
            if self._steps(rise, ends[0]) >= least or rise == self.rises[0]:
                ends.insert(0, rise)
        if len(ends) == 2:  # the last wait is short, and the one before takes up all the rest
            ends.insert(1, self.rises[-2])
        *earlier, last = paces = [self._pace(a, b) for a, b in itertools.pairwise(ends)]
        is_falling = len(earlier) > 1 and all(after < before for before, after in itertools.pairwise(paces))
        expected = min(earlier) * (thresholds.LEAST_FALLING_PACE if is_falling else thresholds.LEAST_PACE)
        if self.points[ends[0]].gaps != self.points[ends[-2]].gaps:
            expected = min(
                expected, max(thresholds.LEAST_PACE * min(rate, last), expected / thresholds.ESTIMATE_FACTOR)
            )
        slack = self.swing + (self._lump() if any(self._pauses(self.rises)) else 0)
        return last + slack / self._steps(ends[-2], ends[-1]) >= expected

    def _is_level_from(self, start: int) -> bool:
        """Whether enough of the series follows this point to show that it is level."""
        has_enough_points = len(self.points[start:]) >= thresholds.ENOUGH_RISES
        return has_enough_points or self._steps(start) >= thresholds.LEVEL_SHARE * self._steps(0)

    def _ends_nearly_level(self, noise: float) -> bool:
        span = thresholds.NEARLY_LEVEL_SHARE * self._steps(0)
        start = max(index for index in range(self.last) if self._steps(index) >= span)
        return self._gain(start) <= thresholds.LEVEL_SWINGS * self.swing + noise

    def _bound(self, start: int, noise: float) -> float:
        return (self._gain(start) + thresholds.MARGIN * self.swing + noise) / self._steps(start)

    def _flat(self, noise: float) -> _Result:
        """The bound holds from the point that makes it tightest, which leaves out warm-up and jumps."""
        high, start = min((self._bound(i, noise), i) for i in range(self.last) if self._is_level_from(i))
        return _Result(Answer.FLAT, self.points[start], high)


def suffix_minima(points: Sequence[Point]) -> list[float]:
    """The floor at each point."""
    return list(itertools.accumulate((point.value for point in reversed(points)), min))[::-1]


def _swings(points: Sequence[Point]) -> list[float]:
    """At each point, what has been built up and is given back later."""
    before = itertools.accumulate((point.value for point in points), min)
    lows = map(max, before, suffix_minima(points))
    return [point.value - low for point, low in zip(points, lows, strict=True)]


def _without_spike(points: list[Point]) -> list[Point]:
    """One short stay at a high level says nothing of the usual swing, and would hide any growth that is smaller."""
    swings = _swings(points)
    highest, is_dense = max(swings), len(points) >= thresholds.SPIKE_POINTS
    first = end = swings.index(highest)
    end += 1
    while is_dense and first and swings[first - 1] > thresholds.SPIKE_LEVEL * highest:
        first -= 1
    while is_dense and end < len(points) and swings[end] > thresholds.SPIKE_LEVEL * highest:
        end += 1
    others = points[:first] + points[end:]
    if len(others) <= max(thresholds.ENOUGH_RISES, end - first):
        return points
    values = [point.value for point in others]
    usual = max(swings[:first] + swings[end:]) if is_dense else max(values) - min(values)
    return others if highest > thresholds.OUTLIER_FACTOR * usual else points


def _block_minima(points: Sequence[Point], swing: float) -> list[Point]:
    edges = [len(points) * block // thresholds.BLOCKS for block in range(thresholds.BLOCKS + 1)]
    minima = [min(points[a:b], key=lambda point: point.value) for a, b in itertools.pairwise(edges)]
    # What the last block has gained counts too, as far as no swing explains it.
    end = points[-1]._replace(value=points[-1].value - thresholds.LEVEL_SWINGS * swing)
    return [*minima, end] if end.step > minima[-1].step and end.value >= minima[-1].value else minima


def _split_at_gaps(pieces: list[list[Point]]) -> list[list[Point]]:
    return [list(part) for piece in pieces for _, part in itertools.groupby(piece, lambda point: point.gaps)]


def _theil_sen(pieces: list[list[Point]]) -> tuple[float, float]:
    """The median slope of the pairs within each piece, and how far the scatter about that line could tilt it.

    Pairs are weighted by their distance, or the many close points of a run's start would outvote the rest.
    """
    pairs = [pair for piece in pieces for pair in itertools.combinations(piece, 2)]
    if not pairs:
        return 0.0, 0.0
    slopes = sorted(((b.value - a.value) / (b.step - a.step), b.step - a.step) for a, b in pairs)
    weights = list(itertools.accumulate(distance for _, distance in slopes))
    rate = slopes[bisect.bisect_left(weights, weights[-1] / 2)][0]
    scatter = max(abs(b.value - a.value - rate * (b.step - a.step)) for a, b in pairs)
    return rate, thresholds.SCATTER_FACTOR * scatter / max(distance for _, distance in slopes)
