"""Decides whether a series of sizes, one for each interval of time, keeps growing.

Growth takes three forms: a climb, a table that doubles, and a drift under a sawtooth or noise. Warm-up, a jump, a
buffer that fills, noise and a plain sawtooth must fail all three tests.
"""

import bisect
import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

_FEWEST_RISES = 5
_MANY_RISES = 12
_LAST_SHARE = 0.1  # growth that lasts into this much of the end has not been seen to stop
_FALLING_SHARE = 0.85  # of what the quarter before gained
_DEVIATIONS = 4  # many stacks are tested, and each one's noise is only estimated


class Course(Enum):
    STEADY = auto()
    SLOWING = auto()  # it may be a cache that has yet to fill
    STOPPED = auto()


@dataclass(frozen=True)
class Trend:
    course: Course
    start: int
    end: int
    rate: float  # per interval
    doubles: bool = False
    fell_off: bool = False  # it began much faster

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def gain(self) -> float:
        return self.rate * self.length


def kept(values: Sequence[int]) -> list[int]:
    """What is held at each moment and not given back later, apart from the last fall."""
    values = _before_last_fall(values)
    return list(itertools.accumulate(reversed(values), min))[::-1]


def hardly_falls(values: Sequence[int]) -> bool:
    return 10 * sum(after < before for before, after in itertools.pairwise(values)) <= len(values)


def climb(values: Sequence[int], work: Sequence[int]) -> Trend | None:
    """`work` is a running count of what the program has done. It excuses a program that merely ran more slowly."""
    floor = kept(values)
    rises = _latest_run(_rises(floor), 0.3 * len(values))
    if len(rises) < _FEWEST_RISES:
        return None
    start, end = rises[0], rises[-1]
    marks = [start + (end - start) * quarter / 4 for quarter in (1, 2, 3, 4)]  # the first quarter may be warm-up
    heights = _heights(floor, rises, marks[0])
    if heights is None:
        return None
    gains = [b - a for a, b in itertools.pairwise(_interpolate(rises, heights, mark) for mark in marks)]
    pace = statistics.median(gains)
    longest_wait = max(b - a for a, b in itertools.pairwise(rises) if b > marks[0])
    if longest_wait > 0.35 * (end - start) or _is_tooth(values, floor, round(marks[0]), start, 3 * pace):
        return None

    fell_off, may_be_filling = _fall_off(rises, heights)
    if len(values) - 1 - end > max(_LAST_SHARE * len(values), 1.5 * longest_wait):
        course = Course.STOPPED
    else:
        done = [work[round(b)] - work[round(a)] for a, b in itertools.pairwise(marks)]
        course = _course(gains, done, is_noisy=not hardly_falls(values[start : end + 1]))
    if course is Course.STEADY and may_be_filling:
        course = Course.SLOWING
    return Trend(course, start, end, 4 * pace / (end - start), fell_off=fell_off)


def doubling(values: Sequence[int]) -> Trend | None:
    """Jumps that grow, after waits that grow in step with them."""
    floor = kept(values)
    jumps = _jumps(floor)
    if len(jumps) < 3:
        return None
    (first, small), (second, middle), (third, large) = jumps[-3:]
    factor, wait = large / middle, third - second
    if factor < 1.3 or not 0.8 <= factor * small / middle <= 1.25:
        return None
    if not max(1.1, 0.55 * factor) <= wait / (second - first) <= 2 * factor:
        return None
    if not hardly_falls(values[first : len(floor)]):
        return None
    if max(values[:first]) - floor[0] >= large:  # it has been as large before, and was dropped
        return None
    is_overdue = len(values) - third > 1.15 * min(factor, 4) * wait
    # What the second jump added was used up by the time of the third.
    start, rate = max(0, 2 * first - second), middle / wait
    if is_overdue:
        return Trend(Course.STOPPED, start, third, rate, doubles=True)
    return Trend(Course.STEADY, start, len(floor) - 1, rate, doubles=True)


def drift(values: Sequence[int]) -> Trend | None:
    """For memory that swings as it gains. Its troughs or its means must lie on a straight line, since noise wanders."""
    values = _before_last_fall(values)
    for count, tolerance in ((9, 1.6), (6, 1.2)):
        if len(values) < 3 * count:
            continue
        edges = [len(values) * part // count for part in range(1, count + 1)]  # the first part may be warm-up
        parts = [range(a, b) for a, b in itertools.pairwise(edges)]
        swings = [_deepest_fall(values[part.start - 1 : part.stop]) for part in parts]
        troughs = [(index, values[index]) for index in (min(part, key=values.__getitem__) for part in parts)]
        means = [(statistics.fmean(part), statistics.fmean(values[part.start : part.stop])) for part in parts]
        # The means of a sawtooth can creep, as its teeth slide through the parts, but never by much.
        for points, least in ((troughs, 0), (means, max(swings) / 2)):
            gain, rate = points[-1][1] - points[0][1], _slope(points[0], points[-1])
            is_straight = all(
                rate / tolerance <= _slope(*pair) <= rate * tolerance for pair in itertools.pairwise(points)
            )
            if is_straight and least < gain <= 12 * statistics.median(swings[-3:]):
                return Trend(Course.STEADY, edges[0], len(values) - 1, rate)
    return None


def _slope(start: tuple[float, float], end: tuple[float, float]) -> float:
    return (end[1] - start[1]) / (end[0] - start[0])


def _before_last_fall(values: Sequence[int]) -> Sequence[int]:
    """A container that is dropped at the end has still grown."""
    top = len(values) - 1
    while top and values[top - 1] >= values[top]:
        top -= 1
    has_fallen = values[top] - values[-1] > 0.25 * (values[top] - values[0]) > 0
    if not has_fallen:
        return values
    while values[top + 1] == values[top]:
        top += 1
    return values[: top + 1]


def _rises(floor: Sequence[int]) -> list[int]:
    return [index for index in range(1, len(floor)) if floor[index] > floor[index - 1]]


def _latest_run(rises: list[int], longest_wait: float) -> list[int]:
    breaks = [index for index in range(1, len(rises)) if rises[index] - rises[index - 1] > longest_wait]
    return rises[breaks[-1] :] if breaks else rises


def _heights(floor: Sequence[int], rises: list[int], settled: float) -> list[float] | None:
    """The level after each rise, less a one-off jump. None if the rises are too few and too unlike to be a habit."""
    sizes: list[float] = [floor[rise] - floor[rise - 1] for rise in rises]
    late = bisect.bisect(rises, settled)
    usual, largest = statistics.median(sizes[late:]), max(sizes[late:])
    if len(rises) < _MANY_RISES:
        if largest > 2.5 * min(sizes[late:]):
            return None
    elif largest > 0.3 * sum(sizes[late:]):
        sizes[sizes.index(largest, late)] = usual
    return list(itertools.accumulate(sizes))


def _interpolate(times: list[int], heights: list[float], time: float) -> float:
    after = bisect.bisect_left(times, time)
    share = (times[after] - time) / (times[after] - times[after - 1])
    return heights[after] - share * (heights[after] - heights[after - 1])


def _is_tooth(values: Sequence[int], floor: Sequence[int], settled: int, start: int, gain: float) -> bool:
    """Whether the series gives back so much, during the climb or in one like it before, that the climb says little."""
    excess = [value - low for value, low in zip(values, floor, strict=False)]
    if 5 * max(excess[settled:]) > gain:
        return True
    earlier = [list(tooth) for is_tooth, tooth in itertools.groupby(excess[:settled], bool) if is_tooth]
    return any(2 * max(tooth) > gain and 4 * len(tooth) > len(floor) - start for tooth in earlier)


def _course(gains: list[float], work: list[int], is_noisy: bool) -> Course:
    """From the gains of the last three quarters of a climb."""

    def keeps_up(second: float, third: float, last: float) -> bool:
        # Two even quarters show a leak that follows a long warm-up, unless noise may have evened them.
        return last >= 0.7 * second if is_noisy else last >= 0.6 * second or last >= 0.87 * third

    if keeps_up(*gains):
        return Course.STEADY
    if gains[2] < 0.25 * gains[0] and gains[2] < 0.55 * gains[1]:
        return Course.STOPPED
    if min(work) > 0 and keeps_up(*(gain / done for gain, done in zip(gains, work, strict=True))):
        return Course.STEADY
    return Course.SLOWING


def _fall_off(rises: list[int], heights: list[float]) -> tuple[bool, bool]:
    """Whether the pace has fallen by more than chance, and whether it may still be falling.

    A pool with random keys gains a fixed share less in each quarter. A leak that follows a warm-up beats that.
    """
    start, end = rises[0], rises[-1]
    levels = [heights[0], *(_interpolate(rises, heights, start + (end - start) * part / 32) for part in range(1, 33))]
    first, second, third, last = (after - before for before, after in itertools.pairwise(levels[::8]))
    parts = [after - before for before, after in itertools.pairwise(levels[16:])]
    # Neighbours differ by twice the variance of one part, and a quarter has eight parts.
    deviation = math.sqrt(4 * statistics.fmean((after - before) ** 2 for before, after in itertools.pairwise(parts)))
    share, chance = (second + third) / (first + second), _DEVIATIONS * deviation
    fell_off = share < _FALLING_SHARE and first - last > chance
    return fell_off, fell_off and last - share * third < chance


def _jumps(floor: Sequence[int]) -> list[tuple[int, int]]:
    """The time and the size of each. Tables that fill side by side jump at nearly the same time, and count as one."""
    rises = _rises(floor)
    jumps: list[tuple[int, int]] = []
    for rise in rises:
        size = floor[rise] - floor[rise - 1]
        if jumps and rise - jumps[-1][0] <= 0.15 * (rise - rises[0]):
            jumps[-1] = jumps[-1][0], jumps[-1][1] + size
        else:
            jumps.append((rise, size))
    return jumps


def _deepest_fall(values: Sequence[int]) -> int:
    return max(peak - value for peak, value in zip(itertools.accumulate(values, max), values, strict=True))
