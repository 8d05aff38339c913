"""The report of `unleak peak` as one page, with the timeline of a step."""

import itertools
from dataclasses import dataclass

from unleak.peak import wording
from unleak.peak.results import Peak, PeakReport
from unleak.peak_data import Phase
from unleak.report import html

_HEADROOM = 1.08


@dataclass(frozen=True)
class StackedChart:
    """In per cent of the plot, so that it takes any width and its text is not stretched."""

    areas: list[str]  # the points of a polygon for each part
    phases: list[tuple[Phase, float, float]]  # with its left edge and its width
    peak_x: float
    peak_y: float


def page(report: PeakReport) -> str:
    peaks = [peak for peak in (report.peak, *report.other_peaks) if peak]
    template = html.environment().get_template("peak.html")
    return template.render(report=report, peaks=peaks, wording=wording, chart_of=_chart)


def _chart(peak: Peak) -> StackedChart | None:
    points = peak.timeline
    if not points:
        return None
    width, scale = 100 / len(points), 100 / (_HEADROOM * max(peak.bytes, 1))

    def outline(parts: int) -> list[str]:
        heights = (100 - scale * sum(point.parts[:parts]) for point in points)
        return [f"{width * (index + side):.2f},{y:.2f}" for index, y in enumerate(heights) for side in (0, 1)]

    outlines = [outline(parts) for parts in range(len(wording.PARTS) + 1)]
    areas = [" ".join(upper + lower[::-1]) for lower, upper in itertools.pairwise(outlines)]
    runs = [list(run) for _, run in itertools.groupby(range(len(points)), key=lambda index: points[index].phase)]
    phases = [(points[run[0]].phase, width * run[0], width * len(run)) for run in runs]
    highest = next((index for index, point in enumerate(points) if point.is_peak), 0)
    return StackedChart(areas, phases, width * (highest + 0.5), 100 - 100 / _HEADROOM)
