"""What a report says when unleak has seen only a part of the job's life."""

import math
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from unleak.findings import Collected, Finding, Holder, Report, Severity, Verdict
from unleak.protocol import Fulfilled
from unleak.report import words
from unleak.supervisor.job import with_command
from unleak.thresholds.pacing import FEWEST_STEPS

_MOST_HOLDERS = 6
_SPARE_STEPS = 2  # the first and the last are seen only in part


@dataclass(frozen=True)
class Facts:
    command: Sequence[str]
    seconds: float
    has_ended: bool
    is_under_run: bool
    refusals: Mapping[int, str]  # by the pid of a child
    is_whole: bool  # none of those is large
    is_changed: Callable[[str], bool]  # a file, since the job started


def completed(
    report: Report | None, facts: Facts, listed: Mapping[int, Fulfilled], collections: Sequence[Fulfilled]
) -> Report:
    report = _with_verdict(report or Report(Verdict.INCONCLUSIVE), facts)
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
    """Of the process whose figures it has."""
    own = (s.pid for s in finding.shares if (s.name, s.bytes_per_step) == (finding.process, finding.bytes_per_step))
    return next(own, 0)


def progress(report: Report | None, seconds: float) -> str:
    steps = f", {words.steps(report.loop)} steps" if report and report.loop else ""
    found = f", {report.verdict} found" if report and report.verdict in (Verdict.LEAK, Verdict.GROWTH) else ""
    return f"{seconds:.0f} s{steps}{found}"


def _with_verdict(report: Report, facts: Facts) -> Report:
    """A job that waits, or is in one long step, shows nothing of what its steps keep."""
    steps = report.loop.steps if report.loop else 0
    has_failed = report.verdict is Verdict.INCONCLUSIVE and report.limits
    if report.verdict in (Verdict.LEAK, Verdict.GROWTH) or facts.has_ended or has_failed:
        return report
    watched = words.duration(facts.seconds)
    if report.verdict is Verdict.CLEAN and not facts.is_whole:
        return replace(report, verdict=Verdict.INCONCLUSIVE, reason="A large process was not seen into, as said below.")
    if report.loop is None:
        reason = (
            f"No step ended in {watched}: the job is idle, or its steps are longer. Attach while it works, "
            f"for the length of {FEWEST_STEPS + _SPARE_STEPS} steps: --seconds N."
        )
        return Report(Verdict.INCONCLUSIVE, reason=reason, limits=report.limits, processes=report.processes)
    if report.verdict is Verdict.CLEAN or facts.is_under_run:
        return report
    needed = 10 * math.ceil(facts.seconds * max((FEWEST_STEPS + _SPARE_STEPS) / max(steps, 1), 2) / 10)
    if steps < FEWEST_STEPS:
        reason = (
            f"Too few steps: `{report.loop.location.source}` ran {steps} in {watched}, and it takes {FEWEST_STEPS}."
        )
    else:
        reason = report.reason
    return replace(report, reason=f"{reason} Watch for longer: --seconds {needed}.")


def _with_held(finding: Finding, holders: Sequence[Holder]) -> Finding:
    """Snapshots leave out what is old and out of the program's reach, so a look at the whole heap comes first."""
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
        yield f"Only the memory of {noun} {', '.join(numbers)} was read: {reason}."


def _changed(report: Report, facts: Facts) -> Iterator[str]:
    places = [*(finding.blame for finding in report.findings), report.loop and report.loop.location]
    files = [*(place.file for place in places if place), *(word for word in facts.command if word.endswith(".py"))]
    names = {file.rpartition("/")[2] for file in files if facts.is_changed(file)}
    if names:
        yield (
            f"{', '.join(sorted(names))} changed after the job started. Line numbers are those of the running version, "
            "but loops and quoted lines are read from the file, and so may be wrong."
        )


def _ending(report: Report, facts: Facts, is_collecting: bool) -> str:
    watched = words.duration(facts.seconds)
    if facts.has_ended:
        return f"The job ended after unleak had watched it for {watched}."
    after = "The job goes on, and so does --collect in it." if is_collecting else "The job goes on."
    if facts.is_under_run:
        return f"This is what `unleak run` has seen of the job so far. {after}"
    unseen = " What it did not run meanwhile, such as an evaluation, may still leak."
    return f"unleak watched for {watched}, and has left. {after}{unseen if report.verdict is Verdict.CLEAN else ''}"
