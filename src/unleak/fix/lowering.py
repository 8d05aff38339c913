"""`unleak fix --peak`: measures the peak, and tries the edits that promise to lower it."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from unleak.findings import Finding, Location, Withheld
from unleak.fix import files, rewriting, trials
from unleak.fix.files import Originals, Sources
from unleak.fix.sameness import REPEATING, Expectation
from unleak.fix.trials import TrialRun, TrialRunner
from unleak.peak.measuring import PeakJob
from unleak.peak.results import PeakReport
from unleak.sizes import size
from unleak.thresholds import peak as thresholds


class Rejection(NamedTuple):
    finding: Finding
    reason: str


@dataclass
class Lowered:
    before: PeakReport
    after: PeakReport
    status: int  # of the unedited program
    last_error: str
    originals: Sources
    edited: Sources = field(default_factory=dict)
    accepted: list[Finding] = field(default_factory=list)
    rejected: list[Rejection] = field(default_factory=list)
    evidence: list[str] = field(default_factory=list)
    doubt: str = ""
    last_step: int = 0  # at which the trials were stopped
    withheld: Withheld | None = None  # from the unedited program


class PeakSearch:
    def __init__(self, job: PeakJob, runner: TrialRunner, tell: Callable[[str], None]) -> None:
        self._job, self._runner, self._tell = job, runner, tell
        self._originals = Originals(time.time())

    def run(self) -> Lowered:
        """All the edits are tried together, since one may help only with another. If that fails, one at a time."""
        self._tell("Measuring the peak")
        first = self._runner.run(self._job, {})
        outcome = Lowered(first.report, first.report, first.status, first.last_error, self._originals.read)
        outcome.withheld = first.withheld
        if first.report.failure or not first.report.saving:
            return outcome
        outcome.last_step = self._job.settings.last_step if first.was_stopped else 0
        findings = []
        for finding in first.report.findings:
            if with_changes([finding], self._originals):
                findings.append(finding)
            else:
                outcome.rejected.append(Rejection(finding, "unleak cannot edit this line, or its file has changed"))
        if not findings:
            return outcome
        self._tell(REPEATING)
        expectation = Expectation(first, self._runner.run(self._job, {}))
        outcome.evidence, outcome.doubt = expectation.evidence, expectation.doubt
        if len(findings) > 1 and not self._try(findings, first.report.saving, first, expectation, outcome):
            return outcome
        for finding in findings:
            if failure := self._try([finding], 0 if outcome.accepted else finding.saving, first, expectation, outcome):
                outcome.rejected.append(Rejection(finding, failure))
        return outcome

    def _try(
        self,
        added: list[Finding],
        promised: int,
        first: TrialRun[PeakReport],
        expectation: Expectation,
        outcome: Lowered,
    ) -> str:
        """Run the `added` edits with the accepted ones. Return why they failed, or accept them too."""
        line = added[0].changes[0].location.line
        self._tell(f"Trying {len(added)} edits together" if added[1:] else f"Trying line {line}'s edit")
        if not (edited := with_changes([*outcome.accepted, *added], self._originals)):
            return "this edit conflicts with another one"
        loop = files.moved(Location(*self._job.settings.loop), self._originals.read, edited)
        limit = trials.time_limit(first)
        settings = self._job.settings._replace(loop=(loop.file, loop.line))
        trial = self._runner.run(replace(self._job, settings=settings, seconds=limit), edited)
        if trial.seconds >= limit:
            return trials.TOO_SLOW
        if failure := expectation.difference(trial):
            return failure
        before, after = outcome.after.peak, trial.report.peak
        if not (before and after):
            return "the edited program could not be measured"
        if (saving := before.bytes - after.bytes) <= thresholds.SAVING_TOLERANCE * promised:
            return f"the peak fell by only {size(saving)}" if saving > 0 else "the peak did not fall"
        outcome.accepted += added
        outcome.after, outcome.edited = trial.report, edited
        return ""


def with_changes(findings: Sequence[Finding], originals: Originals) -> Sources:
    """Empty unless every change could be made. They go from the bottom up, so that few lines move."""
    edited: Sources = {}
    changes = dict.fromkeys(change for finding in findings for change in finding.changes)
    for change in sorted(changes, key=lambda change: -change.location.line):
        if not originals.is_editable(change.location):
            return {}
        path = os.path.realpath(change.location.file)
        places = change.location, replace(change.location, line=change.last_line)
        first, last = (files.moved(place, originals.read, edited).line for place in places)
        text = (originals.read | edited)[path]
        if (version := next(rewriting.versions(text, change.edit, first, last), None)) is None:
            return {}
        edited[path] = version
    return edited
