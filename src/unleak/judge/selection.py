"""Chooses the findings for a process's report from those of all its loops: one for each cause, the gravest first."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from unleak.findings import Finding, Kind, Report, Severity
from unleak.judge.assessment import Assessment
from unleak.judge.children import ChildGrowth
from unleak.judge.fingerprints import with_fingerprint
from unleak.judge.finishing import cause
from unleak.judge.merging import MOST_FINDINGS, rank
from unleak.judge.nests import NestRecord, footprint, watched
from unleak.judge.time_left import steps_left
from unleak.kinds import Trait
from unleak.protocol import Growth
from unleak.thresholds import judging as thresholds
from unleak.thresholds.growth import MOST

_MOST_LOOPS = 6
_MAY_BE_LOADING = (Kind.NATIVE_GROWTH, Kind.SHARED_SEGMENTS, Kind.FRAGMENTATION)


def compare_snapshots(assessment: Assessment, has_finished: bool, children: Collection[ChildGrowth]) -> Report:
    """The report without its verdict. Some loop must have had enough snapshots."""
    nests, main = assessment.judged_nests(), assessment.main_nest()
    own = [(nest, assessment.findings(nest, has_finished)) for nest in nests]
    found = [finding for nest, pairs in own for growth, finding in pairs if _matters(nest, main, growth, finding)]
    found = _best_views(found, nests)
    notes = [note for nest, pairs in own for note in _withdrawn(nest, pairs)]
    if not any(finding.severity is Severity.LEAK for finding in found):  # or what they describe is part of the leak
        notes += [note for nest in nests for note in nest.notes]
    loop, accepted = main.loop(main.judged_loops()[0]), assessment.criteria.accepted
    found += [with_fingerprint(child.finding(loop, main.period(loop)), accepted) for child in children]
    main_first = sorted(nests, key=lambda nest: nest is not main)
    loops = [watched(nest.state(key), nest.unseen_gain) for nest in main_first for key in nest.judged_loops()]
    report = Report(
        findings=_one_for_each_cause(found + notes),
        loop=loop,
        limits=tuple(sorted(assessment.limits)),
        watched=tuple(loops[:_MOST_LOOPS]),
    )
    report = _with_time_left(report, nests, assessment.free_memory)
    places = ((nest, key) for nest in main_first for key in nest.moment.loops if nest.loop(key) == report.loop)
    return replace(report, accounts=next((nest.accounts(key) for nest, key in places), ()))


def _with_time_left(report: Report, nests: list[NestRecord], free_memory: dict[str, int]) -> Report:
    """The report then counts in the steps of its first finding's loop."""
    growing = [finding for finding in report.findings if finding.severity is not Severity.NOTE]
    if not (growing and (loop := growing[0].loop)):
        return report
    report = replace(report, loop=loop)
    steps, device = steps_left([finding for finding in growing if finding.loop == loop], free_memory)
    if steps == math.inf or Trait.SELF_LIMITING in growing[0].kind.traits:
        return report
    period = next(nest for nest in nests if loop in map(nest.loop, nest.moment.loops)).period(loop)
    if loop.is_estimated and growing[0].history and growing[0].bytes_per_step:  # what it holds shows the true number
        period /= max(growing[0].history[-1][1] / growing[0].bytes_per_step / loop.steps, 1)
    return replace(report, steps_left=int(steps), seconds_left=int(steps * period), runs_out_on=device)


def _matters(nest: NestRecord, main: NestRecord, growth: Growth, finding: Finding) -> bool:
    """Loops that only set things up are meant to store data, and a small leak in one has ended with it."""
    if not (nest.moment.work or growth.row or _has_gained(nest, growth)):
        return False
    if nest is main or (nest.is_in_its_function(finding) and main.state(main.moment.pacer).is_call):
        return True
    is_alike = bool(nest.moment.work) or not main.moment.work
    least_seconds = thresholds.MAJOR_TIME_SHARE * main.moment.idle_machine_seconds
    is_long = is_alike and nest.moment.idle_machine_seconds >= least_seconds
    if finding.severity is Severity.LEAK and (finding.kind not in _MAY_BE_LOADING or nest.moment.work):
        return is_long or growth.trend.gain >= thresholds.MAJOR_GAIN
    is_later = nest.moment.nest > main.moment.nest  # and so sets nothing up for the main one
    least_gain = thresholds.LEAST_NOTED if nest.moment.work else thresholds.LARGE_BOUND
    return is_later and (is_long or growth.trend.gain >= least_gain)


def _has_gained(nest: NestRecord, growth: Growth) -> bool:
    """Whether the whole process grew too. If not, objects only moved, as the tasks of a closing event loop do."""
    for sizes in zip(*map(footprint, nest.summaries), strict=False):
        if max(map(operator.sub, sizes, itertools.accumulate(sizes, min))) >= MOST * growth.trend.gain:
            return True
    return False


def _best_views(found: list[Finding], nests: list[NestRecord]) -> list[Finding]:
    """Loops in different threads all see one container grow. Keep the view of the loop that ran the blamed line."""

    def container(finding: Finding) -> object:
        return finding.severity, finding.kind, [(link.via, link.object) for link in finding.chain]

    with_line = [container(finding) for finding in found if finding.blame and finding.chain]
    found = [finding for finding in found if finding.blame or container(finding) not in with_line]
    direct = [finding for finding in found if any(nest.is_in_its_function(finding) for nest in nests)]
    return [finding for finding in found if finding in direct or cause(finding) not in map(cause, direct)]


def _withdrawn(nest: NestRecord, pairs: list[tuple[Growth, Finding]]) -> list[Finding]:
    """A note for each leak that was announced during the run, and then went away."""
    standing = {growth.key for growth, _ in pairs}
    causes = [cause(finding) for _, finding in pairs]  # a leak that goes on may be seen under another path
    standing |= {key for growth in nest.growths if growth.key in standing for key in growth.gains}
    return [
        replace(finding, severity=Severity.NOTE, explanation=f"{finding.explanation} It later stopped growing.")
        for key, finding in nest.announced.items()
        if key not in standing and cause(finding) not in causes
        if not (standing and finding.kind is Kind.NATIVE_GROWTH)  # it now has a holder
    ]


def _one_for_each_cause(findings: list[Finding]) -> tuple[Finding, ...]:
    """Findings with the same cause and loop are added up."""
    causes: dict[object, Finding] = {}
    for finding in sorted(findings, key=rank):
        first = causes.setdefault(cause(finding), finding)
        if first is not finding and first.loop == finding.loop:
            devices = Counter(first.devices)
            devices.update(finding.devices)
            one, other = first.interval, finding.interval
            causes[cause(finding)] = replace(
                first,
                bytes_per_step=first.bytes_per_step + finding.bytes_per_step,
                devices=dict(devices),
                interval=one and other and (one[0] + other[0], one[1] + other[1]),
            )
    return tuple(sorted(causes.values(), key=rank)[:MOST_FINDINGS])
