"""Watches a loop whose steps the program marks itself. It needs no thread, and counts every step."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FrameType, MethodType
from typing import Any

from unleak import frameworks
from unleak.diagnosis.explain import Evidence
from unleak.heap.roots import Root
from unleak.heap.young import Marker
from unleak.watcher.host import Host
from unleak.watcher.loops import Loop, Nest
from unleak.watcher.spans import Span
from unleak.watcher.tracer import ThreadTracer

_OTHER_TRACER = "A debugger or a coverage tool traces the program, so unleak could not see which lines ran."


class Session(Host):
    def __init__(self, descriptor: int, file: str, line: int, subjects: Sequence[Root]) -> None:
        super().__init__(descriptor, sibling=False)
        self._subjects = subjects
        self._tracer = ThreadTracer(self, None)
        self._loop = Loop(Nest(), None, Span(file, line, line, line, ""), in_model=False)
        self._loop.nest.loops[0, self._loop.span] = self._loop
        self._loop.is_marked = True
        self._is_looking = True  # a window is open, though tracing in it may have become too costly
        self._has_traced = False
        self._displaced: Any = None
        self._last_photographed = 0
        self._tracer.open(None)
        self.uplink.update(has_framework=True)  # marked steps are worth judging without one

    def begin_step(self, top: FrameType | None) -> None:
        """`top` is the frame in which the step runs. Without it the step is a call, which has no need of any
        other tracer: the warm-up has run the same lines."""
        if self.is_running and self._tracer.is_open and threading.get_ident() == self._tracer.thread:
            self._guarded(lambda: self._trace(top))

    def end_step(self) -> None:
        self._untrace()
        if self.is_running:
            self._guarded(self._tick)

    def finish(self, error: BaseException | None) -> None:
        self._untrace()
        if self.is_running and os.getpid() == self.pid:
            self._guarded(self._take_last_look)
            if error is not None:
                self.uplink.ended_by(error)
        self.stop()

    def stop(self) -> None:
        self.is_running = False
        self._subjects = ()
        self._tracer.close()

    def photograph(self, evidence: Evidence, marker: Marker) -> bool:
        self._last_photographed = self._loop.iterations
        moment = evidence.moment if self._has_traced else replace(evidence.moment, runs_backward=True)
        return super().photograph(replace(evidence, moment=moment, subjects=self._subjects), marker)

    def _trace(self, top: FrameType | None) -> None:
        other = sys.gettrace()
        is_outer_session = type(other) is MethodType and type(other.__self__) is ThreadTracer
        if other is not None and top is not None and not is_outer_session:
            self.uplink.limit(_OTHER_TRACER)
            return
        self._displaced, self._has_traced = other, True
        self._tracer.open(top)
        sys.settrace(self._tracer.callback)

    def _untrace(self) -> None:
        displaced, self._displaced = self._displaced, None
        self._tracer.muted_frame = 0
        if sys.gettrace() is self._tracer.callback or (displaced is not None and sys.gettrace() is None):
            sys.settrace(displaced)

    def _tick(self) -> None:
        tracer, loop = self._tracer, self._loop
        if self._is_looking:
            was_tracing, closed_at = tracer.is_open, tracer.closed_at
            tracer.advance(loop)
            self._is_looking = tracer.closed_at == closed_at and (was_tracing or not loop.nest.is_judged)
        else:
            loop.iterations += 1
        if self.lookout.are_meters_due() and self.wants_window([] if self._is_looking else [tracer.closed_at]):
            self.meters.refresh(with_free=True)
            self._is_looking, loop.latest = True, None  # no step was missed, so none is to be estimated
            tracer.open(None)

    def _take_last_look(self) -> None:
        loop = self._loop
        self.uplink.saw(loop, is_idle=False)
        if loop.snapshots >= 3 and loop.iterations - self._last_photographed >= 2:
            loop.latest = self._tracer.progress()
            self._tracer.pacer.photograph(loop, closing=True)

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            if frameworks.AUTHORS.program_frames(error):
                raise
            self.failed(error)
