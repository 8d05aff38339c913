"""The text of the report of `unleak peak`, for both the terminal and the HTML page."""

from collections.abc import Iterator
from typing import NamedTuple

from unleak.findings import ErrorCause, Finding
from unleak.heap.shape import HOST
from unleak.peak.results import Peak, PeakReport
from unleak.peak_data import Part, Phase
from unleak.report import withheld, words
from unleak.sizes import size
from unleak.thresholds import peak as thresholds

PARTS = {
    Part.PARAMETERS: "Parameters and buffers",
    Part.GRADIENTS: "Gradients",
    Part.OPTIMIZER: "Optimizer state",
    Part.SAVED: "Saved for backward",
    Part.VARIABLES: "The program's variables",
    Part.TEMPORARIES: "Temporaries",
}
_PHASES = {
    Phase.FORWARD: ", in the forward pass",
    Phase.BACKWARD: ", in backward",
    Phase.OPTIMIZER: ", in the optimizer's step",
    Phase.OTHER: "",
}


class PartRow(NamedTuple):
    name: str
    size: str
    share: str
    is_detail: bool = False


def amount(peak: Peak) -> str:
    return size(peak.bytes) + ("" if peak.device == HOST else f" on {peak.device}")


def moment(peak: Peak) -> str:
    return _PHASES[peak.phase] + (f" ({peak.module})" if peak.module else "") + "."


def title(report: PeakReport) -> str:
    return "NO PEAK" if report.peak is None else "OUT OF MEMORY at" if report.failure else "PEAK"


def summary(report: PeakReport) -> str:
    if report.peak is None:
        return report.reason
    if not report.findings:
        return "unleak found nothing large that could be freed earlier."
    if report.failure:
        return f"{size(report.saving)} of it was no longer needed."
    edits = "The edit below lowers" if len(report.findings) == 1 else "Together, the edits below lower"
    if not report.saving:
        return "Some of it could be freed earlier, but another point in the step uses just as much."
    return f"{edits} it by {size(report.saving)}, to {size(report.peak.bytes - report.saving)}."


def rows(peak: Peak) -> Iterator[PartRow]:
    for part, name in PARTS.items():
        if nbytes := peak.parts.get(part, 0):
            yield PartRow(name, size(nbytes), f"{nbytes / max(peak.bytes, 1):.0%}")
            details = {Part.SAVED: peak.saved_by, Part.VARIABLES: peak.variables}.get(part, {})
            for detail, own in list(details.items())[: thresholds.MOST_LISTED]:
                if own >= thresholds.LEAST_SHARE * peak.bytes:
                    yield PartRow(detail, size(own), "", is_detail=True)


def heading(finding: Finding, report: PeakReport) -> str:
    dead = size(finding.dead_bytes)
    if report.failure or size(finding.saving) == dead:
        return f"{'Frees' if report.failure else 'Saves'} {size(finding.saving)}:"
    alone = f"Saves {size(finding.saving)}" if finding.saving else "Saves nothing by itself"
    moves = ", but the peak then moves to another point" if finding.saving < finding.dead_bytes else " at the peak"
    return f"{alone} (it frees {dead}{moves}):"


def remarks(report: PeakReport) -> list[str]:
    others = (
        f"The peak on {peak.device} is {size(peak.bytes)}"
        + (f", at {words.place(peak.location)}" if peak.location else "")
        + moment(peak)
        for peak in report.other_peaks
    )
    highest = max(report.processes, key=report.processes.__getitem__, default="")
    lowest = min(report.processes.values(), default=0)
    several = f"This is {highest}, the highest of {len(report.processes)} processes. The lowest peak is {size(lowest)}."
    can_fix = not report.failure and any(finding.changes and finding.saving for finding in report.findings)
    cause = report.out_of_memory
    found = (
        report.failure and f"The error was: {report.failure}",
        cause and " ".join((cause.explanation, cause.fix * (cause.cause is not ErrorCause.LARGE_STEP))).strip(),
        report.failure and "The rest of the step never ran, and may need even more memory.",
        *others,
        highest and several,
        *report.limits,
        " ".join(filter(None, (report.measured, report.ending))),
        *withheld.remarks(report.withheld, has_failed=report.status != 0 and not report.failure),
        "Run `unleak fix --peak` to get these edits as a verified patch." if can_fix else "",
    )
    return [remark for remark in found if remark]
