"""The recorder of `unleak run`: it notes the user's lines in the journal, and takes snapshots at the ends of steps.

The tracer calls `on_step`, the pacer decides whether a snapshot is due, and `take_snapshot` forks it.
"""

import itertools
import sys
import time
from collections.abc import Callable
from types import FrameType

from unleak import frameworks
from unleak.agent import hooks, main_thread
from unleak.agent.account import STEP_EVENTS, Account, Costs, Credit
from unleak.agent.backward_checks import BackwardChecks
from unleak.agent.base import Agent
from unleak.agent.codes import Code
from unleak.agent.loops import LoopTree, Nest, TracedLoop
from unleak.agent.pacer import Pacer, is_light
from unleak.agent.recorder import TraceRecorder
from unleak.agent.repeats import Repeats
from unleak.agent.timing import Progress
from unleak.agent.tracer import COUNTING, TRACING, Tracer
from unleak.agent.unmute import Unmute
from unleak.device_memory import rooms
from unleak.heap.shape import HOST
from unleak.heap.young import Marker
from unleak.journal.lines import Line, Origins
from unleak.protocol import Moment
from unleak.snapshot.explain import Evidence
from unleak.thresholds import pacing
from unleak.thresholds.growth import LARGE_GAIN
from unleak.thresholds.judging import MAJOR_GAIN

_EARLY_SNAPSHOTS = 6  # of an outermost loop. They must still find the cycles that --collect would free

_Notes = tuple[dict[int, Line], Line | None]  # the lines of a frame's code by number, and the line that called it


class JournalRecorder(TraceRecorder[_Notes]):
    """Notes what each of the user's lines names, calls and allocates, so that a snapshot can blame one of them."""

    authors = frameworks.AUTHORS
    may_skip = True

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.hook = hooks.of_this_thread()
        self.tracer = Tracer(self, self.hook, agent.codes, Repeats(self, agent.codes))
        self._line: Line | None = None  # the user's line that is running, or for which a library is
        self._origins = Origins()
        self._count_nodes: Callable[[], int] | None = None
        self._may_have_imported = True  # code has run untraced since the frameworks were last looked for

    def on_call(self, frame: FrameType, code: Code | None) -> _Notes | None:
        if not (lines := self.agent.journal.lines_of(frame.f_code)):
            self.agent.meters.segments.note_constants(frame.f_code.co_consts)
        return lines, self._line

    def on_resume(self, frame: FrameType, code: Code, notes: _Notes) -> _Notes:
        lines, caller = notes[0], self._line
        if code.is_coroutine:
            self._switch_to(lines.get(frame.f_lineno))
        return lines, caller

    def on_line(self, frame: FrameType, notes: _Notes) -> None:
        lines, number, journal = notes[0], frame.f_lineno, self.agent.journal
        if (line := lines.get(number)) is None:
            line = lines.setdefault(number, Line(frame.f_code, number))
            self.tracer.set_mode(TRACING)  # a line that has never run may lead anywhere
        self._switch_to(line)
        journal.order += 1
        line.note(frame, journal.order)

    def on_return(self, frame: FrameType, notes: _Notes, value: object) -> None:
        self._switch_to(notes[1])

    def on_open(self, is_new_stretch: bool) -> None:
        self._line = self.callees = None
        self._may_have_imported = True

    def on_unmute(self) -> None:
        self._may_have_imported = self.tracer.mode is not COUNTING

    def _switch_to(self, line: Line | None) -> None:
        """The graph nodes and allocations since the last switch belong to the line that is now left."""
        if self._count_nodes is None and self._may_have_imported:
            self._count_nodes, self._may_have_imported = frameworks.clock(), False
            for reader in frameworks.loaded():  # compilers know of trace functions, but this runs outside one
                reader.hide_from_compiler(Unmute.__del__.__code__)
        if self._count_nodes is not None and (nodes := self._count_nodes()) != self._origins.nodes:
            self._origins.advance(nodes, self._line)
        self.agent.line_meters.read(self.hook.thread, self._line)
        self._line, self.callees = line, None if line is None else line.calls


class LeakRecorder(JournalRecorder):
    def __init__(self, agent: Agent, tree: LoopTree | None) -> None:
        """Without a `tree` the tracer looks for no loops, and the agent calls `end_step` itself."""
        super().__init__(agent)
        self.tracer.tree = tree
        self.pacer = Pacer(self, agent.meters)
        self.pacer.last_step = agent.stopper.last_step if agent.stopper else 0
        self.pacer.awaits_growth = agent.is_child
        self.backward_checks = BackwardChecks()
        self.is_for_collect = False  # the tracer is open only to reach the end of a step
        self.closed_at = self.alerted_at = 0.0
        self.root: TracedLoop | None = None  # the outermost loop of the latest step
        self._nodes_when_closed: int | None = None  # for the first time
        self._account = Account()
        self._nest: Nest | None = None

    @property
    def is_displaced(self) -> bool:
        """Whether a debugger or a coverage tool has taken the thread's hook."""
        return self.hook.get_id() not in (0, id(self.tracer.callback))

    @property
    def is_loading(self) -> bool:
        """Whether the tracer was closed in a loop that uses no framework."""
        return not self.tracer.is_open and self.root is not None and not self.root.nest.has_worked

    def open(self, top: FrameType | None, has_missed_steps: bool = False) -> None:
        """Begin a window, from any thread."""
        self.tracer.open(top, has_missed_steps)
        self.hook.set(self.tracer.callback)

    def trace(self) -> None:
        if self.tracer.tree is None and not self.tracer.is_open and self.agent.is_running:
            self.tracer.open(None)
        self.tracer.set_mode(TRACING)

    def count(self) -> None:
        if self.tracer.tree is None:
            self.close()
        elif not self.backward_checks.waiting or self._account.window > Credit.WINDOWS:
            self.backward_checks.waiting.clear()
            self.tracer.set_mode(COUNTING)

    def close(self) -> None:
        if not self.tracer.is_open and self.tracer.tree is None:
            return
        self.charge()
        self.closed_at, self._line, self.callees = time.monotonic(), None, None
        self.tracer.close()
        self.agent.line_meters.pause(self.hook.thread)
        if self._nodes_when_closed is None:
            self._nodes_when_closed = self._origins.nodes
        self.backward_checks.waiting.clear()
        if self.is_loading:
            self.agent.closed_while_loading()

    def charge(self) -> None:
        """Add what this thread has cost to its loop's account, and to that of the process."""
        tracer = self.tracer
        self.agent.windows.spent += self._account.charge(
            tracer.events, self.hook.wasted_events, tracer.mode is COUNTING
        )

    def progress(self) -> Progress:
        tracer = self.tracer
        return Progress(
            self._account.programs_time(tracer.events), self._origins.nodes, tracer.models, tracer.backwards
        )

    def unseen_nodes(self) -> int:
        """The graph nodes that the thread has made since the tracer first closed. Call it in the thread itself."""
        self._may_have_imported = True
        self._switch_to(None)
        return 0 if self._nodes_when_closed is None else self._origins.nodes - self._nodes_when_closed

    def is_idle(self, loop: TracedLoop) -> bool:
        return self.pacer.is_idle(loop)

    def is_undecided(self) -> bool:
        return self.agent.connection.is_undecided

    def report(self, loop: TracedLoop) -> None:
        self.agent.connection.saw(loop)

    def on_call(self, frame: FrameType, code: Code | None) -> _Notes | None:
        if code is None or code.is_users:
            return super().on_call(frame, code)
        if self.backward_checks.waiting:  # backward is the only other call that is reported
            self._check_backward(frame)
        return None

    def on_step(self, loop: TracedLoop, frame: FrameType) -> None:
        if self.hook.get() is self.tracer.callback:
            self.end_step(loop)
        else:  # a debugger has taken over, and left the frames' local functions as they were
            self.close()

    def end_step(self, loop: TracedLoop) -> None:
        """Count a step of `loop`, and take a snapshot if one is due. Threads that share the loop take turns."""
        runners = loop.nest.runners
        if not runners.lock.acquire(timeout=pacing.TURN_SECONDS if loop.iterations < pacing.LATER_STEPS[-1] else 0):
            loop.iterations += 1
            return
        try:
            if loop.is_marked or runners.admit(self.tracer, self.agent.unfollowed_threads):
                self._end_step(loop)
            else:
                self.close()
        finally:
            runners.lock.release()

    def _end_step(self, loop: TracedLoop) -> None:
        started, tracer, nest = self._account.unpaused_time(), self.tracer, loop.nest
        tracer.calls.clear()
        self._switch_to(self._line)
        now = self.progress()
        tracer.events += STEP_EVENTS
        self.charge()
        if nest is not self._nest:
            self._change_nest(nest)
            self.root = loop.lineage()[-1]
        loop.count_step(0 if loop.is_marked else nest.runners.stretch, now)
        is_inside_batch = nest.has_batches and (loop.parent is not None or nest.batch == tracer.batches)
        if not (self.is_for_collect or is_inside_batch):
            nest.batch = tracer.batches
            self.pacer.stepped(loop)
            if loop.snapshots:
                self.agent.line_meters.resume(self.hook.thread, nest.key, loop.levels)
        if self.backward_checks.waiting and loop.levels and loop.levels.step == loop.iterations:
            self.backward_checks.saw_level(loop.levels.latest[-1])
        is_judged = loop.schedule.last >= pacing.BURST_STEPS or nest.snapshots > _EARLY_SNAPSHOTS
        if not loop.in_model and (self.is_for_collect or is_judged):
            collecting = time.perf_counter()
            self.agent.between_steps()
            self._account.paused += time.perf_counter() - collecting
            if self.is_for_collect:
                self.close()
        self._account.at_steps += self._account.unpaused_time() - started
        if (stopper := self.agent.stopper) and stopper.is_due(loop):
            if not stopper.stopped_threads:
                self.pacer.before_stop(loop)
            stopper.stop_at(loop)

    def take_snapshot(self, loop: TracedLoop, closing: bool) -> bool:
        started, nest = time.perf_counter(), loop.nest
        if refusal := frameworks.refusal():
            self.agent.stop()
            self.agent.connection.gave_up(refusal)
            return False
        if nest.marker is None or nest.marker.precedes_large_import:
            nest.marker = Marker()
        if loop.snapshots == 1 and self.tracer.tree:
            self.agent.codes.follow_stack(sys._getframe(), {outer.span for outer in loop.lineage()})
            self.agent.windows.forget_peaks()
        taken = self.agent.take_snapshot(self._evidence(loop, closing), nest.marker)
        self.report(loop)
        self._account.paused += time.perf_counter() - started
        return taken

    def on_loop_exit(self, loop: TracedLoop) -> None:
        if not self.tracer.is_open or self.is_for_collect:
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
            loop.nest.runners.leave(self.tracer)
            self._change_nest(None)

    def on_busy(self, frame: FrameType) -> None:
        """Give up what costs too much, and skip the rest of a long call into Python's library or a framework."""
        tracer, codes = self.tracer, self.agent.codes
        self.charge()
        if tracer.mode is COUNTING:
            if not self.pacer.can_count(self._account.nest, self.root):
                self.close()
        elif self._account.window > Credit.FIRST_VERDICT:
            (self.count if self._nest and self._nest.snapshots else self.close)()
        elif tracer.last_line_event < tracer.busy_event:
            stack = list(codes.stack(frame))
            skippable = list(itertools.takewhile(lambda caller: codes.of(caller).can_be_skipped, stack))
            callers = [caller for caller in skippable[1:] if not codes.of(caller).is_resumable]
            if callers and len(skippable) < len(stack):
                tracer.mute(callers[-1])

    def on_open(self, is_new_stretch: bool) -> None:
        super().on_open(is_new_stretch)
        if is_new_stretch:
            self.backward_checks.waiting.clear()
            self._change_nest(None)

    def on_mode_change(self) -> None:
        self.charge()
        self._account.window = 0.0

    def on_failure(self, error: Exception) -> None:
        self.agent.failed(error)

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

    def _change_nest(self, nest: Nest | None) -> None:
        self.charge()
        self._nest, self._account.nest, self._account.window = nest, nest.costs if nest else Costs(), 0.0

    def _evidence(self, loop: TracedLoop, closing: bool) -> Evidence:
        nest, now, counts = loop.nest, loop.timing.latest, loop.timing.node_counts
        assert now and nest.start
        devices = self.agent.meters.devices.read_with_driver(with_shares=True)
        for limit in list(self.agent.meters.devices.limits.values()):
            self.agent.connection.limit(limit)
        self.agent.meters.segments.count(for_snapshot=True)
        moment = Moment(
            nest.key,
            loop.key,
            nest.states(),
            closing,
            now.work_since(nest.start),
            nest.seconds,
            now.backwards > nest.start.backwards,
            not main_thread.is_current(),
            {HOST: self.agent.meters.free, **rooms(devices)},
            len(counts) == counts.maxlen and self.tracer.is_open and not closing,
            counts[-2] if len(counts) > 1 and counts[-2] < now.nodes else None,
            on_host=self.agent.meters.host(),
            cached_pinned=self.agent.meters.devices.cached_pinned_bytes(),
            on_devices=devices,
            is_concurrent=nest.is_concurrent,
            idle_machine_seconds=nest.idle_machine_seconds,
        )
        has_grown = loop.levels is not None and (
            loop.levels.gain >= MAJOR_GAIN or loop.levels.largest_gain >= LARGE_GAIN
        )
        is_early_work = moment.work > 0 and loop.iterations <= pacing.BURST_STEPS
        return Evidence(
            moment,
            self.agent.journal,
            self._origins,
            tuple(counts),
            gains=self.agent.line_meters.gains,
            recount=nest.states,
            is_decisive=is_early_work or (has_grown and loop.snapshots <= pacing.BURST_SNAPSHOTS),
            is_worth_a_wait=has_grown or not is_light(loop),
        )
