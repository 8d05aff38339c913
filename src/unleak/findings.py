"""The report's data and its JSON form."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple, final

from unleak.edits import Edit
from unleak.kinds import Kind as Kind
from unleak.kinds import Severity as Severity

FORMAT = 1
_PEAK_FIELDS = ("dead_bytes", "saving", "changes")  # of a finding. Other commands leave them out of their JSON


class Verdict(StrEnum):
    LEAK = "leak"
    GROWTH = "growth"
    CLEAN = "clean"
    INCONCLUSIVE = "inconclusive"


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
    is_estimated: bool = False  # not all the steps were counted
    is_call: bool = False  # the steps are the calls of the function at this line
    function: str = ""  # its name


@dataclass(frozen=True)
class DeviceLevels:
    """One of a GPU's three numbers at the ends of a loop's steps. The last three fields are as in a `WatchedLoop`."""

    device: str
    measure: str  # allocated, reserved or driver
    history: tuple[tuple[int, int], ...] = ()
    bound: int | None = None
    bytes_per_step: int = 0


@dataclass(frozen=True)
class WatchedLoop:
    """The host's memory at the ends of a loop's steps."""

    loop: Loop
    history: tuple[tuple[int, int], ...] = ()  # (step, bytes in use)
    bound: int | None = None  # the highest growth per step, after warm-up, that these and `charged` allow
    bytes_per_step: int = 0  # if it grew steadily
    devices: tuple[DeviceLevels, ...] = ()
    charged: tuple[tuple[int, int], ...] = ()  # (step, bytes that the system charges)

    @property
    def memories(self) -> tuple["WatchedLoop | DeviceLevels", ...]:
        return (self, *self.devices)

    @property
    def fastest_rate(self) -> int:
        return max(memory.bytes_per_step for memory in self.memories)

    @property
    def widest_bound(self) -> int | None:
        return None if self.bound is None else max(memory.bound or 0 for memory in self.memories)


@dataclass(frozen=True)
class HostAccount:
    """What the system charges a process on the host, and the five parts that add up to it. In bytes."""

    charged: int
    held: int  # by variables that unleak can name
    unknown: int  # in use, with no known holder. It includes the next two where they are None
    free: int | None  # but kept by the allocator
    outside: int | None  # any allocator, in private mappings
    segments: int  # of shared memory, which the process has made and does not map
    files: int  # resident pages of mapped files. `top` counts them too, but the system can drop them
    step: int = 0


@dataclass(frozen=True)
class Holder:
    """A variable or container that keeps memory alive, with the references that lead there."""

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
class SavedArray:
    """One array that a graph keeps for backward."""

    operation: str
    name: str  # under which the operation keeps it
    object: str
    bytes: int  # of all the memory that it pins, which is more than its own for a view
    device: str
    is_shared: bool  # the program holds this memory anyway, as it does a parameter
    is_repeated: bool  # an earlier entry has the same memory


class Advice(NamedTuple):
    """The text and the edits of a finding. Code is in backticks."""

    explanation: str  # starts with a verb, whose subject is the blamed line
    fix: str
    edits: tuple[Edit, ...] = ()  # those that `fix` describes come first


@dataclass(frozen=True)
class PlacedEdit:
    """An edit that must be made at one particular statement."""

    location: Location
    edit: Edit
    last_line: int = 0  # if it covers several statements: the line of the last


@dataclass(frozen=True)
class Frame:
    """One call in a native stack."""

    function: str  # empty without symbols
    module: str
    location: Location | None = None
    offset: int | None = None  # within the module, for a function that has no name


@dataclass(frozen=True)
class Process:
    """One process of a job."""

    name: str  # such as "rank 1"
    pid: int
    host: str
    verdict: Verdict
    steps: int = 0
    work: int = 0  # 1 if it had snapshots or ran steps that are calls, 2 if it called models, 3 if it recorded graphs
    is_brief: bool = False  # it had too few steps for a verdict, and did not grow


@dataclass(frozen=True)
class Share:
    """A finding's rate in one process."""

    name: str
    pid: int
    host: str
    bytes_per_step: int
    loop_line: int = 0  # rates compare only where the steps are the same


@dataclass(frozen=True)
class Finding:
    """One cause of wasted memory. Every command reports these, and fills the fields that it can measure."""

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
    other_holders: tuple[Holder, ...] = ()  # these keep the same memory, so all of them must change
    proof: str = ""  # what was cut in a copy of the process, and with what result
    proved_bytes: int | None = None  # what that freed
    proved_step: int | None = None
    # `unleak native` knows no steps. It fills these instead.
    bytes_per_second: int = 0
    allocations_per_second: float = 0.0
    stack: tuple[Frame, ...] = ()  # the blamed frame, then its callers
    timeline: tuple[tuple[int, int], ...] = ()  # (millisecond, bytes held)
    interval: tuple[int, int] | None = None  # the lowest and highest `bytes_per_step` that fit the snapshots
    process: str = ""  # the name of the process that these figures come from
    shares: tuple[Share, ...] = ()  # one for each process that has this finding
    held_bytes: int | None = None  # what the holder had when `unleak attach` left
    held_is_partial: bool = False  # only what came while unleak watched could be counted
    edits: tuple[Edit, ...] = ()  # alternatives, which `unleak fix` tries in order
    # From `unleak peak`.
    dead_bytes: int = 0  # allocated at the peak, but never used again
    saving: int = 0  # how much lower the peak is with this finding's changes alone
    changes: tuple[PlacedEdit, ...] = ()  # all are needed

    @classmethod
    def of(cls, kind: Kind, advice: Advice, blame: Location | None = None, **fields: Any) -> "Finding":
        """A finding with the kind's default severity, unless `fields` has another."""
        return cls(kind=kind, blame=blame, **{"severity": kind.severity, **advice._asdict(), **fields})


class ErrorCause(StrEnum):
    """Of an out-of-memory error."""

    LEAK = "leak"
    LARGE_STEP = "large-step"
    FRAGMENTATION = "fragmentation"
    OUTSIDE_ALLOCATOR = "outside-allocator"
    OTHER_PROCESS = "other-process"


@dataclass(frozen=True)
class OutOfMemory:
    """The allocation that failed, and why. Sizes are in bytes, and None where they are not known."""

    device: str
    requested: int | None = None
    capacity: int | None = None
    free: int | None = None
    allowed: int | None = None  # the process's own share of the card, if it has set one
    allocated: int | None = None
    reserved: int | None = None
    driver: int | None = None  # what the driver counts for this process
    pinned_by: tuple[Holder, ...] = ()  # of the blocks that keep segments from being given back
    cause: ErrorCause = ErrorCause.LARGE_STEP
    explanation: str = ""
    fix: str = ""
    # If it was killed, and so raised no error.
    resident: int | None = None  # at the last reading
    location: Location | None = None  # where its main thread was when its memory last rose


@dataclass(frozen=True)
class Collected:
    """What `--collect` did."""

    runs: int = 0
    cycles: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class FileChange:
    path: str
    change: str  # created, changed or removed
    bytes: int = 0  # of the file afterwards


@dataclass(frozen=True)
class Withheld:
    """What an isolated job would have done."""

    files: tuple[FileChange, ...] = ()
    unlisted_files: int = 0
    refused: tuple[str, ...] = ()  # the addresses that it tried to reach
    notes: tuple[str, ...] = ()  # where the isolation made a call of the job's fail
    has_network: bool = False


@dataclass(frozen=True)
class Report:
    verdict: Verdict = Verdict.INCONCLUSIVE  # until `judge.verdict.conclude` has decided it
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
    most_bytes_per_second: int | None = None  # that any call stack can be gaining, in a clean native report
    flat_seconds: int = 0  # for how long steps were not counted, because memory was flat
    watched: tuple[WatchedLoop, ...] = ()  # the report's loop comes first, where the verdict is clean
    processes: tuple[Process, ...] = ()
    holders_now: tuple[Holder, ...] = ()  # the largest, when `unleak attach` left without a finding
    out_of_memory: OutOfMemory | None = None  # if such an error ended the program
    accounts: tuple[HostAccount, ...] = ()  # at the first and the last snapshot of `loop`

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

    @property
    def rates_by_device(self) -> dict[str, int]:
        """`bytes_per_step`, split between the host and each GPU."""
        deciding = (f for f in self.findings if f.severity == self.verdict.value and f.loop == self.loop)
        return dict(sum((Counter(f.devices or {"cpu": f.bytes_per_step}) for f in deciding), Counter[str]()))

    def to_json(self) -> str:
        document = {"format": FORMAT, **asdict(self)}
        for finding in document["findings"]:
            for name in _PEAK_FIELDS:
                del finding[name]
        return json.dumps(document, indent=1) + "\n"
