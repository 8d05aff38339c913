"""Runs the program once under the detector, with some of its files replaced, and gathers all that it did."""

import contextlib
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from unleak.agent.trials import RESULTS, SUBSTITUTES
from unleak.findings import Finding, Report, Severity
from unleak.fix import watching
from unleak.frameworks.probes import Figure
from unleak.peak.measuring import PeakJob
from unleak.supervisor.job import Job, python_options
from unleak.thresholds import fixing as thresholds

TOO_SLOW = "the program hung, or became far slower"
_GRACE_SECONDS = 5.0
_ERROR = re.compile(r"^[\w.]*(?:Error|Exception): .*", re.MULTILINE)

R = TypeVar("R")
Series = dict[int, Figure]  # by the number of the event


class NoOutcome(Exception):
    """The message is the last line that the supervisor wrote."""


@dataclass(frozen=True)
class TrialRun(Generic[R]):
    report: R
    status: int
    was_stopped: bool
    seconds: float
    stdout: str
    last_error: str  # the last exception on stderr, or else its last line
    results: dict[tuple[str, ...], list[Series]]  # by rank, thread and kind: one series for each process

    @property
    def leaks(self: "TrialRun[Report]") -> list[Finding]:
        """Also what piles up in a library that wants to be told when to let go. The program does not collect that."""
        found = (finding for finding in self.report.findings if finding.severity is not Severity.NOTE)
        return [
            finding for finding in found if finding.severity is Severity.LEAK or (finding.library and finding.edits)
        ]


def run(job: Job | PeakJob, edited: Mapping[str, bytes]) -> TrialRun[Any]:
    """`edited` goes by real paths."""
    with tempfile.TemporaryDirectory(prefix="unleak-") as name:
        folder, substitutes = Path(name), {}
        for number, (path, content) in enumerate(edited.items()):
            substitutes[path] = str(folder / f"{number}.source")
            Path(substitutes[path]).write_bytes(content)
        (folder / SUBSTITUTES).write_text(json.dumps(substitutes), encoding="ascii")
        (folder / watching.JOB).write_bytes(pickle.dumps(job))
        (folder / RESULTS).mkdir()
        started = time.monotonic()
        with open(folder / "stdout", "wb") as stdout, open(folder / "stderr", "wb") as stderr:
            command = [sys.executable, *python_options(), "-m", watching.__name__, name]
            _wait(subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, process_group=0))
        printed, errors = ((folder / file).read_text(errors="replace") for file in ("stdout", "stderr"))
        last_error = (_ERROR.findall(errors) or [errors.strip().rpartition("\n")[2]])[-1].removesuffix(".")
        if not (folder / watching.OUTCOME).exists():
            raise NoOutcome(last_error)
        report, status, was_stopped = pickle.loads((folder / watching.OUTCOME).read_bytes())
        seconds = time.monotonic() - started
        return TrialRun(report, status, was_stopped, seconds, printed, last_error, _results(folder / RESULTS))


def time_limit(unedited: TrialRun[Any]) -> float:
    """After which a run with edits is given up."""
    return thresholds.LEAST_TRIAL_SECONDS + thresholds.SLOWEST_FACTOR * unedited.seconds


def _wait(process: "subprocess.Popen[bytes]") -> None:
    """After Ctrl-C too, nothing of the trial is left."""
    try:
        process.wait()
    finally:
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(_GRACE_SECONDS)


def _results(folder: Path) -> dict[tuple[str, ...], list[Series]]:
    found = defaultdict(list)
    for file in folder.iterdir():
        own: dict[tuple[str, ...], Series] = defaultdict(dict)
        for line in file.read_text().split("\n")[:-1]:
            *key, count, figure = json.loads(line)
            own[tuple(key)][count] = figure
        for names, series in own.items():
            found[names].append(series)
    return {names: sorted(several, key=lambda series: str(series.get(1))) for names, several in found.items()}
