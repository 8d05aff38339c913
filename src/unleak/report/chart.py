"""The geometry of the charts of memory against steps, or against time."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from unleak.findings import Loop, WatchedLoop
from unleak.report.grouping import EqualFindings, Sighting
from unleak.sizes import size

WIDTH, HEIGHT = 860, 250
LEFT, RIGHT, TOP, BOTTOM = 76, 830, 12, 222
_MOST_INTERVALS = 6


@dataclass(frozen=True)
class Tick:
    position: float
    label: str


@dataclass(frozen=True)
class ChartPoint:
    x: float
    y: float
    label: str


@dataclass(frozen=True)
class ChartCurve:
    number: int  # of its finding on the page, or 0
    points: list[ChartPoint]


@dataclass(frozen=True)
class Chart:
    loop: Loop | None
    measure: str  # the label of the x axis
    curves: list[ChartCurve]
    step_ticks: list[Tick]
    size_ticks: list[Tick]
    device: str = ""  # if the curves are a GPU's numbers, and not findings
    legend: Sequence[str] = ()  # their names


@dataclass(frozen=True)
class _Axis:
    marks: range
    start: int
    end: int

    def position(self, value: int) -> float:
        share = (value - self.marks[0]) / (self.marks[-1] - self.marks[0])
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self, spell: Callable[[int], str]) -> list[Tick]:
        return [Tick(self.position(mark), spell(mark)) for mark in self.marks]


def charts(groups: Sequence[EqualFindings]) -> list[Chart]:
    """One for each loop, since the steps of two loops are not the same unit, and one for time."""
    by_loop: dict[Hashable, list[tuple[int, Sighting]]] = defaultdict(list)
    for number, group in enumerate(groups, 1):
        for sighting in group.sightings:
            if sighting.finding.timeline:
                by_loop["time"].append((number, sighting))
            elif sighting.finding.history:
                loop = sighting.finding.loop
                by_loop[loop and (os.path.basename(loop.location.file), loop.location.line)].append((number, sighting))
    return [_findings_chart(numbered) for numbered in by_loop.values()]


def level_chart(watched: WatchedLoop) -> Chart:
    """All the host's memory. Its curve belongs to no finding."""
    return _chart(watched.loop, False, [(0, "", watched.charged or watched.history)])


def device_charts(watched: WatchedLoop) -> list[Chart]:
    """One for each GPU, with a curve for each of its three numbers."""
    found = []
    for device in dict.fromkeys(levels.device for levels in watched.devices):
        own = [levels for levels in watched.devices if levels.device == device]
        series = [(number, levels.measure, levels.history) for number, levels in enumerate(own, 1)]
        found.append(
            replace(_chart(watched.loop, False, series), device=device, legend=[name for _, name, _ in series])
        )
    return found


def _findings_chart(numbered: list[tuple[int, Sighting]]) -> Chart:
    first = numbered[0][1].finding
    return _chart(
        first.loop, bool(first.timeline), [(n, sighting.name, _samples(sighting)) for n, sighting in numbered]
    )


def _chart(loop: Loop | None, is_timed: bool, series: list[tuple[int, str, tuple[tuple[int, int], ...]]]) -> Chart:
    measure, spell, noun = ("time", _seconds, "") if is_timed else ("steps", "{:,}".format, "step ")
    samples = [sample for _, _, history in series for sample in history]
    steps = _Axis(_round_marks([step for step, _ in samples]), LEFT, RIGHT)
    sizes = _Axis(_round_marks([held for _, held in samples]), BOTTOM, TOP)

    def point(name: str, step: int, held: int) -> ChartPoint:
        label = f"{size(held)} at {noun}{spell(step)}" + (f" in {name}" if name else "")
        return ChartPoint(steps.position(step), sizes.position(held), label)

    curves = [ChartCurve(number, [point(name, *sample) for sample in history]) for number, name, history in series]
    return Chart(loop, measure, curves, steps.ticks(spell), sizes.ticks(_signed_size))


def _samples(sighting: Sighting) -> tuple[tuple[int, int], ...]:
    return sighting.finding.timeline or sighting.finding.history


def _seconds(milliseconds: int) -> str:
    return f"{milliseconds / 1000:,.12g} s"


def _round_marks(values: list[int]) -> range:
    """At least two ticks, which span zero and every value."""
    low, high = min(0, *values), max(1, *values)
    least = max(1, (high - low) / _MOST_INTERVALS)
    power: int = 10 ** math.floor(math.log10(least))
    interval = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)
    return range(low // interval * interval, high + interval, interval)


def _signed_size(nbytes: int) -> str:
    return ("-" if nbytes < 0 else "") + size(abs(nbytes))
