"""One thread's source of events. Whatever is behind it, it keeps to the protocol of `sys.settrace`."""

import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

TraceFunction = Callable[[FrameType, Any, Any], Any]


class Hook:
    """The thread's function gets each call, and may return a local one, which gets that frame's lines and return."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.is_alive = True
        self.wasted_events = 0  # that other threads have raised only because this one is traced

    @staticmethod
    def on_new_threads(greet: Callable[[], None] | None) -> None:
        """Have each thread that `threading` starts call `greet` first."""
        raise NotImplementedError

    @staticmethod
    def on_running_threads(greet: Callable[[FrameType], None]) -> bool:
        """Have each thread call `greet` with its frame, as soon as it runs. False if a debugger has the source."""
        raise NotImplementedError

    @staticmethod
    def remove_all(functions: "Mapping[Hook, TraceFunction]") -> None:
        """From any thread: take these functions from their threads, and the greeting from those that have not run."""
        raise NotImplementedError

    @staticmethod
    def release() -> None:
        """Give the source back, once no thread is in a callback."""

    def get(self) -> TraceFunction | None:
        """Ask in the thread itself. The function may be a debugger's, if that uses the same source."""
        raise NotImplementedError

    def get_id(self) -> int:
        """From any thread: the id of the function, or 0."""
        raise NotImplementedError

    def set(self, function: TraceFunction | None) -> None:
        """Another thread may set a function, once this one has."""
        raise NotImplementedError

    def limit_to(self, codes: Sequence[CodeType] | None) -> bool:
        """Ask for the calls of these alone, or again for all. False if the source cannot choose among them."""
        return False

    def headroom(self) -> int:
        """How much deeper the thread can call before its function fails for the recursion limit, and is dropped."""
        return sys.maxsize

    def get_local(self, frame: FrameType) -> object:
        raise NotImplementedError

    def set_local(self, frame: FrameType, function: TraceFunction | None) -> None:
        raise NotImplementedError

    def clear_locals(self, cls: type) -> None:
        """In the thread itself: drop the local functions of this class."""
        raise NotImplementedError

    def end(self) -> None:
        self.is_alive = False
