"""The agent for a loop whose steps the program marks itself. It needs no thread, and counts every step."""

import os
import threading
from collections.abc import Sequence
from dataclasses import replace
from types import FrameType, MethodType
from typing import Any

from unleak.agent.base import Agent
from unleak.agent.leak_recorder import LeakRecorder
from unleak.agent.loops import marked_loop
from unleak.agent.tracer import Tracer
from unleak.heap.roots import Root
from unleak.heap.young import Marker
from unleak.snapshot.explain import Evidence

_OTHER_TRACER = "A debugger or a coverage tool was tracing the program, so unleak cannot name the line that leaks."


class StepAgent(Agent):
    def __init__(self, descriptor: int, file: str, line: int, subjects: Sequence[Root]) -> None:
        super().__init__(descriptor, sibling=False)
        self._subjects = subjects
        self._recorder = LeakRecorder(self, None)
        self._hook = self._recorder.hook
        self._loop = marked_loop(file, line)
        self._has_traced = False
        self._displaced: Any = None
        self._recorder.tracer.open(None)

    def begin_step(self, top: FrameType | None) -> None:
        """`top` is the frame in which the step runs, or None if the step is a call.

        A call is traced even under a coverage tool, which has seen the same lines run in the warm-up.
        """
        if self.is_running and self._recorder.tracer.is_open and threading.get_ident() == self._hook.thread:
            with self.guarded():
                self._trace(top)

    def end_step(self) -> None:
        self._untrace()
        if self.is_running:
            with self.guarded():
                self._count_step()

    def finish(self, error: BaseException | None) -> None:
        self._untrace()
        if self.is_running and os.getpid() == self.pid:
            with self.guarded():
                self._recorder.pacer.ended(self._loop)
                self.connection.saw(self._loop)
                self.connection.send_counts(self._loop.nest)
            if error is not None:
                self.connection.ended_by(error, self.journal)
        self.stop()

    def stop(self) -> None:
        self.is_running = False
        self._subjects = ()
        self._recorder.close()

    def take_snapshot(self, evidence: Evidence, marker: Marker) -> bool:
        moment = evidence.moment if self._has_traced else replace(evidence.moment, runs_backward=True)
        return super().take_snapshot(replace(evidence, moment=moment, subjects=self._subjects), marker)

    def _trace(self, top: FrameType | None) -> None:
        other = self._hook.get()
        is_outer_agent = type(other) is MethodType and type(other.__self__) is Tracer
        if other is not None and top is not None and not is_outer_agent:
            self.connection.limit(_OTHER_TRACER)
            return
        self._displaced, self._has_traced = other, True
        self._recorder.open(top)

    def _untrace(self) -> None:
        displaced, self._displaced = self._displaced, None
        self._recorder.tracer.muted_frame = 0
        if self._hook.get() is self._recorder.tracer.callback or (displaced is not None and self._hook.get() is None):
            self._hook.set(displaced)

    def _count_step(self) -> None:
        recorder = self._recorder
        closed_at = recorder.closed_at if not recorder.tracer.is_open else None
        if self.windows.are_meters_due() and self.wants_look(closed_at, True):
            recorder.pacer.is_alerted = True
        recorder.end_step(self._loop)
