"""Follows one thread, to count its steps and to fill the journal.

In a window it sees every call. Between windows it only counts: it follows the program's own lines and the loops that
it knows, and skips all else. Where even that costs too much it is closed, and the stretch of counted steps ends.
"""

import itertools
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from unleak import frameworks
from unleak.agent import hooks
from unleak.agent.account import MUTE_EVENTS, TICK_EVENTS, Account
from unleak.agent.backward_checks import BackwardChecks
from unleak.agent.base import Agent
from unleak.agent.codes import Code, is_resumable
from unleak.agent.frame_tracer import CHECK_EVENTS, FrameTracer
from unleak.agent.loops import Costs, LoopTree, Nest, Progress, TracedLoop
from unleak.agent.pacer import Pacer
from unleak.agent.repeats import Repeats
from unleak.agent.runners import stretches
from unleak.agent.unmute import Unmute
from unleak.frameworks.reader import Activity
from unleak.heap import frames
from unleak.heap.authors import Author
from unleak.heap.shape import HOST
from unleak.heap.young import Marker
from unleak.journal.lines import Line, Origins
from unleak.protocol import Moment
from unleak.snapshot.explain import Evidence
from unleak.thresholds import pacing

_LEAST_HEADROOM, _LEVELS_PER_CALL = 40, 4  # calls that pass through C count several times against the limit
_EARLY_SNAPSHOTS = 6  # of a nest. They must still find the cycles that --collect would free
_MOST_CALLS = 1_000  # of one function between two ticks, as by `map` or `sorted`, whose lines are followed


class ThreadTracer:
    def __init__(self, agent: Agent, tree: LoopTree | None) -> None:
        """Without a `tree` it looks for no loops, and is told of each step."""
        self.agent = agent
        self.hook = hooks.of_this_thread()
        self.tree = tree
        self.pacer = Pacer(self, agent.meters)
        self.pacer.last_step = agent.stopper.last_step if agent.stopper else 0
        self.pacer.awaits_growth = agent.is_child
        self.repeats = Repeats(agent.codes)
        self.backward_checks = BackwardChecks()
        self.stretch: int = 0
        self.is_open = False
        self.is_counting = False  # it is open, but between windows
        self.is_for_collect = False  # it is open only to reach the end of a step
        self.closed_at = self.alerted_at = 0.0
        self.muted_frame = 0  # the id of the frame for whose duration tracing is off
        self.muted_at = 0.0
        self.root: TracedLoop | None = None  # the outermost loop of the latest tick
        self.line: Line | None = None  # the user's line that is running, or on whose behalf a library is
        self.events = 0
        self.checked = 0
        self.user_event = 0
        self.callback = self._on_call  # one object, so that it can be recognised
        self._codes = agent.codes
        self._calls: dict[Code, int] = {}  # since the latest tick
        self._origins = Origins()
        self._gains = agent.gains
        self._clock: Callable[[], int] | None = None
        self._has_imported = True  # perhaps: code has run untraced since the clock was last looked for
        self._first_closed: int | None = None  # the framework's clock then
        self._must_mute = True  # the calls that are not followed, since the hook reports them all
        self._models = self._backwards = 0
        self._batches = 0  # that have begun
        self._depth_check = 0  # the event after which the recursion limit could be near
        self._account = Account()
        self._nest: Nest | None = None

    @property
    def is_alive(self) -> bool:
        return self.hook.is_alive

    @property
    def is_displaced(self) -> bool:
        """Whether a debugger or a coverage tool has taken the thread's hook."""
        return self.hook.get_id() not in (0, id(self.callback))

    @property
    def is_loading(self) -> bool:
        """Whether it was closed in a loop that uses no framework."""
        return not self.is_open and self.root is not None and not self.root.nest.has_worked

    def open(self, top: FrameType | None) -> None:
        """Begin a window, from any thread. The caller then sets the hook to `callback`."""
        if not self.is_open:
            self.stretch, self.repeats = next(stretches), Repeats(self._codes)
            self._change_nest(None)
        self._set_counting(False)
        self.muted_frame, self.line, self._has_imported = 0, None, True
        for frame in frames.stack(top):
            code = self._codes.of(frame)
            if code.is_traced and not (self.is_open and type(self.hook.get_local(frame)) is FrameTracer):
                self.hook.set_local(frame, FrameTracer(self, code, frame))
        self.is_open = True

    def trace(self) -> None:
        if self.tree is None and not self.is_open and self.agent.is_running:
            self.open(None)
        self._set_counting(False)

    def count(self) -> None:
        if self.tree is None:
            self.close()
        elif not self.backward_checks.waiting or self._account.window > pacing.COSTLY_SECONDS:
            self.backward_checks.waiting.clear()
            self._set_counting(True)

    def close(self) -> None:
        if not self.is_open and self.tree is None:
            return
        self.charge()
        self.is_open, self.closed_at, self.line = False, time.monotonic(), None
        self._gains.pause(self.hook.thread)
        self._first_closed = self._origins.clock if self._first_closed is None else self._first_closed
        self.backward_checks.waiting.clear()
        if self.hook.get() is self.callback:
            self.hook.set(None)
        self.hook.clear_locals(FrameTracer)
        if self.is_loading:
            self.agent.closed_while_loading()

    def charge(self) -> None:
        """Add what this thread has cost to its nest's account, and to the shared one."""
        self.agent.windows.spent += self._account.charge(self.events, self.hook.wasted_events, self.is_counting)

    def take_snapshot(self, loop: TracedLoop, closing: bool) -> bool:
        started, nest = time.perf_counter(), loop.nest
        if refusal := frameworks.refusal():
            self.agent.stop()
            self.agent.connection.gave_up(refusal)
            return False
        if nest.marker is None or nest.marker.precedes_large_import:
            nest.marker = Marker()
        if loop.snapshots == 1 and self.tree:
            self._codes.follow_stack(sys._getframe(), {outer.span for outer in loop.lineage()})
            self.agent.windows.forget_peaks()
        taken = self.agent.take_snapshot(self._evidence(loop, closing), nest.marker)
        self.report(loop)
        self._account.paused += time.perf_counter() - started
        return taken

    def report(self, loop: TracedLoop) -> None:
        self.agent.connection.saw(loop)

    def is_undecided(self) -> bool:
        return self.agent.connection.is_undecided

    def progress(self) -> Progress:
        return Progress(self._account.programs_time(self.events), self._origins.clock, self._models, self._backwards)

    def unseen_nodes(self) -> int:
        """In the thread itself: those that it has recorded since it was first closed, and so may have missed."""
        self._has_imported = True
        self.switch_to(None)
        return 0 if self._first_closed is None else self._origins.clock - self._first_closed

    def activity(self) -> int:
        """Changes whenever the thread does anything that could be part of a step."""
        return self.user_event + self._models + self._backwards

    def switch_to(self, line: Line | None) -> None:
        """Graph nodes made since the last switch came from the line that is now left."""
        if self._clock is None and self._has_imported:
            self._clock, self._has_imported = frameworks.clock(), False
            for reader in frameworks.loaded():  # compilers know of trace functions, but this runs outside one
                reader.hide_from_compiler(Unmute.__del__.__code__)
        if self._clock is not None and (clock := self._clock()) != self._origins.clock:
            self._origins.advance(clock, self.line)
        if self._gains.reader == self.hook.thread:
            self._gains.read(self.line)
        self.line = line

    def tick(self, loop: TracedLoop) -> None:
        if self.hook.get() is not self.callback:  # a debugger has taken over, and left our frames as they were
            self.close()
            return
        self.advance(loop)

    def advance(self, loop: TracedLoop) -> None:
        """An iteration of `loop` has ended."""
        runners = loop.nest.runners
        if not runners.lock.acquire(timeout=pacing.TURN_SECONDS if loop.iterations < pacing.LATER_STEPS[-1] else 0):
            loop.iterations += 1
            return
        try:
            if loop.is_marked or runners.admit(self, self.agent.unfollowed_threads):
                self._advance(loop)
            else:
                self.close()
        finally:
            runners.lock.release()

    def _advance(self, loop: TracedLoop) -> None:
        started = self._account.unpaused_time()
        self._calls.clear()
        self.switch_to(self.line)
        now = self.progress()
        self.events += TICK_EVENTS
        self.charge()
        if loop.nest is not self._nest:
            self._change_nest(loop.nest)
            self.root = loop.lineage()[-1]
        loop.tick(0 if loop.is_marked else loop.nest.runners.stretch, now)
        is_inside_batch = loop.nest.has_batches and (loop.parent is not None or loop.nest.batch == self._batches)
        if not (self.is_for_collect or is_inside_batch):
            loop.nest.batch = self._batches
            self.pacer.ticked(loop)
            if loop.snapshots:
                self._gains.resume(self.hook.thread, loop.nest.key)
        if self.backward_checks.waiting and loop.levels and loop.levels.step == loop.iterations:
            self.backward_checks.saw_level(loop.levels.latest[-1])
        is_judged = loop.last_snapshot >= pacing.BURST_STEPS or loop.nest.snapshots > _EARLY_SNAPSHOTS
        if not loop.in_model and (self.is_for_collect or is_judged):
            collecting = time.perf_counter()
            self.agent.between_steps()
            self._account.paused += time.perf_counter() - collecting
            if self.is_for_collect:
                self.close()
        self._account.ticking += self._account.unpaused_time() - started
        if (stopper := self.agent.stopper) and stopper.is_due(loop):
            if not stopper.stopped_threads:
                self.pacer.finish(loop)
            stopper.stop_at(loop)

    def ended(self, loop: TracedLoop) -> None:
        """A pass of `loop` has."""
        if not self.is_open or self.is_for_collect:
            return
        is_first, loop.has_ended = not loop.has_ended, True
        self.pacer.ended(loop)
        if is_first:
            self.backward_checks.loop_ended(loop)
        if loop in self.backward_checks.waiting:
            self.trace()
        if loop.parent is None:
            self.report(loop)
            self.agent.connection.send_counts(loop.nest)
            loop.nest.runners.leave(self)
            self._change_nest(None)

    def mute(self, frame: FrameType) -> None:
        """Stop tracing until `frame` is gone."""
        self.events += MUTE_EVENTS
        self.hook.set_local(frame, None)
        if self.hook.get() is self.callback:
            self.muted_frame, self.muted_at = id(frame), time.monotonic()
            self.hook.set(None)
        frame.f_trace = Unmute(self._unmute, frame)

    def check(self, frame: FrameType) -> None:
        """Now and then: give up what costs too much, and skip the rest of a long call into the platform."""
        is_long_call = self.user_event < self.checked
        self.checked = self.events
        self.charge()
        if self.is_counting:
            if not self.pacer.can_count(self._account.nest, self.root):
                self.close()
        elif self._account.window > pacing.UNBEARABLE_SECONDS:
            (self.count if self._nest and self._nest.snapshots else self.close)()
        elif is_long_call:
            stack = list(self._codes.stack(frame))
            run = list(itertools.takewhile(lambda caller: self._codes.of(caller).can_be_skipped, stack))
            callers = [caller for caller in run[1:] if not is_resumable(caller.f_code)]
            if callers and len(run) < len(stack):
                self.mute(callers[-1])

    def absorb(self, error: BaseException) -> bool:
        """Whether an error in a callback ends there. One that a signal handler raised is the program's."""
        if type(error) is RecursionError:  # the program is near the limit, and this event is lost
            return True
        entry = frameworks.AUTHORS.program_frames(error)
        self.close()
        if isinstance(error, Exception) and entry is None:
            self.agent.failed(error)
            return True
        error.__traceback__ = entry
        return False

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self.is_open:  # another thread has closed it
            self.hook.set(None)
            return None
        try:
            self.events += 1
            if self.events > self._depth_check and self._is_too_deep():
                self.mute(frame)
                return None
            code = self._codes.get(id(frame.f_code)) or self._codes.of(frame)
            if self.is_counting and not code.is_followed:
                if self._must_mute and code.can_be_muted:
                    self.mute(frame)
                return None
            if self.line is not None and code.author is not Author.USER:
                self.line.calls[id(code.code)] = code.code
            if code.is_import or code.is_hot:
                self.mute(frame)
                return None
            if code.is_traced:
                resumed = self.hook.get_local(frame)
                if type(resumed) is FrameTracer and resumed.stretch == self.stretch:
                    return resumed.resume(frame)
                calls = self._calls[code] = self._calls.get(code, 0) + 1
                if code.may_loop or calls <= _MOST_CALLS:
                    return FrameTracer(self, code, frame).begin(frame)
            if code.starts_batch:
                self._batches += 1
            elif code.activity is Activity.MODEL:
                self._models += 1
            elif code.activity is Activity.BACKWARD:
                self._backwards += 1
                if self.backward_checks.waiting:
                    self._check_backward(frame)
            if self.events - self.checked > CHECK_EVENTS:
                self.check(frame)
        except BaseException as error:
            if not self.absorb(error):
                raise
        return None

    def _is_too_deep(self) -> bool:
        spare = self.hook.headroom() - _LEAST_HEADROOM
        self._depth_check = self.events + spare // _LEVELS_PER_CALL
        return spare < 0

    def _check_backward(self, frame: FrameType) -> None:
        started, checks, records_graph = time.perf_counter(), self.backward_checks, frameworks.records_graph(frame)
        loops = checks.due(records_graph)
        is_taken = bool(loops) and self.agent.connection.snapshots.take_at_backward(frame)
        for loop in loops:
            if is_taken:
                checks.checked(loop, records_graph)
            else:
                del checks.waiting[loop]
        self._account.paused += time.perf_counter() - started

    def _unmute(self, frame_id: int, code_id: int, late_in: FrameType | None) -> None:
        if not (self.is_open and self.muted_frame == frame_id and threading.get_ident() == self.hook.thread):
            return
        if late_in is not None and self.tree:  # something has kept the frame, so steps may have gone by
            if code := self._codes.get(code_id):
                code.can_be_muted = False
            self.is_open = False
            self.backward_checks.waiting.clear()
            self.open(late_in)
        self._has_imported = not self.is_counting
        if self.hook.get() is None:
            self.hook.set(self.callback)
        self.muted_frame = 0

    def _set_counting(self, is_counting: bool) -> None:
        if is_counting != self.is_counting:
            self.charge()
            self.is_counting, self._account.window = is_counting, 0.0
            self._must_mute = not self.hook.limit_to(self._codes.followed if is_counting else None)

    def _change_nest(self, nest: Nest | None) -> None:
        self.charge()
        self._nest, self._account.nest, self._account.window = nest, nest.costs if nest else Costs(), 0.0

    def _evidence(self, loop: TracedLoop, closing: bool) -> Evidence:
        nest, now = loop.nest, loop.latest
        assert now and nest.start
        devices = self.agent.meters.devices.read()
        for limit in list(self.agent.meters.devices.limits.values()):
            self.agent.connection.limit(limit)
        room = {name: use.capacity - use.used for name, use in devices.items() if use.capacity}
        moment = Moment(
            nest.key,
            loop.key,
            nest.states(),
            closing,
            now.work_since(nest.start),
            nest.seconds,
            now.backwards > nest.start.backwards,
            threading.get_ident() != threading.main_thread().ident,
            {HOST: self.agent.meters.free, **room},
            len(loop.marks) == loop.marks.maxlen and self.is_open and not closing,
            loop.marks[-2] if len(loop.marks) > 1 and loop.marks[-2] < now.clock else None,
            on_devices={name: use.used for name, use in devices.items()},
            is_concurrent=nest.is_concurrent,
            idle_machine_seconds=nest.idle_machine_seconds,
        )
        return Evidence(
            moment, self.agent.journal, self._origins, tuple(loop.marks), gains=self._gains, recount=nest.states
        )
