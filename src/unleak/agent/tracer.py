"""The one tracer. It follows a thread's calls, lines and loops, and tells a recorder when a step ends.

A step ends when a frame jumps back to the top of a loop (`FrameLoops`), or when a function returns that `map`, a pool
or a server keeps calling (`repeats.py`). What happens then is the recorder's business: see `recorder.py`.

`unleak native` loads this file under heaptrack, where imports are slow, so it imports little.
"""

from __future__ import annotations

import _thread
import time
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from unleak.agent.recorder import HOT_ITERATIONS, TraceRecorder
from unleak.agent.runners import stretches
from unleak.agent.unmute import Unmute
from unleak.heap import frames

if TYPE_CHECKING:
    from types import FrameType

    from unleak.agent.codes import Code, Codes
    from unleak.agent.hook import Hook
    from unleak.agent.loops import LoopTree, TracedLoop
    from unleak.agent.repeats import Repeats
    from unleak.agent.spans import Span

_MOST_CALLS = 1_000  # of one function in one step, as by `map` or `sorted`, whose lines are followed
_BUSY_EVENTS = 3_000
_USER_LINE_EVENTS, _MUTE_EVENTS = 3, 3  # the cost of each, in plain events
_LEAST_HEADROOM, _LEVELS_PER_CALL = 40, 4  # calls that pass through C count several times against the recursion limit


class Mode(Enum):
    TRACING = auto()  # every call is seen. A period in this mode is a window
    COUNTING = auto()  # only the user's own lines and the known loops are followed, which is enough to count steps
    CLOSED = auto()  # nothing is followed


TRACING, COUNTING, CLOSED = Mode.TRACING, Mode.COUNTING, Mode.CLOSED  # globals are quicker to read


class Tracer:
    """Follows one thread. Without `codes` it reports every frame. Without a `tree` it looks for no loops."""

    def __init__(
        self, recorder: TraceRecorder[Any], hook: Hook, codes: Codes | None = None, repeats: Repeats | None = None
    ) -> None:
        self.recorder, self.hook, self.codes, self.repeats = recorder, hook, codes, repeats
        self.tree: LoopTree | None = None
        self.mode = CLOSED
        self.stretch = 0  # it changes whenever steps may have been missed
        self.callback = self._on_call  # one object, so that it can be recognised
        self.events = 0
        self.line_event = 0  # the event that began the user's line that is running now, or 0
        self.last_line_event = self.busy_event = 0  # the latest such event, and the latest call of `on_busy`
        self.models = self.backwards = self.batches = 0  # calls of a model, of backward, and to fetch a batch
        self.calls: dict[Code, int] = {}  # since the latest step
        self.muted_frame, self.muted_at = 0, 0.0  # the id of the frame during which tracing is off, and since when
        self._must_mute = True  # the hook also reports the calls that are not followed
        self._depth_check = 0  # the event after which the recursion limit could be near

    @property
    def is_open(self) -> bool:
        return self.mode is not CLOSED

    @property
    def is_alive(self) -> bool:
        return self.hook.is_alive

    def open(self, top: FrameType | None, has_missed_steps: bool = False) -> None:
        """Begin a window, with `top` as the running frame. The caller then sets the hook to `callback`."""
        self.set_mode(TRACING)
        if is_new_stretch := has_missed_steps or self.mode is CLOSED:
            self.mode, self.stretch = CLOSED, next(stretches)
            if self.repeats:
                self.repeats.forget()
        self.recorder.on_open(is_new_stretch)
        self.muted_frame = self.line_event = 0
        stack = [(frame, None if self.codes is None else self.codes.of(frame)) for frame in frames.stack(top)]
        for frame, code in reversed(stack):
            is_followed = not is_new_stretch and type(self.hook.get_local(frame)) is FrameTracer
            if (code is None or code.is_traced) and not is_followed:
                notes = self.recorder.on_call(frame, code) if code is None or code.is_users else None
                self.hook.set_local(frame, FrameTracer(self, code, frame, notes))
        self.mode = TRACING

    def set_mode(self, mode: Mode) -> None:
        """Switch between tracing and counting. A closed tracer stays closed."""
        if self.mode is not mode and self.mode is not CLOSED and self.codes is not None:
            self.recorder.on_mode_change()
            self._must_mute = not self.hook.limit_to(self.codes.followed if mode is COUNTING else None)
            self.mode = mode if self.mode in (TRACING, COUNTING) else CLOSED  # another thread may just have closed it

    def close(self) -> None:
        was_counting, self.mode, self.line_event = self.mode is COUNTING, CLOSED, 0
        if self.hook.get() is self.callback:
            self.hook.set(None)
        self.hook.clear_locals(FrameTracer)
        if was_counting:
            self.hook.limit_to(None)

    def mute(self, frame: FrameType) -> None:
        """Stop tracing until `frame` is gone."""
        self.events += _MUTE_EVENTS
        self.hook.set_local(frame, None)
        if self.hook.get() is self.callback:
            self.muted_frame, self.muted_at = id(frame), time.monotonic()
            self.hook.set(None)
        frame.f_trace = Unmute(self._unmute, frame)

    def activity(self) -> int:
        """A number that changes whenever the thread does anything that could be part of a step."""
        return self.last_line_event + self.models + self.backwards

    def absorb(self, error: BaseException) -> bool:
        """Whether an error in a callback ends there. One that a signal handler raised must reach the program."""
        if type(error) is RecursionError:  # the program is near the limit, and this event is lost
            return True
        entry = self.recorder.authors.program_frames(error)
        self.recorder.close()
        if isinstance(error, Exception) and entry is None:
            self.recorder.on_failure(error)
            return True
        error.__traceback__ = entry
        return False

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> FrameTracer | None:
        """Runs for every call in a window, and so is most of what watching costs."""
        if self.mode is CLOSED:  # by another thread
            self.hook.set(None)
            return None
        try:
            self.events += 1
            codes, recorder = self.codes, self.recorder
            if codes is None:
                return FrameTracer(self, None, frame, recorder.on_call(frame, None))
            if self.events > self._depth_check and self._is_too_deep():
                self.mute(frame)
                return None
            code = codes.get(id(frame.f_code)) or codes.of(frame)
            if self.mode is COUNTING and not code.is_followed:
                if self._must_mute and code.can_be_muted:
                    self.mute(frame)
                return None
            if (callees := recorder.callees) is not None and not code.is_users:
                callees[id(code.code)] = code.code
            if (code.is_import or code.is_hot) and recorder.may_skip:
                self.mute(frame)
                return None
            if code.is_reported and (notes := recorder.on_call(frame, code)) is not None:
                frame.f_trace_lines = False
                return FrameTracer(self, None, frame, notes)
            if code.is_traced and (followed := self._follow(frame, code)):
                return followed
            self.batches += code.starts_batch
            self.models += code.calls_model
            self.backwards += code.runs_backward
            if self.events - self.busy_event > _BUSY_EVENTS:
                recorder.on_busy(frame)
                self.busy_event = self.events
        except BaseException as error:
            if not self.absorb(error):
                raise
        return None

    def _follow(self, frame: FrameType, code: Code) -> FrameTracer | None:
        """The local trace function for a frame of the user's, or of a library's function that has a loop."""
        paused = self.hook.get_local(frame)
        if type(paused) is FrameTracer and paused.stretch == self.stretch:
            paused.resume(frame)
            return paused
        if not code.is_users:
            return FrameTracer(self, code, frame, None) if self.tree else None
        calls = self.calls[code] = self.calls.get(code, 0) + 1
        if calls > _MOST_CALLS and self.recorder.may_skip and not code.may_loop:
            return None
        followed = FrameTracer(self, code, frame, self.recorder.on_call(frame, code))
        if code.may_recurse and self.repeats and self.tree:
            self.repeats.on_call(frame, code, self.line_event, self.tree)
        return followed

    def _is_too_deep(self) -> bool:
        spare = self.hook.headroom() - _LEAST_HEADROOM
        self._depth_check = self.events + spare // _LEVELS_PER_CALL
        return spare < 0

    def _unmute(self, frame_id: int, code_id: int, late_in: FrameType | None) -> None:
        if self.mode is CLOSED or self.muted_frame != frame_id or _thread.get_ident() != self.hook.thread:
            return
        if late_in is not None and self.tree:  # something kept the frame alive, so steps may have gone by
            if self.codes and (code := self.codes.get(code_id)):
                code.can_be_muted = False
            self.open(late_in, has_missed_steps=True)
        self.recorder.on_unmute()
        if self.hook.get() is None:
            self.hook.set(self.callback)
        self.muted_frame = 0


class FrameTracer:
    """The local trace function of one frame. It returns None, and Python keeps it for the frame all the same."""

    __slots__ = ("_callers_event", "_code", "_line_event", "_loops", "_tracer", "notes", "stretch")

    def __init__(self, tracer: Tracer, code: Code | None, frame: FrameType, notes: object) -> None:
        self.stretch = tracer.stretch
        self.notes = notes  # the recorder's, or None if the frame is followed only for its loops
        self._tracer, self._code = tracer, code
        self._callers_event, self._line_event = tracer.line_event, 0
        self._loops = FrameLoops(tracer, code, frame) if code and code.may_loop else None

    def resume(self, frame: FrameType) -> None:
        tracer, code = self._tracer, self._code
        self._callers_event = tracer.line_event
        if self._loops:
            self._loops.resume()
        if code and self.notes is not None:
            self.notes = tracer.recorder.on_resume(frame, code, self.notes)
            if code.is_coroutine:
                tracer.line_event = self._line_event

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        tracer = self._tracer
        if tracer.mode is CLOSED or tracer.stretch != self.stretch:
            return
        try:
            tracer.events += 1
            if event == "line":
                if self.notes is not None:
                    if tracer.repeats and tracer.repeats.running:
                        tracer.repeats.on_line_end(self._line_event)
                    tracer.events += _USER_LINE_EVENTS
                    self._line_event = tracer.line_event = tracer.last_line_event = tracer.events
                    tracer.recorder.on_line(frame, self.notes)
                if self._loops and self._loops.on_line(frame):
                    self._skip_the_rest(frame)
                if tracer.events - tracer.busy_event > _BUSY_EVENTS and tracer.is_open:
                    tracer.recorder.on_busy(frame)
                    tracer.busy_event = tracer.events
            elif event == "return":
                self._on_return(frame, argument)
            elif event == "exception" and self.notes is not None:
                tracer.recorder.on_error(argument[1], argument[2])
        except BaseException as error:
            if not tracer.absorb(error):
                raise

    def _on_return(self, frame: FrameType, value: object) -> None:
        tracer, code, repeats = self._tracer, self._code, self._tracer.repeats
        if repeats and repeats.running:
            repeats.on_line_end(self._line_event)
        if self._loops:
            self._loops.on_return(frame)
        if self.notes is not None:
            tracer.line_event = self._callers_event
            tracer.recorder.on_return(frame, self.notes, value)
            if repeats and code:
                repeats.on_return(frame, code, self._callers_event, None if tracer.mode is CLOSED else tracer.tree)

    def _skip_the_rest(self, frame: FrameType) -> None:
        tracer = self._tracer
        tracer.line_event = self._callers_event
        if self.notes is not None:
            tracer.recorder.on_return(frame, self.notes, None)
        tracer.set_mode(TRACING)  # for what follows this frame
        tracer.mute(frame)


class FrameLoops:
    """Sees the loops of one frame begin, repeat and end."""

    def __init__(self, tracer: Tracer, code: Code, frame: FrameType) -> None:
        self._tracer, self._code = tracer, code
        self._offset, self._number = frame.f_lasti, frame.f_lineno or 0  # of the latest line event
        self._has_run = self._has_stepped = False  # whether there was such an event, and whether it ended a step
        self._entered: list[TracedLoop] = []  # the loops that the frame is in and that have repeated, innermost last
        self._paused_in: TracedLoop | None = None
        self._activity = self._paused_activity = tracer.activity()
        self._last_repeated: Span | None = None

    def resume(self) -> None:
        if self._code.is_coroutine:  # what other tasks did meanwhile is not this one's work
            self._activity += self._tracer.activity() - self._paused_activity

    def on_line(self, frame: FrameType) -> bool:
        """Returns True if the rest of the frame is not worth following."""
        number, offset, entered = frame.f_lineno, frame.f_lasti, self._entered
        while entered and not entered[-1].span.covers(number):
            self._exit_loop(frame)
        self._has_stepped = False
        # A loop on one line first jumps back to an instruction after the one at which that line began.
        is_repeat = offset <= self._offset or (number == self._number and self._has_run and self._is_one_liner(number))
        loop = self._repeated_loop(frame, tree) if is_repeat and (tree := self._tracer.tree) else None
        self._offset, self._number, self._has_run, self._has_stepped = offset, number, True, loop is not None
        if loop is None:
            return False
        self._tracer.recorder.on_step(loop, frame)
        return loop.this_pass == HOT_ITERATIONS and self._is_hot(loop)

    def on_return(self, frame: FrameType) -> None:
        if not self._code.is_pausing(frame):
            while self._entered:
                self._exit_loop(frame)
            return
        self._paused_activity = self._tracer.activity()
        # Python 3.12 inlines a comprehension, so no line event says that it has ended. It has, if it never awaited.
        loop = self._entered[-1] if self._entered and self._code.is_coroutine else None
        if loop and loop.span.is_comprehension and self._paused_in is not loop and loop.this_pass > 1:
            self._exit_loop(frame)
        self._paused_in = self._entered[-1] if self._entered else None

    def _is_one_liner(self, number: int) -> bool:
        code = self._code
        return code.is_users and not code.is_resumable and any(s.header == s.end for s in code.spans_around(number))

    def _repeated_loop(self, frame: FrameType, tree: LoopTree) -> TracedLoop | None:
        """The loop whose iteration the frame has ended by jumping back, if its iterations could be steps."""
        code, entered, last = self._code, self._entered, self._last_repeated
        is_bookkeeping = False  # a library's loop that has called neither the user's code nor a model, as most have not
        if not (code.is_users or tree.chosen):
            before, self._activity = self._activity, self._tracer.activity()
            is_bookkeeping = before == self._activity
            if is_bookkeeping and last is None and not code.counted_loops:
                return None
        if (span := code.repeated_by(self._number, frame.f_lineno)) is None:
            return None
        is_around_last = last and span.header < last.header <= span.end  # an inner loop's work is its work too
        if is_bookkeeping and not (is_around_last or span in code.counted_loops):
            return None
        self._last_repeated = span
        while entered and entered[-1].span.header > span.header:
            self._exit_loop(frame)
        if not entered or entered[-1].span is not span:
            if (loop := tree.find(frame, span)) is None:
                return None
            loop.enter()
            entered.append(loop)
        return entered[-1]

    def _is_hot(self, loop: TracedLoop) -> bool:
        """Whether the function is nothing but one long, idle loop. Inside another loop, later calls are skipped too."""
        tracer, code = self._tracer, self._code
        if tracer.mode is CLOSED or (tracer.tree and tracer.tree.chosen) or loop.snapshots:
            return False
        is_hot = code.is_only(loop.span) and tracer.recorder.is_idle(loop)
        code.is_hot = code.is_hot or (is_hot and loop.parent is not None)
        return is_hot

    def _exit_loop(self, frame: FrameType) -> None:
        tracer, loop = self._tracer, self._entered.pop()
        if not self._has_stepped and tracer.mode is not CLOSED:  # after `break` or a `while` test there is no jump back
            tracer.recorder.on_step(loop, frame)
        self._has_stepped = False
        tracer.recorder.on_loop_exit(loop)
