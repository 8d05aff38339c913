"""Runs the program once under the detector, with some of its files replaced, and gathers all that it did."""

import json
import re
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from unleak.agent import variables
from unleak.agent.trials import RESULTS, SUBSTITUTES
from unleak.findings import Finding, Report, Severity, Withheld
from unleak.frameworks.probes import Figure
from unleak.peak.measuring import PeakJob, measure
from unleak.session import Reach, Session
from unleak.session.launch import STDERR, STDOUT
from unleak.supervisor.job import Job, Supervisor
from unleak.thresholds import fixing as thresholds

TOO_SLOW = "the program hung, or became far slower"
_ERROR = re.compile(r"^[\w.]*(?:Error|Exception): .*", re.MULTILINE)

R = TypeVar("R")
Series = dict[int, Figure]  # by the number of the event


@dataclass(frozen=True)
class TrialRun(Generic[R]):
    report: R
    status: int
    was_stopped: bool
    seconds: float
    stdout: str
    last_error: str  # the last exception on stderr, or else its last line
    results: dict[tuple[str, ...], list[Series]]  # by rank, thread and kind: one series for each process
    withheld: Withheld | None = None

    @property
    def leaks(self: "TrialRun[Report]") -> list[Finding]:
        """Also what piles up in a library that wants to be told when to let go. The program does not collect that."""
        found = (finding for finding in self.report.findings if finding.severity is not Severity.NOTE)
        return [
            finding for finding in found if finding.severity is Severity.LEAK or (finding.library and finding.edits)
        ]


class TrialRunner:
    """Unless the job is to reach everything, each run is isolated, and so starts from the same files."""

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._has_run = False

    def run(self, job: Job | PeakJob, edited: Mapping[str, bytes]) -> TrialRun[Any]:
        """`edited` goes by real paths."""
        is_repeat, self._has_run = self._has_run, True
        with Session(self._reach, is_hidden=True, is_repeat=is_repeat) as session:
            folder, substitutes = session.folder, {}
            for number, (path, content) in enumerate(edited.items()):
                substitutes[path] = str(folder / f"{number}.source")
                Path(substitutes[path]).write_bytes(content)
            (folder / SUBSTITUTES).write_text(json.dumps(substitutes), encoding="ascii")
            (folder / RESULTS).mkdir()
            session.variables[variables.TRIAL] = str(folder)
            started = time.monotonic()
            report, ending = (
                measure(job, session) if isinstance(job, PeakJob) else Supervisor(job, session).run(_ignore)
            )
            seconds, results = time.monotonic() - started, _results(folder / RESULTS)
            printed, errors = ((folder / file).read_text(errors="replace") for file in (STDOUT, STDERR))
        last_error = (_ERROR.findall(errors) or [errors.strip().rpartition("\n")[2]])[-1].removesuffix(".")
        was_stopped = bool(ending.stop_reason)
        return TrialRun(report, ending.status, was_stopped, seconds, printed, last_error, results, ending.withheld)


def _ignore(finding: Finding) -> None:
    pass


def time_limit(unedited: TrialRun[Any]) -> float:
    """After which a run with edits is given up."""
    return thresholds.LEAST_TRIAL_SECONDS + thresholds.SLOWEST_FACTOR * unedited.seconds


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
