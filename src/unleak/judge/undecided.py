"""The places where memory has risen, but where the snapshots so far show neither steady growth nor an end."""

import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from unleak.device_memory import Portion, split_row
from unleak.heap.roots import Anchor
from unleak.heap.shape import Role
from unleak.host_memory import ALLOCATED, FRAGMENTS
from unleak.judge.growth import is_made_anew, is_sawtooth
from unleak.judge.history import LoopHistory, all_histories, field, for_outer_step, growing, is_in_feed
from unleak.judge.unexplained import key_of, least_unexplained, metered
from unleak.protocol import Summary
from unleak.series import Answer, Point, Trend, estimate
from unleak.thresholds import growth as thresholds
from unleak.thresholds.judging import MOST_IN_FLIGHT
from unleak.thresholds.series import ENOUGH_RISES

_RISES = ENOUGH_RISES - 1  # to a new peak: one more would make it growth


class Undecided(NamedTuple):
    path: str  # empty if only total memory shows it
    loop: int
    trend: Trend


def find_undecided(summaries: list[Summary], decided: Collection[int], least_rate: float) -> list[Undecided]:
    """Largest first. `decided` has the sites that grow, and `least_rate` is for a step of the busiest loop."""
    most_steps = max(state.iterations for state in summaries[-1].moment.loops.values())
    found: list[Undecided] = []
    for history in all_histories(summaries):
        # The ends of two passes compare better than anything within them.
        if len(history.summaries) > _RISES and len(history.outer_steps) < 2:
            found += _in_sites(history, set(decided), for_outer_step(least_rate, most_steps / history.state.iterations))
            found += _in_meters(history, decided)
        is_explained = any(key_of(meter) in decided for meter in least_unexplained(history) if meter != FRAGMENTS)
        found += _in_levels(history) if not is_explained and history.state.parent is None else ()
    return sorted(found, key=lambda undecided: -undecided.trend.gain)


def _in_sites(history: LoopHistory, decided: set[int], least_data_rate: float) -> Iterator[Undecided]:
    for key in history.changed_sites():
        site, ancestors = history.latest(key), history.ancestors(key)
        is_programs = bool(ancestors) and history.latest(ancestors[-1]).label in (Anchor.GLOBAL.name, Anchor.LOCAL.name)
        if not (is_programs and decided.isdisjoint([key, *ancestors])):
            continue
        if (counting := _undecided(history.series(key, "objects"), 0)) is None:
            continue
        has_graphs = any(below.witnesses for below in history.subtree(history.summaries[-1], {key}).values())
        may_be_in_flight = not (has_graphs or site.buffers) or counting.gain < MOST_IN_FLIGHT
        if may_be_in_flight and _is_librarys_step_state(history, ancestors[-1]):
            continue
        if not has_graphs and counting.gain < MOST_IN_FLIGHT and is_in_feed(history.summaries, key):
            continue
        sizes = history.points(history.comparable(key), lambda summary: field(summary, key))  # noqa: B023
        trend = _undecided(sizes, thresholds.LEAST_RATE if has_graphs else least_data_rate)
        if trend and not (is_made_anew(history, {key}) or is_sawtooth(sizes, history.levels)):
            decided.add(key)
            way = [history.latest(above) for above in reversed(ancestors[:-1])]
            visible = itertools.takewhile(lambda above: above.role is not Role.NODE, way)
            yield Undecided("".join(above.label for above in visible) or site.label, history.loop, trend)


def _is_librarys_step_state(history: LoopHistory, root: int) -> bool:
    """A library's running calls hold the steps under way. Their number varies, and by chance may rise twice."""
    moment = history.summaries[-1].moment
    return history.latest(root).is_library_call and (moment.is_concurrent or moment.in_worker_thread)


def _in_meters(history: LoopHistory, decided: Collection[int]) -> Iterator[Undecided]:
    for meter, (least_rate, least_gain) in least_unexplained(history).items():
        if key_of(meter) in decided or split_row(meter)[1] in (
            Portion.FRAGMENTS,
            Portion.CACHE,
        ):  # those often rise twice
            continue
        points = metered(history, meter)
        latest = itertools.pairwise(points[-_RISES - 1 :])
        least = thresholds.UNDECIDED_METER_FACTOR * least_gain
        if all(b.value - a.value > least for a, b in latest) and (trend := _undecided(points, least_rate)):
            yield Undecided("", history.loop, trend)
            return


def _in_levels(history: LoopHistory) -> Iterator[Undecided]:
    """The agent reads total memory far more often than it takes snapshots, and so may see growth that they miss."""
    trend = growing(history.levels, *least_unexplained(history)[ALLOCATED])
    if trend and history.is_long_enough:
        held = [summary.walked_bytes for summary in history.summaries]
        if max(held) - min(held) < thresholds.MOST * trend.rate * trend.steps:
            yield Undecided("", history.loop, trend)


def _undecided(points: list[Point], least_rate: float) -> Trend | None:
    """A single rise is a one-off jump, however late it comes."""
    if sum(after.value > before.value for before, after in itertools.pairwise(points)) < _RISES:
        return None
    trend = estimate(points, least_rate)
    peaks = set(itertools.accumulate((point.value for point in points[trend.start :]), max))
    is_open = trend.answer is Answer.UNDECIDED and trend.high >= least_rate and trend.gain > 0
    return trend if is_open and len(peaks) > _RISES else None
