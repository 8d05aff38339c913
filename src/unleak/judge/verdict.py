"""The one place that decides a verdict, for every command."""

from collections.abc import Iterable
from dataclasses import replace

from unleak.findings import Report, Severity, Verdict

WORST_FIRST = (Verdict.LEAK, Verdict.GROWTH, Verdict.INCONCLUSIVE, Verdict.CLEAN)


def conclude(report: Report, doubts: Iterable[str] = ()) -> Report:
    """Return `report` with the verdict that its findings and `doubts` support.

    A doubt is a reason why the run cannot be called clean, as the user will read it. A finding outranks any doubt,
    because what unleak missed does not undo what it saw. Otherwise the first non-empty doubt makes the run
    inconclusive, and only a run without doubts is clean.
    """
    severities = {finding.severity for finding in report.findings}
    if Severity.LEAK in severities:
        return replace(report, verdict=Verdict.LEAK, reason="")
    if Severity.GROWTH in severities:
        return replace(report, verdict=Verdict.GROWTH, reason="")
    reason = next(filter(None, doubts), "")
    return replace(report, verdict=Verdict.INCONCLUSIVE if reason else Verdict.CLEAN, reason=reason)
