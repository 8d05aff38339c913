"""Lives in the watched process: finds its loops, and opens windows of tracing on them."""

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
from typing import Any, ClassVar

from unleak import frameworks
from unleak.diagnosis.explain import Evidence
from unleak.heap.young import Marker
from unleak.watcher import fork, spans
from unleak.watcher.channel import Settings
from unleak.watcher.cleaner import Cleaner
from unleak.watcher.host import Host
from unleak.watcher.loops import LoopTree
from unleak.watcher.threads import Thread, Threads
from unleak.watcher.tracer import ThreadTracer

_OTHER_TRACER = "A debugger or a coverage tool traces the program, so unleak could not follow its steps meanwhile."
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25  # between two looks, each of which takes the GIL from the program
_THREAD_CREDIT = 4.0  # seconds of tracing after which new threads start untraced


class Agent(Host):
    is_at_work: ClassVar[bool] = False

    def __init__(self, settings: Settings, sibling: bool) -> None:
        super().__init__(settings.descriptor, sibling)
        self._chosen = settings.loop and spans.innermost(*settings.loop)
        self._threads = Threads()
        self._cleaner = Cleaner(self.meters) if settings.collects else None
        self._alarm, self._looking = _thread.allocate_lock(), _thread.allocate_lock()
        # Bound once, so that they can be recognised.
        self._thread_hook = self._on_thread_start
        self.fallback: Callable[..., Any] = self._pass_on

    def start(self) -> None:
        Agent.is_at_work = True
        self._alarm.acquire()
        self._looking.acquire()
        # A bare thread, which `threading.enumerate()` does not list. It inherits the mask, and so takes no signal.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        _thread.start_new_thread(self._keep_watch, ())
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if sys.gettrace() is not None:
            self.uplink.limit(_OTHER_TRACER)
            return
        threading.settrace(self._thread_hook)
        self._trace_this_thread()

    def finish(self, error: BaseException | None) -> None:
        if os.getpid() != self.pid:
            return
        self.is_running = False
        self._alarm.release()
        self._looking.acquire(timeout=1)  # or the other thread could open a window after this one has closed it
        if sys.gettrace() is not None and any(thread.has_other_tracer(self.fallback) for thread in self._threads.all()):
            self.uplink.limit(_OTHER_TRACER)
        self.stop()
        collected, flat_seconds = self._cleaner and self._cleaner.collected, int(self.lookout.flat_seconds)
        self.uplink.update(has_framework=frameworks.in_use(), collected=collected, flat_seconds=flat_seconds)
        if error is not None:
            self.uplink.ended_by(error)

    def stop(self) -> None:
        self.is_running = Agent.is_at_work = False
        if threading.gettrace() is self._thread_hook:
            threading.settrace(None)  # type: ignore[arg-type, unused-ignore]
        for thread in self._threads.all():
            thread.tracer.is_open = False
        if current := self._threads.current():
            current.tracer.close()

    def photograph(self, evidence: Evidence, marker: Marker) -> bool:
        return frameworks.in_use() and super().photograph(evidence, marker)

    @property
    def collections(self) -> int:
        return self._cleaner.collected.runs if self._cleaner else 0

    def between_steps(self) -> None:
        if self._cleaner and self._cleaner.between_steps():
            self.uplink.update(collected=self._cleaner.collected)
            for reason in self._cleaner.left:
                self.uplink.limit(f"--collect left some cycles alone: {reason}.")

    def _trace_this_thread(self) -> ThreadTracer:
        tracer = ThreadTracer(self, LoopTree(self.codes, self._chosen))
        tracer.open(None)
        self._threads.add(tracer)
        return tracer

    def _on_thread_start(self, frame: FrameType, event: str, argument: Any) -> Any:
        sys.settrace(None)
        if not self.is_running:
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
        started, pause = time.monotonic(), _FIRST_PAUSE
        try:
            while not self._alarm.acquire(timeout=pause) and self.is_running:
                self._look(self._threads.all())
                pause = min(max((time.monotonic() - started) / 200, _FIRST_PAUSE), _LONGEST_PAUSE)
        except Exception as error:
            self.failed(error)
        finally:
            self._looking.release()

    def _look(self, threads: list[Thread]) -> None:
        lookout = self.lookout
        is_wanted = is_untidy = False
        if lookout.are_meters_due():
            is_wanted = self.wants_window([thread.tracer.closed_at for thread in threads if not thread.tracer.is_open])
            is_untidy = self._cleaner is not None and self._cleaner.is_due()
            if self.uplink.is_told_to_stop:
                self._end_program()
            if not self.uplink.status.has_framework and frameworks.in_use():
                self.uplink.update(has_framework=True)
        if any(thread.has_other_tracer(self.fallback) for thread in threads):
            self.uplink.limit(_OTHER_TRACER)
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
            if (is_due or (tracer.is_errand and not tracer.is_open)) and self.is_running:
                self.meters.refresh(with_free=True)
                thread.trace(top, self.fallback)

    def _end_program(self) -> None:
        """As if each looping thread had called `sys.exit`, so that `finally` blocks run and output is flushed."""
        interrupt = fork.python_function("PyThreadState_SetAsyncExc", ctypes.c_int, ctypes.c_ulong, ctypes.py_object)
        looping = {thread.tracer.thread for thread in self._threads.all() if thread.tracer.root}
        self.is_running = False
        for thread in looping | {threading.main_thread().ident}:
            interrupt(thread, SystemExit)


def start_supervised(encoded_settings: str) -> None:
    fork.die_with_parent()
    agent = Agent(Settings(*ast.literal_eval(encoded_settings)), sibling=True)
    atexit.register(lambda: agent.finish(vars(sys).get("last_value")))
    agent.start()
