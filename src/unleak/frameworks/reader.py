"""What unleak needs to know about a framework."""

import contextlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import Enum, auto
from types import CodeType
from typing import Any

from unleak.heap import passive
from unleak.heap.authors import Authors
from unleak.heap.roots import Root
from unleak.heap.shape import Shape
from unleak.heap.walk import Heap


class Activity(Enum):
    """A call that marks the loop around it as the one that does the work."""

    MODEL = auto()
    BACKWARD = auto()


class Reader:
    """One framework. A reader never imports it, and is made only once the program has."""

    module: str
    title: str
    companions: tuple[str, ...] = ()  # other packages that count as part of it
    differentiates = True
    is_lazy = False  # a step can take next to no time or memory, and still leak
    activities: tuple[tuple[str, str, Activity], ...] = ()  # (module, function, what a call to it means)
    out_of_memory: tuple[str, ...] = ()  # what its errors say when an allocation fails

    def __init__(self) -> None:
        self.library: Any = sys.modules[self.module]
        self.limits: set[str] = set()  # what it found that it cannot see

    @classmethod
    def is_loaded(cls) -> bool:
        """Whether the program has finished importing the framework."""
        spec = passive.attributes(sys.modules.get(cls.module)).get("__spec__")
        return spec is not None and not getattr(spec, "_initializing", False)

    @classmethod
    def activity(cls, module: str, code: CodeType) -> Activity | None:
        return next((meaning for *name, meaning in cls.activities if name == [module, code.co_name]), None)

    def shape(self, cls: type) -> Shape | None:
        """How to look into `cls`, if it is one of the framework's."""
        raise NotImplementedError

    def meet(self, young: list[object]) -> None:
        """Before a walk: the objects made since the first snapshot, some of which only native code holds."""

    def roots(self, authors: Authors) -> list[Root]:
        """What the framework holds for the program out of Python's sight."""
        return []

    def reading(self) -> AbstractContextManager[object]:
        """A context in which looking at the framework's objects runs none of the user's code."""
        return contextlib.nullcontext()

    def clock(self) -> Callable[[], int] | None:
        """A function that counts the graph nodes made so far by the calling thread. See `Shape.birth`."""
        return None

    def device_bytes(self) -> dict[str, int]:
        """What its allocator has handed out on each accelerator. This must not start or wait for a device."""
        return {}

    def device_room(self) -> dict[str, int]:
        """How much more its allocator could hand out on each accelerator that it uses."""
        return {}

    def pooled_bytes(self) -> int:
        """What is in use of a pool of its own, which malloc never sees shrink. This may be slow."""
        return 0

    def clear_caches(self) -> None:
        """In a throw-away copy: drop its compiled code."""

    def leave(self, heap: Heap) -> None:
        """Undo the harm of a walk that ran in the program's own process."""
