"""Every message that passes between unleak's processes.

    supervisor -> agent        Settings (at the start), Judged, Crowded, Request
    agent -> supervisor        StackLayout, Status, Counted, SnapshotTaken, Fulfilled, Ended
    supervisor <-> snapshot    Walk, Summary; Explain, Explained; Prove, Proved
                               Walk, Used (where it was taken as backward began)
    snapshot <-> proof         Trial, Freed
    program <-> supervisor     Supervise; Ended, Report (where the program has started the supervisor itself)

A copy of the program may send a Failure in place of any answer.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Generic, NamedTuple, TypeVar

from unleak.device_memory import DeviceUse, split_row
from unleak.findings import Collected, Finding, Holder, HostAccount, Location, OutOfMemory
from unleak.heap.shape import HOST, Role
from unleak.heap.skips import SkipCounts
from unleak.host_memory import PageCounts
from unleak.series import Trend

T = TypeVar("T")

NATIVE = 0  # the key of the host's growth that no site explains
NATIVE_COMMAND = "unleak native -- python PROGRAM"  # in advice, where the supervisor puts the real command


@dataclass(frozen=True)
class Settings:
    descriptor: int = -1  # of the agent's socket
    loop_file: str = ""  # with `loop_line`, what --loop names
    loop_line: int = 0
    collects: bool = False
    last_step: int = 0  # what --steps asks for
    stop_board: str = ""  # its folder, if the program may have to be stopped
    address: str = ""  # at which the job's other processes find the supervisor
    supervisor: int = 0  # its pid
    is_child: bool = False  # of another watched Python
    collects_first: bool = False  # an attached agent then waits for `Request.COLLECT` before it watches


@dataclass(frozen=True)
class Supervise:
    program: int  # its pid
    accepted: frozenset[str]  # fingerprints
    announces: bool
    folder: str = ""  # in which to keep the report up to date


@dataclass(frozen=True)
class Judged:
    """The supervisor has finished with the oldest waiting snapshot."""

    has_growth: bool
    is_undecided: bool = False  # more snapshots would help


@dataclass(frozen=True)
class Crowded:
    """The copies take too much memory. The program is to wait for them before it makes another."""

    for_good: bool  # and from now on for each that it makes, so that none sees its pages rewritten


class Request(StrEnum):
    """What `unleak attach` can ask an agent to do."""

    LIST_HOLDERS = "list-holders"
    COLLECT = "collect"
    KEEP_COLLECTING = "keep-collecting"  # for the rest of the program's life


@dataclass(frozen=True)
class Fulfilled:
    holders: tuple[Holder, ...] = ()
    collected: Collected | None = None
    limits: tuple[str, ...] = ()


class Ended:
    """The agent will send no more."""


@dataclass(frozen=True)
class Failure:
    reason: str


@dataclass(frozen=True)
class Reply(Generic[T]):
    """The answer from a snapshot that was taken for one question, such as `unleak.why`."""

    value: T


@dataclass(frozen=True)
class LoopState:
    location: Location
    parent: int | None
    iterations: int
    steps_per_pass: int
    passes: int = 1  # how many times the loop has been entered
    gaps: int = 0  # iterations are exact between two states that agree in this, and otherwise estimated
    has_ended: bool = False  # whether its first pass has ended
    is_checked: bool = False  # no backward that could have used that pass's graphs went unseen
    is_call: bool = False  # its iterations are the calls of a function
    levels: tuple[tuple[int, int], ...] = ()  # (iteration, bytes in use at its end, on the host and all GPUs)
    function: str = ""  # the name of that function
    last_line: int = 0
    # The same for what the system charges. If there are GPUs, also for the host alone and each of their measures.
    levels_apart: dict[str, tuple[tuple[int, int], ...]] = field(default_factory=dict)
    unseen_gain: int = 0  # bytes by which memory has kept rising since its steps were last followed


class Copied(NamedTuple):
    """What a forked worker has copied of its parent's memory, by reading the items of one container."""

    name: str
    kind: str
    length: int
    bytes: int


class StackLayout(NamedTuple):
    """The addresses and offsets by which `process/remote_stack.py` reads one thread's stack from outside."""

    thread: int
    to_frame: tuple[int, ...]
    in_frame: tuple[int, int]  # its code and its caller
    in_code: tuple[int, int, int, int, int]  # the type's address. Then the file, line table, first line and bytecode
    in_text: tuple[int, int]  # the characters of a string that is ASCII, and of one that is not
    other_folders: tuple[str, ...]  # whose code is not the program's


@dataclass(frozen=True)
class Status:
    """What the agent knows apart from snapshots. Each replaces the one before."""

    longest_loop: LoopState | None = None
    is_idle: bool = False  # that loop neither computes nor allocates, so no snapshot was taken of it
    limits: tuple[str, ...] = ()
    collected: Collected | None = None
    has_failed: bool = False  # the rest of the run was not watched
    largest_holders: tuple[Holder, ...] = ()
    out_of_memory: OutOfMemory | None = None  # without its cause
    flat_seconds: int = 0
    imported_at: float = 0.0  # by the machine's monotonic clock, when the latest import was noticed
    ended_at: float = math.inf
    unseen_nodes: int = 0  # that the main thread has recorded since it was first not followed
    has_marks: bool = False  # the program calls `unleak.step`, so no other loop counts
    is_child: bool = False  # of another watched Python
    has_steps: bool = False  # it can be stopped between steps. Only set if it may have to be stopped
    has_stopped: bool = False  # it has been stopped at the end of a step
    is_paused: bool = False  # it is a worker that waits at the end of a step
    name: str = ""  # of the process
    work: int = 0  # the most that any loop has done, as in a `Moment`
    copied: Copied | None = None
    has_long_step: bool = False  # as an attached agent left, a busy thread had ended too few
    lacks_snapshots: bool = False  # the agent has had to leave out some that were needed

    @property
    def has_finished(self) -> bool:
        """Whether the process has run to its end, as far as its agent could tell."""
        return self.ended_at < math.inf


@dataclass(frozen=True)
class Counted:
    """How far a loop has got since its latest snapshot."""

    nest: int
    loop: int
    state: LoopState


@dataclass(frozen=True)
class SnapshotTaken:
    """Comes with the descriptor of the snapshot's stream."""

    pid: int | None  # None if it is being read in the program's own process
    nest: int | None  # None if it was taken as backward began


@dataclass(frozen=True)
class Walk:
    """Tells a snapshot to walk the heap now."""

    prepares_proofs: bool  # by making an untouched copy first
    skips: SkipCounts | None = None  # as the nest's first walk chose them. None for that one


@dataclass(frozen=True)
class Moment:
    """When a snapshot was taken. A nest is an outermost loop together with the loops inside it."""

    nest: int
    pacer: int  # the loop whose step triggered the snapshot
    loops: dict[int, LoopState]
    closing: bool = False  # the pacer has just ended
    work: int = 0  # 2 if the nest records graphs, 1 if it only calls models
    seconds: float = 0.0
    runs_backward: bool = True
    in_worker_thread: bool = False
    free_memory: dict[str, int] = field(default_factory=dict)  # on the host, and see `device_memory.rooms`
    is_well_traced: bool = True  # the window has seen enough whole steps to tell how one leads to the next
    step_began: int | None = None  # the framework's node counter when the pacer's latest iteration began
    collections: int = 0  # by --collect, so far
    on_host: PageCounts = field(default_factory=PageCounts)
    cached_pinned: int = 0  # bytes of those that a framework has freed, and keeps for the next batch
    on_devices: dict[str, DeviceUse] = field(default_factory=dict)
    is_concurrent: bool = False  # other steps may be under way
    idle_machine_seconds: float = 0.0  # how long it would have taken on an idle machine. It ranks the nests


class Witness(NamedTuple):
    """One part of a graph or one tape, by which to tell whether backward uses what has grown."""

    role: Role
    number: int


@dataclass(frozen=True)
class Used:
    witnesses: frozenset[Witness]


class Totals(NamedTuple):
    """One site. `own` and `shown` are its objects' alone; `total` and `buffers` include every site below it."""

    parent: int | None
    label: str
    role: Role
    objects: int
    length: int  # the items of its containers, or the graphs that its nodes make up
    shown: int
    own: int
    total: int
    buffers: dict[str, int]
    witnesses: tuple[Witness, ...] = ()  # a sample of its nodes or tapes
    is_library_call: bool = False  # it is a root, and has the variables of a library's function
    is_feed: bool = False  # it is a queue or an iterator object, and there are other threads that may fill it

    @property
    def on_host(self) -> int:
        return self.total - sum(nbytes for device, nbytes in self.buffers.items() if device != HOST)


@dataclass(frozen=True)
class Summary:
    moment: Moment
    sites: dict[int, Totals]
    unexplained: dict[str, int] = field(default_factory=dict)  # what each meter shows beyond the sites
    limits: frozenset[str] = frozenset()
    is_walked: bool = True  # if not, it has only total memory
    skips: SkipCounts = field(default_factory=dict)
    uncounted: int | None = None  # all memory in use, on any device, beyond the sites
    small_objects: int = 0  # bytes in Python's own allocator, if they are known and not already in `unexplained`
    account: HostAccount | None = None

    @property
    def roots(self) -> list[Totals]:
        return [site for site in self.sites.values() if site.parent is None]

    @property
    def walked_bytes(self) -> int:
        return sum(site.total for site in self.roots)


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
    is_orphan: bool = False  # none of the program's roots leads to it
    rises_within_pass: bool = True  # and not only from one pass of the loop to the next
    is_temporary: bool = False  # it grew through the loop's first pass, and was then freed
    witnesses: tuple[Witness, ...] = ()
    gained_orphans: dict[int, int] = field(default_factory=dict)  # for native growth: objects gained, by site
    row: str = ""  # of a GPU's account, or one of the host's that is not memory in use
    beside: tuple["Growth", ...] = ()  # for the host's fragments: the holders that gain items meanwhile
    meter_share: float = 1.0  # for native growth: its share of all that the allocator has gained

    @property
    def is_metered(self) -> bool:
        """Whether only a meter shows it, and no site."""
        return not self.members

    @property
    def device(self) -> str:
        """Of growth that `is_metered`."""
        return split_row(self.row)[0] or HOST

    @property
    def part(self) -> str:
        return split_row(self.row)[1]


@dataclass(frozen=True)
class Explain:
    growths: Sequence[Growth]
    wants_notes: bool
    uncounted: Sequence[tuple[Moment, int]] = ()  # from the nest's summaries


@dataclass(frozen=True)
class Draft:
    """A finding that still lacks its rate, which later snapshots keep refining."""

    finding: Finding
    growing_link: int | None = None
    unit: str = "item"  # of what that link gains
    has_siblings: bool = False  # other holders on its path, whose gains count with its own
    room: int | None = None  # how many items the holder takes before it drops old ones
    hides_memory: bool = False  # it probably also owns the growth that only total memory shows
    absorbs_orphans: bool = False  # it probably also owns the orphans that pile up
    is_state: bool = False  # data that each step replaces with more, to work on: not a store that only fills
    last_step: int | None = None  # for such data: the step at which its loop will end, if that shows
    is_librarys_record: bool = False  # data without arrays, which goes when a library's call returns
    is_collected_soon: bool = False  # cycles of very many objects, or a library's entries that go with cycles
    awaits_backward: bool = False  # the program has a line that runs backward, and has not come to it yet
    is_global: bool = False  # its root is a global variable
    is_library_call: bool = False  # or a variable of a library's function
    pinned_by: int | None = None  # for the host's fragments: the key of the growth whose items lie between them
    real_share: float = 1.0  # of the growth. The rest is old memory that the walk had skipped, or has replaced such


@dataclass(frozen=True)
class Explained:
    drafts: Sequence[Draft | Failure | None]  # for each growth. None if its place is empty just now
    notes: Sequence[Finding]
    not_static: Collection[int] = ()  # the keys of sites at which nothing is to be skipped any more


@dataclass(frozen=True)
class Prove:
    growths: Sequence[Growth]


@dataclass(frozen=True)
class Cut:
    """Objects are given by id, and must be older than the copy in which the cut is made."""

    dropped: tuple[int, ...] = ()  # containers are emptied, and anything else loses every reference to it
    holders: tuple[int, ...] = ()  # of the dropped ones, since the collector does not list them all
    broken: tuple[int, ...] = ()  # members of cycles, which let go of what they refer to
    call: str = ""  # a function without arguments, with its module, that empties what Python cannot see into
    removed: tuple[int, ...] = ()  # from `holders` alone
    shortened: tuple[tuple[int, int], ...] = ()  # containers, each with the number of items that it keeps


@dataclass(frozen=True)
class Trial:
    """An experiment for a proof. The cuts are made in order. With `collects`, Python's collector runs after each."""

    cuts: Sequence[Cut]
    collects: bool = False
    counts_garbage: bool = False  # what the collector could have freed without any cut
    # What only a GPU's driver can free stays alive. A buffer counts as freed once nothing else refers to it.
    spared: Sequence[int] = ()  # objects, by id
    counted: Sequence[tuple[str, int, int]] = ()  # buffers, as `Shape.driver_buffer` gives them


@dataclass(frozen=True)
class Freed:
    amounts: Sequence[int]  # the bytes so far, after each cut


@dataclass(frozen=True)
class Proof:
    action: str  # what was done, as the subject of a sentence
    freed: int
    expected: int
    other_holders: tuple[Holder, ...] = ()
    freed_with_others: int = 0
    hidden_holder: Holder | None = None  # found by the experiment alone
    diagnosis: Finding | None = None  # to replace the finding's own, where such a holder is a library's


@dataclass(frozen=True)
class Proved:
    proofs: Sequence[Proof | Failure | None]  # for each growth. None if there is nothing to cut
