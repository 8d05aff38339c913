"""Adapts a report to `unleak attach`, which has seen only a part of the job's life."""

import math
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from unleak.findings import Collected, Finding, Holder, Loop, Report, Severity, Verdict
from unleak.judge.verdict import conclude
from unleak.protocol import Fulfilled
from unleak.report import words
from unleak.supervisor.job import with_command
from unleak.thresholds.pacing import FEWEST_STEPS

_NOTHING_SEEN = "unleak saw no step of the job."
_LARGE_CHILD = "unleak could not attach to a large child process, so it cannot rule out a leak there."
_MOST_HOLDERS = 6
_SPARE_STEPS = 2  # the first and the last step are seen only in part


@dataclass(frozen=True)
class Facts:
    command: Sequence[str]
    seconds: float
    has_ended: bool
    is_under_run: bool
    refusals: Mapping[int, str]  # why unleak could not attach to a child, by its pid
    is_whole: bool  # none of those children is large
    is_changed: Callable[[str], bool]  # whether a file was edited after the job started


def completed(
    report: Report | None, facts: Facts, listed: Mapping[int, Fulfilled], collections: Sequence[Fulfilled]
) -> Report:
    report = _with_verdict(report or Report(), facts)
    findings = tuple(_with_held(f, listed.get(pid_of(f), Fulfilled()).holders) for f in report.findings)
    if report.verdict in (Verdict.CLEAN, Verdict.INCONCLUSIVE):
        report = replace(report, holders_now=next(iter(listed.values()), Fulfilled()).holders[:_MOST_HOLDERS])
    limits = [*report.limits, *(limit for done in (*listed.values(), *collections) for limit in done.limits)]
    limits += [*_unwatched(facts.refusals), *_changed(report, facts)]
    totals = [done.collected for done in collections if done.collected]
    if totals:
        collected = Collected(len(totals), sum(c.cycles for c in totals), sum(c.bytes for c in totals))
        report = replace(report, collected=collected)
        report = replace(report, steps_left=None, seconds_left=None) if collected.cycles else report
    report = replace(report, findings=findings, limits=tuple(dict.fromkeys(limits)))
    report = replace(report, ending=_ending(report, facts, is_collecting=bool(totals)))
    return with_command(report, facts.command, shlex.join(["unleak", "native", "--", *facts.command]))


def pid_of(finding: Finding) -> int:
    """The process in which the finding's rate was measured."""
    own = (s.pid for s in finding.shares if (s.name, s.bytes_per_step) == (finding.process, finding.bytes_per_step))
    return next(own, 0)


def progress(report: Report | None, seconds: float) -> str:
    steps = f", {words.steps(report.loop)} steps" if report and report.loop else ""
    found = f", {report.verdict} found" if report and report.verdict in (Verdict.LEAK, Verdict.GROWTH) else ""
    return f"{seconds:.0f} s{steps}{found}"


def _with_verdict(report: Report, facts: Facts) -> Report:
    """Add the doubts that only attaching has. An idle job, or one in a long step, shows nothing of what steps keep."""
    is_undecided = report.verdict is Verdict.INCONCLUSIVE
    doubt = (report.reason or _NOTHING_SEEN) if is_undecided else ""
    has_failed = is_undecided and report.limits
    if report.verdict in (Verdict.LEAK, Verdict.GROWTH) or facts.has_ended or has_failed:
        return conclude(report, [doubt])
    if not (is_undecided or facts.is_whole):
        return conclude(report, [_LARGE_CHILD])
    if report.loop is None:
        return conclude(Report(limits=report.limits, processes=report.processes), [_no_step(facts.seconds)])
    if is_undecided and not facts.is_under_run:
        doubt = _watch_longer(report.loop, facts.seconds, doubt)
    return conclude(report, [doubt])


def _no_step(seconds: float) -> str:
    return (
        f"No step finished in {words.duration(seconds)}: the job is idle, or its steps take longer than that. "
        f"Attach while it is working, with --seconds long enough for {FEWEST_STEPS + _SPARE_STEPS} steps."
    )


def _watch_longer(loop: Loop, seconds: float, doubt: str) -> str:
    """Suggest a time that fits enough steps, and is at least twice the time that was not enough."""
    needed = 10 * math.ceil(seconds * max((FEWEST_STEPS + _SPARE_STEPS) / max(loop.steps, 1), 2) / 10)
    if loop.steps < FEWEST_STEPS:
        doubt = (
            f"Too few steps: `{loop.location.source}` ran {loop.steps} in {words.duration(seconds)}, "
            f"and unleak needs {FEWEST_STEPS}."
        )
    return f"{doubt} Watch for longer: --seconds {needed}."


def _with_held(finding: Finding, holders: Sequence[Holder]) -> Finding:
    """Add how much the finding's holder keeps now.

    Snapshots skip old objects that the program cannot reach, so the figure from the walk of the whole heap is better.
    """
    if finding.severity is Severity.NOTE:
        return finding
    seen = max((held for _, held in (*finding.history[-1:], *finding.timeline[-1:])), default=0)
    whole = next((holder.bytes for holder in holders if _is_same(holder, finding)), None)
    is_within_reach = bool(finding.chain) and not (finding.cycle or finding.library)
    return replace(finding, held_bytes=max(seen, whole or 0), held_is_partial=whole is None and not is_within_reach)


def _is_same(holder: Holder, finding: Finding) -> bool:
    if holder.cycle or finding.cycle:
        steps, others = ({link.via for link in chain[1:]} for chain in (holder.chain, finding.chain))
        return holder.cycle and finding.cycle and not steps.isdisjoint(others)
    return bool(finding.chain) and holder.name == finding.chain[0].via


def _unwatched(refusals: Mapping[int, str]) -> Iterator[str]:
    pids: dict[str, list[str]] = defaultdict(list)
    for pid, reason in refusals.items():
        pids[reason].append(str(pid))
    for reason, numbers in pids.items():
        noun = "process" if len(numbers) == 1 else "processes"
        yield f"unleak measured only the total memory of {noun} {', '.join(numbers)}: {reason}."


def _changed(report: Report, facts: Facts) -> Iterator[str]:
    places = [*(finding.blame for finding in report.findings), report.loop and report.loop.location]
    files = [*(place.file for place in places if place), *(word for word in facts.command if word.endswith(".py"))]
    names = {file.rpartition("/")[2] for file in files if facts.is_changed(file)}
    if names:
        yield (
            f"{', '.join(sorted(names))} changed after the job started. Line numbers refer to the running version, "
            "but unleak reads loops and quoted lines from the edited file, so those may be wrong."
        )


def _ending(report: Report, facts: Facts, is_collecting: bool) -> str:
    watched = words.duration(facts.seconds)
    if facts.has_ended:
        return f"The job ended after unleak had watched it for {watched}."
    after = f"The job is still running{', and --collect keeps freeing its cycles' if is_collecting else ''}."
    if facts.is_under_run:
        return f"This is what `unleak run` has seen of the job so far. {after}"
    unseen = " Code that did not run in that time, such as an evaluation, may still leak."
    return f"unleak watched for {watched} and detached. {after}{unseen if report.verdict is Verdict.CLEAN else ''}"
