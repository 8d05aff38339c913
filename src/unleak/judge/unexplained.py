"""Finds growth in total memory that no reference path accounts for."""

import itertools
import operator
import statistics
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

from unleak.device_memory import Measure, Portion, row, split_row
from unleak.heap.roots import Anchor
from unleak.heap.shape import HOST
from unleak.host_memory import ALLOCATED, FRAGMENTS, OUTSIDE, RESIDENT, SEGMENTS
from unleak.judge import holes
from unleak.judge.history import LoopHistory, growing, is_enough, is_unbroken, keeps_up
from unleak.protocol import NATIVE, Growth, Summary
from unleak.series import Point, Trend, estimate, slope, straight_floor, suffix_minima
from unleak.thresholds import growth as thresholds
from unleak.thresholds.judging import MAJOR_GAIN
from unleak.thresholds.series import ENOUGH_RISES

_LEAST_ALLOCATED = thresholds.LEAST_ORPHAN_RATE, thresholds.LEAST_ALLOCATED_GAIN
_LEAST_ON_HOST = {ALLOCATED: _LEAST_ALLOCATED, RESIDENT: thresholds.LEAST_RESIDENT}
_LEAST_IN_ROW = {SEGMENTS: _LEAST_ALLOCATED, OUTSIDE: (thresholds.LEAST_ORPHAN_RATE, thresholds.LEAST_MAPPED_GAIN)}
_FREE_MEASURES: dict[str, Measure] = {Portion.FRAGMENTS: Measure.FRAGMENTS, Portion.CACHE: Measure.RESERVED}
_ORPHAN_ROOTS = Anchor.ELSEWHERE.name, Anchor.WAITING_CYCLE.name


def unexplained_growth(history: LoopHistory) -> Iterator[Growth]:
    """At most one for each row of each account. Two meters measure the host's memory in use."""
    found: set[int] = set()
    for meter in least_unexplained(history):
        if key_of(meter) not in found and (growth := _growth_in(history, meter)):
            found.add(growth.key)
            yield growth


def key_of(meter: str) -> int:
    return NATIVE if meter in _LEAST_ON_HOST else zlib.crc32(meter.encode())


def least_unexplained(history: LoopHistory) -> dict[str, tuple[int, int]]:
    """The least rate and gain for each meter. On a GPU only the bytes in use are steady, and the other rows drift."""
    rows = (meter for meter in history.summaries[-1].unexplained if meter not in _LEAST_ON_HOST)
    least = {
        row: _LEAST_ALLOCATED
        if split_row(row)[1] == Portion.IN_USE
        else _LEAST_IN_ROW.get(row, thresholds.LEAST_RESIDENT)
        for row in rows
    }
    return least | _LEAST_ON_HOST


def metered(history: LoopHistory, meter: str) -> list[Point]:
    """The bytes in use by one measure, less those that the walk found."""
    summaries = [summary for summary in history.summaries if meter in summary.unexplained]
    if len(summaries) > ENOUGH_RISES + 1 and summaries[-1].moment.closing and not _has_collected(history, summaries):
        summaries.pop()  # it was taken after the loop, when the last step's variables may be gone
    points = history.points(summaries, lambda summary: summary.unexplained[meter])
    device, part = split_row(meter)
    if meter in _LEAST_ON_HOST and len(points) > ENOUGH_RISES:
        # After a collection a walk may take old objects for new orphans. Their bytes stay in this row meanwhile.
        moves = _moves(_surpluses(history.points(summaries, _orphan_bytes)), map(operator.neg, _surpluses(points)))
        mistaken = itertools.accumulate(moves, lambda total, move: max(total + move, 0), initial=0.0)
        return [point._replace(value=point.value + nbytes) for point, nbytes in zip(points, mistaken, strict=True)]
    if part != Portion.OUTSIDE or not points:
        return points
    # Arrays from a pool of their own are outside the allocators, and make the bytes in use fall as this row rises.
    in_use = [s.unexplained[RESIDENT if device == HOST else row(device, Portion.IN_USE)] for s in summaries]
    falls = map(operator.sub, itertools.accumulate(in_use, max), in_use)
    shifts = itertools.accumulate(_moves(_changes(point.value for point in points), _changes(falls)), initial=0.0)
    return [point._replace(value=point.value - shift) for point, shift in zip(points, shifts, strict=True)]


def _moves(gains: Iterable[float], losses: Iterable[float]) -> list[float]:
    """For each interval: as much of one row's gain as another row has lost. Negative if it went the other way."""
    return [statistics.median((0, gain, loss)) for gain, loss in zip(gains, losses, strict=True)]


def _changes(values: Iterable[float]) -> list[float]:
    return [after - before for before, after in itertools.pairwise(values)]


def _surpluses(points: list[Point]) -> list[float]:
    """What each interval has gained beyond the usual pace."""
    intervals = [(b.value - a.value, b.step - a.step) for a, b in itertools.pairwise(points)]
    pace = statistics.median(gain / steps for gain, steps in intervals)
    return [gain - pace * steps for gain, steps in intervals]


def _growth_in(history: LoopHistory, meter: str) -> Growth | None:
    least_rate, least_gain = least_unexplained(history)[meter]
    device, part = (HOST, Portion.IN_USE) if meter in _LEAST_ON_HOST else split_row(meter)
    plain = metered(history, meter)
    if meter == FRAGMENTS:
        if not holes.comes_in_pieces(history):
            return None
        plain = holes.as_charged(history, plain)
    floor = straight_floor(plain)  # it has none of the readings that other threads have lifted
    # A rise that began late counts from there, however long the row was flat before. It must be exact, or large.
    level = sum(low - plain[0].value <= least_gain for low in suffix_minima(plain)) if device == HOST else 0
    late = plain[max(estimate(plain).start + 1, level) :]
    timed = history.against_time(plain)
    for points in (plain, _with_orphans(history, meter), floor, late, timed):
        noise = thresholds.LARGE_GAIN if (points is late or points is timed) and device == HOST else least_gain
        if not ((trend := growing(points, least_rate, noise)) and is_unbroken(points, trend)):
            continue
        if meter == ALLOCATED and points is not floor and _is_in_flight(history, points[trend.start :]):
            continue
        is_free_on_device = device != HOST and part in _FREE_MEASURES
        if is_free_on_device and not _is_confirmed(history, row(device, _FREE_MEASURES[part]), len(points)):
            continue
        if meter == ALLOCATED and (share := _real_share(history, points[trend.start :])) < 1:
            trend = trend.scaled(share)._replace(gain=trend.gain * share)
            if not is_enough(trend, least_rate) or trend.gain < least_gain:
                continue
            points = [point._replace(value=point.value * share) for point in points]
        return _as_growth(history, meter, points, trend)
    rise = holes.unsteady_rise(plain) if meter == FRAGMENTS else None
    return rise and _as_growth(history, meter, plain, rise)


def _as_growth(history: LoopHistory, meter: str, points: list[Point], trend: Trend) -> Growth:
    device, part = (HOST, Portion.IN_USE) if meter in _LEAST_ON_HOST else split_row(meter)
    start = points[trend.start].value
    within = history.within_passes(points)
    if within and not any(keeps_up(*ends, trend) for ends in within[-2:]):
        trend = trend._replace(share=0.0)  # it grows only between passes, and so belongs to an outer loop
    growth = Growth(
        key_of(meter),
        (),
        history.loop,
        trend,
        devices={HOST: 0, device: round(trend.rate)},
        history=tuple((int(point.step), int(point.value - start)) for point in points[trend.start :]),
        row="" if meter in _LEAST_ON_HOST else meter,
    )
    if part != Portion.IN_USE and meter != OUTSIDE:
        return growth
    others = _buffers_rate(history, device, points[trend.start].step) if part == Portion.IN_USE else 0
    share = trend.rate / (trend.rate + others)
    return replace(growth, is_orphan=True, gained_orphans=_gained_orphans(history), meter_share=share)


def _is_confirmed(history: LoopHistory, measure: str, snapshots: int) -> bool:
    """Free blocks come and go with each batch's shape. The readings between snapshots tell a trend from chance."""
    levels = [Point(*reading) for reading in history.state.levels_apart.get(measure, ())]
    return len(levels) < thresholds.DENSE_FACTOR * snapshots or growing(levels) is not None


def _buffers_rate(history: LoopHistory, device: str, since: float) -> float:
    """How fast the arrays that the walk finds grow there, from the same allocator."""

    def in_buffers(summary: Summary) -> int:
        return sum(root.buffers.get(device, 0) for root in summary.roots)

    return max(slope([point for point in history.points(history.summaries, in_buffers) if point.step >= since]), 0)


def _real_share(history: LoopHistory, points: list[Point]) -> float:
    """Of a rise. Python's small objects are walked but do not come from malloc, so freeing them looks like growth."""
    small = history.points([s for s in history.summaries if s.small_objects], lambda summary: summary.small_objects)
    freed, rate = -slope([point for point in small if points[0].step <= point.step <= points[-1].step]), slope(points)
    return 1 - freed / rate if freed > 0 < rate else 1.0


def _is_in_flight(history: LoopHistory, points: list[Point]) -> bool:
    """Whether the rise is only the temporaries of other threads' steps, which a few snapshots caught in rising order.

    Total memory is read far more often, and would rise too, unless the program has freed much of its own data.
    """
    levels = [level for level in history.levels if level.step >= points[0].step]
    can_tell = history.summaries[-1].moment.is_concurrent and len(levels) >= thresholds.DENSE_FACTOR * len(points)
    walked = [summary.walked_bytes for summary in history.summaries]
    return can_tell and max(walked) - walked[-1] < MAJOR_GAIN and slope(levels) < thresholds.MOST * slope(points)


def _has_collected(history: LoopHistory, summaries: list[Summary]) -> bool:
    """Whether garbage was collected before the last snapshot. Only then does the native memory that it owned go.

    New garbage may have piled up since, so compare with how much would be waiting without a collection.
    """
    *earlier, last = history.points(summaries, _waiting_bytes)
    before = earlier[-1]
    uncollected = before.value + max(slope(earlier), 0) * (last.step - before.step)
    return before.value >= thresholds.LEAST_GARBAGE and uncollected - last.value > thresholds.MOST * before.value


def _waiting_bytes(summary: Summary) -> int:
    return sum(root.total for root in summary.roots if root.label == Anchor.WAITING_CYCLE.name)


def _with_orphans(history: LoopHistory, meter: str) -> list[Point]:
    """The unexplained bytes plus those of the orphans, if objects have moved between the two. Otherwise nothing.

    Once orphans are many, walks leave out those of libraries, and a collection can make a walk take old objects for
    new orphans. Either makes both series jump, but not their sum. The sum is of no use where most of its growth is
    the orphans' own.
    """
    summaries = [summary for summary in history.summaries if meter in summary.unexplained and meter in _LEAST_ON_HOST]
    orphans = history.points(summaries, _orphan_bytes)
    changes = [(b.value - a.value, b.step - a.step) for a, b in itertools.pairwise(orphans)]
    if len(changes) < ENOUGH_RISES or max(abs(nbytes) for nbytes, _ in changes) <= thresholds.LEAST_GARBAGE:
        return []
    both = history.points(summaries, lambda summary: summary.unexplained[meter] + _orphan_bytes(summary))
    steepest = max(changes, key=lambda change: change[0] / change[1])
    gain, steps = both[-1].value - both[0].value, both[-1].step - both[0].step
    orphans_rate = (orphans[-1].value - orphans[0].value - steepest[0]) / (steps - steepest[1])
    return both if orphans_rate < thresholds.MOST * gain / steps else []


def _orphan_bytes(summary: Summary) -> int:
    """On the host."""
    return sum(root.on_host for root in summary.roots if root.label in _ORPHAN_ROOTS)


def _gained_orphans(history: LoopHistory) -> dict[int, int]:
    """The objects that each kind of orphan has gained. The steepest rise is left out, since it may be old objects."""
    sites = history.summaries[-1].sites
    roots = {key for key, site in sites.items() if site.parent is None and site.label in _ORPHAN_ROOTS}
    gained = {}
    for key in (key for key, site in sites.items() if site.parent in roots):
        counts = history.series(key, "objects")
        paces = sorted((b.value - a.value) / (b.step - a.step) for a, b in itertools.pairwise(counts))
        gained[key] = round(statistics.median_low(paces[:-1]) * (counts[-1].step - counts[0].step))
    return gained
