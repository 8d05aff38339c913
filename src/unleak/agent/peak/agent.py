"""Starts a tracer in each thread for `unleak peak`, and keeps the allocator's log safe across forks and exits."""

import atexit
import os
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from unleak.agent import spans
from unleak.agent.codes import Codes
from unleak.agent.loops import LoopTree
from unleak.agent.peak.allocations import AllocationRecorder, is_reported
from unleak.agent.peak.recorder import UNSETTLED, Measurement
from unleak.agent.peak.turns import Turns
from unleak.heap import interpreter


def begin(folder: str) -> None:
    if not interpreter.UNSUPPORTED:
        PeakAgent(Measurement(folder)).start()


class _ThreadEnd:
    """Calls a function when its thread ends, since it dies with that thread's local data."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def __del__(self) -> None:
        self._callback()


class PeakAgent:
    def __init__(self, measurement: Measurement) -> None:
        self._turns, self._codes = Turns(measurement), Codes(is_reported)
        file, line = measurement.settings.loop
        chosen = spans.innermost(file, line) if file else None
        self._tree = LoopTree(self._codes, chosen) if chosen or not file else None
        self._local = threading.local()
        self._has_exited = False

    def start(self) -> None:
        atexit.register(self._turns.measurement.at_exit)
        atexit.register(self._guarded, self._at_exit)
        os.register_at_fork(
            # A child must not inherit a running log: with a GPU's driver loaded, stopping it there hangs.
            before=lambda: self._guarded(AllocationRecorder.pause_log),
            after_in_parent=lambda: self._guarded(AllocationRecorder.resume_log),
            after_in_child=self._in_child,
        )
        threading.settrace(self._on_new_thread)
        self._trace_this_thread()

    def _trace_this_thread(self) -> AllocationRecorder:
        recorder = self._local.recorder = AllocationRecorder(self._turns, self._codes, self._tree)
        self._turns.threads += 1
        recorder.tracer.open(None)
        recorder.tracer.hook.set(recorder.tracer.callback)
        return recorder

    def _on_new_thread(self, frame: FrameType, event: str, argument: Any) -> Any:
        recorder, pid = self._trace_this_thread(), os.getpid()
        self._local.end = _ThreadEnd(lambda: self._on_thread_end(recorder, pid))
        self._guarded(AllocationRecorder.carry_on)
        if not self._turns.is_on:
            recorder.tracer.close()
        return recorder.tracer.callback(frame, event, argument)

    def _on_thread_end(self, recorder: AllocationRecorder, pid: int) -> None:
        """A forked child also calls this for the threads that it lacks, and the interpreter's exit for daemons."""
        self._turns.threads -= 1
        if not self._has_exited and os.getpid() == pid:
            try:
                recorder.close()
                with self._turns.lock:
                    self._turns.on_thread_end()
            except Exception as error:
                recorder.on_failure(error)

    def _guarded(self, handler: Callable[[AllocationRecorder], None]) -> None:
        if recorder := vars(self._local).get("recorder"):
            try:
                with self._turns.lock:
                    handler(recorder)
            except BaseException as error:
                if not recorder.tracer.absorb(error):
                    raise

    def _in_child(self) -> None:
        self._turns.in_forked_child()
        if threading.gettrace() == self._on_new_thread:
            threading.settrace(None)  # type: ignore[arg-type, unused-ignore]
        if recorder := vars(self._local).get("recorder"):
            recorder.tracer.close()

    def _at_exit(self, recorder: AllocationRecorder) -> None:
        """A daemon thread may still be running the log, which crashes the interpreter's exit if it is left open."""
        turns = self._turns
        recorder.tracer.close()
        if turns.is_on and turns.take_turn(starts_over=False) and turns.measurement.is_measuring:
            turns.measurement.save(UNSETTLED)
        turns.stop()
        turns.await_stopped_thread()
        self._has_exited = True
