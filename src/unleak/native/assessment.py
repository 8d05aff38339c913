"""A recording in, a report out."""

import functools
import itertools
import math
import os
import statistics
from dataclasses import dataclass, replace

from unleak.diagnosis.advice import Advice
from unleak.diagnosis.fingerprints import stamped
from unleak.findings import Finding, Kind, Report, Severity, Verdict
from unleak.native import advice, phases, shapes, sources
from unleak.native.advice import Fate
from unleak.native.growth import Growth, Growths
from unleak.native.ledger import Curve
from unleak.native.modules import Modules
from unleak.native.recording import Recording
from unleak.native.shapes import Course
from unleak.native.stacks import Call, is_system

_FEWEST_SECONDS = 0.5
_CERTAIN_SHARE, _CERTAIN_SECONDS = 0.2, 30  # of the work, for which growth must have lasted: either will do
_SUSPECT_SHARE = 0.08

# The least gain, in bytes, for each kind of finding.
_LEAK = 2_000
_DATA = 32_000  # one buffer, or Python objects: either may be a log of the losses
_BUFFER_LEAK = 128_000
_SUSPECT = 64_000
_LEVELLED = 1_000_000
_OUTSIDE_MALLOC = 8_000_000

# Growth that is under all three is only a note. A library may keep a few bytes of each long job that it is given.
_TRICKLE = 500_000
_TRICKLE_PER_SECOND = 10_000
_TRICKLE_PER_ALLOCATION = 0.03  # of all that the program makes

_STACK_BYTES = 128  # the most that heaptrack keeps for each stack, inside the program
_MOST_FINDINGS = 6
_MOST_FRAMES = 8
_MOST_POINTS = 40


@dataclass(frozen=True)
class Circumstances:
    modules: Modules
    has_exited: bool  # by itself, so that it had the chance to free everything
    free_memory: int  # once it had gone
    blind_spot: str = ""  # why finding nothing would prove nothing
    accepted: frozenset[str] = frozenset()  # fingerprints


def assess(recording: Recording, circumstances: Circumstances) -> Report:
    return _Assessment(recording, circumstances).report()


class _Assessment:
    def __init__(self, recording: Recording, circumstances: Circumstances) -> None:
        self._recording = recording
        self._circumstances = circumstances
        self._working = phases.working_intervals(recording)
        self._tick = recording.interval_ms / 1000
        self._doubt = ""

    def report(self) -> Report:
        report = Report(Verdict.INCONCLUSIVE, seconds=self._recording.milliseconds / 1000)
        if not self._working:
            return replace(report, reason=self._circumstances.blind_spot or self._too_short())
        growths = Growths(self._recording, self._working, self._circumstances.modules)
        if self._too_short():
            drafts = [self._glimpse(growths, group) for group in growths.gainers()]
        else:
            drafts = [self._finding(growths, group) for group in growths.by_cause()]
        found = (_with_fingerprint(draft, self._circumstances.accepted) for draft in drafts if draft)
        findings = sorted(found, key=lambda f: (list(Severity).index(f.severity), -f.bytes_per_second))
        findings, limits = findings[:_MOST_FINDINGS], _limits(findings)
        report = replace(report, findings=tuple(findings), limits=limits)
        if rate := sum(finding.bytes_per_second for finding in findings if finding.severity is not Severity.NOTE):
            left = max(0, self._circumstances.free_memory - self._recording.intervals[self._working[-1]].resident)
            return replace(report, verdict=Verdict(findings[0].severity), seconds_left=left // rate)
        reason = self._circumstances.blind_spot or self._too_short() or self._doubt or self._growth_outside_malloc()
        return replace(report, reason=reason) if reason else replace(report, verdict=Verdict.CLEAN)

    @functools.cached_property
    def _activity(self) -> float:
        """Allocations per interval."""
        return statistics.fmean(self._recording.intervals[index].allocations for index in self._working)

    def _too_short(self) -> str:
        if len(self._working) * self._tick >= _FEWEST_SECONDS:
            return ""
        return (
            f"Only {len(self._working) * self._tick:.2f} s of the {self._recording.milliseconds / 1000:.2f} s that "
            "were recorded lay between start-up and exit, which is too little to tell. "
            "Let the program work for a few seconds or more."
        )

    def _finding(self, growths: Growths, group: list[Growth]) -> Finding | None:
        certain = min(_CERTAIN_SHARE * len(self._working), _CERTAIN_SECONDS / self._tick)
        certain = max(certain, _FEWEST_SECONDS / 2 / self._tick)
        steady = [g for g in group if g.trend.course is Course.STEADY and g.trend.length >= certain]
        return self._leak(growths, steady) or self._suspect(growths, group) or self._levelled(growths, group)

    def _leak(self, growths: Growths, group: list[Growth]) -> Finding | None:
        gain = _gain(group)
        if gain < _LEAK:
            return None
        curve, origin = _curve(growths, group), _largest(group).origin
        is_one_buffer, fate = not any(growth.allocation_rate for growth in group), self._fate(curve, gain)
        if (is_one_buffer or origin.is_python_object) and gain < _DATA:
            return None
        if origin.is_python_object:
            may_be_meant = origin.is_python_code or fate is not Fate.NEVER_FREED
        else:
            may_be_meant = is_one_buffer and not origin.is_hash_table and gain < _BUFFER_LEAK
        severity = Severity.GROWTH if may_be_meant else Severity.LEAK
        words, rate = advice.for_growth(origin, is_one_buffer, fate), sum(growth.trend.rate for growth in group)
        if gain < _TRICKLE and rate < min(_TRICKLE_PER_SECOND * self._tick, _TRICKLE_PER_ALLOCATION * self._activity):
            severity, words = Severity.NOTE, advice.for_trickle(origin)
        return self._with_rates(self._describe(severity, words, group, curve), group)

    def _suspect(self, growths: Growths, group: list[Growth]) -> Finding | None:
        """Growth that had not stopped, but was too recent or was slowing down."""
        least = min(_SUSPECT_SHARE * len(self._working), _CERTAIN_SECONDS / self._tick)
        group = [g for g in group if g.trend.course is not Course.STOPPED and g.trend.length >= least]
        if _gain(group) < _SUSPECT:
            return None
        largest = _largest(group)
        if largest.trend.course is Course.SLOWING:
            course = "was still growing at the end, though more and more slowly."
        else:
            course = f"began to grow only at {self._seconds(largest.trend.start):.1f} s, shortly before the end."
        self._doubt = f"Some memory {course} Let the program run for longer."
        return self._describe(Severity.NOTE, advice.for_note(largest.origin, course), group, _curve(growths, group))

    def _glimpse(self, growths: Growths, group: list[Growth]) -> Finding | None:
        """What a run that is too short for a verdict can still point at."""
        if _gain(group) < _SUSPECT:
            return None
        words = advice.for_glimpse(_largest(group).origin)
        return self._with_rates(self._describe(Severity.NOTE, words, group, _curve(growths, group)), group)

    def _with_rates(self, finding: Finding, group: list[Growth]) -> Finding:
        return replace(
            finding,
            bytes_per_second=math.ceil(sum(growth.trend.rate for growth in group) / self._tick),
            allocations_per_second=float(f"{sum(growth.allocation_rate for growth in group) / self._tick:.4g}"),
        )

    def _levelled(self, growths: Growths, group: list[Growth]) -> Finding | None:
        """A cache, or a leak in a phase that has ended."""
        group = [g for g in group if g.trend.course is Course.STOPPED and 2 * g.trend.length >= len(self._working)]
        if _gain(group) < _LEVELLED:
            return None
        largest = _largest(group)
        words = advice.for_note(largest.origin, "grew for most of the run, and then levelled off.")
        return self._describe(Severity.NOTE, words, group, _curve(growths, group))

    def _describe(self, severity: Severity, words: Advice, group: list[Growth], curve: Curve) -> Finding:
        origin = _largest(group).origin
        stack = () if origin.is_python_code else tuple(map(sources.frame, origin.calls[:_MOST_FRAMES]))
        blame = stack[0].location if stack else None
        series = curve.floors if all(growth.allocation_rate for growth in group) else curve.levels
        return Finding(
            severity,
            Kind.NATIVE_GROWTH,
            words.explanation + _other_sites(group, origin.calls[0]),
            words.fix,
            blame,
            stack=stack,
            timeline=self._timeline(series),
        )

    def _timeline(self, series: list[int]) -> tuple[tuple[int, int], ...]:
        """The lowest point of each stretch of the work, which leaves out the noise, up to the fall at exit."""
        indices = [*self._working, self._working[-1] + 1]
        indices = indices[: len(shapes.kept([series[index] for index in indices]))]
        stride = math.ceil(len(indices) / _MOST_POINTS)
        points = (min(indices[a : a + stride], key=series.__getitem__) for a in range(0, len(indices), stride))
        return tuple((index * self._recording.interval_ms, max(0, series[index])) for index in points)

    def _fate(self, curve: Curve, gain: float) -> Fate:
        if max(curve.levels) - curve.levels[-1] > gain / 2 and curve.levels[-1] < gain / 2:
            return Fate.FREED
        return Fate.NEVER_FREED if self._circumstances.has_exited else Fate.UNKNOWN

    def _growth_outside_malloc(self) -> str:
        intervals = self._recording.intervals
        allocated = list(itertools.accumulate((interval.gain for interval in intervals), initial=0))
        # Against the peak, since an allocator keeps the pages of what has been freed.
        peaks = list(itertools.accumulate(allocated, max))
        explained = [peak + _STACK_BYTES * each.known_stacks for peak, each in zip(peaks[1:], intervals, strict=True)]
        unexplained = [max(0, intervals[index].resident - explained[index]) for index in self._working]
        trend = shapes.climb(unexplained, range(len(unexplained)))
        if trend is None or trend.course is not Course.STEADY or trend.gain < _OUTSIDE_MALLOC:
            return ""
        return (
            f"Resident memory grew by {trend.rate / self._tick / 1e6:.1f} MB per second, but not through `malloc`, "
            "which is all that heaptrack sees. If the program has its own allocator, such as jemalloc, build it with "
            "the system's. Otherwise look at what it maps with `mmap`."
        )

    def _seconds(self, working_index: int) -> float:
        return self._working[working_index] * self._tick


def _gain(group: list[Growth]) -> float:
    return sum(growth.trend.gain for growth in group)


def _largest(group: list[Growth]) -> Growth:
    """The largest on the line that gains most."""
    line = max(
        (growth.origin.calls[0] for growth in group),
        key=lambda call: sum(growth.trend.rate for growth in group if growth.origin.calls[0] == call),
    )
    return max((growth for growth in group if growth.origin.calls[0] == line), key=lambda growth: growth.trend.rate)


def _curve(growths: Growths, group: list[Growth]) -> Curve:
    return growths.ledger.curve(stack for growth in group for stack in growth.stacks)


def _other_sites(group: list[Growth], blamed: Call) -> str:
    def site(call: Call) -> str:
        return f"{os.path.basename(call.file)}:{call.line}" if call.line else call.function and f"`{call.function}`"

    sites = {site(growth.origin.calls[0]) for growth in group if not growth.origin.is_python_code}
    others = sorted(sites - {"", site(blamed)})[:_MOST_FRAMES]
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
