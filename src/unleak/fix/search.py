"""Diagnoses the program, and then tries the edits of each leak in turn until one passes."""

import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from unleak.edits import Action, Edit
from unleak.findings import Finding, Location, Report, Severity, Verdict, Withheld
from unleak.fix import files, rewriting, trials
from unleak.fix.files import Originals, Sources
from unleak.fix.sameness import REPEATING, Expectation
from unleak.fix.trials import TrialRun, TrialRunner
from unleak.supervisor.job import Job
from unleak.thresholds import fixing as thresholds

_WRAPPING = (Action.WRAP, Action.CONVERT)


class Candidate(NamedTuple):
    action: Action
    edited: Sources


class Attempt(NamedTuple):
    diff: bytes
    failure: str  # empty if it passed


class Treatment(NamedTuple):
    """What was tried for one leak."""

    finding: Finding
    attempts: list[Attempt]
    obstacle: str = ""  # why no edit could be tried

    @property
    def is_cured(self) -> bool:
        return bool(self.attempts) and not self.attempts[-1].failure


@dataclass
class FixOutcome:
    before: Report
    after: Report
    status: int  # of the unedited program
    last_error: str
    originals: Sources = field(default_factory=dict)
    edited: Sources = field(default_factory=dict)
    treatments: list[Treatment] = field(default_factory=list)
    evidence: list[str] = field(default_factory=list)  # what the trial runs were compared on
    doubt: str = ""  # why the edits are unverified
    last_step: int = 0  # at which the trials were stopped
    withheld: Withheld | None = None  # from the unedited program


class FixSearch:
    def __init__(self, job: Job, runner: TrialRunner, tell: Callable[[str], None]) -> None:
        self._job, self._runner, self._tell = job, runner, tell
        self._files = Originals(time.time())
        self._originals = self._files.read

    def run(self) -> FixOutcome:
        self._tell("Looking for leaks")
        current = self._diagnose()
        outcome = FixOutcome(current.report, current.report, current.status, current.last_error, self._originals)
        outcome.last_step = self._job.last_step if current.was_stopped else 0
        outcome.withheld, expectation = current.withheld, None
        while finding := next((leak for leak in current.leaks if not _was_treated(leak, outcome)), None):
            candidates = list(self._candidates(finding, outcome.edited, is_stopped=outcome.last_step > 0))
            outcome.treatments.append(Treatment(finding, [], "" if candidates else self._obstacle(finding)))
            if candidates and expectation is None:
                self._tell(REPEATING)
                expectation = Expectation(current, self._runner.run(self._job, {}))
                outcome.evidence, outcome.doubt = expectation.evidence, expectation.doubt
            for number, candidate in enumerate(candidates, 1):
                assert expectation
                self._tell(f"Trying edit {number} of {len(candidates)} for {_place(finding)}")
                edited, trial, failure = self._try(finding, current, candidate, expectation)
                outcome.treatments[-1].attempts.append(Attempt(files.diff(self._texts(outcome), edited), failure))
                if not failure:
                    current, outcome.after, outcome.edited = trial, trial.report, edited
                    break
        return outcome

    def _try(
        self, finding: Finding, current: TrialRun[Report], candidate: Candidate, expectation: Expectation
    ) -> tuple[Sources, TrialRun[Report], str]:
        """Run a candidate, and return the edited files, their run, and why they failed, if they did.

        If the edit only reveals another variable that keeps the same memory, that line is edited as well.
        """
        limit, ways, edited = trials.time_limit(current), {_way(leak) for leak in current.leaks}, candidate.edited
        for rounds_left in reversed(range(thresholds.MOST_EDITS)):
            loop = files.moved(Location(*self._job.loop), self._originals, edited)
            trial = self._runner.run(replace(self._job, loop=(loop.file, loop.line), seconds=limit), edited)
            if harm := trials.TOO_SLOW if trial.seconds >= limit else expectation.difference(trial):
                return edited, trial, harm
            failure = _remaining(finding, current, trial)
            uncovered = [leak for leak in trial.leaks if leak.kind is finding.kind and _way(leak) not in ways]
            if not (failure and uncovered and rounds_left and candidate.action in _WRAPPING):
                break
            ways.add(_way(leak := uncovered[0]))
            alike = tuple(edit for edit in leak.edits if edit.action in (candidate.action, Action.WRAP))
            if not (more := next(self._candidates(replace(leak, edits=alike), edited), None)):
                break
            self._tell(f"{_place(leak)} keeps the same memory alive. Trying an edit there too")
            edited = more.edited
        return edited, trial, failure

    def _diagnose(self) -> TrialRun[Report]:
        """Run the unedited program. If it is long, also choose the step at which all later runs are stopped."""
        if self._job.last_step:
            return self._runner.run(self._job, {})
        first = self._runner.run(replace(self._job, stop_on_leak=True, leak_patience=thresholds.PATIENCE_SECONDS), {})
        if not (first.was_stopped and first.leaks):
            return first
        steps = max(thresholds.FEWEST_STEPS, *(2 * (leak.proved_step or 0) for leak in first.leaks))
        while True:
            self._tell(f"Checking that {steps:,} steps are enough to show the leak")
            self._job = replace(self._job, last_step=steps)
            if (shorter := self._runner.run(self._job, {})).leaks or not shorter.was_stopped:
                return shorter
            steps *= thresholds.STEPS_FACTOR

    def _texts(self, outcome: FixOutcome) -> Sources:
        return self._originals | outcome.edited

    def _obstacle(self, finding: Finding) -> str:
        if finding.blame is None:
            return "unleak could not find the line that causes this leak"
        if not files.is_users(os.path.realpath(finding.blame.file)):
            return "the line is in an installed library, which unleak never edits"
        if not self._files.is_editable(finding.blame):
            return "the file has changed since unleak started"
        return "unleak has no automatic edit for this leak"

    def _candidates(self, finding: Finding, before: Sources, is_stopped: bool = False) -> Iterator[Candidate]:
        edits = [edit for edit in finding.edits if not (is_stopped and edit.action is Action.CONVERT)]
        found = (Candidate(edit.action, edited) for edit in edits for edited in self._versions(finding, edit, before))
        distinct = {tuple(candidate.edited.items()): candidate for candidate in found if candidate.edited != before}
        return itertools.islice(distinct.values(), thresholds.MOST_EDITS)

    def _versions(self, finding: Finding, edit: Edit, before: Sources) -> Iterator[Sources]:
        def rewritten(place: Location | None, edit: Edit, edited: Sources) -> Iterator[Sources]:
            if place and self._files.is_editable(place):
                path, loop = os.path.realpath(place.file), finding.loop and finding.loop.location
                loop_line = loop.line if loop and os.path.realpath(loop.file) == path else None
                text = (self._originals | edited)[path]
                versions = rewriting.versions(text, edit, place.line, loop_line)
                yield from (edited | {path: version} for version in versions if version != text)

        def with_parts(edited: Sources) -> Iterator[Sources]:
            for file in dict.fromkeys(part.file for part in edit.parts):
                parts = tuple(part for part in edit.parts if part.file == file)
                place = Location(file, parts[0].extent[0])
                if not (edited := next(rewritten(place, replace(edit, parts=parts), edited), {})):
                    return
            yield edited

        for edited in with_parts(before) if edit.parts else rewritten(finding.blame, edit, before):
            for blame in dict.fromkeys(holder.blame for holder in finding.other_holders if edit.action in _WRAPPING):
                place = blame and files.moved(blame, self._originals | before, edited)
                edited = next(rewritten(place, replace(edit, subject="", parts=()), edited), edited)
            yield edited
        if edit.action in (Action.UNDER, Action.AT_STEP_END) and finding.loop:  # the loop may be in another file
            yield from rewritten(finding.loop.location, edit, before)


def _place(finding: Finding) -> str:
    return f"{os.path.basename(finding.blame.file)}:{finding.blame.line}" if finding.blame else "a leak"


def _was_treated(leak: Finding, outcome: FixOutcome) -> bool:
    return any(treatment.finding.fingerprint == leak.fingerprint for treatment in outcome.treatments)


def rate(report: Report) -> int:
    return sum(finding.bytes_per_step for finding in report.findings if finding.severity is not Severity.NOTE)


def _remaining(finding: Finding, before: TrialRun[Report], trial: TrialRun[Report]) -> str:
    """Why the trial does not show that the leak is gone, if it does not."""
    if trial.report.verdict is Verdict.INCONCLUSIVE:
        reasons = " ".join((trial.report.reason, *trial.report.limits))
        return f"the trial run was inconclusive. {reasons.removesuffix('.')}"
    others = Counter(_cause(leak) for leak in before.leaks if leak is not finding)
    if unexpected := Counter(map(_cause, trial.leaks)) - others:
        return "the leak remained" if _cause(finding) in unexpected else "a new leak appeared"
    if rate(trial.report) > rate(before.report) - thresholds.LEAST_SAVING * finding.bytes_per_step:
        return "memory grew almost as fast as before"
    return ""


def _way(leak: Finding) -> tuple[str, ...]:
    return tuple(link.via for link in leak.chain)


def _cause(leak: Finding) -> tuple[str, ...]:
    """Identifies a leak across edits, which may move its line."""
    return leak.kind, *(link.via for link in leak.chain[:1])
