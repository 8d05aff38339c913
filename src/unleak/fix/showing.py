"""What `unleak fix` prints about its edits. The diff itself goes to stdout, so that it can be piped."""

import os
from collections.abc import Iterator
from typing import TextIO

from rich.console import Group, RenderableType
from rich.text import Text

from unleak.findings import Report
from unleak.fix.lowering import Lowered
from unleak.fix.search import FixOutcome, Treatment, rate
from unleak.report import terminal, withheld, words
from unleak.report.terminal import plain, prose
from unleak.sizes import size
from unleak.snapshot.spelling import listed

_NOT_FIXED = plain("unleak: ") + Text("NOT FIXED", "bold red") + plain(". No edit could be verified.")


def print_outcome(outcome: FixOutcome, stream: TextIO) -> None:
    sections = [Group(*_treatment(treatment)) for treatment in outcome.treatments]
    if outcome.edited:
        sections.append(Group(*_evidence(outcome)))
    content = terminal.layout(_headline(outcome), [*sections], withheld.remarks(outcome.withheld, bool(outcome.status)))
    stream.write("\n" + terminal.lines(terminal.console_on(stream), content) + "\n")
    stream.flush()


def print_lowering(outcome: Lowered, stream: TextIO) -> None:
    before, after = (size(report.peak.bytes if report.peak else 0) for report in (outcome.before, outcome.after))
    headline = _verdict(outcome) + plain(f", the peak fell from {before} to {after}.")
    sections: list[RenderableType] = []
    for finding, reason in (*((finding, "") for finding in outcome.accepted), *outcome.rejected):
        lines = [terminal.source_line(finding.blame)] if finding.blame else []
        lines += [prose(finding.explanation), *[plain("Not applied: ", "bold") + plain(f"{reason}.")] * bool(reason)]
        sections.append(Group(*lines))
    sections += [Group(*_evidence(outcome))] if outcome.edited else []
    remarks = withheld.remarks(outcome.withheld, bool(outcome.status))
    content = terminal.layout(headline if outcome.edited else _NOT_FIXED, sections, remarks)
    stream.write("\n" + terminal.lines(terminal.console_on(stream), content) + "\n")
    stream.flush()


def _verdict(outcome: FixOutcome | Lowered) -> Text:
    return plain("unleak: ") + (Text("UNVERIFIED", "bold yellow") if outcome.doubt else Text("FIXED", "bold green"))


def _headline(outcome: FixOutcome) -> Text:
    cured, count = sum(treatment.is_cured for treatment in outcome.treatments), len(outcome.treatments)
    if not cured:
        return _NOT_FIXED
    share = f" {cured} of {count} leaks" if count > 1 else ""
    return _verdict(outcome) + plain(f"{share}, from {_growth(outcome.before)} to {_growth(outcome.after)}.")


def _growth(report: Report) -> str:
    if rate(report):
        return f"{size(rate(report))} per step" + (" of plain data" if report.verdict == "growth" else "")
    bound = report.watched[0].widest_bound if report.watched else None
    return "no growth" if bound is None else f"under {size(bound)} per step"


def _treatment(treatment: Treatment) -> Iterator[RenderableType]:
    finding = treatment.finding
    if finding.blame:
        yield plain(words.place(finding.blame), "bold") + plain(f"   {finding.blame.source}")
    yield prose(words.explanation(finding))
    for attempt in treatment.attempts:
        if attempt.failure:
            yield plain("Tried: ", "bold") + prose(f"{_summary(attempt.diff)}, but {attempt.failure}.")
    if treatment.obstacle:
        yield plain("Not tried: ", "bold") + plain(f"{treatment.obstacle}.")
    if not treatment.is_cured:
        yield plain("To fix it yourself: ", "bold green") + prose(finding.fix)


def _summary(diff: bytes) -> str:
    """The lines that it adds, without those that it only indents."""
    lines = [line for line in os.fsdecode(diff).split("\n") if not line.startswith(("+++ ", "--- "))]
    old = {line[1:].strip() for line in lines if line.startswith("-")}
    new = (line[1:].strip() for line in lines if line.startswith("+"))
    return " and ".join(f"`{line}`" for line in new if line and line not in old and not line.startswith("import "))


def _evidence(outcome: FixOutcome | Lowered) -> Iterator[RenderableType]:
    if outcome.doubt:
        yield plain("Unverified: ", "bold yellow") + plain(f"{outcome.doubt}. The edit may change the results.")
        return
    extent = (
        f"in the first {outcome.last_step:,} steps. The rest was not run" if outcome.last_step else "over the whole run"
    )
    yield plain("Same as before: ", "bold green") + plain(f"{listed(outcome.evidence)}, {extent}.")
