"""The snapshots that can be compared as steps of one loop, as series of sizes."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import final

from unleak.protocol import LoopState, Summary, Totals
from unleak.series import Answer, Point, Trend, estimate
from unleak.thresholds import growth as thresholds
from unleak.thresholds.pacing import LEAST_GROWTH
from unleak.thresholds.series import ENOUGH_RISES


@final
class LoopHistory:
    """The snapshots taken by a loop or the loops around it. With `in_first_pass`, only its own in its first pass."""

    def __init__(self, summaries: list[Summary], loop: int, in_first_pass: bool = False) -> None:
        self.loop = loop
        self.in_first_pass = in_first_pass
        loops = summaries[-1].moment.loops
        self.state: LoopState = loops[loop]
        pacers = set(lineage(loops, loop))
        self.depth = len(pacers)
        summaries = [s for s in summaries if s.moment.pacer in pacers and loop in s.moment.loops]
        self.after_calls = summaries[-1] if self.state.is_call and summaries[-1].moment.closing else None
        if in_first_pass:
            summaries = [s for s in summaries if s.moment.pacer == loop and s.moment.loops[loop].passes == 1]
            # Calls are seen to end only after their line has, which may have freed all that they returned.
            summaries = [s for s in summaries if not (s.moment.closing and self.state.is_call)]
        self.summaries = list({self.step(summary): summary for summary in summaries}.values())
        self.levels = [] if in_first_pass else [Point(*reading) for reading in self.state.levels]
        self.outer_steps = [summary for summary in self.summaries if summary.moment.pacer != loop]

    @property
    def is_long_enough(self) -> bool:
        return len(self.summaries) > ENOUGH_RISES

    def step(self, summary: Summary) -> int:
        return summary.moment.loops[self.loop].iterations

    def within_passes(self, points: list[Point]) -> list[tuple[Point, Point]]:
        """The intervals between `points` that lie inside one pass. Growth elsewhere belongs to an outer loop."""
        return [(a, b) for a, b in itertools.pairwise(points) if self._is_within_pass(a.step, b.step)]

    def _is_within_pass(self, *steps: float) -> bool:
        """Whether the loop took the snapshots at these steps itself, in one pass."""
        moments = [summary.moment for summary in self.summaries if self.step(summary) in steps]
        passes = {(moment.loops[self.loop].passes, moment.loops[self.loop].gaps) for moment in moments}
        return len(passes) == 1 and all(moment.pacer == self.loop for moment in moments)

    def latest(self, key: int) -> Totals:
        return next(summary.sites[key] for summary in reversed(self.summaries) if key in summary.sites)

    def ancestors(self, key: int) -> list[int]:
        """The paths that lead to this one, nearest first."""
        found: list[int] = []
        while (parent := self.latest(found[-1] if found else key).parent) is not None:
            found.append(parent)
        return found

    def changed_sites(self) -> list[int]:
        """The paths that were once smaller, parents first. The snapshot after the loop may lack some."""
        recent = self.summaries[-2].sites | self.summaries[-1].sites
        changed = [key for key, site in recent.items() if any(field(s, key) < site.total for s in self.summaries)]
        return sorted(changed, key=lambda key: len(self.ancestors(key)))

    def comparable(self, key: int) -> list[Summary]:
        """The summaries for one path. Its absence after the loop is no reset: its local variables are gone."""
        last = self.summaries[-1]
        return self.summaries[:-1] if last.moment.closing and key not in last.sites else self.summaries

    def points(self, summaries: list[Summary], value: Callable[[Summary], float]) -> list[Point]:
        return [Point(self.step(s), value(s), s.moment.loops[self.loop].gaps) for s in summaries]

    def against_time(self, points: list[Point]) -> list[Point]:
        """The last point of each stretch, with the steps spread evenly over the time. Estimated steps are uneven."""
        seconds = {self.step(summary): summary.moment.seconds for summary in self.summaries}
        ends = list({point.gaps: point for point in points}.values())
        if len(ends) < 2 or (span := seconds[int(ends[-1].step)]) <= 0:
            return []
        return sorted(Point(ends[-1].step * seconds[int(end.step)] / span, end.value) for end in ends)

    def series(self, key: int, name: str) -> list[Point]:
        return self.points(self.comparable(key), functools.partial(field, key=key, name=name))

    def grows(self, key: int, *names: str) -> bool:
        """Whether any of these fields of the site does."""
        return any(growing(self.series(key, name)) for name in names)

    def subtree(self, summary: Summary, members: set[int]) -> dict[int, Totals]:
        found: dict[int, Totals] = {}
        for key, site in summary.sites.items():  # largest first, so parents first
            if key in members or site.parent in found:
                found[key] = site
        return found


def all_histories(summaries: list[Summary]) -> list[LoopHistory]:
    """One for each loop that has taken several snapshots. Any other is part of another loop's step."""
    counts = Counter(summary.moment.pacer for summary in summaries)
    return [LoopHistory(summaries, loop) for loop, count in counts.items() if count > 1]


def lineage(loops: dict[int, LoopState], loop: int | None) -> Iterator[int]:
    while loop is not None:
        yield loop
        loop = loops[loop].parent


def is_in_feed(summaries: list[Summary], key: int) -> bool:
    """Whether the site is a queue or an iterator, or inside one. How far those have read ahead depends on timing."""
    sites = next((summary.sites for summary in reversed(summaries) if key in summary.sites), {})
    site = sites.get(key)
    while site and not site.is_feed:
        site = None if site.parent is None else sites[site.parent]
    return site is not None


def field(summary: Summary, key: int, name: str = "total") -> int:
    return int(getattr(summary.sites[key], name)) if key in summary.sites else 0


def growing(points: list[Point], least_rate: float = 0.0, noise: float = 0.0) -> Trend | None:
    if sum(after.value > before.value for before, after in itertools.pairwise(points)) < ENOUGH_RISES:
        return None  # as most sites are, and this is quicker
    trend = estimate(points, 0.0, noise)
    return trend if trend.answer is Answer.GROWS and is_enough(trend, least_rate) else None


def for_outer_step(least_rate: float, inner_steps: float) -> float:
    """A few kilobytes of data in an epoch are as harmless as a few bytes in a step. Megabytes are not."""
    return min(least_rate * inner_steps, LEAST_GROWTH)


def is_enough(trend: Trend, least_rate: float) -> bool:
    """Whether growth is fast enough, or has added up to so much that its rate does not matter."""
    return trend.rate >= least_rate or trend.steady_gain >= thresholds.LARGE_GAIN


def is_unbroken(points: list[Point], trend: Trend) -> bool:
    """Whether each of the latest parts of a noisy series keeps up a fair share of the rate."""
    ends = points[-1:]
    for point in reversed(points):
        if ends[0].step - point.step >= thresholds.UNBROKEN_PART * trend.steps:
            ends.insert(0, point)
    return all(keeps_up(*part, trend) for part in itertools.pairwise(ends[-ENOUGH_RISES - 1 :]))


def keeps_up(before: Point, after: Point, trend: Trend) -> bool:
    return after.value - before.value >= thresholds.UNBROKEN_PACE * trend.rate * (after.step - before.step)
