"""Records one program under heaptrack, and turns what was gathered into a `ProgramRecording`."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from typing import IO

from unleak.agent import variables
from unleak.native import recording
from unleak.native.copier import Copier
from unleak.native.events import ProgramRecording
from unleak.native.heaptrack import Heaptrack, Recorder
from unleak.native.history import CondensedRecording
from unleak.native.judge.suspects import suspected_leaks
from unleak.native.process import RunningProcess
from unleak.native.program import Program
from unleak.native.progress import reading_bar
from unleak.native.recording import RawEvents
from unleak.native.scan import MemoryScan
from unleak.process.meters import free_memory


class RecordedProgram:
    """Launch the program with `environment`, and then call `start` with its process id."""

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
        """Mark the end of the run. What the program does after this is not judged."""
        if self.seconds is None:
            self.seconds = min(time.monotonic() - self._started, most_seconds)

    def close(self) -> None:
        self.recorder.finish()
        self._resources.close()

    def read(
        self, has_exited: bool, was_stopped: bool, accepted: Collection[str], goes_on: Callable[[], bool]
    ) -> ProgramRecording:
        """Read what heaptrack wrote, and inspect the leaks that the judge suspects. `goes_on` is False after Ctrl-C."""
        self.recorder.finish()
        seconds = self.seconds or 0.0
        # What a program frees as it exits is worth reading, unless it was told to stop and may have idled.
        with _progress(self._file, goes_on) as keep_going:
            raw = recording.read(self._file, seconds + (0 if was_stopped else 0.1), keep_going)
        was_interrupted = not goes_on()
        condensed = CondensedRecording(raw, self.process.modules)
        with _progress(self._events, goes_on) as keep_going:
            scan = MemoryScan(condensed, self.copier, RawEvents(self._events, keep_going), self._python_calls)
            inspections = scan.inspect(suspected_leaks(condensed.history, accepted))
        return ProgramRecording(
            self.program.name,
            self.program.label,
            seconds,
            condensed.history,
            has_exited=has_exited,
            free_memory=free_memory(),
            successor=self.process.successor,
            children=self.process.children,
            write_error=self.recorder.write_error,
            interpreter_status=self.recorder.interpreter_status,
            was_interrupted=was_interrupted,
            inspections=inspections,
        )


@contextlib.contextmanager
def _progress(file: IO[bytes], goes_on: Callable[[], bool]) -> Iterator[Callable[[], bool]]:
    """Gives `goes_on`, which now also shows how far the file has been read."""
    file.seek(0)
    with reading_bar(os.fstat(file.fileno()).st_size) as show:

        def keep_going() -> bool:
            show(file.tell())
            return goes_on()

        yield keep_going
