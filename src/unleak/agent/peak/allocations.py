"""The recorder of `unleak peak`: it marks the user's statements and the calls of training in the allocator's log.

A step ends with an optimizer's step, with backward or with a model's call, since a peak is measured over one update.
In a program that makes no such calls, the steps are those that the tracer finds for `unleak run`.
"""

from __future__ import annotations

import opcode
import threading
import traceback
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from types import FrameType, TracebackType
from typing import NamedTuple

from unleak import frameworks
from unleak.agent import main_thread, trials
from unleak.agent.codes import Code, Codes
from unleak.agent.hook import Hook
from unleak.agent.loops import LoopTree, TracedLoop
from unleak.agent.peak.recorder import UNSETTLED
from unleak.agent.peak.turns import Turns
from unleak.agent.recorder import TraceRecorder
from unleak.agent.repeats import Repeats
from unleak.agent.timing import Progress
from unleak.agent.tracer import FrameTracer, Tracer
from unleak.frameworks import AUTHORS, exhaustion, training
from unleak.frameworks.launchers import WAITING_MODULES
from unleak.frameworks.training import TrainingCall
from unleak.heap import frames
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
_WAITS = ("join", "wait", "select", "accept", "_shutdown")  # in the `WAITING_MODULES`
_NOTE = trials.ResultLog.note.__code__
_PROFILED = "The program runs its own profiler, and unleak needs that one for itself. Turn the program's profiler off."


@dataclass(slots=True)
class _UserFrame:
    callers: tuple[Place, ...]
    statement: blocks.Unit | None = None  # that is running
    began_at: int = -1  # the offset of that statement
    offset: int = -1  # of the latest line event
    ran: dict[int, int] = field(default_factory=dict)  # the order in which statements last ended, by their lines


class _TrainingFrame(NamedTuple):
    phase: Phase | None
    module: str = ""
    site: Hashable = None  # where it was called, for an outermost call, which may end a step
    keeps_graph: bool = False


class _Interlude(Enum):
    IMPORT = auto()
    WAIT = auto()  # for another thread


_Notes = _UserFrame | _TrainingFrame | _Interlude


class AllocationRecorder(TraceRecorder[_Notes]):
    """Every thread has one, to find its steps. Only that of the recorded thread adds marks and censuses."""

    authors = AUTHORS

    def __init__(self, turns: Turns, codes: Codes, tree: LoopTree | None) -> None:
        self._turns, self._measurement, self._tree = turns, turns.measurement, tree
        self._thread = threading.get_ident()
        self._stack: tuple[Place, ...] = ()
        self._calls: list[_TrainingFrame] = []
        self._module_names: dict[int, str] = {}
        self._lines = self._imports = 0  # lines that have run, and imports that are under way
        self._marked_event = 0
        self._exhausted = 0  # the id of the latest out-of-memory error
        self.tracer = Tracer(self, Hook(), codes, Repeats(self, codes))
        self._choose_tree()

    def on_call(self, frame: FrameType, code: Code | None) -> _Notes | None:
        if code is None or code.is_users:
            return _UserFrame(self._stack)
        if code.is_import:
            self._imports += 1
            self._choose_tree()
            return _Interlude.IMPORT
        with self._turns.lock:
            self._keep_turn()
            if (call := _call_in(frame)) in _PHASES or frame.f_code is _NOTE:
                return self._begin_call(frame, _PHASES[call] if call else None)
            if call is TrainingCall.PROFILER and self._turns.is_on:
                self._turns.take_turn(starts_over=False)
                self._give_up(_PROFILED)
            elif call is TrainingCall.NEW_OPTIMIZER:
                self._measurement.idle_optimizers.add(id(training.subject(frame)))
            elif call is None and self._turns.threads > 1 and self._measurement.kind < StepKind.OPTIMIZER:
                self.pause_log()  # so that the thread for which this one waits can take it
                return _Interlude.WAIT
        return None

    def on_resume(self, frame: FrameType, code: Code, notes: _Notes) -> _Notes:
        if type(notes) is _UserFrame:
            notes.callers = self._stack
        return notes

    def on_line(self, frame: FrameType, notes: _Notes) -> None:
        assert type(notes) is _UserFrame
        file, measurement, before = frame.f_code.co_filename, self._measurement, notes.statement
        statement, has_jumped_back = blocks.at(file, frame.f_lineno), frame.f_lasti <= notes.offset
        notes.offset = frame.f_lasti
        self._lines += 1
        is_new = statement is not None and (statement is not before or (has_jumped_back and statement.is_loop))
        if statement and is_new:
            if before:
                notes.ran[before.first] = self._lines
            notes.statement, notes.began_at = statement, frame.f_lasti
            self._stack = (*notes.callers, (file, statement.first))
            measurement.ran.add(self._stack[-1])
        with self._turns.lock:
            if not self._keep_turn():
                return
            if not self._lines % thresholds.LINES_PER_READING and not self._is_in(Phase.BACKWARD):
                measurement.read_log()
            if is_new and measurement.marks_lines:
                self._mark()
                if self._is_worth_a_census(frame):
                    measurement.take_census(lambda: _known(frame), self._stack[-1])

    def on_return(self, frame: FrameType, notes: _Notes, value: object) -> None:
        if notes is _Interlude.IMPORT:
            self._imports -= 1
            self._choose_tree()
            return
        with self._turns.lock:
            if type(notes) is _TrainingFrame:
                self._end_call(frame, value)
                return
            is_recorded = self._keep_turn()
            if type(notes) is _UserFrame:
                self._stack = notes.callers
                if is_recorded and self._measurement.marks_lines:
                    self._mark()

    def on_step(self, loop: TracedLoop, frame: FrameType) -> None:
        loop.count_step(0, self.progress())
        measurement, place = self._measurement, loop.place
        kind = StepKind.CHOSEN_LOOP if measurement.settings.loop[0] else StepKind.LOOP
        if self._calls or (kind is StepKind.LOOP and not self._could_be_steps(loop)):
            return
        with self._turns.lock:
            self._meet(kind, place, place)
            has_census = self._marked_event == self.tracer.events and measurement.has_latest_census
            if self._keep_turn() and measurement.is_measuring and measurement.ends_step(place) and not has_census:
                self._mark()
                measurement.take_census(lambda: _known(frame))
            self._end_step(place)

    def on_error(self, error: BaseException, entry: TracebackType) -> None:
        """Report the moment at which memory ran out, once backward has been left."""
        backwards, innermost = sum(call.phase is Phase.BACKWARD for call in self._calls), entry.tb_frame
        is_unwound = not backwards or (backwards == 1 and _call_in(innermost) is TrainingCall.BACKWARD)
        if id(error) == self._exhausted or not is_unwound or not (figures := exhaustion.figures_of(error)):
            return
        self._exhausted, measurement = id(error), self._measurement
        ended = [frame_root(AUTHORS, frame) for frame, _ in traceback.walk_tb(entry.tb_next)]
        messages = (part for part in BaseException.__dict__["args"].__get__(error) if type(part) is str)
        with self._turns.lock:
            if self._keep_turn() or (self._turns.is_on and self._turns.take_turn(starts_over=True)):
                self._mark()
                measurement.take_census(lambda: _known(innermost), subjects=ended)
                measurement.save(UNSETTLED, next(messages, "").partition("\n")[0] or "MemoryError", figures)

    def progress(self) -> Progress:
        return Progress(0.0, self._turns.count_nodes(), 0, 0)

    def close(self) -> None:
        self.tracer.close()
        with self._turns.lock:
            self.pause_log()
            if was_recorded := self._turns.recorded == self._thread:
                self._turns.recorded = 0
        if was_recorded and self._measurement.is_over and not main_thread.is_current():
            main_thread.await_safe_moment()
            main_thread.end()  # or it would take the end of this thread for the end of the work

    def on_failure(self, error: Exception) -> None:
        with self._turns.lock:
            self._give_up(f"unleak stopped measuring after an error of its own: {describe_failure(error)}")

    def carry_on(self) -> None:
        """In a new thread: continue the measurement of one that has ended, since each step may have its own."""
        if self._turns.is_on and self._measurement.is_measuring and not self._turns.recorded:
            self._turns.take_turn(starts_over=False)

    def pause_log(self) -> None:
        if not self._is_in(Phase.BACKWARD):
            self._turns.pause_log()

    def resume_log(self) -> None:
        self._keep_turn()

    def _keep_turn(self) -> bool:
        """Whether this is the recorded thread. If so the log is running afterwards, and otherwise it is handed over."""
        if self._turns.is_on and self._turns.recorded == self._thread:
            self._turns.run_log()
            return True
        self.pause_log()
        if not self._turns.is_on and self._turns.holder != self._thread:
            self.tracer.close()
        return False

    def _choose_tree(self) -> None:
        """Loops cost time to find. They are no steps during an import, or once a model has been called."""
        needs_loops = self._measurement.settings.loop[0] or self._measurement.kind is StepKind.LOOP
        self.tracer.tree = self._tree if needs_loops and not self._imports else None

    def _could_be_steps(self, loop: TracedLoop) -> bool:
        self._choose_tree()
        if self.tracer.tree is None or any(self._measurement.ends_step(outer.place) for outer in loop.outer_loops()):
            return False
        if loop.parent and loop.span.is_comprehension:  # a part of a step, such as the update of each parameter
            return False
        # A loop that only polls or logs must not take the allocator's log from a main thread that is about to train.
        if self._turns.has_log and self._turns.recorded != self._thread and not main_thread.is_current():
            return loop.has_worked or main_thread.is_joining()
        return any(not reader.is_plain and reader.is_loaded() for reader in frameworks.READERS)

    def _meet(self, kind: StepKind, site: Hashable, place: Place | None) -> None:
        """Before something that may end a step: measure that from now on, if it is a better guess at the steps."""
        turns, measurement = self._turns, self._measurement
        is_better = turns.is_on and measurement.is_better(kind, site)
        if turns.recorded == self._thread:
            needs_turn = is_better and turns.is_log_withheld
        elif turns.recorded:
            # A thread that runs during the recorded one's call may be a part of that call, as in a parallel model.
            must_wait = turns.is_changing or (turns.is_busy and kind <= measurement.kind)
            if not (needs_turn := is_better and not must_wait and measurement.gives_way(kind, site)):
                return
        else:
            needs_turn = is_better or (turns.is_on and (kind > StepKind.LOOP or measurement.ends_step(site)))
        if (not needs_turn or turns.take_turn(starts_over=is_better)) and is_better:
            measurement.begin(kind, site, place, self.tracer.stretch)
            self._choose_tree()

    def _begin_call(self, frame: FrameType, phase: Phase | None) -> _TrainingFrame:
        measurement, site, module, self._exhausted = self._measurement, None, "", 0
        subject = training.subject(frame) if phase else None
        if phase and not self._is_in(Phase.FORWARD, Phase.BACKWARD, phase):
            # A loop over several optimizers steps them all in one place.
            site = phase, self._stack, id(subject) if phase is Phase.OPTIMIZER else 0
            measurement.idle_optimizers.discard(id(subject))
            self._meet(StepKind[phase.name], site, self._stack[-1] if self._stack else None)
        if is_recorded := self._keep_turn():
            self._turns.is_busy = True
        is_measuring = is_recorded and measurement.is_measuring
        if phase is Phase.FORWARD and is_measuring:
            if site or id(subject) not in self._module_names:
                names = training.module_names(subject, _users_variables(frame))
                self._module_names = names | ({} if site else self._module_names)
            module = self._module_names[id(subject)]
        self._calls.append(_TrainingFrame(phase, module, site, phase is Phase.BACKWARD and training.keeps_graph(frame)))
        if is_measuring:
            self._mark()
            if site:
                measurement.take_census(lambda: _known(frame), user=subject if phase is Phase.BACKWARD else None)
        return self._calls[-1]

    def _end_call(self, frame: FrameType, result: object) -> None:
        call = self._calls.pop()
        if is_recorded := self._keep_turn():
            self._turns.is_busy = bool(self._calls)
        if is_recorded and self._measurement.is_measuring:
            self._mark()
            if call.site:
                optimizer = training.subject(frame) if call.phase is Phase.OPTIMIZER else None
                returned = Root(Anchor.LOCAL, "", [("<result>", result)], kept_by="the call that is returning")
                self._measurement.take_census(lambda: _known(frame), subjects=[returned], user=optimizer)
        if call.site and opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):  # and no error
            self._end_step(call.site)

    def _end_step(self, site: Hashable) -> None:
        measurement = self._measurement
        if not (self._turns.is_on and measurement.ends_step(site)):
            return
        measurement.note_thread(self.tracer.stretch)
        if self._turns.recorded == self._thread and measurement.end_step():
            self._turns.stop()
            self._turns.stopped = self._thread
            raise SystemExit(STOPPED_STATUS)  # the tracer calls `close` on its way out

    def _is_worth_a_census(self, frame: FrameType) -> bool:
        """Deep in a model, nearly all that a variable holds is saved for backward anyway."""
        if frame.f_code.co_name.startswith("<") and frame.f_code.co_name != "<module>":
            return False
        depth = sum(call.phase is Phase.FORWARD for call in self._calls)
        return not self._is_in(Phase.BACKWARD) and (depth <= 1 or not training.is_recording_graph())

    def _is_in(self, *phases: Phase) -> bool:
        return any(call.phase in phases for call in self._calls)

    def _mark(self) -> None:
        calls, self._marked_event = self._calls or [_TrainingFrame(Phase.OTHER)], self.tracer.events
        backward = next((call for call in calls if call.phase is Phase.BACKWARD), calls[-1])
        phase = backward.phase if all(call.phase for call in calls) else None
        nodes = self._turns.count_nodes()
        self._measurement.mark(Mark(self._stack, phase, calls[-1].module, nodes, backward.keeps_graph))

    def _give_up(self, reason: str) -> None:
        self._measurement.give_up(reason)
        self._turns.stop()
        self.tracer.close()


def is_reported(code: Code, frame: FrameType) -> bool:
    """Whether a recorder must hear of the calls of this code, which is not the user's."""
    module = dict.get(frame.f_globals, "__name__")
    is_wait = code.code.co_name in _WAITS and type(module) is str and module in WAITING_MODULES
    return is_wait or (code.is_import and module != "__main__") or code.code is _NOTE or _call_in(frame) is not None


def _call_in(frame: FrameType) -> TrainingCall | None:
    module = dict.get(frame.f_globals, "__name__")
    return training.CALLS.get((module, frame.f_code.co_qualname)) if type(module) is str else None


def _users_frames(top: FrameType) -> Iterator[tuple[FrameType, _UserFrame]]:
    for frame in frames.stack(top):
        if type(local := frame.f_trace) is FrameTracer and type(local.notes) is _UserFrame:
            yield frame, local.notes


def _users_variables(top: FrameType) -> Iterator[tuple[str, object]]:
    """Of the nearest of the user's frames."""
    for frame, _ in _users_frames(top):
        yield from frames.variables(frame)
        yield from list(frame.f_globals.items())
        return


def _known(top: FrameType) -> Known:
    """For each of the user's frames, which of its variables can still be read."""
    known = {}
    for frame, notes in _users_frames(top):
        is_global = frame.f_code.co_name == "<module>"
        if not is_global or frame.f_globals.get("__name__") == "__main__":
            variables = liveness.of_code(frame.f_code).variables(notes.began_at, notes.ran)
            known[MAIN if is_global else id(frame)] = {variable.name: variable for variable in variables}
    return known
