"""Turns tracing back on when a skipped call ends. No event says so, but the frame's `f_trace` dies with it."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any


class Unmute:
    """Takes the place of a frame's `f_trace`, and passes events on to a debugger's function if that was there."""

    __slots__ = ("_call_site", "_code_id", "_frame_id", "_on_death", "debuggers")

    def __init__(self, on_death: Callable[[int, int, FrameType | None], None], frame: FrameType) -> None:
        """`on_death` gets the ids of the frame and its code, and the running frame if the call had ended earlier."""
        self._on_death = on_death
        self._frame_id, self._code_id = id(frame), id(frame.f_code)
        caller = frame.f_back
        self._call_site = caller and (id(caller), caller.f_lasti)
        self.debuggers = None if type(frame.f_trace) is Unmute else frame.f_trace

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        if self.debuggers is not None:
            self.debuggers = self.debuggers(frame, event, argument) or self.debuggers

    def __del__(self, get_frame: Callable[[], FrameType] = sys._getframe) -> None:  # globals go first at exit
        running = get_frame().f_back
        is_on_time = self._call_site == (running and (id(running), running.f_lasti))
        self._on_death(self._frame_id, self._code_id, None if is_on_time else running)
