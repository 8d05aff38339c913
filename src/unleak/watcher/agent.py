"""Lives in the watched process: opens windows of tracing, takes snapshots, and keeps the supervisor informed."""

import _thread
import ast
import atexit
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from unleak import findings, frameworks
from unleak.diagnosis.explain import Evidence
from unleak.diagnosis.journal import Journal
from unleak.heap.young import Marker
from unleak.watcher import channel, fork, spans
from unleak.watcher.camera import Camera, describe_failure
from unleak.watcher.channel import Line, Settings, Status
from unleak.watcher.cleaner import Cleaner
from unleak.watcher.codes import Codes
from unleak.watcher.lookout import Lookout
from unleak.watcher.loops import Loop
from unleak.watcher.meters import Meters
from unleak.watcher.threads import Thread, Threads
from unleak.watcher.tracer import ThreadTracer

_OTHER_TRACER = "A debugger or a coverage tool traces the program, so unleak could not follow its steps meanwhile."
_GLANCE_SECONDS = 0.02
_THREAD_CREDIT = 4.0  # seconds of tracing after which new threads start untraced


class Agent:
    def __init__(self, settings: Settings) -> None:
        self.codes = Codes()
        self.journal = Journal()
        self.meters = Meters()
        self.chosen = settings.loop and spans.innermost(*settings.loop)
        self.spent = 0.0  # seconds that all windows have cost
        self._limits: set[str] = set()
        self._line = Line(settings.descriptor)
        self._camera = Camera(self._line, self.meters, self._limits, sibling=True)
        self._threads = Threads()
        self._lookout = Lookout(self.codes, self.meters)
        self._cleaner = Cleaner(self.meters) if settings.collects else None
        self._status = Status()
        self._is_running = True
        self._has_failed = False
        self._pid = os.getpid()
        # Bound once, so that they can be recognised.
        self._thread_hook = self._on_thread_start
        self.fallback: Callable[..., Any] = self._pass_on

    def start(self) -> None:
        atexit.register(self._finish)
        os.register_at_fork(after_in_child=self._stop)
        # A bare thread, which `threading.enumerate()` does not list. It inherits the mask, and so takes no signal.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        _thread.start_new_thread(self._keep_watch, ())
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if sys.gettrace() is not None:
            self._limit(_OTHER_TRACER)
            return
        threading.settrace(self._thread_hook)
        self._trace_this_thread()

    def photograph(self, evidence: Evidence, marker: Marker) -> bool:
        return frameworks.in_use() and self._camera.take(evidence, marker)

    def saw(self, loop: Loop, is_idle: bool) -> None:
        longest = self._status.longest_loop
        rank = (not is_idle, loop.iterations)
        if longest is None or rank > (not self._status.is_idle, longest.steps):
            self._send_status(findings.Loop(loop.state().location, loop.iterations), is_idle)

    @property
    def collections(self) -> int:
        return self._cleaner.collected.runs if self._cleaner else 0

    def between_steps(self) -> None:
        if self._cleaner:
            before = self.collections
            self._cleaner.between_steps()
            if self.collections > before:
                self._send_status(self._status.longest_loop, self._status.is_idle)

    def failed(self, error: BaseException) -> None:
        """Whatever went wrong, the program goes on without us."""
        self._stop()
        self._has_failed = True
        self._limit(f"unleak stopped watching after an error of its own: {describe_failure(error)}")

    def _send_status(self, longest_loop: findings.Loop | None, is_idle: bool) -> None:
        cleaner = self._cleaner
        left = [f"--collect left some cycles alone: {reason}." for reason in cleaner.left] if cleaner else []
        limits = tuple(sorted([*self._limits, *left]))
        collected = cleaner and cleaner.collected
        self._status = Status(frameworks.in_use(), longest_loop, is_idle, limits, collected, self._has_failed)
        try:
            self._line.send(self._status)
        except OSError as error:
            if frameworks.AUTHORS.program_frames(error):
                raise

    def _limit(self, text: str) -> None:
        if text not in self._limits:
            self._limits.add(text)
            self._send_status(self._status.longest_loop, self._status.is_idle)

    def _trace_this_thread(self) -> ThreadTracer:
        tracer = ThreadTracer(self)
        tracer.open(None)
        self._threads.add(tracer)
        return tracer

    def _on_thread_start(self, frame: FrameType, event: str, argument: Any) -> Any:
        sys.settrace(None)
        if not self._is_running:
            return None
        tracer = self._trace_this_thread()
        if self.spent > _THREAD_CREDIT:
            tracer.close()
            return None
        return tracer.callback(frame, event, argument)

    def _pass_on(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Installed in every thread at once. Each goes back to its own tracer, or to none."""
        thread = self._threads.current()
        if thread is None or not thread.tracer.is_open or thread.tracer.muted_frame:
            sys.settrace(None)
            return None
        sys.settrace(thread.tracer.callback)
        return thread.tracer.callback(frame, event, argument)

    def _keep_watch(self) -> None:
        try:
            while self._is_running:
                time.sleep(_GLANCE_SECONDS)
                if self._is_running:
                    self._look(self._threads.all())
        except Exception as error:
            self.failed(error)

    def _hear(self, news: bytes) -> None:
        for index in range(len(news)):
            word = news[index : index + 1]
            if word == channel.STOP:
                self._end_program()
            else:
                self._camera.waiting -= 1
                self._lookout.expects_growth = word == channel.JUDGED_GROWING

    def _take_stock(self, tracers: list[ThreadTracer]) -> bool:
        """Whether the meters or the supervisor call for another window."""
        self._hear(self._line.receive())
        if not self._status.has_framework and frameworks.in_use():
            self._send_status(self._status.longest_loop, self._status.is_idle)
        closed = [tracer.closed_at for tracer in tracers if not tracer.is_open]
        self._lookout.read_meters(is_watching=not closed)
        return bool(closed) and self._lookout.wants_another_look(max(closed), self.spent)

    def _look(self, threads: list[Thread]) -> None:
        lookout = self._lookout
        is_wanted = is_untidy = False
        if lookout.are_meters_due():
            is_wanted = self._take_stock([thread.tracer for thread in threads])
            is_untidy = self._cleaner is not None and self._cleaner.is_due()
        if any(thread.has_other_tracer(self.fallback) for thread in threads):
            self._limit(_OTHER_TRACER)
            return
        tops = sys._current_frames()
        tops.pop(threading.get_ident())  # or this frame would hold itself, and the program's frames with it
        for thread in threads:
            tracer, top = thread.tracer, tops.get(thread.tracer.thread)
            if top is None:
                continue
            if tracer.is_open:
                is_due = lookout.has_lost_track(tracer, top) if tracer.muted_frame else thread.is_untraced()
            else:
                is_due = (is_wanted and lookout.runs_program(top)) or lookout.has_moved_on(tracer, top, self.spent)
                tracer.is_errand = not is_due and is_untidy and tracer.root is not None
            if (is_due or (tracer.is_errand and not tracer.is_open)) and self._is_running:
                self.meters.refresh(with_free=True)
                thread.trace(top, self.fallback)

    def _end_program(self) -> None:
        """As if each looping thread had called `sys.exit`, so that `finally` blocks run and output is flushed."""
        interrupt = fork.python_function("PyThreadState_SetAsyncExc", ctypes.c_int, ctypes.c_ulong, ctypes.py_object)
        looping = {thread.tracer.thread for thread in self._threads.all() if thread.tracer.root}
        self._is_running = False
        for thread in looping | {threading.main_thread().ident}:
            interrupt(thread, SystemExit)

    def _stop(self) -> None:
        self._is_running = False
        if threading.gettrace() is self._thread_hook:
            threading.settrace(None)  # type: ignore[arg-type, unused-ignore]
        for thread in self._threads.all():
            thread.tracer.is_open = False
        if current := self._threads.current():
            current.tracer.close()

    def _finish(self) -> None:
        if os.getpid() == self._pid:
            if sys.gettrace() is not None and any(
                thread.has_other_tracer(self.fallback) for thread in self._threads.all()
            ):
                self._limits.add(_OTHER_TRACER)
            self._stop()
            self._send_status(self._status.longest_loop, self._status.is_idle)


def start_supervised(encoded_settings: str) -> None:
    settings = Settings(*ast.literal_eval(encoded_settings))
    fork.die_with_parent()
    Agent(settings).start()
