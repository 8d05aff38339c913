"""The report of `unleak peak`, and its JSON form."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from unleak.findings import FORMAT, Finding, Location, OutOfMemory, Withheld
from unleak.peak_data import Phase


@dataclass(frozen=True)
class TimelinePoint:
    parts: tuple[int, ...]  # in the order of `Part`
    phase: Phase
    is_peak: bool = False


@dataclass(frozen=True)
class Peak:
    device: str
    bytes: int
    location: Location | None
    phase: Phase
    module: str
    parts: dict[str, int]  # they add up to `bytes`
    saved_by: dict[str, int] = field(default_factory=dict)  # what is saved for backward, by module or else by line
    variables: dict[str, int] = field(default_factory=dict)
    timeline: tuple[TimelinePoint, ...] = ()  # of the step that has the peak


@dataclass(frozen=True)
class PeakReport:
    peak: Peak | None  # on the fullest GPU, or else the CPU. The findings are about this one
    other_peaks: tuple[Peak, ...] = ()
    findings: tuple[Finding, ...] = ()
    saving: int = 0  # of all the findings' changes together
    reason: str = ""  # why there is no peak
    failure: str = ""  # the error, if the peak is the moment at which memory ran out
    out_of_memory: OutOfMemory | None = None  # its cause
    measured: str = ""  # a sentence that says which steps
    processes: dict[str, int] = field(default_factory=dict)  # the peak of each, where there were several
    limits: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    ending: str = ""
    status: int = 0  # the program's, and 0 if it was stopped
    withheld: Withheld | None = None  # if the job was isolated

    def to_json(self) -> str:
        document = {"format": FORMAT, **asdict(self), "findings": list(map(_as_saved, self.findings))}
        return json.dumps(document, indent=1) + "\n"


def _as_saved(finding: Finding) -> dict[str, Any]:
    """The fields that format 1 gives a finding of `unleak peak`. `report.saved` converts them back."""
    fields = asdict(finding) | {"bytes": finding.dead_bytes}
    names = ("kind", "bytes", "saving", "blame", "explanation", "fix", "chain", "changes")
    return {name: fields[name] for name in names}
