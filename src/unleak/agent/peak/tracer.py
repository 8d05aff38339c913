"""Follows the main thread through the user's lines, and through the calls that make up training."""

from __future__ import annotations

import atexit
import opcode
import os
import sys
import threading
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from unleak import frameworks
from unleak.agent import trials
from unleak.agent.peak.recorder import UNSETTLED, PeakRecorder
from unleak.frameworks import AUTHORS, READERS, training
from unleak.frameworks.training import TrainingCall
from unleak.heap import frames, interpreter
from unleak.heap.authors import Author
from unleak.heap.roots import Anchor, Root, frame_root
from unleak.journal import blocks, liveness
from unleak.peak_data import Mark, Phase, Place, StepKind
from unleak.process.copies import describe_failure
from unleak.process.restarts import STOPPED_STATUS
from unleak.snapshot.census import MAIN, Known
from unleak.thresholds import peak as thresholds

_PHASES = {
    TrainingCall.FORWARD: Phase.FORWARD,
    TrainingCall.BACKWARD: Phase.BACKWARD,
    TrainingCall.OPTIMIZER: Phase.OPTIMIZER,
}
_NAMES = frozenset(name for _, name in training.CALLS)
_NOTE = trials.ResultLog.note.__code__
_PROFILED = "The program runs its own profiler, and there can be only one. Turn that off."


def begin(folder: str) -> None:
    if not interpreter.UNSUPPORTED:
        PeakTracer(PeakRecorder(folder)).start()


class _OpenCall(NamedTuple):
    phase: Phase | None
    module: str = ""
    site: Hashable = None  # only for an outer one, which may end a step
    keeps_graph: bool = False


class _UserCall:
    """The trace function of one of the user's frames."""

    def __init__(self, tracer: PeakTracer) -> None:
        self.tracer = tracer
        self.callers: tuple[Place, ...] = ()
        self.unit: blocks.Unit | None = None  # the statement that is running
        self.began_at = self.offset = -1  # of that statement, and of the latest line event
        self.ran: dict[int, int] = {}  # the order in which statements last ended, by their lines

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        """Python keeps it for the frame, although it returns None."""
        self.tracer.guarded(self.tracer.in_users_frame, self, frame, event, argument)


class PeakTracer:
    def __init__(self, recorder: PeakRecorder) -> None:
        self._recorder = recorder
        self._is_on = True
        self._is_users: dict[str, bool] = {}  # by file
        self._stack: tuple[Place, ...] = ()
        self._calls: list[_OpenCall] = []
        self._module_names: dict[int, str] = {}
        self._clock: Callable[[], int] = int
        self._events = 0
        self._loop: tuple[str, blocks.Unit] | None = None  # whose iterations are the steps, for want of better ones
        self._forking_thread = 0  # that has paused the log
        self._exhausted = 0  # the id of the latest out-of-memory error

    def start(self) -> None:
        atexit.register(self._recorder.at_exit)
        atexit.register(self.guarded, self._at_exit)
        os.register_at_fork(
            before=lambda: self.guarded(self._before_fork),
            after_in_parent=lambda: self.guarded(self._after_fork),
            after_in_child=self._in_child,
        )
        sys.settrace(self._on_call)

    def guarded(self, handler: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return handler(*arguments) if self._is_on else None
        except Exception as error:
            if AUTHORS.program_frames(error):
                raise
            self._give_up(f"unleak stopped measuring after an error of its own: {describe_failure(error)}")

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        if (is_users := self._is_users.get(code.co_filename)) is None:
            is_users = AUTHORS.of_code(code.co_filename, frame.f_globals) is Author.USER
            self._is_users[code.co_filename] = is_users
        if is_users:
            own = frame.f_trace if type(frame.f_trace) is _UserCall else _UserCall(self)  # a generator comes back
            own.callers = self._stack
            return own
        return self.guarded(self._enter, frame) if code.co_qualname in _NAMES or code is _NOTE else None

    def in_users_frame(self, own: _UserCall, frame: FrameType, event: str, argument: Any) -> None:
        if event == "line":
            self._on_line(own, frame)
        elif event == "exception":
            self._on_error(argument[1], argument[2])
        elif event == "return":
            self._stack = own.callers
            if self._recorder.marks_lines:
                self._mark()

    def _on_line(self, own: _UserCall, frame: FrameType) -> None:
        file, recorder = frame.f_code.co_filename, self._recorder
        unit, before, has_jumped_back = blocks.at(file, frame.f_lineno), own.unit, frame.f_lasti <= own.offset
        own.offset = frame.f_lasti
        self._events += 1
        if not self._events % thresholds.LINES_PER_READING and not self._is_in(Phase.BACKWARD):
            recorder.read_log()
        if unit is None or (unit is before and not (has_jumped_back and unit.is_loop)):
            return
        if before:
            own.ran[before.first] = self._events
        own.unit, own.began_at = unit, frame.f_lasti
        self._stack = (*own.callers, (file, unit.first))
        recorder.ran.add(self._stack[-1])
        self._open_log()
        loop = self._repeated_loop(file, before, unit) if before and has_jumped_back and not self._calls else None
        if recorder.marks_lines or (loop and recorder.is_measuring):
            self._mark()
            if self._is_worth_a_census(frame):
                recorder.take_census(lambda: _known(frame), None if loop else self._stack[-1])
        if loop:
            self._end_step(loop)

    def _is_worth_a_census(self, frame: FrameType) -> bool:
        """Deep in a model, nearly all that a variable holds is saved for backward anyway."""
        if frame.f_code.co_name.startswith("<") and frame.f_code.co_name != "<module>":
            return False
        depth = sum(call.phase is Phase.FORWARD for call in self._calls)
        return not self._is_in(Phase.BACKWARD) and (depth <= 1 or not training.is_recording_graph())

    def _repeated_loop(self, file: str, before: blocks.Unit, unit: blocks.Unit) -> Hashable:
        """The site of the loop, if its iterations may be the steps."""
        recorder = self._recorder
        loop = next((outer for outer in before.around() if outer.is_loop and outer.covers(unit.first)), None)
        if loop is None:
            return None
        place = file, loop.first
        if recorder.settings.loop[0]:
            chosen = blocks.at(file, recorder.settings.loop[1])
            if not chosen or loop is not next((outer for outer in chosen.around() if outer.is_loop), None):
                return None
            if os.path.realpath(file) != recorder.settings.loop[0]:
                return None
            recorder.meet(StepKind.CHOSEN_LOOP, place, place)
            return place
        has_framework = (reader is not training.PLAIN_ARRAYS and reader.is_loaded() for reader in READERS)
        if recorder.kind is not StepKind.LOOP or not any(has_framework):
            return None
        if self._loop and self._loop[1] is not loop:
            current_file, current = self._loop
            if any(own == current_file and current.covers(line) for own, line in self._stack):
                return None
        self._loop = file, loop
        recorder.meet(StepKind.LOOP, place, place)
        return place

    def _enter(self, frame: FrameType) -> Any:
        call = _call_in(frame)
        if call is TrainingCall.PROFILER:
            self._give_up(_PROFILED)
        elif call is TrainingCall.NEW_OPTIMIZER:
            self._recorder.idle_optimizers.add(id(training.subject(frame)))
        elif call or frame.f_code is _NOTE:
            self._open_log()
            self._open(frame, _PHASES[call] if call else None)
            frame.f_trace_lines = False
            return self._in_training_call
        return None

    def _open(self, frame: FrameType, phase: Phase | None) -> None:
        recorder, site, module, self._exhausted = self._recorder, None, "", 0
        subject = training.subject(frame) if phase else None
        if phase and not self._is_in(Phase.FORWARD, Phase.BACKWARD, phase):
            # A loop over several optimizers steps them all in one place.
            site = phase, self._stack, id(subject) if phase is Phase.OPTIMIZER else 0
            recorder.idle_optimizers.discard(id(subject))
            recorder.meet(StepKind[phase.name], site, self._stack[-1] if self._stack else None)
        if phase is Phase.FORWARD and recorder.is_measuring:
            if site or id(subject) not in self._module_names:
                names = training.module_names(subject, _users_variables(frame))
                self._module_names = names | ({} if site else self._module_names)
            module = self._module_names[id(subject)]
        self._calls.append(_OpenCall(phase, module, site, phase is Phase.BACKWARD and training.keeps_graph(frame)))
        if recorder.is_measuring:
            self._mark()
            if site:
                recorder.take_census(lambda: _known(frame), user=subject if phase is Phase.BACKWARD else None)

    def _in_training_call(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "return":
            self.guarded(self._close, frame, argument)
        elif event == "exception":
            self.guarded(self._on_error, argument[1], argument[2])

    def _close(self, frame: FrameType, result: object) -> None:
        call = self._calls.pop()
        if self._recorder.is_measuring:
            self._mark()
            if call.site:
                optimizer = training.subject(frame) if call.phase is Phase.OPTIMIZER else None
                returned = Root(Anchor.LOCAL, "", [("<result>", result)], kept_by="the call that is returning")
                self._recorder.take_census(lambda: _known(frame), subjects=[returned], user=optimizer)
        if call.site and opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):  # and no error
            self._end_step(call.site)

    def _end_step(self, site: Hashable) -> None:
        if self._recorder.end_step(site):
            self._stop()
            raise SystemExit(STOPPED_STATUS)

    def _on_error(self, error: BaseException, entry: Any) -> None:
        backwards = sum(call.phase is Phase.BACKWARD for call in self._calls)
        innermost = entry.tb_frame
        is_unwound = not backwards or (backwards == 1 and _call_in(innermost) is TrainingCall.BACKWARD)
        if id(error) == self._exhausted or not is_unwound or not frameworks.is_out_of_memory(error):
            return
        self._exhausted = id(error)
        ended: Sequence[FrameType] = [frame for frame, _ in traceback.walk_tb(entry.tb_next)]
        self._mark()
        self._recorder.take_census(lambda: _known(innermost), subjects=[frame_root(AUTHORS, frame) for frame in ended])
        messages = (part for part in BaseException.__dict__["args"].__get__(error) if type(part) is str)
        self._recorder.save(UNSETTLED, next(messages, "").partition("\n")[0] or "MemoryError")

    def _is_in(self, *phases: Phase) -> bool:
        return any(call.phase in phases for call in self._calls)

    def _mark(self) -> None:
        calls = self._calls or [_OpenCall(Phase.OTHER)]
        backward = next((call for call in calls if call.phase is Phase.BACKWARD), calls[-1])
        phase = backward.phase if all(call.phase for call in calls) else None
        self._recorder.mark(Mark(self._stack, phase, calls[-1].module, self._clock(), backward.keeps_graph))

    def _open_log(self) -> None:
        if self._recorder.ledger.log is None and training.LOGGED_FRAMEWORK.is_loaded():
            if refusal := frameworks.refusal():
                raise RuntimeError(refusal)
            reader = training.LOGGED_FRAMEWORK()
            for function in (self._on_call, self._in_training_call, _UserCall.__call__):
                reader.hide_from_compiler(function.__code__)
            self._clock = reader.clock() or int
            self._recorder.open_log()

    def _before_fork(self) -> None:
        """A child must not inherit a running log: with a GPU's driver loaded, stopping it there hangs."""
        if (log := self._recorder.ledger.log) and log.is_running() and not self._is_in(Phase.BACKWARD):
            log.pause()
            self._forking_thread = threading.get_ident()

    def _after_fork(self) -> None:
        if (log := self._recorder.ledger.log) and self._forking_thread == threading.get_ident():
            self._forking_thread = 0
            log.resume()

    def _in_child(self) -> None:
        self._recorder.ledger.log = None
        self._stop()

    def _at_exit(self) -> None:
        if self._recorder.is_measuring:
            self._recorder.save(UNSETTLED)
        self._stop()

    def _give_up(self, reason: str) -> None:
        self._recorder.give_up(reason)
        self._stop()

    def _stop(self) -> None:
        if self._is_on:
            self._is_on = False
            if sys.gettrace() == self._on_call:
                sys.settrace(None)
            if log := self._recorder.ledger.log:
                log.close()


def _call_in(frame: FrameType) -> TrainingCall | None:
    return training.CALLS.get((frame.f_globals.get("__name__", ""), frame.f_code.co_qualname))


def _users_variables(frame: FrameType | None) -> Iterator[tuple[str, object]]:
    """Of the nearest of the user's frames."""
    while frame and type(frame.f_trace) is not _UserCall:
        frame = frame.f_back
    if frame:
        yield from frames.variables(frame)
        yield from list(frame.f_globals.items())


def _known(top: FrameType) -> Known:
    known = {}
    for frame in frames.stack(top):
        own, is_global = frame.f_trace, frame.f_code.co_name == "<module>"
        if type(own) is _UserCall and (not is_global or frame.f_globals.get("__name__") == "__main__"):
            variables = liveness.of_code(frame.f_code).variables(own.began_at, own.ran)
            known[MAIN if is_global else id(frame)] = {variable.name: variable for variable in variables}
    return known
