"""Runs a program under heaptrack until it ends or its time is up, and then reads the recording."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import IO

import psutil

from unleak.cli import signals
from unleak.cli.progress import reading_bar
from unleak.findings import Report
from unleak.native import CannotRecord, recording
from unleak.native.assessment import Circumstances, assess
from unleak.native.family import Family
from unleak.native.heaptrack import Heaptrack, Recorder
from unleak.native.program import Program
from unleak.native.recording import Recording
from unleak.watcher.meters import Meters

_GRACE_SECONDS = 5.0
_UNFLUSHED_SECONDS = 4.0  # heaptrack's buffer takes this long to fill in an idle program, and a kill loses it
_IN_FRONT = "Put `unleak native --` directly in front of the program that does the work."


class NativeSupervisor:
    def __init__(self, heaptrack: Heaptrack, program: Program, seconds: float | None) -> None:
        self.status = 0  # the program's: negative for a signal, and 0 if it was we who stopped it
        self._heaptrack = heaptrack
        self._program = program
        self._seconds = seconds or math.inf
        self._was_stopped = self._is_hurried = False

    def run(self, command: Sequence[str], relay: signals.Relay, accepted: frozenset[str]) -> Report:
        with tempfile.TemporaryFile(buffering=0) as file:
            recorder = Recorder(self._heaptrack, file)
            try:
                process = self._launch(recorder.output)
                relay.deliver = process.send_signal
                relay.take_ignored()
                family = Family(process.pid, self._program.executable)
                seconds = self._wait(process, family)
            finally:
                recorder.finish()
            relay.notice = self._hurry
            recorded = self._read(file, seconds)
            blind_spot = recorder.fault or self._blind_spot(recorded, seconds, family)
            has_exited = process.returncode >= 0 and not (self._was_stopped or blind_spot)
            report = assess(recorded, Circumstances(family.modules, has_exited, Meters().free, blind_spot, accepted))
        self.status = 0 if self._was_stopped else process.returncode
        unseen = blind_spot or (family.child and f"Child processes, such as {family.child}, were not recorded.")
        limits = (*report.limits, unseen) if unseen and unseen != report.reason else report.limits
        stopped = f"The program was stopped after {self._seconds:g} s, as --seconds asks."
        ending = stopped if self._was_stopped else signals.describe_ending(process.returncode)
        return replace(report, command=tuple(command), limits=limits, ending=ending)

    def _launch(self, output: str) -> "subprocess.Popen[bytes]":
        program = self._program
        environment = dict(program.environment)
        if program.is_python:  # or its small objects would come from arenas, which heaptrack does not see
            environment.setdefault("PYTHONMALLOC", "malloc")
        if program.is_shell:  # bash would hand heaptrack on to its children, which then fight over the recording
            print(f"unleak: {program.name} is a shell, so nothing is recorded. {_IN_FRONT}", file=sys.stderr)
        else:
            environment = self._heaptrack.environment(environment, output)
        try:
            # Descriptors that the shell passed us, as for `<(...)`, are the program's.
            return subprocess.Popen(program.arguments, executable=program.executable, env=environment, close_fds=False)
        except OSError as error:
            raise CannotRecord(f"cannot run {program.executable}: {error.strerror}") from None

    def _wait(self, process: "subprocess.Popen[bytes]", family: Family) -> float:
        """For how long it ran."""
        started = time.monotonic()
        while (elapsed := time.monotonic() - started) < self._seconds:
            pause = min(max(0.1, elapsed / 20), 5, self._seconds - elapsed)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(pause)
                return time.monotonic() - started
            family.look()
        self._stop(process, family)
        return self._seconds

    def _stop(self, process: "subprocess.Popen[bytes]", family: Family) -> None:
        self._was_stopped = True
        descendants = family.descendants()
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        process.kill()
        process.wait()
        for orphan in descendants:
            with contextlib.suppress(psutil.Error):
                orphan.terminate()

    def _hurry(self, number: int) -> None:
        self._is_hurried |= number in (signal.SIGINT, signal.SIGTERM)

    def _read(self, file: IO[bytes], seconds: float) -> Recording:
        file.seek(0)
        with reading_bar(os.fstat(file.fileno()).st_size) as show:

            def keep_going() -> bool:
                show(file.tell())
                return not self._is_hurried

            # What a program frees as it exits is worth reading, unless it was told to stop and may have idled.
            return recording.read(file, seconds + (0 if self._was_stopped else 0.1), keep_going)

    def _blind_spot(self, recorded: Recording, seconds: float, family: Family) -> str:
        name, covered = self._program.name, recorded.milliseconds / 1000
        if self._program.is_shell:
            return f"{name} is a shell, and heaptrack does not follow what a shell starts. {_IN_FRONT}"
        if family.successor:
            return f"{name} handed over to {family.successor}, where heaptrack does not follow. {_IN_FRONT}"
        latest = recorded.intervals[len(recorded.intervals) // 2 :]
        is_idle = sum(interval.allocations for interval in latest) < len(latest)
        if family.child and (is_idle or family.children_worked_more):
            return f"{name} left the work to {family.child}, where heaptrack does not follow. {_IN_FRONT}"
        if self._is_hurried:
            return f"Reading was interrupted after {covered:.1f} s of the recording. Run it again and let it finish."
        if covered < 0.9 * seconds - _UNFLUSHED_SECONDS:
            return (
                f"The recording ends after {covered:.1f} s of {seconds:.1f} s. That happens when a program closes "
                "heaptrack's file descriptor, or is setuid. Run it in the foreground, without special privileges."
            )
        return ""
