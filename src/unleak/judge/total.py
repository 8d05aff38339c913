"""The last check of a process without findings: the total that the system charges must be flat, or be accounted for."""

import itertools
from collections.abc import Sequence

from unleak.findings import HostAccount, Report
from unleak.host_memory import ALLOCATED, CHARGED, FRAGMENTS, OUTSIDE, RESIDENT, SEGMENTS
from unleak.judge.history import growing
from unleak.judge.nests import NestRecord
from unleak.protocol import LoopState, Status, Summary
from unleak.series import Point, suffix_minima
from unleak.sizes import size
from unleak.thresholds.growth import LARGE_GAIN, LEAST_MAPPED_GAIN, MOST
from unleak.thresholds.judging import LARGE_BOUND, MAJOR_GAIN

_PARTS = {
    "held": "is held by the program's variables",
    "unknown": "is in use, with no known holder",
    "free": "is free, but kept by the allocator",
    "outside": "is outside the allocator",
    "segments": "is in shared segments",
}


def doubt_about_total(report: Report, status: Status, nest: NestRecord | None) -> str:
    """`nest` is the main one, if it has had enough snapshots."""
    states = [nest.state(key) for key in nest.moment.loops] if nest else filter(None, [status.longest_loop])
    gain = max((_steady_gain(state) for state in states), default=0)
    gain = max(gain, _gain_between_windows(nest)) + nest.unseen_gain if nest else gain
    if gain < LARGE_GAIN or (nest and _is_accounted_for(report, nest)):
        return ""
    part = "" if nest is None or nest.unseen_gain > MOST * gain else largest_part(report.accounts)
    return (
        f"Resident memory rose by {size(gain)} and did not level off, but the snapshots do not show why.{part} "
        "Let it run for longer."
    )


def _steady_gain(state: LoopState) -> int:
    trend = growing([Point(*reading) for reading in state.levels_apart.get(CHARGED, ())], noise=LARGE_GAIN)
    return int(trend.steady_gain) if trend else 0


def _gain_between_windows(nest: NestRecord) -> int:
    """Against time, since an estimate of the steps that were not followed can make a steady rise look like jumps."""
    windows = {sum(state.gaps for state in s.moment.loops.values()): s.moment for s in nest.summaries}
    totals = [Point(moment.seconds, moment.on_host.charged) for moment in windows.values()]
    rises = [b - a for a, b in itertools.pairwise(suffix_minima(totals))]
    latest = [*rises, nest.unseen_gain] if nest.unseen_gain else rises
    is_one_jump = sum(latest) - max(latest, default=0) < LEAST_MAPPED_GAIN
    return 0 if is_one_jump or latest[-1] < MAJOR_GAIN else int(sum(rises))


def _is_accounted_for(report: Report, nest: NestRecord) -> bool:
    """Whether most of what the snapshots saw the total gain is in the notes, or fills what was allocated before.

    Some free blocks are the allocator warming up, since they were not judged to be fragments.
    """
    charged = [summary.moment.on_host.charged for summary in nest.summaries]
    start = charged.index(min(charged))
    gain, committed = max(charged[start:]) - charged[start], [_committed(s) for s in nest.summaries[start:]]
    rise = max(now - least for now, least in zip(committed, itertools.accumulate(committed, min), strict=True))
    noted = sum(max((held for _, held in finding.history), default=0) for finding in report.findings)
    holes = [summary.unexplained.get(FRAGMENTS, 0) for summary in nest.summaries[start:]]
    warming_up = min(max(holes) - holes[0], LARGE_BOUND)
    return gain >= MOST * LARGE_GAIN and rise - noted - warming_up < MOST * gain


def _committed(summary: Summary) -> int:
    rows = summary.unexplained
    in_use = rows.get(RESIDENT, rows.get(ALLOCATED, 0)) + sum(s.on_host for s in summary.roots)
    return in_use + sum(rows.get(name, 0) for name in (FRAGMENTS, OUTSIDE, SEGMENTS))


def largest_part(accounts: Sequence[HostAccount]) -> str:
    """A sentence about the part that has gained the most, with a space before it. Empty without accounts."""
    if not accounts:
        return ""
    gains = {part: (getattr(accounts[-1], part) or 0) - (getattr(accounts[0], part) or 0) for part in _PARTS}
    return f" Most of that {_PARTS[max(gains, key=gains.__getitem__)]}."
