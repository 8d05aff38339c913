"""The table of kinds: one row for each mechanism that a finding can report.

To add a kind, add a row here, a recogniser in the module that the row's heading names, and a section in
docs/kinds.md (docs/peak.md for `unleak peak`). The recogniser returns the explanation, the fix and the edits, because
those quote the program's own variables. Other code asks a kind for its traits and keeps no list of kinds.
"""

from enum import Flag, StrEnum, auto
from typing import Self


class Severity(StrEnum):
    """From the most serious to the least."""

    LEAK = "leak"
    GROWTH = "growth"  # plain data, which the program may be collecting on purpose
    NOTE = "note"  # does not affect the verdict


class Trait(Flag):
    NONE = 0
    GRAPH = auto()  # the memory is in an autograd graph, so a later backward may still need it
    NEVER_INTENDED = auto()  # no program does this on purpose, so it is reported however slowly it grows
    CLEARABLE = auto()  # if the container has its own cleanup method, such as `reset()`, the fix names it
    SELF_LIMITING = auto()  # Python frees it eventually, so the report does not predict when memory runs out


class Kind(StrEnum):
    """Each row has the name in the JSON report, the default severity and the traits."""

    severity: Severity
    traits: Trait

    def __new__(cls, name: str, severity: Severity, traits: Trait = Trait.NONE) -> Self:
        kind = str.__new__(cls, name)
        kind._value_, kind.severity, kind.traits = name, severity, traits
        return kind

    # A variable or container keeps more every step: snapshot/mechanisms.py, with the text in snapshot/advice.py.
    KEPT_GRAPH = "kept-graph", Severity.LEAK, Trait.GRAPH | Trait.NEVER_INTENDED | Trait.CLEARABLE
    GROWING_GRAPH = "growing-graph", Severity.LEAK, Trait.GRAPH | Trait.NEVER_INTENDED
    CTX_STATE = "ctx-state", Severity.LEAK, Trait.GRAPH
    KEPT_TAPE = "kept-tape", Severity.LEAK, Trait.NEVER_INTENDED
    PENDING_EXPRESSION = "pending-expression", Severity.LEAK, Trait.NEVER_INTENDED
    PILED_HOOKS = "piled-hooks", Severity.LEAK, Trait.NEVER_INTENDED | Trait.CLEARABLE
    PINNED_BASE = "pinned-base", Severity.LEAK
    UNBOUNDED_CACHE = "unbounded-cache", Severity.LEAK
    STORED_EXCEPTION = "stored-exception", Severity.LEAK, Trait.CLEARABLE
    EXIT_HANDLERS = "exit-handlers", Severity.LEAK
    KEPT_REFERENT = "kept-referent", Severity.LEAK
    STORED_DATA = "stored-data", Severity.GROWTH, Trait.CLEARABLE

    # Reference cycles: snapshot/cycles.py.
    WAITING_CYCLE = "waiting-cycle", Severity.LEAK, Trait.SELF_LIMITING
    HIDDEN_CYCLE = "hidden-cycle", Severity.LEAK, Trait.NEVER_INTENDED

    # Threads that never end: snapshot/piled_frames.py.
    STRANDED_THREAD = "stranded-thread", Severity.LEAK

    # A compiler's cache: each framework's folder in frameworks/.
    RECOMPILATION = "recompilation", Severity.LEAK

    # Memory that no Python object holds: snapshot/explain.py and native/.
    NATIVE_GROWTH = "native-growth", Severity.LEAK

    # Memory that is in no array: snapshot/host_growth.py, and snapshot/device_growth.py for a GPU.
    SHARED_SEGMENTS = "shared-segments", Severity.LEAK
    DRIVER_GROWTH = "driver-growth", Severity.LEAK
    FRAGMENTATION = "fragmentation", Severity.LEAK
    ALLOCATOR_CACHE = "allocator-cache", Severity.NOTE

    # Child processes: judge/children.py.
    CHILD_GROWTH = "child-growth", Severity.GROWTH
    COPIED_PAGES = "copied-pages", Severity.NOTE

    # Memory that does not grow but raises the peak: peak/causes.py, which also finds CTX_STATE and PINNED_BASE.
    UNUSED_GRAPH = "unused-graph", Severity.NOTE, Trait.GRAPH
    RETAINED_GRAPH = "retained-graph", Severity.NOTE, Trait.GRAPH
    OLD_GRADIENTS = "old-gradients", Severity.NOTE
    DEAD_VARIABLE = "dead-variable", Severity.NOTE
