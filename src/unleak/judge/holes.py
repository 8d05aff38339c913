"""Tells fragmentation of the host's heap from an allocator that warms up. Both add free blocks.

Warming up takes a few large rises, as ever larger batches come, and the total then swings. Fragments come in many
pieces, and stay. But they may come in bursts, with long pauses in which small blocks fill them.
"""

import itertools

from unleak.heap.shape import HOST
from unleak.host_memory import CHARGED
from unleak.judge.history import LoopHistory
from unleak.series import Answer, Point, Trend, suffix_minima
from unleak.thresholds import growth as thresholds
from unleak.thresholds.series import OUTLIER_FACTOR


def as_charged(history: LoopHistory, holes: list[Point]) -> list[Point]:
    """Free blocks count only as far as the total has risen with them. Freeing a data set makes holes, and no growth."""
    totals = {history.step(summary): summary.moment.on_host.charged for summary in history.summaries}
    rises = (totals[int(point.step)] - totals[int(holes[0].step)] for point in holes)
    return [p._replace(value=min(p.value, holes[0].value + rise)) for p, rise in zip(holes, rises, strict=True)]


def comes_in_pieces(history: LoopHistory) -> bool:
    """By the readings between snapshots: of the total, or of what it has beyond the memory in use."""
    apart = history.state.levels_apart
    total, in_use = apart.get(CHARGED, ()), dict(apart.get(HOST, history.state.levels))
    unused = [Point(step, nbytes - in_use[step]) for step, nbytes in total if step in in_use]
    return _has_many_rises(unused) or _has_many_rises([Point(*reading) for reading in total])


def unsteady_rise(holes: list[Point]) -> Trend | None:
    """The mean rate of holes that have not kept their pace."""
    steps, gain = (holes[-1].step - holes[0].step, holes[-1].value - holes[0].value) if holes else (0, 0)
    if gain < thresholds.LARGE_GAIN:
        return None
    share = sum(after.value > before.value for before, after in itertools.pairwise(holes)) / (len(holes) - 1)
    return Trend(gain / steps, 0, steps, gain, share, Answer.UNDECIDED, 0, gain / steps)


def _has_many_rises(points: list[Point]) -> bool:
    floor = suffix_minima(points)
    rises = sorted(after - before for before, after in itertools.pairwise(floor))
    swing = max((point.value - low for point, low in zip(points, floor, strict=True)), default=0)
    in_small_rises = sum(rises[: -thresholds.WARM_UP_RISES])
    return in_small_rises >= thresholds.SMALL_RISES_SHARE * sum(rises) and sum(rises) > OUTLIER_FACTOR * swing
