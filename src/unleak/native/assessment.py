"""A recording in, a report out."""

import itertools
import math
import os
from dataclasses import dataclass, replace

from unleak.findings import Advice, Finding, Kind, Report, Severity, Verdict
from unleak.judge.fingerprints import stamped
from unleak.native import advice, phases, sources, trends, turnover
from unleak.native.advice import AtExit
from unleak.native.explaining import NativeLeak, explain
from unleak.native.growth import GrowthFinder, StackGrowth
from unleak.native.history import HeldMemory
from unleak.native.holders import GrowingStacks
from unleak.native.modules import Modules
from unleak.native.recording import RawEvents, Recording
from unleak.native.scan import MemoryScan
from unleak.native.stacks import NativeCall, is_system
from unleak.native.trends import StackTrend
from unleak.series import Answer
from unleak.thresholds import native as thresholds

_MOST_FINDINGS = 6
_MOST_EXPLAINED = 30  # since those with one cause then become one
_MOST_FRAMES = 8
_MOST_POINTS = 40


@dataclass(frozen=True)
class RunFacts:
    modules: Modules
    has_exited: bool  # by itself, so that it had the chance to free everything
    free_memory: int  # once it had gone
    unrecorded: str = ""  # why finding nothing would prove nothing
    accepted: frozenset[str] = frozenset()  # fingerprints
    events: RawEvents | None = None
    scan: MemoryScan | None = None


def assess(recording: Recording, facts: RunFacts) -> Report:
    return _RecordingAssessment(recording, facts).report()


class _RecordingAssessment:
    def __init__(self, recording: Recording, facts: RunFacts) -> None:
        self._recording = recording
        self._facts = facts
        self._working = phases.working_intervals(recording)
        self._tick = recording.interval_ms / 1000
        self._finder = GrowthFinder(recording, self._working, facts.modules)
        self._undecided_groups: list[list[StackGrowth]] = []

    def report(self) -> Report:
        report = Report(Verdict.INCONCLUSIVE, seconds=self._recording.milliseconds / 1000)
        if not self._working:
            return replace(report, reason=self._facts.unrecorded or self._too_short())
        groups = self._finder.gainers() if self._too_short() else list(map(self._unless_pool, self._finder.by_cause()))
        drafts = zip(map(self._short_run if self._too_short() else self._finding, groups), groups, strict=True)
        found = [(_with_fingerprint(draft, self._facts.accepted), group) for draft, group in drafts if draft]
        findings, scan_limits = self._with_holders(sorted(found, key=lambda pair: _rank(pair[0])))
        findings.sort(key=_rank)
        findings, limits = findings[:_MOST_FINDINGS], (*_limits(findings), *scan_limits)
        report = replace(report, findings=tuple(findings), limits=limits)
        if rate := sum(finding.bytes_per_second for finding in findings if finding.severity is not Severity.NOTE):
            left = max(0, self._facts.free_memory - self._recording.intervals[self._working[-1]].resident)
            return replace(report, verdict=Verdict(findings[0].severity), seconds_left=left // rate)
        reason = self._facts.unrecorded or self._too_short() or self._undecided_reason() or self._outside_malloc()
        if reason:
            return replace(report, reason=reason)
        return replace(report, verdict=Verdict.CLEAN, most_bytes_per_second=self._bound(groups))

    def _unless_pool(self, group: list[StackGrowth]) -> list[StackGrowth]:
        items = [growth for growth in self._steady(group) if growth.allocation_rate]
        if not (self._facts.events and any(growth.gives_back or growth.trend.has_slowed for growth in items)):
            return group
        stacks = self._finder.history.represented({stack for growth in items for stack in growth.stacks})
        trend = _largest(items).trend
        start, end = (self._working[index] * self._recording.interval_ms for index in (trend.start, trend.end))
        if not turnover.replaces_old_blocks(self._facts.events.lines(), stacks, start, end):
            return group
        return [growth.in_doubt() for growth in group]

    def _with_holders(self, found: list[tuple[Finding, list[StackGrowth]]]) -> tuple[list[Finding], list[str]]:
        findings = [finding for finding, _ in found]
        leaks = {
            index: self._native_leak(finding, self._steady(group))
            for index, (finding, group) in enumerate(found[:_MOST_EXPLAINED])
            if finding.severity is not Severity.NOTE and finding.stack
        }
        if not (self._facts.scan and leaks):
            return findings, []
        last_millisecond = self._working[-1] * self._recording.interval_ms
        explained, limits = explain(list(leaks.values()), self._facts.scan, last_millisecond, self._finder.stacks)
        by_index = dict(zip(leaks, explained, strict=True))
        return list(filter(None, (by_index.get(index, finding) for index, finding in enumerate(findings)))), limits

    def _native_leak(self, finding: Finding, group: list[StackGrowth]) -> NativeLeak:
        """Items show the whole chain, of which their container is a part."""
        items = [growth for growth in group if growth.allocation_rate] or group
        line = [growth for growth in items if growth.blamed.calls[0] == _largest(items).blamed.calls[0]]
        stacks = self._finder.history.represented({stack for growth in line for stack in growth.stacks})
        growing = GrowingStacks(stacks, sum(growth.allocations for growth in line))
        blamed, at_exit = _largest(group).blamed, self._at_exit(self._held(group), _gain(group))
        return NativeLeak(finding, blamed, growing, at_exit, _other_sites(group, blamed.calls[0]))

    def _bound(self, groups: list[list[StackGrowth]]) -> int:
        """For any one stack. It covers the growth that was too small for a finding, but not a brief jump."""
        growths = itertools.chain.from_iterable(groups)
        lasting = (g.trend.bound for g in growths if g.trend.answer is Answer.FLAT or self._has_lasted(g.trend))
        return math.ceil(max(self._finder.bound, *lasting, thresholds.LEAST_LEAK / len(self._working)) / self._tick)

    def _has_lasted(self, trend: StackTrend) -> bool:
        least = min(thresholds.UNCERTAIN_SHARE * len(self._working), thresholds.CERTAIN_SECONDS / self._tick)
        return trend.length >= least

    def _too_short(self) -> str:
        if len(self._working) * self._tick >= thresholds.FEWEST_SECONDS:
            return ""
        return (
            f"Only {len(self._working) * self._tick:.2f} s of the {self._recording.milliseconds / 1000:.2f} s that "
            "were recorded lay between start-up and exit, which is too little to tell. "
            "Let the program work for a few seconds or more."
        )

    def _finding(self, group: list[StackGrowth]) -> Finding | None:
        return self._leak(self._steady(group)) or self._undecided(group) or self._levelled(group)

    def _steady(self, group: list[StackGrowth]) -> list[StackGrowth]:
        certain = min(thresholds.CERTAIN_SHARE * len(self._working), thresholds.CERTAIN_SECONDS / self._tick)
        certain = max(certain, thresholds.LEAST_CERTAIN_SECONDS / self._tick)
        return [g for g in group if g.trend.answer is Answer.GROWS and g.trend.length >= certain]

    def _leak(self, group: list[StackGrowth]) -> Finding | None:
        gain = _gain(group)
        if (
            gain < thresholds.LEAST_LEAK
            and sum(growth.allocations for growth in group) < thresholds.LEAST_LEAKED_BLOCKS
        ):
            return None
        held, blamed = self._held(group), _largest(group).blamed
        is_one_buffer, at_exit = not any(growth.allocation_rate for growth in group), self._at_exit(held, gain)
        if (is_one_buffer or blamed.is_python_object) and gain < thresholds.LEAST_DATA:
            return None
        if blamed.is_python_object:
            may_be_meant = blamed.is_python_code or at_exit is not AtExit.NEVER_FREED
        else:
            may_be_meant = is_one_buffer and not blamed.is_hash_table and gain < thresholds.LEAST_BUFFER_LEAK
        severity = Severity.GROWTH if may_be_meant else Severity.LEAK
        words = advice.for_growth(blamed, is_one_buffer, at_exit)
        return self._with_rates(self._describe(severity, words, group, held), group)

    def _undecided(self, group: list[StackGrowth]) -> Finding | None:
        """Growth that had not stopped, but was too recent, too uneven or slowing down."""
        group = [g for g in group if g.trend.answer is not Answer.FLAT and self._has_lasted(g.trend)]
        if _gain(group) < thresholds.LEAST_UNDECIDED:
            return None
        self._undecided_groups.append(group)
        largest = _largest(group)
        words = advice.for_note(largest.blamed, self._why_undecided(largest))
        return self._describe(Severity.NOTE, words, group, self._held(group))

    def _why_undecided(self, growth: StackGrowth) -> str:
        if growth.trend.answer is Answer.UNDECIDED:
            return "was still growing at the end, though unevenly or more and more slowly."
        return f"began to grow only at {self._working[growth.trend.start] * self._tick:.1f} s, shortly before the end."

    def _undecided_reason(self) -> str:
        if not self._undecided_groups:
            return ""
        largest = _largest(max(self._undecided_groups, key=_gain))
        place = "Python code" if largest.blamed.is_python_code else _site(largest.blamed.calls[0])
        return (
            f"Memory from {place or largest.blamed.calls[0].module} {self._why_undecided(largest)} "
            "Let the program run for twice as long, to see whether it levels off."
        )

    def _short_run(self, group: list[StackGrowth]) -> Finding | None:
        """What a run that is too short for a verdict can still point at."""
        if _gain(group) < thresholds.LEAST_UNDECIDED:
            return None
        words = advice.for_short_run(_largest(group).blamed)
        return self._with_rates(self._describe(Severity.NOTE, words, group, self._held(group)), group)

    def _with_rates(self, finding: Finding, group: list[StackGrowth]) -> Finding:
        return replace(
            finding,
            bytes_per_second=math.ceil(sum(growth.trend.rate for growth in group) / self._tick),
            allocations_per_second=float(f"{sum(growth.allocation_rate for growth in group) / self._tick:.4g}"),
        )

    def _levelled(self, group: list[StackGrowth]) -> Finding | None:
        """A cache, or a leak in a phase that has ended."""
        least = thresholds.LEVELLED_SHARE * len(self._working)
        group = [growth for growth in group if growth.trend.answer is Answer.FLAT and growth.trend.length >= least]
        if _gain(group) < thresholds.LEAST_LEVELLED:
            return None
        largest = _largest(group)
        words = advice.for_note(largest.blamed, "grew for most of the run, and then levelled off.")
        return self._describe(Severity.NOTE, words, group, self._held(group))

    def _describe(self, severity: Severity, words: Advice, group: list[StackGrowth], held: HeldMemory) -> Finding:
        blamed = _largest(group).blamed
        stack = () if blamed.is_python_code else tuple(map(sources.frame, blamed.calls[:_MOST_FRAMES]))
        blame = stack[0].location if stack else None
        series = held.floors if all(growth.allocation_rate for growth in group) else held.levels
        return Finding(
            severity,
            Kind.NATIVE_GROWTH,
            words.explanation + _other_sites(group, blamed.calls[0]),
            words.fix,
            blame,
            stack=stack,
            timeline=self._timeline(series),
        )

    def _timeline(self, series: list[int]) -> tuple[tuple[int, int], ...]:
        """The lowest point of each stretch of the work, which leaves out the noise, up to the fall at exit."""
        indices = [*self._working, self._working[-1] + 1]
        indices = indices[: len(trends.before_drop([series[index] for index in indices]))]
        stride = math.ceil(len(indices) / _MOST_POINTS)
        points = (min(indices[a : a + stride], key=series.__getitem__) for a in range(0, len(indices), stride))
        return tuple((index * self._recording.interval_ms, max(0, series[index])) for index in points)

    def _at_exit(self, held: HeldMemory, gain: float) -> AtExit:
        if held.levels[-1] < thresholds.FREED_SHARE * gain < max(held.levels) - held.levels[-1]:
            return AtExit.FREED
        return AtExit.NEVER_FREED if self._facts.has_exited else AtExit.UNKNOWN

    def _outside_malloc(self) -> str:
        intervals = self._recording.intervals
        allocated = list(itertools.accumulate((interval.gain for interval in intervals), initial=0))
        # Against the peak, since an allocator keeps the pages of what has been freed.
        peaks = list(itertools.accumulate(allocated, max))[1:]
        explained = [peaks[i] + thresholds.STACK_BYTES * interval.known_stacks for i, interval in enumerate(intervals)]
        unexplained = [max(0, intervals[index].resident - explained[index]) for index in self._working]
        trend = trends.measure(unexplained)
        if trend.answer is Answer.FLAT or not self._has_lasted(trend) or trend.gain < thresholds.LEAST_OUTSIDE_MALLOC:
            return ""
        return (
            f"Resident memory grew by {trend.rate / self._tick / 1e6:.1f} MB per second, but not through `malloc`, "
            "which is all that heaptrack sees. If the program has its own allocator, such as jemalloc, build it with "
            "the system's. Otherwise look at what it maps with `mmap`."
        )

    def _held(self, group: list[StackGrowth]) -> HeldMemory:
        return self._finder.history.held(stack for growth in group for stack in growth.stacks)


def _rank(finding: Finding) -> tuple[int, int]:
    return list(Severity).index(finding.severity), -finding.bytes_per_second


def _gain(group: list[StackGrowth]) -> float:
    return sum(growth.trend.gain for growth in group)


def _largest(group: list[StackGrowth]) -> StackGrowth:
    """The largest on the line that gains most."""
    line = max(
        (growth.blamed.calls[0] for growth in group),
        key=lambda call: sum(growth.trend.rate for growth in group if growth.blamed.calls[0] == call),
    )
    return max((growth for growth in group if growth.blamed.calls[0] == line), key=lambda growth: growth.trend.rate)


def _site(call: NativeCall) -> str:
    return f"{os.path.basename(call.file)}:{call.line}" if call.line else call.function and f"`{call.function}`"


def _other_sites(group: list[StackGrowth], blamed: NativeCall) -> str:
    sites = {_site(growth.blamed.calls[0]) for growth in group if not growth.blamed.is_python_code}
    others = sorted(sites - {"", _site(blamed)})[:_MOST_FRAMES]
    return f" The rate includes what grows with it at {', '.join(others)}." if others else ""


def _with_fingerprint(finding: Finding, accepted: frozenset[str]) -> Finding:
    """It is that of the function, which is all that every build has."""
    names = [frame.function or frame.module for frame in finding.stack[:1]]
    return stamped(finding, [finding.kind.value, *names], accepted)


def _limits(findings: list[Finding]) -> tuple[str, ...]:
    limits = []
    blamed = [finding.stack[0] for finding in findings[:_MOST_FINDINGS] if finding.stack]
    for frame in (frame for frame in blamed if not is_system(frame.module)):
        module = frame.module or "Generated code"
        if not frame.function:
            limits.append(f"{module} has no symbols, so its functions cannot be told apart. Use an unstripped build.")
        elif not frame.location:
            limits.append(f"{module} has no line numbers. Build it with `-g`, or `debug = true` in Cargo's profile.")
    if len(findings) > _MOST_FINDINGS:
        limits.append(f"Only the first {_MOST_FINDINGS} of {len(findings)} findings are shown, and count in the rate.")
    return tuple(dict.fromkeys(limits))
