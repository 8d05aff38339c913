"""The recorder of `unleak native`: it tells heaptrack which line of Python the main thread runs, in short windows.

A mark is the `free` of an impossible address, reported to heaptrack alone, so it lands among the allocations in order.
It holds a line and the number of a call. The calls themselves go to a file of the supervisor's. Nothing is kept between
windows, since heaptrack would report it as a leak.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import ctypes
import marshal
import os
import select
import sys
import time
from typing import TYPE_CHECKING, NamedTuple

from unleak.agent.hook import Hook
from unleak.agent.recorder import TraceRecorder
from unleak.agent.tracer import FrameTracer, Tracer
from unleak.heap import frames
from unleak.heap.authors import Authors, package_name
from unleak.thresholds import native as thresholds

if TYPE_CHECKING:
    from types import FrameType

    from unleak.agent.codes import Code

MARK, LINE_BITS = 0xFF << 56, 24  # a mark without a call closes a window
_IMPORTER = "<frozen importlib"
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def begin(path: str) -> None:
    if hasattr(ctypes.pythonapi, "heaptrack_free"):
        marker = LineMarker(path)
        atexit.register(marker.at_exit)
        _thread.start_new_thread(marker.ask_for_windows, ())


class _MarkedCall(NamedTuple):
    number: int
    callers_place: int

    def place(self, frame: FrameType) -> int:
        return self.number << LINE_BITS | (frame.f_lineno or 0) % (1 << LINE_BITS)


class LineMarker(TraceRecorder[_MarkedCall]):
    authors = Authors(frozenset(), frozenset())

    def __init__(self, path: str) -> None:
        self._path, self._pid = path, os.getpid()
        self._free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("heaptrack_free", ctypes.pythonapi))
        self._calls = self._marks_left = self._allowance = 0
        self._tracer = Tracer(self, Hook())

    def ask_for_windows(self) -> None:
        """Runs in a thread of its own. It has Python call `bool(self)` in the main thread, as a pending call."""
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)
        add_pending_call, started = signature(("Py_AddPendingCall", ctypes.pythonapi)), time.monotonic()
        ctypes.pythonapi["Py_IncRef"](ctypes.py_object(self))  # a pending call may outlive this thread
        while self._path:
            gap = max(thresholds.LEAST_WINDOW_GAP, thresholds.WINDOW_GAP_SHARE * (time.monotonic() - started))
            select.select([], [], [], gap)
            if self._path and not self._allowance and self._marks_left <= 0:
                self._allowance = min(int(thresholds.MARKS_PER_SECOND * gap), thresholds.MOST_MARKS)
                add_pending_call(ctypes.pythonapi.PyObject_IsTrue, self)

    def __bool__(self) -> bool:
        """Open a window, unless the program is importing or has a debugger."""
        allowance, self._allowance = self._allowance, 0
        if not self._path or sys.gettrace() is not None:
            self._path = ""  # a debugger should not keep meeting this call
            return False
        stack = list(frames.stack(sys._getframe().f_back))
        if stack and not any(frame.f_trace or frame.f_code.co_filename.startswith(_IMPORTER) for frame in stack):
            self._marks_left = allowance + len(stack)
            self._tracer.open(stack[0])
            self._tracer.hook.set(self._tracer.callback)
        return False

    def on_call(self, frame: FrameType, code: Code | None) -> _MarkedCall:
        caller, file = frame.f_back, frame.f_code.co_filename
        place = 0
        if caller is not None and type(traced := caller.f_trace) is FrameTracer and type(traced.notes) is _MarkedCall:
            place = traced.notes.place(caller)
        is_installed = file.startswith(("<frozen", _STANDARD_LIBRARY)) or f"-packages{os.sep}" in file
        entry = place, file, frame.f_code.co_qualname, package_name(frame.f_globals), is_installed
        try:
            if os.getpid() == self._pid:
                with open(self._path, "ab", buffering=0) as calls:
                    calls.write(marshal.dumps(entry))
        except OSError:
            self._path, self._marks_left = "", 1  # the next mark closes the window
        self._calls += 1
        self._marks_left = max(self._marks_left - 1, 1)
        return _MarkedCall(self._calls, place)

    def on_line(self, frame: FrameType, notes: _MarkedCall) -> None:
        self._mark(notes.place(frame))

    def on_return(self, frame: FrameType, notes: _MarkedCall, value: object) -> None:
        self._mark(notes.callers_place)
        frame.f_trace = None  # a generator's frame lives on

    def close(self) -> None:
        self._tracer.close()
        self._marks_left = 0
        self._free(MARK)

    def at_exit(self) -> None:
        """No window may be open while the interpreter shuts down, since the builtins then disappear."""
        self._path = ""
        if self._tracer.is_open:
            self.close()

    def on_failure(self, error: Exception) -> None:
        self._path = ""

    def _mark(self, place: int) -> None:
        if self._marks_left > 1 and sys.gettrace() is self._tracer.callback:
            self._marks_left -= 1
            self._free(MARK | place)
        else:
            self.close()
