"""Everything that `unleak native` records about a run, as plain data. This is all that the judge sees.

A block is one allocation. The run is cut into intervals of equal length, which stand in for the steps of a loop.
Nothing here holds the contents of a block.
"""

import os
from dataclasses import dataclass
from enum import StrEnum, auto

from unleak.findings import Frame, Link, Location


@dataclass(frozen=True)
class NativeCall:
    """One frame of a call stack."""

    function: str  # empty without symbols
    module: str
    location: Location | None = None  # None without debug information
    offset: int | None = None  # within the module, for a function that has no name
    is_rust: bool = False

    @property
    def file(self) -> str:
        return self.location.file if self.location else ""

    @property
    def line(self) -> int:
        return self.location.line if self.location else 0

    def frame(self) -> Frame:
        return Frame(self.function, os.path.basename(self.module), self.location, self.offset)


@dataclass(frozen=True)
class BlamedStack:
    """A call stack without the frames of the allocator and the standard library."""

    calls: tuple[NativeCall, ...]  # the call that asked for the memory, then its nearest callers
    is_python_object: bool = False
    is_python_code: bool = False  # the interpreter allocated it, and no extension asked for it
    is_foreign_call: bool = False  # Python called a C function that left no frame, through ctypes or cffi
    is_hash_table: bool = False
    is_counted: bool = False  # the block belongs to a reference-counted pointer
    is_in_python_thread: bool = False  # other than the main thread


@dataclass(frozen=True)
class StackChanges:
    """How the memory allocated by one call stack changed over time."""

    blamed: int  # an index into `AllocationHistory.blamed`
    # Five numbers for each interval with a change: the interval's index, the bytes and the blocks gained by its end,
    # and the bytes and the blocks gained at its lowest point.
    changes: tuple[int, ...]


@dataclass(frozen=True)
class IntervalTotals:
    """What the whole program did in one interval."""

    allocations: int
    frees: int
    gained_bytes: int
    resident_bytes: int
    new_addresses: int  # code addresses that appeared in a call stack for the first time
    known_stacks: int  # all call stacks seen so far
    changed_stacks: int
    importing_stacks: int  # the changed stacks that run through Python's import
    imported_blocks: int  # the blocks that those stacks gained
    is_stalled: bool  # the program was stopped, so even heaptrack's clock stood still


@dataclass(frozen=True)
class Activity:
    """The program's activity over time, from which the judge tells start-up and exit from the real work."""

    milliseconds: int
    interval_ms: int
    intervals: tuple[IntervalTotals, ...]
    python_exit: int | None = None  # the interval in which the interpreter began to shut down


@dataclass(frozen=True, eq=False)  # hashed by identity, so that caching its analysis is cheap
class AllocationHistory:
    activity: Activity
    blamed: tuple[BlamedStack, ...]
    stacks: tuple[StackChanges, ...]  # only those that changed between start-up and exit


@dataclass(frozen=True)
class ChildUsage:
    """What polling showed of the program's child processes, which heaptrack does not record."""

    name: str = ""  # of the child that was seen most often
    present_share: float = 0.0  # of the polls, those that found a child
    cpu_seconds: float = 0.0
    parent_cpu_seconds: float = 0.0


class Fate(StrEnum):
    """Why leaked blocks are still allocated."""

    HELD = auto()  # a static, a thread-local or a local variable leads to them
    HELD_BY_PYTHON = auto()
    CYCLE = auto()
    LOST = auto()  # nothing points to them


@dataclass(frozen=True)
class FoundChain:
    """The pointers that lead to most of a leak's blocks."""

    fate: Fate
    links: tuple[Link, ...]
    holder: str  # the variable and its fields as the program would write them, if they have names
    share: float  # of the leak's blocks, those that are held in this way
    is_doubtful: bool  # one of its pointers may be stale
    is_counted: bool  # one of its blocks is reference-counted


@dataclass(frozen=True)
class BlockAges:
    """What became of the blocks that were allocated in the first third of a period of growth."""

    old: int  # those still allocated after the second third
    freed: int  # of the old ones, those freed in the last third
    is_in_order: bool  # most of those were older than every block that survived


@dataclass(frozen=True)
class Inspection:
    """A closer look at one suspected leak. It is too expensive to take for every call stack."""

    call: NativeCall  # the blamed one, which identifies the leak
    ages: BlockAges | None = None
    chain: FoundChain | None = None
    python_frames: tuple[Frame, ...] = ()  # that led to the call, innermost first, out to the user's own code
    limit: str = ""  # why the chain is missing or incomplete


@dataclass(frozen=True)
class ProgramRecording:
    """One executable's run under heaptrack."""

    name: str
    label: str  # the name, with the script if the executable is Python
    seconds: float  # for how long it ran
    history: AllocationHistory
    has_exited: bool = False  # by itself, so that it had the chance to free everything
    free_memory: int = 0  # of the machine, after the program had ended
    successor: str = ""  # the executable that replaced it through `exec`
    children: ChildUsage = ChildUsage()
    write_error: str = ""  # from saving heaptrack's output
    interpreter_status: int = 0  # of the part of heaptrack that turns addresses into names
    was_interrupted: bool = False  # Ctrl-C came while the recording was being read
    inspections: tuple[Inspection, ...] = ()


@dataclass(frozen=True)
class NativeRun:
    """One run of `unleak native`. It leaves out the command line, whose arguments may be secret."""

    programs: tuple[ProgramRecording, ...]  # the longest first. Only a wrapper has more or fewer than one
    wrapper: str = ""  # the name of the shell or launcher that was followed to the programs
    wrapper_error: str = ""  # why it could not be followed
    ending: str = ""  # how the command ended, unless it simply finished
    accepted: tuple[str, ...] = ()  # the fingerprints that pyproject.toml ignores
