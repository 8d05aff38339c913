"""The report of `unleak peak` for a terminal."""

from collections.abc import Iterator
from typing import TextIO

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from unleak.findings import Finding
from unleak.peak import wording
from unleak.peak.results import Peak, PeakReport
from unleak.report import terminal
from unleak.report.terminal import plain


def print_report(report: PeakReport, stream: TextIO) -> None:
    console, peak = terminal.console_on(stream), report.peak
    title = Text(wording.title(report), "bold red" if report.failure else "bold yellow")
    amount = f" {wording.amount(peak)}{wording.moment(peak)}" if peak else "."
    headline = plain("unleak: ") + title + plain(f"{amount} {wording.summary(report)}")
    sections: list[RenderableType] = [Group(*_peak(peak))] if peak else []
    sections += [_finding(finding, report, console.options.ascii_only) for finding in report.findings]
    stream.write("\n" + terminal.lines(console, terminal.layout(headline, sections, wording.remarks(report))))
    stream.flush()


def _peak(peak: Peak) -> Iterator[RenderableType]:
    if peak.location:
        yield terminal.source_line(peak.location)
        yield Text()
    table = Table.grid(padding=(0, 2, 0, 0))
    table.add_column(overflow="fold")
    table.add_column(justify="right", no_wrap=True)
    table.add_column(justify="right", no_wrap=True)
    for row in wording.rows(peak):
        name = plain(f"  {row.name}", "cyan") if row.is_detail else plain(row.name)
        table.add_row(name, plain(row.size, "dim" if row.is_detail else ""), plain(row.share))
    yield table


def _finding(finding: Finding, report: PeakReport, ascii_only: bool) -> RenderableType:
    return Group(plain(wording.heading(finding, report), "bold yellow"), terminal.diagnosis(finding, ascii_only))
