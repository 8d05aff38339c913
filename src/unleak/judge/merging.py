"""Makes one report of those of a job's processes."""

import os
import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from unleak.findings import Finding, Process, Report, Severity, Share, Verdict
from unleak.judge.verdict import WORST_FIRST, conclude

MOST_FINDINGS = 6

_MOST_PROCESSES = 20_000  # that are listed


def merge(reports: Sequence[Report]) -> Report:
    """One report for the whole job. Any of `reports` may itself be a merged one."""
    if len(reports) == 1:
        return reports[0]
    deciding = sorted(_deciding(reports), key=lambda report: (WORST_FIRST.index(report.verdict), -_work(report)))
    findings = _merged_findings(reports)
    leader = deciding[0]  # supplies the figures that cannot be merged, such as the loop
    if findings and findings[0].severity is not Severity.NOTE:
        leader = next(report for report in reports if any(_is_shown(f, findings[0]) for f in report.findings))
        leader = _with_time_left_for_all(leader, findings[0])
    processes = [process for report in reports for process in report.processes]
    exhausted = next((report for report in reports if report.out_of_memory or report.largest_holders), leader)
    merged = replace(
        leader,
        findings=tuple(findings),
        limits=tuple(dict.fromkeys(limit for report in _deciding(reports) for limit in report.limits)),
        ending=" ".join(dict.fromkeys(filter(None, (report.ending for report in reports)))),
        collected=max((r.collected for r in reports if r.collected), key=lambda c: c.bytes, default=None),
        largest_holders=exhausted.largest_holders,
        out_of_memory=exhausted.out_of_memory,
        processes=tuple(processes[-_MOST_PROCESSES:]),
    )
    return conclude(merged, (_doubt(report, len(processes)) for report in deciding))


def _doubt(report: Report, process_count: int) -> str:
    """Why this report keeps the job from being called clean, or an empty string."""
    if report.verdict is Verdict.CLEAN:
        return ""
    reason = report.reason or f"A saved report has the verdict {report.verdict}, but does not say why."
    return f"In {report.processes[0].name}: {reason}" if len(report.processes) == 1 < process_count else reason


def _deciding(reports: Sequence[Report]) -> list[Report]:
    """A launcher or a helper has too few steps for a verdict, and needs none where another has done as much work."""
    most = max((_work(report) for report in reports if not _is_brief(report)), default=-1)
    return [report for report in reports if not _is_brief(report) or _work(report) > most]


def _is_brief(report: Report) -> bool:
    open_ones = [process for process in report.processes if process.verdict is Verdict.INCONCLUSIVE]
    return report.verdict is Verdict.INCONCLUSIVE and bool(open_ones) and all(p.is_brief for p in open_ones)


def _work(report: Report) -> int:
    return max((process.work for process in report.processes), default=0)


def _merged_findings(reports: Sequence[Report]) -> list[Finding]:
    causes: dict[Hashable, list[Finding]] = defaultdict(list)
    for finding in (finding for report in reports for finding in report.findings):
        causes[_cause(finding)].append(finding)
    return sorted(map(_as_one, causes.values()), key=rank)[:MOST_FINDINGS]


def _cause(finding: Finding) -> Hashable:
    """Equal for the same leak in several processes. A file's folder may differ between machines."""
    if finding.blame:
        return finding.kind, os.path.basename(finding.blame.file), finding.blame.line
    start = finding.chain[: 1 + finding.cycle]
    # Without a tensor's shape, which may differ from rank to rank.
    names = [link.via or link.object.partition("[")[0] for link in start]
    return finding.kind, finding.library, *names, *finding.stack[:1]


def _as_one(findings: list[Finding]) -> Finding:
    """Choose the finding that stands for all: the gravest, and among those a typical one with a proof."""
    gravest = min(findings, key=rank).severity
    equals = sorted((finding for finding in findings if finding.severity is gravest), key=rank)
    usual = statistics.mode(map(_loop_line, reversed(equals)))  # in a tie, the shortest step
    equals = [finding for finding in equals if _loop_line(finding) == usual]
    proved = [finding for finding in equals if finding.proof] or equals
    shares = tuple(share for finding in findings for share in finding.shares)[-_MOST_PROCESSES:]
    return replace(proved[(len(proved) - 1) // 2], shares=shares)


def rank(finding: Finding) -> tuple[int, int, int]:
    """Sorts the gravest first, and then the largest."""
    return list(Severity).index(finding.severity), -finding.bytes_per_step, -finding.bytes_per_second


def _is_shown(finding: Finding, merged: Finding) -> bool:
    return replace(finding, shares=merged.shares) == merged


def _with_time_left_for_all(report: Report, merged: Finding) -> Report:
    """Processes on one machine fill its memory together. A repeated name is a replacement, so it counts once."""
    own = next(finding.shares for finding in report.findings if _is_shown(finding, merged))
    if not own or report.steps_left is None or report.runs_out_on != "cpu":
        return report
    before, after = (_machines_rate(shares, own[0]) for shares in (own, merged.shares))
    share = before / after if after else 1
    seconds = report.seconds_left and int(report.seconds_left * share)
    return replace(report, steps_left=int(report.steps_left * share), seconds_left=seconds)


def _machines_rate(shares: Sequence[Share], like: Share) -> int:
    alike = (share for share in shares if (share.host, share.loop_line) == (like.host, like.loop_line))
    return sum({share.name: share.bytes_per_step for share in alike}.values())


def of_process(report: Report, process: Process) -> Report:
    """The report of a single process, with its name on each finding."""
    findings = tuple(replace(f, process=process.name, shares=(_share(f, process),)) for f in report.findings)
    return replace(report, findings=findings, processes=(process,))


def _share(finding: Finding, process: Process) -> Share:
    return Share(process.name, process.pid, process.host, finding.bytes_per_step, _loop_line(finding))


def _loop_line(finding: Finding) -> int:
    return finding.loop.location.line if finding.loop else 0
