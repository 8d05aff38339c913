"""Judges one process: takes its events in order, says what to ask each snapshot, and makes the report.

One leak goes through here like this. Each `Summary` has the bytes under every reference path, and `growth.py` finds
the paths that keep growing. The snapshot is asked to explain those, and answers with a draft of a finding. It is then
asked to prove the finding by cutting the reference. `report` adds the rates and decides the verdict.
"""

from collections.abc import Collection
from dataclasses import replace

from unleak.findings import Finding, Process, Report, Severity, Verdict
from unleak.judge import merging
from unleak.judge.assessment import Assessment
from unleak.judge.children import ChildGrowth, copying_note
from unleak.judge.coverage import Coverage
from unleak.judge.doubts import about_snapshots, about_unwatched_time, without_snapshots
from unleak.judge.events import Diagnosed, ProcessEvent, ProcessStarted, ProofsMade, SnapshotEnded
from unleak.judge.exhaustion import with_cause
from unleak.judge.killed import with_kill
from unleak.judge.nests import watched
from unleak.judge.selection import compare_snapshots
from unleak.judge.verdict import conclude
from unleak.protocol import Counted, Growth, Status, Summary, Used


class ProcessJudge:
    def __init__(self, started: ProcessStarted) -> None:
        self.pid = started.pid
        self.assessment = Assessment(started.criteria)
        self.coverage = Coverage()
        self.to_explain: list[Growth] = []  # by the snapshot whose summary came last
        self.to_prove: list[Growth] = []  # by that snapshot, once it has explained them
        self.to_announce: list[Finding] = []  # the leaks that the latest snapshot has made certain
        self._host = started.host

    def take(self, event: ProcessEvent) -> None:
        assessment = self.assessment
        match event:
            case Status() if event.has_marks > self.coverage.status.has_marks:
                assessment.forget()
            case Counted():
                assessment.counted(event)
            case Summary():
                self.to_explain = assessment.add(event)
            case Diagnosed():
                self.to_prove = assessment.diagnosed(event)
            case ProofsMade():
                assessment.proved(event.proofs)
            case Used():
                assessment.saw_backward(event)
            case SnapshotEnded():
                self.to_announce = assessment.newly_certain()
        self.coverage.take(event)

    @property
    def has_steps(self) -> bool:
        """Whether some loop has had enough snapshots to compare."""
        return bool(self.assessment.judged_nests())

    def report(self, has_finished: bool, children: Collection[ChildGrowth] = (), was_killed: bool = False) -> Report:
        """`has_finished` says that the program has run to its end, and was not killed or is not still running."""
        coverage, status = self.coverage, self.coverage.status
        was_killed = was_killed and not status.has_finished
        self.assessment.note_ending(has_run_out=was_killed or bool(status.out_of_memory))
        if self.has_steps:
            report = compare_snapshots(self.assessment, has_finished, children)
            report, doubt = about_snapshots(report, self.assessment)
        else:
            report, doubt = without_snapshots(coverage, self.assessment)
        if status.out_of_memory:
            report = with_cause(report, status.out_of_memory)
        elif was_killed:
            state = status.longest_loop
            watched_so_far = report.watched or ((watched(state),) if state and state.levels else ())
            report = with_kill(replace(report, watched=watched_so_far), coverage.outside.last)
        error, report = report.out_of_memory, conclude(report, [doubt])
        report, doubt = about_unwatched_time(report, coverage, self.assessment)
        report = conclude(report, [doubt or report.reason])
        if status.collected and status.collected.cycles:  # --collect keeps freeing the memory, so it will not run out
            report = replace(report, steps_left=None, seconds_left=None)
        lacks_proof = any(finding.severity is not Severity.NOTE and not finding.proof for finding in report.findings)
        report = replace(
            report,
            findings=(*report.findings, *([copying_note(status.copied)] if status.copied else [])),
            limits=(*report.limits, *coverage.limits(lacks_proof)),
            collected=status.collected,
            largest_holders=status.largest_holders,
            out_of_memory=error,
            flat_seconds=status.flat_seconds,
        )
        return merging.of_process(report, self._described(report))

    def _described(self, report: Report) -> Process:
        coverage = self.coverage
        is_brief = report.verdict is Verdict.INCONCLUSIVE and not (self.has_steps or coverage.needs_verdict)
        steps = report.loop.steps if report.loop else 0
        name = coverage.status.name or "python"
        return Process(name, self.pid, self._host, report.verdict, steps, coverage.work, is_brief)
