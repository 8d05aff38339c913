"""Under `unleak native`: tells heaptrack's recording which line of Python the main thread runs, in short windows.

A mark is the `free` of an impossible address, reported to heaptrack alone, so it lands among the allocations in order.
It holds a line and the number of a call. The calls themselves go to a file of the supervisor's.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import ctypes
import marshal
import os
import select
import sys
import time

from unleak.thresholds import native as thresholds

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

MARK, LINE_BITS = 0xFF << 56, 24  # a mark without a call closes a window
_IMPORTER = "<frozen importlib"
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def begin(path: str) -> None:
    if hasattr(ctypes.pythonapi, "heaptrack_free"):
        _thread.start_new_thread(_LineMarker(path).ask_for_windows, ())


class _LineMarker:
    def __init__(self, path: str) -> None:
        self._path, self._pid = path, os.getpid()
        self._free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("heaptrack_free", ctypes.pythonapi))
        self._calls = self._marks_left = self._allowance = 0

    def ask_for_windows(self) -> None:
        """Python runs a pending call in the main thread, and this one asks for our truth."""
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
        allowance, self._allowance = self._allowance, 0
        if sys.gettrace() is not None:
            self._path = ""  # a debugger should not keep meeting this call
            return False
        frames = _callers(sys._getframe().f_back)
        if frames and not any(frame.f_trace or frame.f_code.co_filename.startswith(_IMPORTER) for frame in frames):
            self._marks_left = allowance
            for frame in reversed(frames):
                frame.f_trace = self._enter(frame)
            sys.settrace(self)
        return False

    def __call__(self, frame: FrameType, event: str, argument: object) -> _MarkedCall | None:
        return self._enter(frame) if id(sys.gettrace()) == id(self) and self._goes_on(frame) else None

    def _enter(self, frame: FrameType) -> _MarkedCall:
        caller, file = frame.f_back, frame.f_code.co_filename
        place = 0
        if caller is not None and type(traced := caller.f_trace) is _MarkedCall:
            place = traced.place(caller)
        is_installed = file.startswith(("<frozen", _STANDARD_LIBRARY)) or f"-packages{os.sep}" in file
        module = dict.get(frame.f_globals, "__name__")
        package = module.partition(".")[0] if type(module) is str else ""
        try:
            if os.getpid() == self._pid:
                with open(self._path, "ab", buffering=0) as calls:
                    calls.write(marshal.dumps((place, file, frame.f_code.co_qualname, package, is_installed)))
        except OSError:
            self._path, self._marks_left = "", 0
        self._calls += 1
        return _MarkedCall(self, self._calls, place)

    def mark(self, frame: FrameType, place: int) -> None:
        if self._goes_on(frame):
            self._free(MARK | place)

    def _goes_on(self, frame: FrameType) -> bool:
        self._marks_left -= 1
        if self._marks_left > 0 and sys.gettrace() is self:
            return True
        if sys.gettrace() is self:
            sys.settrace(None)
        for caller in _callers(frame):
            if type(caller.f_trace) is _MarkedCall:
                caller.f_trace = None
        self._marks_left = 0
        self._free(MARK)
        return False


class _MarkedCall:
    """The trace function of one frame."""

    def __init__(self, marker: _LineMarker, number: int, callers_place: int) -> None:
        self._marker, self._number, self._callers_place = marker, number, callers_place

    def place(self, frame: FrameType) -> int:
        return self._number << LINE_BITS | (frame.f_lineno or 0) % (1 << LINE_BITS)

    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        """Python keeps it for the frame, although it returns None."""
        self._marker.mark(frame, self._callers_place if event == "return" else self.place(frame))
        if event == "return":  # a generator's frame lives on
            frame.f_trace = None


def _callers(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames
