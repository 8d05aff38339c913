"""One program under heaptrack: all that is gathered while it runs, and the report that is made of it."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import IO

from unleak.agent import variables
from unleak.findings import Report
from unleak.native import recording
from unleak.native.assessment import RunFacts, assess
from unleak.native.copier import Copier
from unleak.native.heaptrack import Heaptrack, Recorder
from unleak.native.process import RunningProcess
from unleak.native.program import Program
from unleak.native.progress import reading_bar
from unleak.native.recording import RawEvents, Recording
from unleak.native.scan import MemoryScan
from unleak.process.meters import free_memory
from unleak.thresholds import native as thresholds

IN_FRONT = "Put `unleak native --` directly in front of the program that does the work."
_CLOSED = (
    "That happens when a program closes heaptrack's file descriptor, or is setuid. Run it in the foreground, without "
    "special privileges."
)


class RecordedProgram:
    """Start it with `environment`, and then call `start`."""

    def __init__(self, heaptrack: Heaptrack, program: Program) -> None:
        self.program = program
        self.seconds: float | None = None  # for how long it ran, once it has ended
        with contextlib.ExitStack() as files:
            self._file, self._events = (files.enter_context(tempfile.TemporaryFile(buffering=0)) for _ in range(2))
            self._python_calls = files.enter_context(tempfile.TemporaryFile())
            self.recorder = Recorder(heaptrack, self._file, self._events)
            self._resources = files.pop_all()
        environment = dict(program.environment)
        if program.is_python:
            environment.setdefault("PYTHONMALLOC", "malloc")  # heaptrack does not see small objects in their arenas
            if not program.ignores_python_path:
                calls = f"/proc/{os.getpid()}/fd/{self._python_calls.fileno()}"
                environment = variables.with_agent(environment, {variables.CALLS: calls})
        self.environment = heaptrack.environment(environment, self.recorder.output)

    def start(self, pid: int) -> None:
        self.process = RunningProcess(pid, self.program.executable)
        self.copier = Copier(pid, self.recorder)
        self._resources.callback(self.copier.close)
        self._started = self._looked = time.monotonic()

    def watch(self) -> None:
        if (now := time.monotonic()) >= self._looked + min(max(0.1, (now - self._started) / 20), 5):
            self._looked = now
            self.process.look()
        if not self.process.successor:
            self.copier.copy_if_due()

    def end(self, most_seconds: float) -> None:
        """What it does from now on is not judged."""
        if self.seconds is None:
            self.seconds = min(time.monotonic() - self._started, most_seconds)

    def close(self) -> None:
        self.recorder.finish()
        self._resources.close()

    def report(
        self, has_exited: bool, was_stopped: bool, accepted: frozenset[str], goes_on: Callable[[], bool]
    ) -> Report:
        self.recorder.finish()
        seconds = self.seconds or 0.0
        # What a program frees as it exits is worth reading, unless it was told to stop and may have idled.
        with _progress(self._file, goes_on) as keep_going:
            recorded = recording.read(self._file, seconds + (0 if was_stopped else 0.1), keep_going)
        unrecorded = self.recorder.fault or self._unrecorded(recorded, seconds, not goes_on())
        with _progress(self._events, goes_on) as keep_going:
            events, has_exited = RawEvents(self._events, keep_going), has_exited and not unrecorded
            scan = MemoryScan(self.copier, events, self._python_calls)
            facts = RunFacts(self.process.modules, has_exited, free_memory(), unrecorded, accepted, events, scan)
            report, child = assess(recorded, facts), self.process.child
        missing = unrecorded or (child and f"Child processes, such as {child}, were not recorded.")
        return replace(report, limits=(*report.limits, missing)) if missing and missing != report.reason else report

    def _unrecorded(self, recorded: Recording, seconds: float, is_interrupted: bool) -> str:
        name, covered, process = self.program.name, recorded.milliseconds / 1000, self.process
        if process.successor:
            return f"{name} handed over to {process.successor}, where heaptrack does not follow. {IN_FRONT}"
        latest = recorded.intervals[len(recorded.intervals) // 2 :]
        is_idle = sum(interval.allocations for interval in latest) < thresholds.IDLE_ALLOCATIONS * len(latest)
        if process.child and (is_idle or process.children_worked_more):
            return f"{name} left the work to {process.child}, where heaptrack does not follow. {IN_FRONT}"
        if is_interrupted:
            return f"Reading was interrupted after {covered:.1f} s of the recording. Run it again and let it finish."
        if covered < thresholds.RECORDED_SHARE * seconds - thresholds.UNFLUSHED_SECONDS:
            status = self.recorder.interpreter_status
            cause = f"heaptrack's interpreter failed, with status {status}. Run it again." if status else _CLOSED
            return f"The recording ends after {covered:.1f} s of {seconds:.1f} s. {cause}"
        return ""


@contextlib.contextmanager
def _progress(file: IO[bytes], goes_on: Callable[[], bool]) -> Iterator[Callable[[], bool]]:
    """Gives `goes_on`, which now also shows how far the file has been read."""
    file.seek(0)
    with reading_bar(os.fstat(file.fileno()).st_size) as show:

        def keep_going() -> bool:
            show(file.tell())
            return goes_on()

        yield keep_going
