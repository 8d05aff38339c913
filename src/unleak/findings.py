"""The report's data and its JSON form."""

import json
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import final

FORMAT = 1


class Verdict(StrEnum):
    LEAK = "leak"
    GROWTH = "growth"
    CLEAN = "clean"
    INCONCLUSIVE = "inconclusive"


class Severity(StrEnum):
    LEAK = "leak"
    GROWTH = "growth"
    NOTE = "note"


class Kind(StrEnum):
    """The mechanism behind a finding. Each has a section in docs/kinds.md."""

    KEPT_GRAPH = "kept-graph"
    GROWING_GRAPH = "growing-graph"
    CTX_STATE = "ctx-state"
    PILED_HOOKS = "piled-hooks"
    PINNED_BASE = "pinned-base"
    UNBOUNDED_CACHE = "unbounded-cache"
    STORED_EXCEPTION = "stored-exception"
    KEPT_TAPE = "kept-tape"
    PENDING_EXPRESSION = "pending-expression"
    RECOMPILATION = "recompilation"
    WAITING_CYCLE = "waiting-cycle"
    HIDDEN_CYCLE = "hidden-cycle"
    STORED_DATA = "stored-data"
    NATIVE_GROWTH = "native-growth"
    CHILD_GROWTH = "child-growth"


@final
@dataclass(frozen=True)
class Location:
    file: str
    line: int
    source: str = ""


@dataclass(frozen=True)
class Link:
    """One reference in a chain, and the object that it leads to."""

    via: str
    object: str
    remark: str = ""
    bytes: int | None = None
    made_at: Location | None = None


@dataclass(frozen=True)
class Loop:
    """The loop whose iterations are the steps, and how many of them had run when it was last seen."""

    location: Location
    steps: int


@dataclass(frozen=True)
class Holder:
    """One way in which memory is held."""

    name: str  # as the program would write it
    chain: tuple[Link, ...]
    cycle: bool = False
    devices: dict[str, int] = field(default_factory=dict)  # the bytes that it holds on each, if they were counted
    blame: Location | None = None
    hint: str = ""

    @property
    def bytes(self) -> int:
        return sum(self.devices.values())


@dataclass(frozen=True)
class Frame:
    """One call in a native stack."""

    function: str  # empty without symbols
    module: str
    location: Location | None = None
    offset: int | None = None  # within the module, for a function that has no name


@dataclass(frozen=True)
class Finding:
    severity: Severity
    kind: Kind
    explanation: str
    fix: str
    blame: Location | None = None
    chain: tuple[Link, ...] = ()
    cycle: bool = False  # the last link leads back to the first
    library: str | None = None  # the holder, when it is not the program itself
    bytes_per_step: int = 0
    devices: dict[str, int] = field(default_factory=dict)  # bytes per step on each device
    loop: Loop | None = None
    history: tuple[tuple[int, int], ...] = ()  # (step, bytes held)
    known_leak: str | None = None  # its name in the table of library leaks
    fingerprint: str = ""  # the same wherever the code is moved to
    other_holders: tuple[Holder, ...] = ()  # they keep the same memory, so all must change
    proof: str = ""  # what was cut in a copy of the process, and with what result
    proved_bytes: int | None = None  # what that freed
    proved_step: int | None = None
    # `unleak native` knows no steps and no holders. It fills these instead.
    bytes_per_second: int = 0
    allocations_per_second: float = 0.0
    stack: tuple[Frame, ...] = ()  # the blamed frame, then its callers
    timeline: tuple[tuple[int, int], ...] = ()  # (millisecond, bytes held)


@dataclass(frozen=True)
class Collected:
    """What `--collect` did."""

    runs: int = 0
    cycles: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class Report:
    verdict: Verdict
    findings: tuple[Finding, ...] = ()
    reason: str = ""  # why the verdict is inconclusive, and what to do
    loop: Loop | None = None
    steps_left: int | None = None  # until memory runs out at this rate
    limits: tuple[str, ...] = ()  # what could not be done or seen
    command: tuple[str, ...] = ()
    ending: str = ""  # how the program ended, unless it simply finished
    collected: Collected | None = None
    runs_out_on: str = "cpu"  # the device that `steps_left` is about
    largest_holders: tuple[Holder, ...] = ()  # when an out-of-memory error ended the program
    seconds: float | None = None  # the length of a native recording
    seconds_left: int | None = None
    flat_seconds: int = 0  # in which no step was counted, because the meters showed nothing to look at

    @property
    def bytes_per_second(self) -> int:
        return sum(f.bytes_per_second for f in self.findings if f.severity == self.verdict.value)

    @property
    def allocations_per_second(self) -> float:
        return sum(f.allocations_per_second for f in self.findings if f.severity == self.verdict.value)

    @property
    def bytes_per_step(self) -> int:
        """The combined rate of the findings that decided the verdict, per step of the report's loop."""
        return sum(f.bytes_per_step for f in self.findings if f.severity == self.verdict.value and f.loop == self.loop)

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1) + "\n"
