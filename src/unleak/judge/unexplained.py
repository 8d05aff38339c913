"""Finds the growth that the meters show beyond all the sites."""

import itertools
import statistics
from collections.abc import Iterator
from dataclasses import replace

from unleak.heap.roots import Anchor
from unleak.heap.shape import HOST
from unleak.judge.history import LoopHistory, growing, is_unbroken, keeps_up
from unleak.protocol import ALLOCATED, NATIVE, RESIDENT, Growth, Summary
from unleak.series import Point, straight_floor
from unleak.thresholds import growth as thresholds
from unleak.thresholds.series import ENOUGH_RISES

_LEAST_ON_HOST = {ALLOCATED: thresholds.LEAST_ALLOCATED, RESIDENT: thresholds.LEAST_RESIDENT}
_ORPHAN_ROOTS = Anchor.ELSEWHERE.name, Anchor.WAITING_CYCLE.name


def unexplained_growth(history: LoopHistory) -> Iterator[Growth]:
    for meter, (least_rate, least_gain) in least_unexplained(history).items():
        plain = metered(history, meter)
        without_transfer = _without_transfer(history, plain) if meter in _LEAST_ON_HOST else []
        for points in (plain, _with_orphans(history, meter), without_transfer, straight_floor(plain)):
            if not ((trend := growing(points, least_rate, least_gain)) and is_unbroken(points, trend)):
                continue
            start = points[trend.start].value
            within = [(a, b) for a, b in itertools.pairwise(points) if history.is_within_pass(a.step, b.step)]
            if within and not any(keeps_up(*part, trend) for part in within[-2:]):  # it is an outer loop's
                trend = trend._replace(share=0.0)
            held = tuple((int(point.step), int(point.value - start)) for point in points[trend.start :])
            devices = {HOST: 0} | {HOST if meter in _LEAST_ON_HOST else meter: round(trend.rate)}
            growth = Growth(NATIVE, (), history.loop, trend, devices=devices, history=held, is_orphan=True)
            yield replace(growth, gained_orphans=_gained_orphans(history))
            return


def least_unexplained(history: LoopHistory) -> dict[str, tuple[int, int]]:
    """The least rate and gain for each meter. A device's come first: it fills sooner, and its counter is exact."""
    return dict.fromkeys(history.summaries[-1].moment.on_devices, thresholds.LEAST_ALLOCATED) | _LEAST_ON_HOST


def metered(history: LoopHistory, meter: str) -> list[Point]:
    """What a meter shows beyond the sites."""
    summaries = [summary for summary in history.summaries if meter in summary.unexplained]
    if len(summaries) > ENOUGH_RISES + 1 and summaries[-1].moment.closing and not _has_collected(*summaries[-2:]):
        summaries.pop()  # its phase differs, and so may everything that the step leaves behind
    return history.points(summaries, lambda summary: summary.unexplained[meter])


def _has_collected(before: Summary, after: Summary) -> bool:
    """Garbage may own native memory, and only a snapshot after its collection shows that."""
    waiting = [
        sum(s.total for s in summary.sites.values() if s.parent is None and s.label == Anchor.WAITING_CYCLE.name)
        for summary in (before, after)
    ]
    return waiting[0] >= thresholds.LEAST_GARBAGE and waiting[1] < thresholds.MOST * waiting[0]


def _with_orphans(history: LoopHistory, meter: str) -> list[Point]:
    """Once orphans are many, walks leave out those of libraries, which then pass from the sites to the meter.

    An old object that once passes for young goes the other way. The sum of both has no jump. It is empty unless one
    of these has happened, and the meter has most of its gain.
    """
    summaries = [summary for summary in history.summaries if meter in summary.unexplained and meter in _LEAST_ON_HOST]
    orphans = list(map(_orphan_bytes, summaries))
    rises = [b > a for a, b in itertools.pairwise(orphans) if abs(b - a) > thresholds.LEAST_GARBAGE]
    if all(rises) and len(rises) != 1:
        return []
    points = history.points(summaries, lambda summary: summary.unexplained[meter])
    is_mostly_metered = points[-1].value - points[0].value > orphans[-1] - orphans[0]
    return [p._replace(value=p.value + held) for p, held in zip(points, orphans, strict=True) if is_mostly_metered]


def _without_transfer(history: LoopHistory, points: list[Point]) -> list[Point]:
    """The meter's series without its one fall at which old objects came to pass for young, if it has just one."""
    orphans = {history.step(summary): _orphan_bytes(summary) for summary in history.summaries}
    falls = [(a.step, b.step) for a, b in itertools.pairwise(points) if b.value < a.value]
    moved = {after: orphans[int(after)] - orphans[int(before)] for before, after in falls}
    match [(step, nbytes) for step, nbytes in moved.items() if nbytes > thresholds.LEAST_GARBAGE]:
        case [(step, nbytes)]:
            return [point._replace(value=point.value + nbytes * (point.step >= step)) for point in points]
    return []


def _orphan_bytes(summary: Summary) -> int:
    return sum(site.total for site in summary.sites.values() if site.parent is None and site.label in _ORPHAN_ROOTS)


def _gained_orphans(history: LoopHistory) -> dict[int, int]:
    """At their usual pace. The steepest rise may be a library's old objects that have come to pass for young."""
    sites = history.summaries[-1].sites
    roots = {key for key, site in sites.items() if site.parent is None and site.label in _ORPHAN_ROOTS}
    gained = {}
    for key in (key for key, site in sites.items() if site.parent in roots):
        counts = history.series(key, "objects")
        paces = sorted((b.value - a.value) / (b.step - a.step) for a, b in itertools.pairwise(counts))
        gained[key] = round(statistics.median_low(paces[:-1]) * (counts[-1].step - counts[0].step))
    return gained
