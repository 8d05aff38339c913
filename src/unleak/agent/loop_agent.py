"""The agent of `unleak run`. It traces each thread, and its background thread reopens a tracer when memory grows."""

import _thread
import atexit
import contextlib
import itertools
import os
import signal
import sys
import threading
import time
from collections import deque
from dataclasses import replace
from types import FrameType
from typing import ClassVar

from unleak import frameworks
from unleak.agent import hooks, requests, spans
from unleak.agent.account import Credit
from unleak.agent.base import Agent
from unleak.agent.collecting import CollectPolicy
from unleak.agent.copied_pages import CopiedPages
from unleak.agent.leak_recorder import LeakRecorder
from unleak.agent.loops import LoopTree, TracedLoop, marked_loop
from unleak.agent.stopping import Stopper
from unleak.agent.tracer import COUNTING
from unleak.frameworks.launchers import process_name
from unleak.heap import frames
from unleak.heap.authors import Author
from unleak.heap.young import Marker
from unleak.process import remote_stack
from unleak.protocol import Settings
from unleak.snapshot.explain import Evidence
from unleak.thresholds import pacing

OTHER_TRACER = (
    "A debugger or a coverage tool was tracing the program, so unleak could not follow its steps. "
    "Run the program without that tool, or on Python 3.12 or later, where both can work at once."
)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25  # between two looks, each of which takes the GIL from the program
_PAUSE_WHILE_LOADING = 0.002
_LONGEST_MUTE = 0.5


class LoopAgent(Agent):
    at_work: "ClassVar[LoopAgent | None]" = None

    def __init__(self, settings: Settings, sibling: bool) -> None:
        super().__init__(settings.descriptor, sibling)
        chosen = spans.innermost(settings.loop_file, settings.loop_line) if settings.loop_file else None
        self._tree = LoopTree(self.codes, chosen)
        self.is_child = settings.is_child
        if settings.stop_board:
            self.stopper = Stopper(settings.stop_board, settings.last_step, self.is_child, self.connection)
        self._copied_pages = CopiedPages() if settings.is_child else None
        self._threads_to_follow = 0  # whatever it costs
        self._counted: dict[int, int] = {}  # the steps of each loop that the supervisor has been told of
        self._marked: TracedLoop | None = None
        self._modules = 0
        self._marking = _thread.allocate_lock()
        self._unseen_marks: deque[None] = deque()  # one for each step that has ended while the lock was held
        self._recorders: list[LeakRecorder] = []
        self._collecting = CollectPolicy(self.meters) if settings.collects else None
        self._alarm, self._looking = _thread.allocate_lock(), _thread.allocate_lock()

    def run_until_exit(self, top: FrameType | None) -> None:
        self.connection.snapshots.outlive_process()
        with frameworks.AUTHORS.suppress(Exception):  # without these, the report only says less
            if layout := remote_stack.own_layout():
                self.connection.send(layout)
            self.meters.segments.follow_from_start()
        atexit.register(lambda: self.finish(vars(sys).get("last_value")))
        self.start(top)

    def start(self, top: FrameType | None = None) -> None:
        """`top` is the frame that is running, if the program has begun."""
        self._start_looking()
        if hooks.of_this_thread().get() is not None:
            self.connection.gave_up(OTHER_TRACER)
            return
        with self.guarded():
            hooks.on_new_threads(self._trace_this_thread)
            self._trace_this_thread(top)

    def finish(self, error: BaseException | None) -> None:
        if os.getpid() != self.pid:
            return
        self._stop_looking()
        if hooks.of_this_thread().get() is not None and any(recorder.is_displaced for recorder in self._recorders):
            self.connection.gave_up(OTHER_TRACER)
        with self.guarded():
            if refusal := frameworks.refusal():
                self.connection.gave_up(refusal)
            self._note_imports()
            self._send_counts()
        self.stop()
        collected, flat_seconds = self._collecting and self._collecting.collected, int(self.windows.flat_seconds)
        self.connection.update(collected=collected, flat_seconds=flat_seconds, ended_at=time.monotonic())
        if error is not None:
            self.connection.ended_by(error, self.journal)
        if self.stopper:
            self.stopper.at_exit()

    def stop(self) -> None:
        self.is_running, LoopAgent.at_work = False, None
        if self._recorders:
            hooks.on_new_threads(None)
        for recorder in list(self._recorders):
            recorder.close()

    def take_snapshot(self, evidence: Evidence, marker: Marker) -> bool:
        own = self._collecting.collected.runs if self._collecting else 0
        moment = replace(evidence.moment, collections=own + self.asked_collections)
        return super().take_snapshot(replace(evidence, moment=moment), marker)

    def between_steps(self) -> None:
        if self._collecting and self._collecting.between_steps():
            self.connection.update(collected=self._collecting.collected)
            for reason in self._collecting.left:
                self.connection.limit(f"--collect could not free some reference cycles: {reason}.")

    def closed_while_loading(self) -> None:
        if self.is_running and not (self._marked or self.is_child):
            self._wake()  # its pause is now a shorter one

    def mark_step(self, caller: FrameType) -> None:
        """For `unleak.step()`, in any thread. From now on these are the only steps."""
        if not self._marking.acquire(blocking=False):
            self._unseen_marks.append(None)
            return
        try:
            with self.guarded():
                self._count_marked_step(caller)
        finally:
            self._marking.release()

    def _start_looking(self) -> None:
        LoopAgent.at_work = self
        self._alarm.acquire()
        self._looking.acquire()
        # A bare thread, which `threading.enumerate()` does not list. It inherits the mask, and so takes no signal.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        _thread.start_new_thread(self._look_until_the_end, ())
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _stop_looking(self) -> None:
        self.is_running = False
        self._wake()
        self._looking.acquire(timeout=1)  # or the other thread could open a window after this one has closed it

    def _wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # it has been woken already
            self._alarm.release()

    def _count_marked_step(self, caller: FrameType) -> None:
        if self._marked is None:
            self._marked = marked_loop(caller.f_code.co_filename, caller.f_lineno or 0)
            for other in self._recorders:
                other.tracer.tree = None
            self.connection.update(has_marks=True, longest_loop=None)
        hook = hooks.of_this_thread()
        recorder = (
            next((recorder for recorder in self._recorders if recorder.hook is hook), None) or self._add_recorder()
        )
        if hook.get() is recorder.tracer.callback:
            hook.set(None)  # or unleak would trace itself
        while self._unseen_marks:
            self._unseen_marks.pop()
            self._marked.iterations += 1
        recorder.tracer.muted_frame = 0
        recorder.end_step(self._marked)
        if recorder.tracer.is_open and hook.get() is None:
            recorder.open(caller)

    def _send_counts(self) -> None:
        if self._marked:
            marker = next((recorder for recorder in self._recorders if recorder.root is self._marked), None)
            if marker and marker.hook.thread == threading.get_ident():
                marker.close()
                marker.pacer.ended(self._marked)
            self.connection.saw(self._marked)
            self.connection.send_counts(self._marked.nest)
        for recorder in list(self._recorders):
            recorder.backward_checks.program_ended()
            if recorder.tracer.tree and recorder.hook.thread == threading.get_ident():
                self.connection.update(unseen_nodes=recorder.unseen_nodes())
        for nest in () if self._marked else list(self._tree.nests.values()):
            self.connection.send_counts(nest)

    def _send_running_counts(self) -> None:
        """Send the counts of steps now, since a worker or a server may be killed without a chance to."""
        for loop in {recorder.root for recorder in self._recorders if recorder.root and recorder.root.span.is_call}:
            if self._counted.get(loop.key) != loop.iterations:
                self._counted[loop.key] = loop.iterations
                self.connection.send_counts(loop.nest)

    def _add_recorder(self) -> LeakRecorder:
        self._recorders.append(recorder := LeakRecorder(self, None if self._marked else self._tree))
        return recorder

    def _trace_this_thread(self, top: FrameType | None = None) -> None:
        if self.is_running and not (self._marked or self.connection.status.has_stopped):
            recorder = self._add_recorder()
            recorder.open(top)
            self._threads_to_follow -= 1
            if self.windows.spent > Credit.FINDING_STEPS and self._threads_to_follow < 0:
                self.unfollowed_threads += 1
                recorder.close()

    def _look_until_the_end(self) -> None:
        started, pause = time.monotonic(), _FIRST_PAUSE
        try:
            while self._sleep(pause):
                for ended in [recorder for recorder in self._recorders if not recorder.hook.is_alive]:
                    self._recorders.remove(ended)
                    ended.charge()
                self._look(list(self._recorders))
                pause = self._pause(started)
        except Exception as error:
            self.failed(error)
        finally:
            self._looking.release()

    def _sleep(self, seconds: float) -> bool:
        """Returns whether the agent is still running."""
        if self.is_running:
            self._alarm.acquire(timeout=seconds)
        return self.is_running

    def _note_imports(self) -> None:
        if len(sys.modules) != self._modules:
            self._modules = len(sys.modules)
            self.connection.update(imported_at=time.monotonic(), name=process_name())

    def _pause(self, started: float) -> float:
        """The time until the next look. It is short while data loads, since the loop that follows may be brief."""
        loading = [recorder.closed_at for recorder in list(self._recorders) if recorder.is_loading]
        if loading and not (self._marked or self.is_child):
            return min(max((time.monotonic() - max(loading)) / 2_000, _PAUSE_WHILE_LOADING), _LONGEST_PAUSE)
        return min(max((time.monotonic() - started) / 200, _FIRST_PAUSE), _LONGEST_PAUSE)

    def _look(self, recorders: list[LeakRecorder]) -> None:
        wants_look = wants_collection = False
        if self.stopper and self._prepare_stop(self.stopper, recorders):
            return
        self._note_imports()
        if self.windows.are_meters_due():
            since = [recorder.closed_at for recorder in recorders if not recorder.tracer.is_open]
            since += [recorder.alerted_at for recorder in recorders if recorder.tracer.mode is COUNTING]
            is_counting = bool(self._marked) or all(recorder.tracer.is_open for recorder in recorders)
            wants_look = self.wants_look(max(since, default=None), is_counting)
            wants_collection = self._collecting is not None and self._collecting.is_due()
            self._send_running_counts()
            if self._copied_pages and (copied := self._copied_pages.look(self.connection.snapshots)):
                self.connection.update(copied=copied)
            if wants_look:
                self._threads_to_follow = pacing.FOLLOWED_THREADS
            while self.connection.requests:  # in a thread of its own, which inherits this one's mask
                _thread.start_new_thread(requests.fulfil, (self, self.connection.requests.popleft()))
        if any(recorder.is_displaced for recorder in recorders):
            self.connection.gave_up(OTHER_TRACER)
            return
        for recorder in recorders:
            if wants_look and (self._marked or (recorder.tracer.mode is COUNTING)):
                recorder.pacer.is_alerted, recorder.alerted_at = True, time.monotonic()
            if recorder.tracer.tree and recorder.hook.is_alive and not self._is_in_order(recorder):
                self._look_at(recorder, wants_look, wants_collection)

    def _prepare_stop(self, stopper: Stopper, recorders: list[LeakRecorder]) -> bool:
        """If a stop is wanted, trace every thread to the end of its step. True once the program has been stopped."""
        stopper.look()
        if not stopper.is_wanted:
            return False
        tops = frames.other_tops()
        for recorder in recorders:
            recorder.pacer.last_step = recorder.pacer.last_step or sys.maxsize
            thread, is_closed = recorder.hook.thread, recorder.tracer.tree and not recorder.tracer.is_open
            if is_closed and thread not in stopper.stopped_threads and self.is_running and (top := tops.get(thread)):
                recorder.is_for_collect = False
                recorder.open(top)
        loops = [loop for nest in list(self._tree.nests.values()) for loop in list(nest.loops.values())]
        served = [loop for loop in loops if loop.span.is_call and not loop.has_ended and stopper.is_named(loop)]
        running = [frame for top in tops.values() for frame in frames.stack(top)] if served else []
        if served and not any(_is_in(frame, loop.span) for loop in served for frame in running):
            stopper.stop_between_calls()
        return bool(stopper.stopped_threads)

    def _is_in_order(self, recorder: LeakRecorder) -> bool:
        """Whether the thread's stack can be left alone. While a muted frame is held, its end goes unnoticed."""
        tracer = recorder.tracer
        if not tracer.is_open or self._is_stalled(recorder):
            return False
        # Python drops a trace function that raises, and compilers switch it off for a while.
        if not tracer.muted_frame:
            return bool(recorder.hook.get_id())
        return time.monotonic() - tracer.muted_at < _LONGEST_PAUSE or self._is_rightly_muted(recorder)

    def _is_stalled(self, recorder: LeakRecorder) -> bool:
        """Whether memory has jumped, and no step that is being counted has ended since."""
        is_alerted = recorder.tracer.mode is COUNTING and recorder.pacer.is_alerted
        return is_alerted and time.monotonic() - recorder.alerted_at > _LONGEST_MUTE

    def _look_at(self, recorder: LeakRecorder, wants_look: bool, wants_collection: bool) -> None:
        if wants_look:
            self.meters.refresh(with_free=True)  # first, since reading a file lets the program run
        tracer, has_missed_steps = recorder.tracer, False
        muted, top = tracer.muted_frame, sys._current_frames().get(recorder.hook.thread)
        if top is None:
            return
        if not tracer.is_open:
            is_due = (self._awaits_calls(recorder) or self._runs_program(top)) and (
                wants_look or self._has_moved_on(recorder, top)
            )
            recorder.is_for_collect = not is_due and wants_collection and recorder.root is not None
            if recorder.root and not (is_due or recorder.root.has_ended):
                recorder.root.unseen_gain = self.windows.unseen_gain
        elif not (any(id(frame) == muted for frame in frames.stack(top)) if muted else recorder.hook.get_id()):
            is_due = has_missed_steps = muted == tracer.muted_frame
        else:
            is_due = self._is_stalled(recorder) or (bool(muted) and not self._is_in_order(recorder))
        if (is_due or (recorder.is_for_collect and not tracer.is_open)) and self.is_running:
            recorder.open(top, has_missed_steps)

    def _is_rightly_muted(self, recorder: LeakRecorder) -> bool:
        """Whether the muted call is still running, and has not turned out to be a long one into the user's code."""
        tracer, places = recorder.tracer, dict(frames.outline(recorder.hook.thread))
        if (muted := tracer.muted_frame) not in places:
            return False
        if tracer.mode is COUNTING or time.monotonic() - tracer.muted_at < _LONGEST_MUTE:
            return True
        users = [frame for frame, place in places.items() if frameworks.AUTHORS.of_code(*place) is Author.USER]
        return muted in users or set(users).isdisjoint(itertools.takewhile(muted.__ne__, places))

    def _has_moved_on(self, recorder: LeakRecorder, top: FrameType) -> bool:
        """Whether the thread has left the loop that was judged, and so may be in a new one."""
        if not self.windows.can_afford(Credit.FINDING_STEPS):
            return False
        if recorder.root is None or recorder.root.has_ended:
            return True
        span = recorder.root.nest.caller if recorder.root.span.is_call else recorder.root.span
        return span is not None and not any(_is_in(frame, span) for frame in frames.stack(top))

    def _awaits_calls(self, recorder: LeakRecorder) -> bool:
        return recorder.root is not None and recorder.root.span.is_call and not recorder.root.has_ended

    def _runs_program(self, top: FrameType) -> bool:
        return any(self.codes.of(frame).author in (Author.USER, Author.LIBRARY) for frame in frames.stack(top))


def _is_in(frame: FrameType, span: spans.Span) -> bool:
    return frame.f_code.co_filename == span.file and span.covers(frame.f_lineno or 0)
