"""What `unleak peak` needs from a framework that has modules, optimizers and a log of its allocations."""

from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto
from types import FrameType
from typing import Any, ClassVar, Protocol

from unleak.peak_data import Allocation, HoldKind, NodeEvent, Part, Place, Signal


class TrainingCall(Enum):
    FORWARD = auto()
    BACKWARD = auto()
    OPTIMIZER = auto()
    NEW_OPTIMIZER = auto()
    PROFILER = auto()  # the program starts its own profiler, which ends the allocation log


class AllocationLog(Protocol):
    """Every allocation and release by the calling thread and by its backward passes, from the moment it is made."""

    def mark(self) -> None:
        """Put a `Signal.MARK` among the events."""

    def read(self) -> Iterator[Allocation | NodeEvent | Signal]:
        """The events since the last call, in order."""

    def is_running(self) -> bool: ...

    def pause(self) -> None: ...

    def resume(self) -> None: ...

    def close(self) -> None: ...


class Trainer(Protocol):
    """A reader names its own in `Reader.trainer`."""

    calls: ClassVar[Mapping[tuple[str, str], TrainingCall]]  # by the function's module and qualified name

    def __init__(self, library: Any) -> None: ...

    def new_log(self, folder: str) -> AllocationLog:
        """Start logging allocations. The log may write files into `folder`."""

    def is_recording_graph(self) -> bool:
        """Whether the calling thread's operations are being recorded for backward."""

    def subject(self, frame: FrameType) -> object:
        """The module, optimizer or outputs that one of `calls` is running for in `frame`."""

    def keeps_graph(self, backward: FrameType) -> bool:
        """Whether this backward pass was told to keep its graph, although no higher derivative needs it."""

    def module_names(self, called: object, variables: Iterable[tuple[str, object]]) -> dict[int, str]:
        """Names for the modules of `called`'s model, by id. They start with the model's variable, or else its class."""

    def roles(self, obj: object) -> Iterator[tuple[Part, object]]:
        """The arrays that `obj` shows to be parameters or optimizer state."""

    def version(self, gradient: object) -> int:
        """A number that rises whenever backward adds to this gradient."""

    def hold_kind(self, label: str) -> HoldKind:
        """How a graph node holds the object at the end of its edge `label`."""

    def stored_at(self, node: object, attribute: str) -> Place | None:
        """The line that sets this attribute of a graph node, if the node's class was written in Python."""
