"""What a process records for `unleak peak`. Times are sequence numbers of events, not seconds."""

from dataclasses import dataclass, field
from enum import Enum, IntEnum, StrEnum, auto
from typing import NamedTuple

from unleak.findings import Link, OutOfMemory

Place = tuple[str, int]  # a file and a line
Address = tuple[str, int]  # a device and an address on it

NEVER = 2**62
TICK = 2  # between two events. The gap is for things that are only known to have happened before the second


class Phase(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"
    OTHER = "other"


class Part(StrEnum):
    """What a block of memory is used for. A block with several uses counts under the first."""

    PARAMETERS = "parameters"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer"
    SAVED = "saved"
    VARIABLES = "variables"
    TEMPORARIES = "temporaries"


class StepKind(IntEnum):
    """What ends a step. A higher value is closer to what the user would call a step."""

    LOOP = 0
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3
    CHOSEN_LOOP = 4


class PeakSettings(NamedTuple):
    steps: int  # to measure
    loop: Place  # the file is empty unless --loop names one
    last_step: int = 0  # the program runs up to this step, even if the measurement has ended


class Allocation(NamedTuple):
    address: Address
    nbytes: int  # negative for a release


class NodeEvent(NamedTuple):
    """Backward has finished with a node of the graph."""

    node: int  # the node's sequence number


class Signal(Enum):
    MARK = auto()
    FAILURE = auto()  # of an allocation


@dataclass(eq=False, slots=True)
class Block:
    """One allocation, with the times at which it was made and freed."""

    address: Address
    nbytes: int
    born: int
    freed: int = NEVER


@dataclass(slots=True)
class Mark:
    """Where the program is, from now until the next mark."""

    stack: tuple[Place, ...]  # the user's frames, outermost first
    phase: Phase | None  # None while unleak itself computes with the framework
    module: str
    clock: int  # how many nodes the framework has made
    keeps_graph: bool = False  # this backward pass was asked to keep its graph
    time: int = 0


class Variable(NamedTuple):
    name: str
    last_use: Place | None = None  # the latest statement that used it
    dead_after: Place | None = None  # if nothing can read it any more: the statement after which to drop it
    is_bound: bool = True  # it is assigned on every path to that statement, so `del` is safe


class HoldKind(Enum):
    DIRECT = auto()
    GRADIENT = auto()
    SAVED_INPUT = auto()
    SAVED_RESULT = auto()
    ATTRIBUTE = auto()  # of a node, which backward does not release


class Hold(NamedTuple):
    """One chain of references from a variable to a block."""

    variable: Variable
    kind: HoldKind = HoldKind.DIRECT
    node: int = -1
    stored_at: Place | None = None  # the user's line that sets the attribute
    view: int = 0  # if the chain passes through a small view of the block: the size of that view


@dataclass(slots=True)
class Sighted:
    """What one census saw of one block."""

    nbytes: int
    part: Part | None = None
    version: int = 0  # of a gradient, which backward may add to
    in_views: int = 0  # the bytes that its small views show
    holds: set[Hold] = field(default_factory=set)


@dataclass
class Census:
    """Which variables refer to each block at one mark, as seen in a snapshot."""

    sighted: dict[Address, Sighted]
    chains: dict[tuple[Address, Hold], tuple[Link, ...]]  # to the largest block of each variable and kind of hold
    used_nodes: set[int]  # those that the backward which starts now can reach
    used_gradients: set[Address]  # those of the optimizer that has just stepped
    counted: dict[str, int] = field(default_factory=dict)  # by a device's counter, where there are no events
    time: int = 0


@dataclass
class PeakRecording:
    process: str
    kind: StepKind
    step_place: Place | None
    ends: list[int]  # of the steps, the first of which are warm-up
    blocks: list[Block]
    marks: list[Mark]
    censuses: list[Census]
    node_runs: list[tuple[int, int]]  # a node, and when backward had finished with it
    ran: set[Place]  # the statements of the user's that have run
    has_events: bool  # whether allocations were logged. If not, only the censuses show memory
    highest: dict[str, int]  # on each device, before the first mark
    limits: list[str]
    failure: str = ""  # the error, if memory ran out. The last census is of that moment
    out_of_memory: OutOfMemory | None = None  # its figures


class Measured(NamedTuple):
    """All that the report of `unleak peak` is made from, apart from the program's source. `--log` saves it."""

    recordings: list[PeakRecording]
    problems: list[str]  # why a process could not be measured
    has_failed: bool  # the job's exit status was not 0
