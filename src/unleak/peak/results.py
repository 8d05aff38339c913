"""The report of `unleak peak`, and its JSON form."""

import json
from dataclasses import asdict, dataclass, field
from enum import StrEnum

from unleak.edits import Edit
from unleak.findings import FORMAT, Link, Location, Withheld
from unleak.peak_data import Phase


class DeadKind(StrEnum):
    """Each has a row in docs/peak.md. A finding with several causes is named after the first."""

    UNUSED_GRAPH = "unused-graph"
    RETAINED_GRAPH = "retained-graph"
    NODE_STATE = "ctx-state"
    PINNED_BASE = "pinned-base"
    OLD_GRADIENTS = "old-gradients"
    DEAD_VARIABLE = "dead-variable"


@dataclass(frozen=True)
class PlacedEdit:
    location: Location
    edit: Edit
    last_line: int = 0  # of the last statement, where it takes in several


@dataclass(frozen=True)
class DeadMemory:
    kind: DeadKind
    bytes: int  # that are dead at the peak
    saving: int  # by how much the peak falls with these changes alone
    blame: Location
    explanation: str
    fix: str
    chain: tuple[Link, ...] = ()
    changes: tuple[PlacedEdit, ...] = ()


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
    saved_by: dict[str, int] = field(default_factory=dict)  # the part that is saved, by module, or else by line
    variables: dict[str, int] = field(default_factory=dict)
    timeline: tuple[TimelinePoint, ...] = ()  # of the step in which it falls


@dataclass(frozen=True)
class PeakReport:
    peak: Peak | None  # on the fullest accelerator, or else on the host. The findings are about it
    other_peaks: tuple[Peak, ...] = ()
    findings: tuple[DeadMemory, ...] = ()
    saving: int = 0  # of all the findings' changes together
    reason: str = ""  # why there is no peak
    failure: str = ""  # the error, if the peak is the moment at which memory ran out
    measured: str = ""  # which steps
    processes: dict[str, int] = field(default_factory=dict)  # the peak of each, where there were several
    limits: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    ending: str = ""
    status: int = 0  # the program's, and 0 if it was stopped
    withheld: Withheld | None = None  # if the job was isolated

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1) + "\n"
