"""Makes the report for a recorded run of `unleak native`."""

import itertools
import math
from collections.abc import Collection
from dataclasses import replace

from unleak.findings import Advice, Finding, Kind, Report, Severity, Verdict
from unleak.judge.fingerprints import stamped
from unleak.judge.verdict import WORST_FIRST, conclude
from unleak.native.events import NativeRun, ProgramRecording
from unleak.native.judge import advice, coverage, explaining, suspects, trends
from unleak.native.judge.advice import AtExit
from unleak.native.judge.growth import StackGrowth
from unleak.native.judge.held import held_by
from unleak.native.judge.suspects import largest, stacks_of, total_gain
from unleak.native.stacks import is_system
from unleak.series import Answer
from unleak.thresholds import native as thresholds

_MOST_FINDINGS = 6
_MOST_POINTS = 40


def judge(run: NativeRun) -> Report:
    """If a wrapper started several programs, the report is about the one with the worst verdict."""
    return replace(_worst_report(run), ending=run.ending)


def _worst_report(run: NativeRun) -> Report:
    if not run.programs:
        cause = f"could not be traced: {run.wrapper_error}" if run.wrapper_error else "started no program to record"
        return conclude(Report(seconds=0), [f"{run.wrapper} {cause}. {coverage.IN_FRONT}"])
    reports = [(program.label, _ProgramAssessment(program, run.accepted).report()) for program in run.programs]
    (label, report), *others = sorted(reports, key=lambda pair: WORST_FIRST.index(pair[1].verdict))
    if not run.wrapper:
        return report
    also = ", ".join(dict.fromkeys(f"{other} ({theirs.verdict})" for other, theirs in others))
    remark = f"This report is about {label}, which {run.wrapper} started." + (f" It also ran {also}." if also else "")
    return replace(report, limits=(*report.limits, remark))


class _ProgramAssessment:
    def __init__(self, program: ProgramRecording, accepted: Collection[str]) -> None:
        self._program, self._accepted = program, accepted
        self._work, causes, self._other_bound = suspects.find_growth(program.history)
        self._inspections = {inspection.call: inspection for inspection in program.inspections}
        self._causes = list(map(self._doubting_pools, causes))
        self._unrecorded = coverage.unrecorded(program)
        self._search_limits: list[str] = []

    def report(self) -> Report:
        activity, work = self._program.history.activity, self._work
        findings = sorted(filter(None, map(self._finding, self._causes)), key=_rank)
        findings = sorted(explaining.merged(findings), key=_rank)
        report = conclude(
            Report(findings=tuple(findings[:_MOST_FINDINGS]), seconds=activity.milliseconds / 1000),
            [
                self._unrecorded,
                coverage.too_short(activity, work),
                self._undecided_reason(),
                coverage.outside_malloc(activity, work),
            ],
        )
        child = coverage.child_name(self._program.children)
        missing = self._unrecorded or (child and f"Child processes, such as {child}, were not recorded.")
        limits = dict.fromkeys((*_limits(findings), *self._search_limits, missing))
        report = replace(report, limits=tuple(limit for limit in limits if limit and limit != report.reason))
        if report.verdict is Verdict.CLEAN:
            return replace(report, most_bytes_per_second=self._bound())
        if rate := sum(f.bytes_per_second for f in report.findings if f.severity is not Severity.NOTE):
            left = max(0, self._program.free_memory - activity.intervals[work.intervals[-1]].resident_bytes)
            return replace(report, seconds_left=left // rate)
        return report

    def _doubting_pools(self, cause: list[StackGrowth]) -> list[StackGrowth]:
        leak = suspects.leaking_part(cause, self._work)
        inspection = self._inspections.get(largest(leak).blamed.calls[0]) if leak else None
        return [growth.in_doubt() for growth in cause] if inspection and suspects.is_pool(inspection.ages) else cause

    def _bound(self) -> int:
        """The most bytes per second that any one stack can be gaining, apart from brief jumps."""
        work, found = self._work, (growth.trend for growth in itertools.chain.from_iterable(self._causes))
        lasting = (trend.bound for trend in found if trend.answer is Answer.FLAT or work.has_lasted(trend))
        return math.ceil(max(self._other_bound, *lasting, thresholds.LEAST_LEAK / len(work.intervals)) / work.tick)

    def _finding(self, cause: list[StackGrowth]) -> Finding | None:
        if self._work.is_too_short:
            if total_gain(cause) < thresholds.LEAST_UNDECIDED:
                return None
            note = self._describe(Severity.NOTE, advice.for_short_run(largest(cause).blamed), cause)
            return self._with_rates(note, cause)
        if leak := suspects.leaking_part(cause, self._work):
            return self._leak(leak)
        if growths := self._undecided(cause):
            change = self._why_undecided(largest(growths))
        elif growths := self._levelled(cause):
            change = "grew for most of the run, and then levelled off."
        else:
            return None
        return self._describe(Severity.NOTE, advice.for_note(largest(growths).blamed, change), growths)

    def _leak(self, leak: list[StackGrowth]) -> Finding:
        blamed, is_one_buffer, at_exit = largest(leak).blamed, suspects.is_one_buffer(leak), self._at_exit(leak)
        if blamed.is_python_object:
            may_be_meant = blamed.is_python_code or at_exit is not AtExit.NEVER_FREED
        else:
            is_small = total_gain(leak) < thresholds.LEAST_BUFFER_LEAK
            may_be_meant = is_one_buffer and is_small and not blamed.is_hash_table
        words, inspection = advice.for_growth(blamed, is_one_buffer, at_exit), self._inspections.get(blamed.calls[0])
        if inspection:
            inspection = explaining.checked(inspection, at_exit)
            self._search_limits.append(inspection.limit)
            words = advice.for_chain(blamed, inspection.chain, is_one_buffer) if inspection.chain else words
        finding = self._with_rates(
            self._describe(Severity.GROWTH if may_be_meant else Severity.LEAK, words, leak), leak
        )
        return explaining.explained(finding, blamed, inspection) if inspection else finding

    def _at_exit(self, leak: list[StackGrowth]) -> AtExit:
        levels = held_by(self._program.history, stacks_of(leak)).levels
        if levels[-1] < thresholds.FREED_SHARE * total_gain(leak) < max(levels) - levels[-1]:
            return AtExit.FREED
        return AtExit.NEVER_FREED if self._program.has_exited and not self._unrecorded else AtExit.UNKNOWN

    def _undecided(self, cause: list[StackGrowth]) -> list[StackGrowth]:
        """Growth that had not stopped, but was too recent, too uneven or slowing down."""
        growths = [g for g in cause if g.trend.answer is not Answer.FLAT and self._work.has_lasted(g.trend)]
        return growths if total_gain(growths) >= thresholds.LEAST_UNDECIDED else []

    def _levelled(self, cause: list[StackGrowth]) -> list[StackGrowth]:
        """Growth that outlasted any warm-up and then stopped: a cache, or a leak in a phase that has ended."""
        warm_up = trends.late_part(0, len(self._work.intervals))
        growths = [g for g in cause if g.trend.answer is Answer.FLAT and g.trend.length >= warm_up]
        return growths if total_gain(growths) >= thresholds.LEAST_LEVELLED else []

    def _why_undecided(self, growth: StackGrowth) -> str:
        if growth.trend.answer is Answer.UNDECIDED:
            return "was still growing at the end, though unevenly or more and more slowly."
        return (
            f"began to grow only at {self._work.millisecond(growth.trend.start) / 1000:.1f} s, shortly before the end."
        )

    def _undecided_reason(self) -> str:
        not_leaks = (cause for cause in self._causes if not suspects.leaking_part(cause, self._work))
        if not (growths := max(map(self._undecided, not_leaks), key=total_gain, default=[])):
            return ""
        growth = largest(growths)
        call = growth.blamed.calls[0]
        place = "by Python code" if growth.blamed.is_python_code else f"in {advice.place(call) or call.module}"
        return (
            f"Memory allocated {place} {self._why_undecided(growth)} "
            "Let the program run for twice as long, to see whether it levels off."
        )

    def _with_rates(self, finding: Finding, growths: list[StackGrowth]) -> Finding:
        tick = self._work.tick
        return replace(
            finding,
            bytes_per_second=math.ceil(suspects.total_rate(growths) / tick),
            allocations_per_second=float(f"{sum(growth.allocation_rate for growth in growths) / tick:.4g}"),
        )

    def _describe(self, severity: Severity, words: Advice, growths: list[StackGrowth]) -> Finding:
        blamed, held = largest(growths).blamed, held_by(self._program.history, stacks_of(growths))
        stack = () if blamed.is_python_code else tuple(call.frame() for call in blamed.calls)
        values = held.floors if all(growth.allocation_rate for growth in growths) else held.levels
        finding = Finding.of(
            Kind.NATIVE_GROWTH,
            words._replace(explanation=words.explanation + advice.other_places((g.blamed for g in growths), blamed)),
            stack[0].location if stack else None,
            severity=severity,
            stack=stack,
            timeline=self._timeline(values),
        )
        return stamped(finding, suspects.fingerprint_parts(blamed), self._accepted)

    def _timeline(self, values: list[int]) -> tuple[tuple[int, int], ...]:
        """Points for the chart: the lowest of each stretch, which leaves out the noise, up to the fall at exit."""
        indices = [*self._work.intervals, self._work.intervals[-1] + 1]
        indices = indices[: len(trends.before_drop([values[index] for index in indices]))]
        stride = math.ceil(len(indices) / _MOST_POINTS)
        points = (min(indices[a : a + stride], key=values.__getitem__) for a in range(0, len(indices), stride))
        return tuple((index * self._work.interval_ms, max(0, values[index])) for index in points)


def _rank(finding: Finding) -> tuple[int, int]:
    return list(Severity).index(finding.severity), -finding.bytes_per_second


def _limits(findings: list[Finding]) -> list[str]:
    limits = []
    blamed = [finding.stack[0] for finding in findings[:_MOST_FINDINGS] if finding.stack]
    for frame in (frame for frame in blamed if not is_system(frame.module)):
        module = frame.module or "Generated code"
        if not frame.function:
            limits.append(f"{module} has no symbols, so its functions cannot be told apart. Use an unstripped build.")
        elif not frame.location:
            limits.append(f"{module} has no line numbers. Build it with `-g`, or `debug = true` in Cargo's profile.")
    if len(findings) > _MOST_FINDINGS:
        limits.append(f"There are {len(findings)} findings. Only the first {_MOST_FINDINGS} are shown and added up.")
    return limits
