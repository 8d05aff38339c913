"""Compares the snapshots of one nest of loops, and finds the places where memory accumulates."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, final

from unleak.diagnosis.snapshot import LoopState, Summary, Totals
from unleak.diagnosis.trend import ENOUGH_RISES, Point, Trend, by_count, is_unbroken, piling_up, steady
from unleak.heap.roots import Anchor
from unleak.heap.shape import HOST, Role

NATIVE = 0  # the key of the growth that no site explains
ALLOCATED, RESIDENT = "allocated", "resident"

_LEAST_RATE = 16
_LEAST_STRAY_RATE = 4_000
_LEAST_GARBAGE = 256_000
# Allocators and caches drift. Each meter has its least rate per step and its least total gain.
_LEAST_UNEXPLAINED = {ALLOCATED: (4_000, 400_000), RESIDENT: (250_000, 32_000_000)}


class Gain(NamedTuple):
    """By how much one site has grown since the growth began."""

    objects: int
    shown: int
    own: int
    total: int


@dataclass(frozen=True)
class Growth:
    """One place where memory accumulates."""

    key: int  # of the holder's site
    members: tuple[int, ...]  # the sites that grow there: the holder's own, or those of what it gains
    loop: int
    trend: Trend
    items_per_step: float = 0.0
    gains: dict[int, Gain] = field(default_factory=dict)  # for the members and every site below them
    devices: dict[str, int] = field(default_factory=dict)  # bytes per step
    history: tuple[tuple[int, int], ...] = ()
    outlives_loop: bool = True  # the loop is outermost, or the growth went on across two passes of it
    is_stray: bool = False  # none of the program's roots leads to it
    rises_within_pass: bool = True  # and not only from one pass of the loop to the next


@final
class Series:
    """The snapshots that can be compared as steps of one loop: those taken by it, or by a loop around it."""

    def __init__(self, summaries: list[Summary], loop: int) -> None:
        self.loop = loop
        loops = summaries[-1].moment.loops
        self.state: LoopState = loops[loop]
        pacers = set(lineage(loops, loop))
        self.depth = len(pacers)
        by_step = {self.step(s): s for s in summaries if s.moment.pacer in pacers and loop in s.moment.loops}
        self.summaries = list(by_step.values())

    @property
    def is_long_enough(self) -> bool:
        return len(self.summaries) > ENOUGH_RISES

    def step(self, summary: Summary) -> int:
        return summary.moment.loops[self.loop].iterations

    def growths(self) -> Iterator[Growth]:
        if not self.is_long_enough:
            return
        holders: dict[int, list[int]] = defaultdict(list)
        growing = self._growing_sites()
        settled: set[int] = set()  # sites at or below an accumulation point
        for key, site in growing.items():
            ancestors = list(self._ancestors(site))
            if not settled.isdisjoint(ancestors):
                continue
            if site.role is not Role.NODE and site.parent is not None and self._grows(key, "objects"):
                holders[site.parent].append(key)
                settled.add(key)
            elif self._grows(key, "own", "length") and not self._is_reshuffled(site, ancestors):
                holders[key].append(key)
                if site.role is Role.NODE:
                    settled.add(key)
        garbage = dict(self._garbage())
        for key, members in holders.items():
            if garbage.keys().isdisjoint([key, *self._ancestors(self._latest(key))]):
                yield from self._growth(key, members, steady)
        for key, members in garbage.items():
            yield from self._growth(key, members, piling_up)
        yield from self._unexplained()

    def _is_reshuffled(self, site: Totals, ancestors: list[int]) -> bool:
        """A graph behind another can gain nodes that were reached by another way before, or gain one for each of
        many holders. Neither is a chain of steps."""
        graphs = [key for key in ancestors if self._latest(key).role is Role.NODE]
        if site.role is not Role.NODE or not graphs:
            return False
        return site.objects < ENOUGH_RISES * self._latest(ancestors[0]).objects or not self._grows(graphs[-1], "total")

    def _growing_sites(self) -> dict[int, Totals]:
        """Parents first. A closing snapshot may lack a site, so the one before it is looked at too."""
        recent = self.summaries[-2].sites | self.summaries[-1].sites
        changed = [k for k, site in recent.items() if any(_field(s, k) < site.total for s in self.summaries)]
        growing = [key for key in changed if self._grows(key, "total", "length", "objects")]
        return {key: recent[key] for key in sorted(growing, key=lambda key: len(list(self._ancestors(recent[key]))))}

    def _latest(self, key: int) -> Totals:
        return next(summary.sites[key] for summary in reversed(self.summaries) if key in summary.sites)

    def _ancestors(self, site: Totals) -> Iterator[int]:
        while site.parent is not None:
            yield site.parent
            site = self._latest(site.parent)

    def _comparable(self, key: int) -> list[Summary]:
        """When a loop ends, its generator or its callee's locals are gone. That is no sign of a reset."""
        last = self.summaries[-1]
        return self.summaries[:-1] if last.moment.closing and key not in last.sites else self.summaries

    def _points(self, summaries: list[Summary], value: Callable[[Summary], float]) -> list[Point]:
        return [Point(self.step(summary), value(summary), summary.moment.window) for summary in summaries]

    def _grows(self, key: int, *fields: str) -> bool:
        """Whether any of these fields of the site grows steadily."""
        summaries = self._comparable(key)
        return any(steady(self._points(summaries, functools.partial(_field, key=key, name=name))) for name in fields)

    def _garbage(self) -> Iterator[tuple[int, list[int]]]:
        """Each kind of collectable cycle that holds buffers, whether or not any is waiting just now."""
        members: dict[int, set[int]] = defaultdict(set)
        for summary in self.summaries[-4:]:
            for key, site in summary.sites.items():
                root = summary.sites.get(site.parent or 0)
                if root and root.label == Anchor.WAITING_CYCLE.name and root.role is Role.ROOT:
                    is_large = sum(site.buffers.values()) >= _LEAST_GARBAGE
                    members[site.parent or 0].update([key] if is_large else [])
        return ((key, sorted(found)) for key, found in members.items())

    def _growth(self, key: int, members: list[int], test: Callable[[list[Point]], Trend | None]) -> Iterator[Growth]:
        if not members:
            return
        summaries = self._comparable(key)
        items = [member for member in members if member != key]
        is_graph = self._latest(key).role is Role.NODE

        def size(summary: Summary) -> int:
            own = summary.sites[key].own if key in members and key in summary.sites and not is_graph else 0
            return own + sum(_field(summary, member) for member in (members if is_graph else items))

        def count(summary: Summary) -> int:
            if items or is_graph:
                return max(_field(summary, member, "objects") for member in items or members)
            return _field(summary, key, "length")

        points = self._points(summaries, size)
        counts = self._points(summaries, count)
        counting, trend = test(counts), test(points)
        if counting and items and not trend and test is steady and counting.share < 0.75:
            trend = by_count(points, counts, counting)
        if counting and not items and not is_graph:  # only the container itself grows, and by jumps
            gain = points[-1].value - points[counting.start].value
            trend = counting._replace(rate=gain / counting.steps, gain=gain)
        root = self._latest([key, *self._ancestors(self._latest(key))][-1])
        is_stray = root.label == Anchor.ELSEWHERE.name
        # Slow strays are the libraries' own bookkeeping.
        if trend is None or trend.rate < (_LEAST_STRAY_RATE if is_stray and not is_graph else _LEAST_RATE):
            return
        if is_stray and not is_graph and not is_unbroken(points, trend):  # old objects pass for young now and then
            return
        first, last = summaries[trend.start], max(summaries, key=size)
        passes = [s.moment.loops[self.state.parent or self.loop].iterations for s in (first, summaries[-1])]
        yield Growth(
            key,
            tuple(members),
            self.loop,
            trend,
            counting.rate if counting else 0.0,
            _gains(first, last, set(members)),
            _devices(first, last, items or members, trend),
            tuple((int(point.step), int(point.value)) for point in points),
            passes[1] > passes[0],
            is_stray,
            any(count(b) > count(a) and self._pass(a) == self._pass(b) for a, b in itertools.pairwise(summaries)),
        )

    def _pass(self, summary: Summary) -> tuple[int, int]:
        return summary.moment.window, summary.moment.loops[self.state.parent or self.loop].iterations

    def _unexplained(self) -> Iterator[Growth]:
        for meter, (least_rate, least_gain) in _LEAST_UNEXPLAINED.items():
            summaries = [s for s in self.summaries if meter in s.unexplained]
            if len(summaries) > ENOUGH_RISES + 1 and summaries[-1].moment.closing:
                summaries.pop()  # its phase differs, and so may everything that the step leaves behind
            points = [Point(self.step(s), s.unexplained[meter], s.moment.window) for s in summaries]
            trend = steady(points) if points else None
            if (
                trend is None or trend.rate < least_rate or trend.rate * trend.steps < least_gain
            ):  # the gain may hold a jump
                continue
            if is_unbroken(points, trend):
                history = tuple((int(p.step), int(p.value - points[trend.start].value)) for p in points[trend.start :])
                yield Growth(
                    NATIVE, (), self.loop, trend, devices={HOST: round(trend.rate)}, history=history, is_stray=True
                )
                return


def find_growth(summaries: list[Summary]) -> list[Growth]:
    """Each accumulation point once, largest first, measured by the loop that suits it best."""
    best: dict[int, tuple[tuple[bool, float, int], Growth]] = {}
    for series in all_series(summaries):
        for growth in series.growths():
            every_step = growth.trend.share >= 0.75 and not 0 < growth.items_per_step < 0.5
            rank = (every_step, series.state.steps_per_pass, -series.depth)
            if growth.key not in best or rank > best[growth.key][0]:
                best[growth.key] = rank, growth
    return sorted((growth for _, growth in best.values()), key=lambda growth: -growth.trend.gain)


def per_pass(growth: Growth, loops: dict[int, LoopState]) -> Growth:
    """One item for each pass of the loop belongs to the loop around it, even if that had too few snapshots."""
    outer, steps = loops[growth.loop].parent, loops[growth.loop].steps_per_pass
    is_about_one = growth.items_per_step < 0.5 and 0.25 <= growth.items_per_step * steps <= 4  # steps are estimates
    if outer is None or growth.rises_within_pass or not is_about_one:
        return growth
    scale = 1 / growth.items_per_step
    return replace(
        growth,
        loop=outer,
        trend=growth.trend._replace(rate=growth.trend.rate * scale),
        items_per_step=1.0,
        devices={device: round(rate * scale) for device, rate in growth.devices.items()},
        history=tuple({int(step / scale): held for step, held in growth.history}.items()),
    )


def all_series(summaries: list[Summary]) -> list[Series]:
    return [Series(summaries, loop) for loop in dict.fromkeys(summary.moment.pacer for summary in summaries)]


def lineage(loops: dict[int, LoopState], loop: int | None) -> Iterator[int]:
    while loop is not None:
        yield loop
        loop = loops[loop].parent


def _field(summary: Summary, key: int, name: str = "total") -> int:
    return int(getattr(summary.sites[key], name)) if key in summary.sites else 0


def _gains(first: Summary, last: Summary, members: set[int]) -> dict[int, Gain]:
    gains = {}
    for key, site in last.sites.items():  # largest first, so parents first
        if key in members or site.parent in gains:
            before = first.sites.get(key)
            now = Gain(site.objects, site.shown, site.own, site.total)
            then = Gain(before.objects, before.shown, before.own, before.total) if before else Gain(0, 0, 0, 0)
            gains[key] = Gain(*(a - b for a, b in zip(now, then, strict=True)))
    return gains


def _devices(first: Summary, last: Summary, members: list[int], trend: Trend) -> dict[str, int]:
    """The rate, split by device. All that is not a buffer on an accelerator is on the host."""
    gained: dict[str, int] = defaultdict(int)
    for summary, sign in ((first, -1), (last, 1)):
        for site in (summary.sites[member] for member in members if member in summary.sites):
            for device, nbytes in site.buffers.items():
                gained[device] += sign * nbytes
    rates = {device: round(trend.rate * n / trend.gain) for device, n in gained.items() if device != HOST and n > 0}
    return {HOST: max(0, round(trend.rate) - sum(rates.values())), **rates}
