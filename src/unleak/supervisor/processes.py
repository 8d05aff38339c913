"""Hears every Python process of a job, and makes one report of them."""

import contextlib
import socket
import threading
from collections.abc import Callable
from dataclasses import replace

import psutil

from unleak.findings import Finding, Report, Verdict
from unleak.judge.assessment import Assessment
from unleak.process import channel
from unleak.report import merging
from unleak.supervisor.common import Common
from unleak.supervisor.listener import Listener

_POLL_SECONDS = 0.5
_MOST_REPORTS = 200  # of processes that have ended. They are then merged, since workers may be made for ever


class Processes:
    def __init__(
        self,
        top: int,
        assess: Callable[[], Assessment],
        on_leak: Callable[[Finding, Listener], object],
        on_stop: Callable[[], object] = object,
        is_live: bool = False,
    ) -> None:
        """`top` is the process that the job began with. With `is_live`, `so_far` may be asked at any time."""
        self.has_certain_leak = False
        self._top = top
        self._assess = assess
        self._on_leak = on_leak
        self._on_stop = on_stop
        self._is_live = is_live
        self._common = Common(top)
        self._running: dict[int, Listener] = {}  # by pid
        self._unreported: list[Listener] = []
        self._reports: list[Report] = []
        self._seen: set[int] = set()  # the pids that have a verdict of their own
        self._threads: list[threading.Thread] = []
        self._entrance: tuple[socket.socket, threading.Thread] | None = None
        self._is_over = threading.Event()
        self._lock = threading.Lock()

    def add(self, pid: int, descriptor: int | None, sockets: tuple[socket.socket, socket.socket]) -> None:
        def on_leak(finding: Finding) -> None:
            self.has_certain_leak = True
            self._on_leak(finding, listener)

        listener = Listener(sockets, pid, self._assess(), on_leak, self._on_stop, self._common, self._is_live)
        listener.start(descriptor)
        with self._lock:
            earlier, self._running[pid] = self._running.get(pid), listener
            self._unreported.append(listener)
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
            reports = [*self._reports, *filter(None, (listener.so_far for listener in self._unreported))]
        return merging.merge(reports) if reports else None

    def finish(self, ending: str) -> Report | None:
        """None if no Python was heard."""
        if self._entrance:
            self._entrance[0].shutdown(socket.SHUT_RD)  # those that wait to be accepted still are
            self._entrance[1].join()
            self._entrance[0].close()
        self._is_over.set()
        top = self._running.get(self._top)
        if top:
            top.end()
        for thread in self._threads:
            thread.join()
        unseen = self._common.children.finish(self._seen)
        if top and top.has_steps:
            self._reports.insert(0, top.report(ending, unseen))
        else:
            self._reports = [*([top.report(ending)] if top else []), *self._reports, *(c.report() for c in unseen)]
        return replace(merging.merge(self._reports), ending=ending) if self._reports else None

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

    def _end(self, listener: Listener) -> None:
        listener.end(is_last=False)
        report = listener.report("" if listener.has_finished else "ended")
        with self._lock:
            self._unreported.remove(listener)
            if self._running.get(listener.pid) is listener:
                del self._running[listener.pid]
            if report.verdict is not Verdict.INCONCLUSIVE:
                self._seen.add(listener.pid)
            self._reports.append(replace(report, ending=""))
            if len(self._reports) > _MOST_REPORTS:
                self._reports = [merging.merge(self._reports)]
