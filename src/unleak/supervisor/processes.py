"""Listens to every Python process of a job, and gives their events to the judge and the log."""

import contextlib
import functools
import itertools
import socket
import threading
from collections.abc import Callable

import psutil

from unleak.event_log import JOB, EventLog
from unleak.findings import Finding, Report
from unleak.judge import merging
from unleak.judge.events import Criteria, Event, JobEnded, ProcessEnded, ProcessStarted
from unleak.judge.job import JobJudge
from unleak.process import channel
from unleak.supervisor.common import Common
from unleak.supervisor.listener import Listener

_POLL_SECONDS = 0.5


class Processes:
    def __init__(
        self,
        top: int,
        criteria: Criteria,
        on_leak: Callable[[Finding, Listener], object],
        on_stop: Callable[[], object] = object,
        is_live: bool = False,
        log: EventLog | None = None,
    ) -> None:
        """`top` is the process that the job began with. With `is_live`, `so_far` may be asked at any time."""
        self.has_certain_leak = False
        self._top = top
        self._criteria = criteria
        self._log = log
        self._judge = JobJudge()
        self._numbers = itertools.count(1)
        self._on_leak = on_leak
        self._on_stop = on_stop
        self._is_live = is_live
        self._common = Common(top)
        self._running: dict[int, Listener] = {}  # by pid
        self._unreported: dict[Listener, int] = {}  # with the number that each has in the log
        self._threads: list[threading.Thread] = []
        self._entrance: tuple[socket.socket, threading.Thread] | None = None
        self._is_over = threading.Event()
        self._lock = threading.Lock()

    def add(self, pid: int, descriptor: int | None, sockets: tuple[socket.socket, socket.socket]) -> None:
        def on_leak(finding: Finding) -> None:
            self.has_certain_leak = True
            self._on_leak(finding, listener)

        with self._lock:
            number = next(self._numbers)
            record = functools.partial(self._record, number)
            record(ProcessStarted(pid, socket.gethostname(), self._criteria))
            judge = self._judge.running[number]
            listener = Listener(sockets, judge, record, self._common, on_leak, self._on_stop, self._is_live)
            listener.start(descriptor)
            earlier, self._running[pid] = self._running.get(pid), listener
            self._unreported[listener] = number
        if earlier:
            earlier.is_replaced = True
        if earlier and pid == self._top:
            self._in_thread(lambda: self._end(earlier))
        elif pid != self._top:
            self._in_thread(lambda: self._end_with_process(listener))

    def accept(self, entrance: socket.socket) -> None:
        """From now on, add each process that joins there."""
        self._entrance = entrance, threading.Thread(target=self._accept_until_the_end, args=[entrance], daemon=True)
        self._entrance[1].start()

    def listeners(self) -> dict[int, Listener]:
        """Of the processes that are running, by pid."""
        with self._lock:
            return dict(self._running)

    def cancel(self) -> None:
        for listener in list(self._unreported):
            listener.cancel()

    def so_far(self) -> Report | None:
        with self._lock:
            reports = [*self._judge.reports, *filter(None, (listener.so_far for listener in self._unreported))]
        return merging.merge(reports) if reports else None

    def finish(self, ending: str = "", was_killed: bool = False) -> Report:
        """`ending` says how the job ended, unless it simply finished."""
        if self._entrance:
            self._entrance[0].shutdown(socket.SHUT_RD)  # those that wait to be accepted still are
            self._entrance[1].join()
            self._entrance[0].close()
        self._is_over.set()
        if top := self._running.get(self._top):
            self._end(top, is_main=True)
        for thread in self._threads:
            thread.join()
        children = tuple(self._common.children.finish(self._judge.judged_pids))
        self._record(JOB, JobEnded(ending, children, was_killed))
        return self._judge.report

    def _record(self, process: int, event: Event) -> None:
        if self._log:
            self._log.add(event, process)
        self._judge.take(process, event)

    def _accept_until_the_end(self, entrance: socket.socket) -> None:
        while True:
            try:
                connection, _ = entrance.accept()
            except OSError:
                return
            with connection, contextlib.suppress(OSError):
                self.add(*channel.joined(connection))

    def _in_thread(self, work: Callable[[], None]) -> None:
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        self._threads = [*(other for other in self._threads if other.is_alive()), thread]

    def _end_with_process(self, listener: Listener) -> None:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(listener.pid)
            while not (self._is_over.wait(_POLL_SECONDS) or listener.is_replaced):
                if not process.is_running() or process.status() == psutil.STATUS_ZOMBIE:
                    break
        self._end(listener)

    def _end(self, listener: Listener, is_main: bool = False) -> None:
        listener.end(is_last=is_main)
        with self._lock:
            if self._running.get(listener.pid) is listener:
                del self._running[listener.pid]
            self._record(self._unreported.pop(listener), ProcessEnded(is_main))
