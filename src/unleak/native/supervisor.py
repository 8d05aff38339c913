"""Runs a command until it ends or its time is up, and reports on the program that did its work."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

import psutil

from unleak.findings import Report, Verdict
from unleak.native import CannotRecord, program
from unleak.native.following import Follower
from unleak.native.heaptrack import Heaptrack
from unleak.native.program import Program
from unleak.native.recorded import IN_FRONT, RecordedProgram
from unleak.supervisor import signals
from unleak.thresholds import native as thresholds

_GRACE_SECONDS = 5.0
_SHORTEST_POLL, _LONGEST_POLL = 0.0005, 0.02
_GRAVEST_FIRST = (Verdict.LEAK, Verdict.GROWTH, Verdict.INCONCLUSIVE, Verdict.CLEAN)


class _DirectChild:
    fault = ""

    def __init__(self, target: Program, environment: Mapping[str, str]) -> None:
        self.status: int | None = None
        try:
            self.pid = os.posix_spawn(
                target.executable, target.arguments, environment, setsigdef=program.IGNORED_BY_PYTHON
            )
        except OSError as error:
            raise CannotRecord(f"cannot run {target.executable}: {error.strerror}") from None

    def poll(self) -> bool:
        found, status = os.waitpid(self.pid, os.WNOHANG) if self.status is None else (0, 0)
        self.status = os.waitstatus_to_exitcode(status) if found else self.status
        return bool(found)


class NativeSupervisor:
    def __init__(self, heaptrack: Heaptrack, target: Program, seconds: float | None) -> None:
        self.status = 0  # the program's: negative for a signal, and 0 if it was we who stopped it
        self._programs: list[RecordedProgram] = []
        self._heaptrack = heaptrack
        self._target = target
        self._seconds = seconds or math.inf
        self._was_stopped = self._is_interrupted = False

    def run(self, command: Sequence[str], relay: signals.Relay, accepted: frozenset[str]) -> Report:
        try:
            self._child = self._launch()
            relay.deliver = self._signal
            relay.take_ignored()
            self._wait(self._seconds)
            for recorded in self._programs:
                recorded.end(self._seconds)
            if self._child.status is None:
                self._stop()
            relay.notice = self._interrupt
            status = self._child.status or 0
            report = self._report(status, accepted)
        finally:
            for recorded in self._programs:
                recorded.close()
        self.status = 0 if self._was_stopped else status
        stopped = f"The program was stopped after {self._seconds:g} s, as --seconds asks."
        ending = stopped if self._was_stopped else signals.describe_ending(status)
        return replace(report, command=tuple(command), ending=ending)

    def _launch(self) -> _DirectChild | Follower:
        if self._target.is_wrapper:
            return Follower(self._target, self._enter)
        recorded = RecordedProgram(self._heaptrack, self._target)
        self._programs.append(recorded)
        child = _DirectChild(self._target, recorded.environment)
        recorded.start(child.pid)
        return child

    def _enter(self, pid: int, started: Program) -> Mapping[str, str]:
        recorded = RecordedProgram(self._heaptrack, started)
        recorded.start(pid)
        self._programs.append(recorded)
        return recorded.environment

    def _wait(self, seconds: float) -> None:
        deadline, pause = time.monotonic() + seconds, _SHORTEST_POLL
        while self._child.status is None and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(pause, left))
            pause = _SHORTEST_POLL if self._child.poll() else min(2 * pause, _LONGEST_POLL)
            for recorded in [recorded for recorded in self._programs if recorded.seconds is None]:
                if recorded.process.is_running:
                    recorded.watch()
                else:
                    self._ended(recorded)

    def _ended(self, recorded: RecordedProgram) -> None:
        """A script may start thousands. Of those that are too brief for a verdict, only the longest is kept."""
        recorded.end(self._seconds)
        recorded.recorder.finish()
        brief = [p for p in self._programs if p.seconds is not None and p.seconds < thresholds.FEWEST_SECONDS]
        for dropped in sorted(brief, key=lambda p: p.seconds or 0)[:-1]:
            self._programs.remove(dropped)
            dropped.close()

    def _signal(self, number: int) -> None:
        if self._child.status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._child.pid, number)

    def _stop(self) -> None:
        self._was_stopped = True
        descendants = psutil.Process(self._child.pid).children(recursive=True)
        for number, seconds in ((signal.SIGTERM, _GRACE_SECONDS), (signal.SIGKILL, math.inf)):
            self._signal(number)
            self._wait(seconds)
        for orphan in descendants:
            with contextlib.suppress(psutil.Error):
                orphan.terminate()

    def _interrupt(self, number: int) -> None:
        self._is_interrupted |= number in (signal.SIGINT, signal.SIGTERM)

    def _report(self, status: int, accepted: frozenset[str]) -> Report:
        name = self._target.name
        if not self._programs:
            cause = f"could not be followed: {self._child.fault}" if self._child.fault else "started nothing to record"
            return Report(Verdict.INCONCLUSIVE, reason=f"{name} {cause}. {IN_FRONT}", seconds=0)
        longest = sorted(self._programs, key=lambda recorded: -(recorded.seconds or 0))
        judged = [p for p in longest if p is longest[0] or (p.seconds or 0) >= thresholds.FEWEST_SECONDS]
        reports = []
        for recorded in judged:
            # Of a program that is not our child we learn no status, so the wrapper's stands in.
            is_ours = recorded.process.pid == self._child.pid
            has_exited = (status >= 0 if is_ours else status == 0) and not self._was_stopped
            report = recorded.report(has_exited, self._was_stopped, accepted, lambda: not self._is_interrupted)
            reports.append((recorded.program.label, report))
        (label, report), *others = sorted(reports, key=lambda pair: _GRAVEST_FIRST.index(pair[1].verdict))
        if not self._target.is_wrapper:
            return report
        also = ", ".join(dict.fromkeys(f"{other} ({theirs.verdict})" for other, theirs in others))
        remark = f"This is about {label}, which {name} started." + (f" It also ran {also}." if others else "")
        return replace(report, limits=(*report.limits, remark))
