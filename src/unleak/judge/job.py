"""Judges a whole job, from the events of all its processes. A live run and the replay of its log both go through it."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from unleak.findings import ErrorCause, Report, Verdict
from unleak.judge import merging
from unleak.judge.children import ChildGrowth
from unleak.judge.events import Event, JobEnded, ProcessEnded, ProcessStarted
from unleak.judge.process import ProcessJudge
from unleak.judge.verdict import conclude
from unleak.protocol import NATIVE_COMMAND

_NO_PYTHON = (
    "The command started no Python that unleak could watch. That needs Python 3.11 or later on this machine, and a "
    f"command that keeps the PYTHONPATH that unleak sets. For a compiled program, run `{NATIVE_COMMAND}`."
)
_MOST_REPORTS = 200  # of processes that have ended. They are then merged, since a job may make workers for ever


class JobJudge:
    """Each process's own events may come from its own thread. Starts and ends must come one at a time."""

    def __init__(self) -> None:
        self.running: dict[int, ProcessJudge] = {}  # by the number that the process has in the log
        self.reports: list[Report] = []  # of the processes that have ended
        self.report = conclude(Report(), ["The log ends before the job does."])  # until `JobEnded`
        self.judged_pids: set[int] = set()  # of those that got a verdict other than inconclusive
        self._main: ProcessJudge | None = None
        self._unfinished: tuple[ProcessJudge, Report] | None = None  # the largest, in case a shell reports a kill

    def take(self, process: int, event: Event) -> None:
        match event:
            case ProcessStarted():
                self.running[process] = ProcessJudge(event)
            case ProcessEnded(is_main=True):
                self._main = self.running.pop(process)
            case ProcessEnded():
                self._add(self.running.pop(process))
            case JobEnded():
                self.report = self._merged(event)
            case _:
                self.running[process].take(event)

    def _add(self, ended: ProcessJudge) -> None:
        report = _report_of(ended, ended.coverage.status.has_finished)
        if report.verdict is not Verdict.INCONCLUSIVE:
            self.judged_pids.add(ended.pid)
        sizes = [each.coverage.outside.last.resident for each in (ended, *(self._unfinished or ())[:1])]
        if not ended.coverage.status.has_finished and sizes[0] == max(sizes):
            self._unfinished = ended, report
        reports = [*self.reports, report]
        self.reports = [merging.merge(reports)] if len(reports) > _MOST_REPORTS else reports

    def _merged(self, end: JobEnded) -> Report:
        """A child's growth is given per step of the main process, or per second if that has no steps."""
        main = self._main
        if end.was_killed and self._unfinished and (not main or main.coverage.status.has_finished):
            killed, before = self._unfinished
            self.reports = [killed.report(False, (), True) if each is before else each for each in self.reports]
        if main and main.has_steps:
            reports = [_report_of(main, not end.ending, end.children, end.was_killed), *self.reports]
        else:
            reports = [_report_of(main, not end.ending, (), end.was_killed)] if main else []
            reports += [*self.reports, *(child.report() for child in end.children)]
        return replace(merging.merge(reports) if reports else conclude(Report(), [_NO_PYTHON]), ending=end.ending)


def _report_of(
    process: ProcessJudge, has_finished: bool, children: Collection[ChildGrowth] = (), was_killed: bool = False
) -> Report:
    """The exit status of a worker or of an attached job is unknown, and a worker often ends without a word. So if the
    kernel has just killed some process, it was this one only if its own memory explains that."""
    if not was_killed and process.coverage.outside.last.is_by_kernel:
        killed = process.report(False, children, was_killed=True)
        if killed.out_of_memory and killed.out_of_memory.cause is not ErrorCause.OTHER_PROCESS:
            return killed
    return process.report(has_finished, children, was_killed)


def replay(events: Iterable[tuple[int, Event]]) -> Report:
    judge = JobJudge()
    for process, event in events:
        judge.take(process, event)
    return judge.report
