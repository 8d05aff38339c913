"""Which thread `unleak peak` records. The allocator's log can run in one thread at a time, or the process crashes.

Only that thread can stop it. So it pauses the log whenever it waits for another, and hands it over when asked.
"""

import threading
from collections.abc import Callable

from unleak import frameworks
from unleak.agent.peak.recorder import Measurement
from unleak.agent.tracer import FrameTracer, Tracer
from unleak.frameworks import training

_HANDOVER_SECONDS = 5.0  # the other thread may be inside a call that never returns


class Turns:
    """Hold `lock` to call a method, or to change the measurement."""

    def __init__(self, measurement: Measurement) -> None:
        self.measurement = measurement
        self.lock = threading.RLock()
        self.is_on = True
        self.recorded = threading.get_ident()  # the thread whose steps are measured, or 0 once that has ended
        self.holder = 0  # the thread in which the log is running, or 0
        self.is_busy = False  # the recorded thread is inside a call of training
        self.is_changing = False  # the recorded thread is still waiting for the log
        self.stopped = 0  # the thread in which the program was stopped, until it has ended
        self.threads = 0  # that are being traced
        self.count_nodes: Callable[[], int] = int
        self._log: training.AllocationLog | None = None
        self._released = threading.Condition(self.lock)

    @property
    def has_log(self) -> bool:
        return self._log is not None

    @property
    def is_log_withheld(self) -> bool:
        return self.has_log and self.measurement.ledger.log is None

    def run_log(self) -> None:
        """In the recorded thread: start the log once the framework has been imported, or resume it."""
        if self._log is None and training.LOGGED_FRAMEWORK.is_loaded():
            if refusal := frameworks.refusal():
                raise RuntimeError(refusal)
            for function in (Tracer._on_call, FrameTracer.__call__):
                training.LOGGED_FRAMEWORK().hide_from_compiler(function.__code__)
            self.count_nodes = frameworks.clock() or int
            self._log, self.holder = self.measurement.open_log(), threading.get_ident()
        elif self._log and not (self.holder or self.is_log_withheld):
            self._log.resume()
            self.holder = threading.get_ident()

    def pause_log(self) -> None:
        """If it is running in this thread, which must not be inside backward."""
        if self._log and self.holder == threading.get_ident():
            (self._log.pause if self.is_on else self._log.close)()
            self.holder = 0
            self._released.notify_all()

    def take_turn(self, starts_over: bool) -> bool:
        """Become the recorded thread. False if yet another thread has done so meanwhile."""
        thread = self.recorded = threading.get_ident()
        self.is_busy, self.is_changing = False, True
        is_free = self._released.wait_for(lambda: self.holder in (0, thread), _HANDOVER_SECONDS)
        if self.recorded != thread or not self.is_on:
            return False
        self.is_changing = False
        if self._log and not self.holder:
            self._log.resume()
            self.holder = thread
        if starts_over or not is_free or self.is_log_withheld:
            self.measurement.start_over(self._log if is_free else None)
        return True

    def stop(self) -> None:
        """Each other thread closes its tracer at its next event."""
        self.is_on = False
        self.pause_log()

    def on_thread_end(self) -> None:
        self.pause_log()
        if self.stopped == threading.get_ident():
            self.stopped = 0
            self._released.notify_all()

    def await_stopped_thread(self) -> None:
        """At exit. A daemon thread that is still freeing tensors when the interpreter ends would abort the process."""
        self._released.wait_for(lambda: self.stopped in (0, threading.get_ident()), _HANDOVER_SECONDS)

    def in_forked_child(self) -> None:
        self.is_on, self._log, self.stopped, self.lock = False, None, 0, threading.RLock()
        self._released = threading.Condition(self.lock)
