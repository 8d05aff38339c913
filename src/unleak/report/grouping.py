"""What several reports have in common. Each report goes by the name of its file."""

import os
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from unleak.findings import Finding, Report, Severity, Verdict
from unleak.report import words


@dataclass(frozen=True)
class Sighting:
    name: str
    report: Report
    finding: Finding


@dataclass(frozen=True)
class EqualFindings:
    sightings: tuple[Sighting, ...]

    @property
    def gravest(self) -> Finding:
        """The most serious finding, which is shown for the whole group."""
        return min((sighting.finding for sighting in self.sightings), key=_rank)

    @property
    def report_count(self) -> int:
        return len({sighting.name for sighting in self.sightings})


def group_findings(reports: Mapping[str, Report]) -> list[EqualFindings]:
    """The most serious group comes first. A single report's findings are not grouped or reordered."""
    sightings = [Sighting(name, report, finding) for name, report in reports.items() for finding in report.findings]
    if len(reports) == 1:
        return [EqualFindings((sighting,)) for sighting in sightings]
    equal: dict[Hashable, list[Sighting]] = defaultdict(list)
    for sighting in sightings:
        equal[_identity(sighting.finding)].append(sighting)
    return sorted((EqualFindings(tuple(group)) for group in equal.values()), key=lambda group: _rank(group.gravest))


def group_remarks(reports: Mapping[str, Report]) -> list[str]:
    """Each remark once, after the names of the reports that make it."""
    names: dict[str, list[str]] = defaultdict(list)
    for name, report in reports.items():
        reason = report.reason if report.verdict is Verdict.INCONCLUSIVE else ""
        for remark in filter(None, (reason, *words.remarks(report))):
            names[remark].append(name)
    return [f"{', '.join(makers)}: {remark}" for remark, makers in names.items()]


def _identity(finding: Finding) -> Hashable:
    """What makes two findings equal. It leaves out the folder, which differs between machines and checkouts."""
    if finding.timeline:  # builds are compared, and between them lines move or have no numbers
        return finding.kind, words.holder(finding)
    line = finding.blame and (os.path.basename(finding.blame.file), finding.blame.line)
    return finding.kind, line, finding.library, words.holder(finding)


def _rank(finding: Finding) -> tuple[int, int, int]:
    return list(Severity).index(finding.severity), -finding.bytes_per_step, -finding.bytes_per_second
