"""The other end of the agent's line: judges snapshots as they come, and writes the report."""

import contextlib
import os
import pickle
import select
import signal
import socket
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import psutil

from unleak import frameworks
from unleak.diagnosis.assessment import Assessment
from unleak.findings import Finding, Report, Verdict
from unleak.watcher import channel
from unleak.watcher.camera import describe_failure
from unleak.watcher.channel import SnapshotTaken, Status, Stream

_STALL_SECONDS = 0.6
_DEADLINE_SECONDS = 120.0
_ENOUGH_STEPS = 12
_ALL_CHILDREN = 0x40000000  # __WALL: a copy sends no signal when it ends


class _LostSnapshot(Exception):
    """The copy hung or died. That happens now and then, when another thread held a lock at the fork."""


class _FailedSnapshot(Exception):
    """The copy met an error, and described it."""


class Analyst:
    def __init__(self, on_leak: Callable[[Finding], None]) -> None:
        self._ours, self.agent_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._on_leak = on_leak
        self._assessment = Assessment()
        self._status = Status()
        self._failures: deque[str] = deque(maxlen=3)
        self._judged = self._lost = 0
        self._is_hurried = False
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def tell(self, word: bytes) -> None:
        with contextlib.suppress(OSError):
            self._ours.send(word, socket.MSG_DONTWAIT)

    def hurry(self) -> None:
        """Drop the snapshots that are still waiting."""
        self._is_hurried = True

    def finish(self) -> Report:
        """Call it once the agent will send no more."""
        self.agent_end.setblocking(True)
        self.agent_end.send(pickle.dumps(None))
        self._thread.join()
        self._ours.close()
        self.agent_end.close()
        if self._lost > self._judged / 4:
            self._failures.append(f"{self._lost} of {self._lost + self._judged} copies of the process hung or died.")
        limits = (*self._status.limits, *dict.fromkeys(f"A snapshot failed: {text}" for text in self._failures))
        report = self._assessment.report() or self._without_snapshots()
        if report.verdict is Verdict.CLEAN and self._assessment.unexplained():
            reason = "Memory grows, but the snapshot that should have explained it failed. Run it again."
            report = replace(report, verdict=Verdict.INCONCLUSIVE, reason=reason)
        elif report.verdict is Verdict.CLEAN and self._status.has_failed:
            reason = "Nothing had grown when unleak stopped watching, but the rest of the run was not seen."
            report = replace(report, verdict=Verdict.INCONCLUSIVE, reason=reason)
        if (collected := self._status.collected) and collected.cycles:
            report = replace(report, steps_left=None)
        return replace(report, limits=(*report.limits, *limits), collected=collected)

    def _without_snapshots(self) -> Report:
        status, loop = self._status, self._status.longest_loop
        if not status.has_framework:
            reason = f"The program never imported a framework that unleak reads ({', '.join(frameworks.SUPPORTED)})."
        elif self._failures or (status.limits and not status.is_idle):
            reason = "The program's steps could not be analysed, for the reason below."
        elif loop is None:
            reason = "No loop was found, so there are no steps to compare. If there is one, name it: --loop FILE:LINE."
        elif loop.steps < _ENOUGH_STEPS:
            reason = f"Too few steps: the longest loop ran {loop.steps}. Let it run for {_ENOUGH_STEPS} or more."
        elif status.is_idle:
            return Report(Verdict.CLEAN, loop=loop)
        else:
            reason = "Too few snapshots could be taken of the loop. Let it run for longer."
        return Report(Verdict.INCONCLUSIVE, reason=reason, loop=loop)

    def _serve(self) -> None:
        """Keeps the line clear, since the agent never waits for it, while one worker judges in order."""
        with ThreadPoolExecutor(1) as judge:
            while True:
                data, descriptors, _, _ = socket.recv_fds(self._ours, channel.LARGEST_DATAGRAM, 1)
                match pickle.loads(data):
                    case Status() as status:
                        self._status = status
                    case SnapshotTaken() as taken:
                        judge.submit(self._handle, taken, Stream(socket.socket(fileno=descriptors[0])))
                    case None:
                        return

    def _handle(self, taken: SnapshotTaken, stream: Stream) -> None:
        try:
            if not self._is_hurried:
                self._judge(taken, stream)
                self._judged += 1
            self.tell(channel.JUDGED_GROWING if self._assessment.has_growth else channel.JUDGED_FLAT)
            for finding in self._assessment.newly_certain():
                self._on_leak(finding)
        except Exception as error:  # the next snapshot may do better
            if type(error) is _LostSnapshot:
                self._lost += 1
            else:
                self._failures.append(str(error) if type(error) is _FailedSnapshot else describe_failure(error))
            self.tell(channel.JUDGED_FLAT)
        finally:
            stream.connection.close()
            if taken.pid is not None:
                with contextlib.suppress(OSError):
                    os.kill(taken.pid, signal.SIGKILL)
                    os.waitpid(taken.pid, _ALL_CHILDREN)

    def _judge(self, taken: SnapshotTaken, stream: Stream) -> None:
        with contextlib.suppress(OSError):  # if it has died, the next read says so
            stream.send(None)
        summary = self._receive(taken, stream)
        growths = self._assessment.add(summary)
        stream.send((growths, self._assessment.wants_notes(summary.moment)))
        drafts, notes = self._receive(taken, stream)
        self._assessment.noted(summary.moment, notes)
        for growth, draft in zip(growths, drafts, strict=True):
            if isinstance(draft, str):
                self._failures.append(draft)
            elif draft is not None:
                self._assessment.explained(summary.moment, growth, draft)

    def _receive(self, taken: SnapshotTaken, stream: Stream) -> Any:
        """A copy can wait for ever on a lock that another thread held, and then uses no processor time."""
        used, waited = -1.0, 0.0
        while not select.select([stream.connection], [], [], _STALL_SECONDS / 2)[0]:
            waited += _STALL_SECONDS / 2
            if taken.pid is not None:
                copy = psutil.Process(taken.pid)
                before, used = used, sum(copy.cpu_times()[:2])
                is_stuck = used == before and copy.status() in (psutil.STATUS_SLEEPING, psutil.STATUS_ZOMBIE)
                if is_stuck or waited > _DEADLINE_SECONDS or self._is_hurried:
                    raise _LostSnapshot
        try:
            message = stream.receive()
        except (EOFError, OSError):
            raise _LostSnapshot from None
        if isinstance(message, str):
            raise _FailedSnapshot(message)
        return message
