"""The events that the judge takes, and that `--log` saves. Some are messages of `protocol`, passed on as they came."""

from dataclasses import dataclass, field
from enum import Enum, auto

from unleak.findings import Finding, Location
from unleak.judge.children import ChildGrowth
from unleak.protocol import Counted, Draft, Proof, Status, Summary, Used
from unleak.series import Point
from unleak.thresholds.judging import LEAST_DATA_RATE


@dataclass(frozen=True)
class Criteria:
    """What the user has said about which growth counts."""

    accepted: frozenset[str] = frozenset()  # the fingerprints of findings that are to be only notes
    least_data_rate: int = LEAST_DATA_RATE  # bytes per step


@dataclass(frozen=True)
class ProcessStarted:
    pid: int
    host: str
    criteria: Criteria


@dataclass(frozen=True)
class Diagnosed:
    """The latest snapshot's explanations, by the key of each growth."""

    drafts: dict[int, Draft] = field(default_factory=dict)
    notes: tuple[Finding, ...] = ()
    failures: tuple[str, ...] = ()


@dataclass(frozen=True)
class ProofsMade:
    """The latest snapshot's proofs, by the key of each growth."""

    proofs: dict[int, Proof] = field(default_factory=dict)
    failures: tuple[str, ...] = ()


class Outcome(Enum):
    JUDGED = auto()
    LOST = auto()  # the copy hung or died
    DROPPED = auto()  # to save memory
    CANCELLED = auto()  # the user would not wait for it
    OTHER = auto()  # it was not needed, it only checked a backward call, or it failed


@dataclass(frozen=True)
class SnapshotEnded:
    outcome: Outcome
    failure: str = ""


@dataclass(frozen=True)
class LastSeen:
    """The last reading of a process's resident memory, and the unbroken rise that led up to it."""

    resident: int = 0
    before_rise: int = 0
    rise_seconds: float = 0.0
    seconds: float = 0.0  # since it was first read
    line: Location | None = None  # of its main thread, when its memory last rose to a new high
    is_by_kernel: bool = False  # in its last seconds, the kernel killed some process for lack of memory


@dataclass(frozen=True)
class SeenFromOutside:
    """What the supervisor has read of the process without its agent. Each replaces the one before."""

    resident: tuple[Point, ...] = ()  # bytes against seconds
    free_memory: int = 0
    has_lost_agent: bool = False  # the program closed the agent's connection before it ended
    last: LastSeen = LastSeen()


@dataclass(frozen=True)
class ProcessEnded:
    is_main: bool  # the job began with this process, and ends with it


@dataclass(frozen=True)
class JobEnded:
    ending: str = ""  # how, unless it simply finished
    children: tuple[ChildGrowth, ...] = ()  # processes whose resident memory kept growing
    was_killed: bool = False  # by SIGKILL, and not by unleak


ProcessEvent = Status | Counted | Summary | Used | Diagnosed | ProofsMade | SnapshotEnded | SeenFromOutside
Event = ProcessStarted | ProcessEvent | ProcessEnded | JobEnded
