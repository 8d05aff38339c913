"""What unleak needs to know about a framework."""

import contextlib
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import Enum, auto
from types import CodeType
from typing import Any

from unleak.device_memory import DeviceUse, Segment
from unleak.findings import OutOfMemory
from unleak.frameworks.ownership import Ownership
from unleak.frameworks.trainer import Trainer
from unleak.frameworks.vocabulary import Vocabulary
from unleak.heap import passive
from unleak.heap.authors import Authors
from unleak.heap.roots import Root
from unleak.heap.shape import Shape
from unleak.heap.walk import Heap

Figure = str | float  # a result of the program: text must stay the same after an edit, and a number nearly so
Note = Callable[[str, Callable[[], Figure]], None]  # takes the kind of result, and a function that computes it

UNLISTED_CODE = "This {} version does not list its compiled code, so unleak cannot name a function that recompiles."


class Activity(Enum):
    """A call that shows the loop around it to be the program's real work, and not its set-up."""

    MODEL = auto()
    BACKWARD = auto()


class Reader:
    """One framework. A reader never imports it, and is made only once the program has."""

    module: str
    title: str
    companions: tuple[str, ...] = ()  # other packages that count as part of it
    is_lazy = False  # it defers work, so a step can leak although it takes almost no time or memory
    activities: tuple[tuple[str, str, Activity], ...] = ()  # (module, function, what a call to it means)
    is_plain = False  # its arrays are ordinary data, and importing it does not make a program a training job
    vocabulary = Vocabulary()
    trainer: type[Trainer] | None = None  # for `unleak peak`
    # For `unleak fix`: given the freshly imported framework, it passes the results of each step to the `Note`.
    probe: Callable[[Any, Note], None] | None = None
    oldest: tuple[int, ...] = ()  # the oldest version that unleak supports, if there is a limit
    out_of_memory: tuple[str, ...] = ()  # what its errors say when an allocation fails

    def __init__(self) -> None:
        self.library: Any = sys.modules[self.module]
        self.limits: set[str] = set()  # sentences for the report, on what this version does not let it see

    @classmethod
    def is_loaded(cls) -> bool:
        """Whether the program has finished importing the framework."""
        spec = passive.attributes(sys.modules.get(cls.module)).get("__spec__")
        return spec is not None and not getattr(spec, "_initializing", False)

    @classmethod
    def refusal(cls) -> str:
        """What to say if the loaded version is too old."""
        version = passive.attributes(sys.modules.get(cls.module)).get("__version__")
        numbers = re.findall(r"\d+", version)[:3] if cls.oldest and isinstance(version, str) else ()
        if not numbers or tuple(map(int, numbers)) >= cls.oldest:
            return ""
        return f"unleak needs {cls.title} {'.'.join(map(str, cls.oldest))} or later, and this is {'.'.join(numbers)}."

    @classmethod
    def activity(cls, module: str, code: CodeType) -> Activity | None:
        return next((meaning for *name, meaning in cls.activities if name == [module, code.co_name]), None)

    @classmethod
    def failed_allocation(cls, message: str) -> OutOfMemory:
        """The figures in one of its out-of-memory errors. Its device has only as much as the message says."""
        return OutOfMemory("")

    def shape(self, cls: type) -> Shape | None:
        """How to look into `cls`, if it is one of the framework's."""
        raise NotImplementedError

    def meet(self, young: list[object]) -> None:
        """Called before a walk, with the objects made since the first snapshot. Only native code may hold some."""

    def roots(self, authors: Authors) -> list[Root]:
        """What the framework keeps in native code, such as its compiled functions."""
        return []

    def reading(self) -> AbstractContextManager[object]:
        """A context in which looking at the framework's objects runs none of the user's code."""
        return contextlib.nullcontext()

    def clock(self) -> Callable[[], int] | None:
        """A function that counts the graph nodes made so far by the calling thread. See `Shape.birth`."""
        return None

    def hide_from_compiler(self, code: CodeType) -> None:
        """Tell the framework's compiler to skip this function of unleak's, and everything that it calls."""

    def device_use(self, with_shares: bool) -> dict[str, DeviceUse]:
        """Its allocator's counters on each GPU. It must not start or wait for a GPU, and is never called in a snapshot.

        `with_shares` asks for capacities that respect the program's own limits. It is set only in a step's own thread.
        """
        return {}

    def cached_pinned_bytes(self) -> int:
        """The pinned host memory that it has freed and keeps for reuse. Never called in a snapshot."""
        return 0

    def device_bytes_in_copy(self) -> dict[str, int]:
        """The memory in use on each GPU, where that is known without the driver, which a snapshot cannot call."""
        return {}

    def segments(self, device: str) -> list[Segment]:
        """What its allocator has taken from the driver, if a snapshot can know that."""
        return []

    def needs_driver(self, cls: type) -> bool:
        """Whether freeing an object of this class calls a GPU's driver. For buffers, see `Shape.driver_buffer`."""
        return False

    def hold_buffer(self, handle: int) -> Callable[[], bool]:
        """Keep one of its `Shape.driver_buffer`s alive. Returns a test of whether anything else still refers to it."""
        raise NotImplementedError

    def pooled_bytes(self) -> int:
        """The bytes in use in the framework's own pool, which malloc counts as never shrinking. This may be slow."""
        return 0

    def cut(self, obj: Any, gradient_only: bool = False) -> bool:
        """Make one of its arrays let go of its gradient and its graph. False for any other object."""
        return False

    def ownership(self) -> Ownership | None:
        """For a framework whose hidden cycles `collect` can free."""
        return None

    def leave(self, heap: Heap) -> None:
        """Clean up after a walk that ran in the program's own process, and not in a snapshot."""
