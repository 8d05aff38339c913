"""Follows one thread line by line while a window is open, to count steps and to fill the journal."""

import itertools
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Any

from unleak import frameworks
from unleak.diagnosis.explain import Evidence
from unleak.diagnosis.journal import Line, Origins
from unleak.diagnosis.snapshot import Moment
from unleak.frameworks.reader import Activity
from unleak.heap import frames
from unleak.heap.authors import Author
from unleak.heap.young import Marker
from unleak.watcher.codes import Code, is_resumable
from unleak.watcher.frame_tracer import CHECK_EVENTS, FrameTracer
from unleak.watcher.host import Host
from unleak.watcher.loops import Loop, LoopTree, Nest, Progress
from unleak.watcher.pacer import BURST_STEPS, UNBEARABLE, Pacer

_EVENT_SECONDS = 1.2e-6  # one callback, with the slowing of the code around it
_CALLBACK_SECONDS = 0.4e-6  # the least that it can be
_MOST_CALLS = 1_000  # of one function between two ticks, as by `map` or `sorted`, whose lines are followed
_windows = itertools.count(1)


class ThreadTracer:
    def __init__(self, host: Host, tree: LoopTree | None) -> None:
        """Without a `tree` it looks for no loops, and is told of each step."""
        self.host = host
        self.thread = threading.get_ident()
        self.tree = tree
        self.pacer = Pacer(self, host.meters)
        self.window: int = 0
        self.is_open = False
        self.is_errand = False  # the window is open only to reach the end of a step
        self.closed_at = 0.0
        self.muted_frame = 0  # the id of the frame for whose duration tracing is off
        self.muted_at = 0.0
        self.root: Loop | None = None  # the outermost loop of the latest tick
        self.line: Line | None = None  # the user's line that is running, or on whose behalf a library is
        self.events = 0
        self.checked = 0
        self.user_event = 0
        self.callback = self._on_call  # one object, so that it can be recognised
        self._codes = host.codes
        self._calls: dict[Code, int] = {}  # since the latest tick
        self._origins = Origins()
        self._clock: Callable[[], int] | None = None
        self._has_imported = True  # perhaps: code has run untraced since the clock was last looked for
        self._models = self._backwards = 0
        self._charged = self._paused = self._overhead_before = self._settled = 0.0
        self._nest: Nest | None = None

    def open(self, top: FrameType | None) -> None:
        """Begin a window, or go on with a muted one. The caller then installs `callback` in the thread."""
        if not self.is_open:
            self.window, self._nest = next(_windows), None
            self._overhead_before = self._total_overhead()
        self.muted_frame, self.line, self._has_imported = 0, None, True
        for frame in frames.stack(top):
            code = self._codes.of(frame)
            if code.is_traced and not (self.is_open and type(frame.f_trace) is FrameTracer):
                frame.f_trace = FrameTracer(self, code, frame)
        self.is_open = True

    def close(self) -> None:
        """End the window, from within the thread."""
        self.is_open, self.closed_at = False, time.monotonic()
        self.settle()
        if sys.gettrace() is self.callback:
            sys.settrace(None)
        for frame in frames.stack(sys._getframe()):
            if type(frame.f_trace) is FrameTracer:
                frame.f_trace = None

    def overhead(self) -> float:
        return self._total_overhead() - self._overhead_before

    def settle(self) -> None:
        """Add what this thread has cost to the shared account."""
        cost = self._total_overhead() + self._paused
        self.host.spent += cost - self._settled
        self._settled = cost

    def photograph(self, loop: Loop, moment: Moment) -> bool:
        started = time.perf_counter()
        marker = loop.nest.marker
        if marker is None or marker.is_swamped:
            marker = loop.nest.marker = Marker()
        taken = self.host.photograph(
            Evidence(
                replace(moment, collections=self.host.collections), self.host.journal, self._origins, tuple(loop.marks)
            ),
            marker,
        )
        self.host.uplink.saw(loop, is_idle=False)
        self._paused += time.perf_counter() - started
        return taken

    def report_idle(self, loop: Loop) -> None:
        self.host.uplink.saw(loop, is_idle=True)

    def progress(self) -> Progress:
        seconds = time.perf_counter() - self._paused - self._charged - self.events * _CALLBACK_SECONDS
        return Progress(seconds, self._origins.clock, self._models, self._backwards)

    def activity(self) -> int:
        """Changes whenever the thread does anything that could be part of a step."""
        return self.user_event + self._models + self._backwards

    def switch_to(self, line: Line | None) -> None:
        """Graph nodes made since the last switch came from the line that is now left."""
        if self._clock is None and self._has_imported:
            self._clock, self._has_imported = frameworks.clock(), False
        if self._clock is not None and (clock := self._clock()) != self._origins.clock:
            self._origins.advance(clock, self.line)
        self.line = line

    def tick(self, loop: Loop) -> None:
        if sys.gettrace() is self.host.fallback:
            sys.settrace(self.callback)
        if sys.gettrace() is not self.callback:  # a debugger has taken over, and left our frames as they were
            self.close()
            return
        self.advance(loop)

    def advance(self, loop: Loop) -> None:
        """An iteration of `loop` has ended."""
        started = time.perf_counter() - self._paused
        self._calls.clear()
        self.switch_to(self.line)
        now = self.progress()
        if loop.nest is not self._nest:
            self._nest, self._overhead_before = loop.nest, self._total_overhead()
            self.root = list(loop.lineage())[-1]
            loop.nest.start = loop.nest.start or now
        loop.tick(self.window, now)
        if not self.is_errand:
            self.pacer.ticked(loop)
        if not loop.in_model and (self.is_errand or loop.last_snapshot >= BURST_STEPS or loop.nest.snapshots > 6):
            collecting = time.perf_counter()
            self.host.between_steps()
            self._paused += time.perf_counter() - collecting
            if self.is_errand:
                self.close()
        self._charged += time.perf_counter() - self._paused - started

    def mute(self, frame: FrameType) -> "Resume":
        """Stop tracing until `frame` is gone. The result must become its `f_trace`."""
        if sys.gettrace() is self.callback:
            self.muted_frame, self.muted_at = id(frame), time.monotonic()
            sys.settrace(None)
        return Resume(self, id(frame))

    def unmute(self, frame_id: int) -> None:
        if self.is_open and self.muted_frame == frame_id and threading.get_ident() == self.thread:
            self.muted_frame, self._has_imported = 0, True
            if sys.gettrace() is None:
                sys.settrace(self.callback)

    def check(self, frame: FrameType) -> None:
        """Now and then: give up a window that costs too much, and skip the rest of a long call into the platform."""
        is_long_call = self.user_event < self.checked
        self.checked = self.events
        self.settle()
        if self.overhead() > UNBEARABLE:
            self.close()
        elif is_long_call:
            stack = list(frames.stack(frame))
            run = list(itertools.takewhile(lambda caller: self._codes.of(caller).author is Author.PLATFORM, stack))
            callers = [caller for caller in run[1:] if not is_resumable(caller.f_code)]
            if callers and len(run) < len(stack):
                callers[-1].f_trace = self.mute(callers[-1])

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self.is_open:  # another thread has closed the window
            sys.settrace(None)
            return None
        try:
            self.events += 1
            code = self._codes.get(id(frame.f_code)) or self._codes.of(frame)
            if self.line is not None and code.author is not Author.USER:
                self.line.calls[id(code.code)] = code.code
            if code.is_import or code.is_hot:
                return self.mute(frame)
            if code.is_traced:
                resumed = frame.f_trace
                if type(resumed) is FrameTracer and resumed.window == self.window:
                    return resumed.resume()
                calls = self._calls[code] = self._calls.get(code, 0) + 1
                if code.may_loop or calls <= _MOST_CALLS:
                    return FrameTracer(self, code, frame)
            if code.activity is Activity.MODEL:
                self._models += 1
            elif code.activity is Activity.BACKWARD:
                self._backwards += 1
            if self.events - self.checked > CHECK_EVENTS:
                self.check(frame)
        except BaseException as error:
            if not self.survive(error):
                raise
        return None

    def survive(self, error: BaseException) -> bool:
        """Whether an error in a callback is unleak's own. If a signal handler raised it, it is the program's."""
        if type(error) is RecursionError:  # the program is near the limit, and this event is lost
            return True
        entry = frameworks.AUTHORS.program_frames(error)
        self.close()
        if isinstance(error, Exception) and entry is None:
            self.host.failed(error)
            return True
        error.__traceback__ = entry
        return False

    def _total_overhead(self) -> float:
        return self.events * _EVENT_SECONDS + self._charged


class Resume:
    """Stands in as a frame's trace function, and turns tracing back on when the frame dies."""

    __slots__ = ("_frame_id", "_thread")

    def __init__(self, thread: ThreadTracer, frame_id: int) -> None:
        self._thread = thread
        self._frame_id = frame_id

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        pass

    def __del__(self) -> None:
        self._thread.unmute(self._frame_id)
