"""One thread's source of trace events. Every source delivers them as `sys.settrace` would."""

import sys
import threading
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any

TraceFunction = Callable[[FrameType, Any, Any], Any]


class Hook:
    """Plain `sys.settrace`, which only the thread itself can turn on and off. The sources in `hooks/` do more.

    The thread's function gets each call. It may return a local function, which gets that frame's lines and its return.
    """

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.is_alive = True
        self.wasted_events = 0  # that other threads have raised only because this one is traced

    def get(self) -> TraceFunction | None:
        """The thread's function, which may be a debugger's. Call it in the thread itself."""
        return sys.gettrace()

    def set(self, function: TraceFunction | None) -> None:
        sys.settrace(function)

    def limit_to(self, codes: Sequence[CodeType] | None) -> bool:
        """Report only calls of `codes`, or with None all calls again. False if the source cannot filter calls."""
        return False

    def headroom(self) -> int:
        """How much deeper the thread can call before its function hits the recursion limit, and Python drops it."""
        return sys.maxsize

    def get_local(self, frame: FrameType) -> object:
        return frame.f_trace

    def set_local(self, frame: FrameType, function: TraceFunction | None) -> None:
        frame.f_trace = function

    def clear_locals(self, cls: type) -> None:
        """Drop the local functions of class `cls`. Call it in the thread itself."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if type(frame.f_trace) is cls:
                frame.f_trace = None
            frame = frame.f_back
