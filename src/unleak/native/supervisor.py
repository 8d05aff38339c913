"""Runs a command until it ends or its time is up, and records the programs that did its work."""

import math
import signal
from collections.abc import Mapping

from unleak.native.events import NativeRun, ProgramRecording
from unleak.native.following import Follower
from unleak.native.heaptrack import Heaptrack
from unleak.native.program import Program
from unleak.native.recorded import RecordedProgram
from unleak.session import Ending, Session
from unleak.thresholds import native as thresholds


class NativeSupervisor:
    def __init__(self, heaptrack: Heaptrack, target: Program, seconds: float | None, session: Session) -> None:
        self._programs: list[RecordedProgram] = []
        self._heaptrack = heaptrack
        self._target = target
        self._seconds = seconds
        self._session = session
        self._follower = Follower(self._enter)
        self._is_interrupted = False

    def run(self, accepted: frozenset[str]) -> tuple[NativeRun, Ending]:
        session = self._session
        try:
            self._launch()
            has_ended = session.wait(self._seconds, self._watch)
            for recorded in self._programs:
                recorded.end(self._seconds or math.inf)
            if not has_ended:
                session.programs = lambda: [recorded.process.pid for recorded in self._programs]
                session.stop(f"The program was stopped after {self._seconds:g} s, as --seconds asks.", signal.SIGTERM)
                session.wait(meanwhile=self._watch)
                session.await_cleanup(self._watch)
            session.on_signal = self._interrupt
            programs = self._read(accepted)
        finally:
            for recorded in self._programs:
                recorded.close()
        ending = session.finish()
        wrapper = self._target.name if self._target.is_wrapper else ""
        run = NativeRun(programs, wrapper, self._follower.fault, str(ending), tuple(sorted(accepted)))
        return run, ending

    def _launch(self) -> None:
        target, session = self._target, self._session
        if target.is_wrapper:
            session.on_traced_stop = self._follower.resume
            session.start(target.arguments, target.environment, target.executable, self._follower.seize)
            return
        recorded = RecordedProgram(self._heaptrack, target)
        self._programs.append(recorded)
        session.start(target.arguments, recorded.environment, target.executable)
        recorded.start(session.pid)

    def _enter(self, pid: int, started: Program) -> Mapping[str, str]:
        recorded = RecordedProgram(self._heaptrack, started)
        recorded.start(pid)
        self._programs.append(recorded)
        return recorded.environment

    def _watch(self) -> bool:
        has_news = self._follower.poll()
        for recorded in [recorded for recorded in self._programs if recorded.seconds is None]:
            if recorded.process.is_running:
                recorded.watch()
            else:
                self._ended(recorded)
        return has_news

    def _ended(self, recorded: RecordedProgram) -> None:
        """A script may start thousands of programs, so keep only the longest of those too brief for a verdict."""
        recorded.end(self._seconds or math.inf)
        recorded.recorder.finish()
        brief = [p for p in self._programs if p.seconds is not None and p.seconds < thresholds.FEWEST_SECONDS]
        for dropped in sorted(brief, key=lambda p: p.seconds or 0)[:-1]:
            self._programs.remove(dropped)
            dropped.close()

    def _interrupt(self, number: int) -> None:
        self._is_interrupted |= number in (signal.SIGINT, signal.SIGTERM)

    def _read(self, accepted: frozenset[str]) -> tuple[ProgramRecording, ...]:
        """The recordings of the longest program, and of any other that ran for long enough to be judged."""
        longest = sorted(self._programs, key=lambda recorded: -(recorded.seconds or 0))
        judged = [p for p in longest if p is longest[0] or (p.seconds or 0) >= thresholds.FEWEST_SECONDS]
        recordings, status, was_stopped = [], self._session.status or 0, self._session.is_stopping
        for recorded in judged:
            # Only our own child's exit status is known. For a program behind a wrapper, the wrapper's stands in.
            is_ours = recorded.process.pid == self._session.pid
            has_exited = (status >= 0 if is_ours else status == 0) and not was_stopped
            recordings.append(recorded.read(has_exited, was_stopped, accepted, lambda: not self._is_interrupted))
        return tuple(recordings)
