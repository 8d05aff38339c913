"""One run of `unleak attach`, from loading the agent into the job's processes to removing it."""

import base64
import contextlib
import math
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import psutil

from unleak.attach import entry, host, supervision, target, wording
from unleak.attach.target import NotPython, Refusal
from unleak.event_log import EventLog
from unleak.findings import Report, Severity, Verdict
from unleak.protocol import Fulfilled, Request
from unleak.report import words
from unleak.supervisor.children import descendants
from unleak.supervisor.inquiries import JobState
from unleak.thresholds import attach as thresholds

Show = Callable[[str, str], None]

_POLL_SECONDS, _SEARCH_SECONDS = 0.2, 1.0
_ENTRIES_AT_ONCE = 4
_NOT_ENTERED = "the watch ended before unleak could attach"
_LATE = {
    True: "unleak ran out of time before it could list what holds the most memory.",
    False: "--collect was still freeing memory when unleak detached.",
}


class Visit:
    def __init__(self, process: psutil.Process, accepted: frozenset[str], log: EventLog | None) -> None:
        """This forks, so call it before any thread is started."""
        self._process = process
        self._command = target.command(process)
        self._changed = target.changed_since_start(process)
        self._top: target.Target | None = None
        if (found := supervision.of_run(process)) is None:
            self._top = target.inspect(process)
            found = supervision.start(self._top, accepted, log)
        elif log:
            found.close()
            raise Refusal("`unleak run` is watching it and has its events, so give --log to that command instead")
        self._log = log
        self._supervision = found
        self._state = JobState()
        self._entries: dict[psutil.Process, Future[None]] = {}
        self._entering = ThreadPoolExecutor(_ENTRIES_AT_ONCE)
        self._is_over = threading.Event()
        self._hurried_at = math.inf
        self._collections: list[Fulfilled] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._supervision.close()
        self._entering.shutdown(cancel_futures=True)

    def hurry(self) -> None:
        """Handle Ctrl-C. The first ends the watch and reports what is known. The second leaves without a report."""
        if self._hurried_at < math.inf or not self._state.watched:
            raise KeyboardInterrupt
        self._hurried_at = time.monotonic()

    def run(self, seconds: float, collects: bool, show: Show) -> Report:
        started, holders = time.monotonic(), {}
        try:
            if self._top:
                show(f"Attaching to {self._top.pid}.", "")
                if collects:
                    self._supervision.ask(host.COLLECT_FIRST)
                self._enter_top(self._top)
            if collects:  # first, since the job may have no room left for a snapshot
                self._collect(Request.COLLECT, show)
            started = time.monotonic()
            self._watch(started, seconds, show)
            seconds = time.monotonic() - started
            self._is_over.set()
            holders = self._list_holders(show)
            if collects:
                self._collect(Request.KEEP_COLLECTING, show)
            refusals, watched = self._refusals(), self._state.watched
            if self._top:
                show("Detaching.", "")
                self._state = self._supervision.ask(f"{host.FINISH} {self._seconds_left(thresholds.ANSWER_SECONDS)}")
                self._supervision.ask(host.LEAVE)
                if self._log:
                    self._log.replace_with(base64.b64decode(self._state.log))
        except EOFError:  # `unleak run` has ended, with its job
            seconds, refusals, watched = time.monotonic() - started, {}, ()
        least = thresholds.LARGE_CHILD_SHARE * max(map(target.resident, watched), default=0)
        is_whole = all(target.resident(pid) < least for pid in refusals)
        facts = wording.Facts(
            self._command,
            seconds,
            not target.is_running(self._process),
            self._top is None,
            refusals,
            is_whole,
            self._changed,
        )
        return wording.completed(self._state.report, facts, holders, self._collections)

    def _seconds_left(self, seconds: float) -> float:
        """`seconds`, or less after Ctrl-C."""
        return max(min(seconds, self._hurried_at + thresholds.HURRIED_SECONDS - time.monotonic()), 0)

    def _poll(self) -> JobState:
        time.sleep(_POLL_SECONDS)
        self._state = self._supervision.ask()
        return self._state

    def _enter_top(self, top: target.Target) -> None:
        self._enter(top)
        deadline = time.monotonic() + thresholds.ANSWER_SECONDS
        while top.pid not in self._poll().watched or str(top.pid) in self._state.refusals:
            reason = self._state.refusals.get(str(top.pid), host.STARTING)
            if not target.is_running(top.process):
                raise Refusal("it has just exited")
            if reason != host.STARTING or time.monotonic() > deadline:
                raise Refusal(reason)

    def _enter(self, job: target.Target) -> None:
        def has_called() -> bool:
            state = self._supervision.ask()
            return job.pid in state.watched or str(job.pid) in state.refusals

        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):  # it has ended
            entry.enter(job, self._supervision.loaders, has_called, self._is_over)

    def _enter_child(self, child: psutil.Process) -> None:
        assert self._top
        with contextlib.suppress(NotPython):
            if (job := target.inspect(child)).user != self._top.user:
                raise Refusal("it belongs to another user")
            self._enter(job)
            if self._is_over.is_set() and child.pid not in self._state.watched:
                raise Refusal(_NOT_ENTERED)

    def _enter_children(self) -> None:
        for child in descendants(self._process) if self._top else ():
            if child not in self._entries and target.age(child) >= thresholds.LEAST_AGE:
                self._entries[child] = self._entering.submit(self._enter_child, child)

    def _watch(self, started: float, seconds: float, show: Show) -> None:
        """Watch for `seconds`. Only a leak ends that early, since code that is yet to run could make `clean` wrong."""
        deadline, next_search = started + seconds, 0.0
        phase = f"Watching for up to {words.duration(seconds)}. Press Ctrl-C to get the report sooner."
        while time.monotonic() < min(deadline, self._hurried_at) and target.is_running(self._process):
            if time.monotonic() >= next_search:
                self._enter_children()
                next_search = time.monotonic() + _SEARCH_SECONDS
            state = self._poll()
            show(phase, wording.progress(state.report, time.monotonic() - started))
            is_entering = host.STARTING in state.refusals.values() or not all(map(Future.done, self._entries.values()))
            if state.is_settled and state.report and state.report.verdict is Verdict.LEAK and not is_entering:
                deadline = min(deadline, time.monotonic() + thresholds.SETTLING_SECONDS)

    def _list_holders(self, show: Show) -> dict[int, Fulfilled]:
        """List the largest holders in each process that has a finding, or else in the largest process.

        The processes are asked one at a time, because each makes a copy of itself.
        """
        findings = self._state.report.findings if self._state.report else ()
        pids = [wording.pid_of(finding) for finding in findings if finding.severity is not Severity.NOTE]
        pids = pids or sorted(self._state.watched, key=target.resident)[-1:]
        show("Measuring what the job holds now.", "")
        deadline = time.monotonic() + thresholds.ANSWER_SECONDS
        return {
            pid: found for pid in dict.fromkeys(pids) for found in self._request(Request.LIST_HOLDERS, [pid], deadline)
        }

    def _collect(self, request: Request, show: Show) -> None:
        show("Freeing hidden reference cycles.", "")
        self._collections += self._request(request, self._state.watched, math.inf)

    def _request(self, request: Request, pids: Collection[int], deadline: float) -> list[Fulfilled]:
        for pid in pids:
            self._state = self._supervision.ask(f"{request} {pid}")
        waiting = set(pids)
        while waiting and self._seconds_left(deadline - time.monotonic()):
            state = self._poll()
            waiting = {pid for pid in waiting if pid in state.watched and str(pid) not in state.fulfilled}
            waiting = {pid for pid in waiting if target.resident(pid)}
        late = [Fulfilled(limits=(_LATE[request is Request.LIST_HOLDERS],))] * len(waiting)
        return [*filter(None, (self._state.fulfilled.get(str(pid)) for pid in pids)), *late]

    def _refusals(self) -> dict[int, str]:
        """Why unleak is not watching a child, for each such child that is still running."""
        found = {int(pid): reason for pid, reason in self._state.refusals.items()}
        for child, result in self._entries.items():
            if result.done() and (error := result.exception()):
                found[child.pid] = str(error)
            elif not result.done() and child.pid not in self._state.watched:
                found[child.pid] = _NOT_ENTERED
        return {pid: reason for pid, reason in found.items() if target.resident(pid)}
