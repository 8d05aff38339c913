"""The report for a terminal or a log file. It is built from `Text`, so the program's words are never markup."""

from collections.abc import Mapping, Sequence
from typing import TextIO

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from unleak.findings import Finding, Frame, Holder, Link, Report
from unleak.render import grouping, words

_STYLES = {
    "leak": "bold red",
    "growth": "bold yellow",
    "clean": "bold green",
    "inconclusive": "bold yellow",
    "note": "bold",
}
_WIDEST = 110
_WIDEST_VIA = 32
_DEEPEST = 5


def print_report(report: Report, stream: TextIO) -> None:
    console = console_on(stream)
    stream.write("\n" + _lines(console, whole_report(report, console.options.ascii_only)))
    stream.flush()


def print_reports(reports: Mapping[str, Report], stream: TextIO) -> None:
    """Side by side under their names, unless there is only one."""
    if len(reports) == 1:
        print_report(next(iter(reports.values())), stream)
        return
    console = console_on(stream)
    stream.write(_lines(console, _comparison(reports, console.options.ascii_only)))
    stream.flush()


def print_exhaustion(holders: Sequence[Holder], stream: TextIO) -> None:
    stream.write("\n" + _lines(console_on(stream), _exhaustion(holders)))
    stream.flush()


def print_alert(finding: Finding, stream: TextIO) -> None:
    where = f" at {words.place(finding.blame)}" if finding.blame else ""
    line = (
        plain("unleak: ") + Text("LEAK", _STYLES["leak"]) + plain(f"{where}, {words.rate(finding)}. Report at the end.")
    )
    console_on(stream).print(line, soft_wrap=True)


def console_on(stream: TextIO, record: bool = False) -> Console:
    console = Console(file=stream, record=record, highlight=False, force_jupyter=False)
    console.width = min(console.width, _WIDEST)
    return console


def _lines(console: Console, content: RenderableType) -> str:
    with console.capture() as capture:
        console.print(content)
    return "".join(f"{line.rstrip()}\n" for line in capture.get().splitlines())


def plain(text: str, style: str = "") -> Text:
    return Text(words.printable(text), style)


def prose(text: str) -> Text:
    marked = plain(text)
    marked.highlight_regex(r"`[^`]*`", "cyan")
    return marked


def whole_report(report: Report, ascii_only: bool) -> RenderableType:
    headline = plain("unleak: ") + _verdict(report) + plain(words.headline(report))
    findings = [_finding(finding, report, ascii_only) for finding in report.findings]
    if report.largest_holders:
        findings.append(_exhaustion(report.largest_holders))
    return _layout(headline, findings, words.remarks(report))


def _exhaustion(holders: Sequence[Holder]) -> RenderableType:
    return Group(plain(words.OUT_OF_MEMORY, "bold"), holder_table(holders))


def holder_table(holders: Sequence[Holder]) -> Table:
    table = Table.grid(padding=(0, 2, 0, 0))
    table.add_column(justify="right", no_wrap=True)
    table.add_column(overflow="fold", max_width=_WIDEST_VIA)
    table.add_column(overflow="fold")
    for holder in holders:
        table.add_row(plain(words.size(holder.bytes)), plain(holder.name, "cyan"), prose(words.contents(holder)))
    return table


def _comparison(reports: Mapping[str, Report], ascii_only: bool) -> RenderableType:
    findings = [_equal_findings(group, len(reports), ascii_only) for group in grouping.group_findings(reports)]
    headline = plain(f"unleak: {words.tally(reports.values())}")
    return _layout(headline, [_summary(reports), *findings], grouping.group_remarks(reports))


def _layout(headline: Text, sections: list[RenderableType], remarks: list[str]) -> RenderableType:
    closing = [Group(*(plain(remark, "dim") for remark in remarks))] if remarks else []
    return Group(headline, *(Padding(section, (1, 0, 0, 2)) for section in (*sections, *closing)))


def _verdict(report: Report) -> Text:
    return Text(words.verdict(report), _STYLES[report.verdict])


def _summary(reports: Mapping[str, Report]) -> Table:
    table = Table(box=None, padding=(0, 3, 0, 0), pad_edge=False)
    table.add_column("Report", overflow="fold")
    table.add_column("Verdict", no_wrap=True)
    headings = words.headings(reports.values())
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    for name, report in reports.items():
        table.add_row(plain(name), _verdict(report), *map(plain, words.figures(report, headings)))
    return table


def _equal_findings(group: grouping.EqualFindings, report_count: int, ascii_only: bool) -> RenderableType:
    gravest = group.gravest
    table = Table.grid(padding=(0, 3, 0, 0))
    table.add_column(overflow="fold")
    table.add_column(overflow="fold")
    for sighting in group.sightings:
        table.add_row(plain(sighting.name), plain(words.pace_beside(sighting.finding, sighting.report, gravest)))
    heading = _severity(gravest) + plain(f" in {group.report_count} of {report_count} reports:")
    return Group(heading, Padding(table, (0, 0, 0, 2)), _diagnosis(gravest, ascii_only))


def _severity(finding: Finding) -> Text:
    return Text(finding.severity.capitalize(), _STYLES[finding.severity])


def _finding(finding: Finding, report: Report, ascii_only: bool) -> RenderableType:
    diagnosis = _diagnosis(finding, ascii_only)
    if len(report.findings) > 1 or finding.severity != report.verdict.value or set(finding.devices) - {"cpu"}:
        pace = words.pace(finding, report)
        return Group(_severity(finding) + plain(f", {pace}:" if pace else ":"), diagnosis)
    return diagnosis


def _diagnosis(finding: Finding, ascii_only: bool) -> RenderableType:
    parts: list[RenderableType] = []
    if finding.blame:
        parts.append(plain(words.place(finding.blame), "bold") + plain(f"   {finding.blame.source}"))
    elif finding.stack:
        parts.append(plain(words.function(finding.stack[0]), "bold"))
    parts.append(prose(words.explanation(finding)))
    if finding.stack:
        parts += [Text(), _stack_table(finding.stack)]
    if finding.chain:
        parts += [Text(), chain_table(finding.chain, finding.cycle, ascii_only)]
    for holder in finding.other_holders:
        parts.append(Text())
        if holder.blame:
            parts.append(plain(words.place(holder.blame), "bold") + plain(f"   {holder.blame.source}"))
        parts += [prose(words.also_held(holder)), Text(), chain_table(holder.chain, holder.cycle, ascii_only)]
    parts += [Text(), Text("Fix: ", "bold green") + prose(finding.fix)]
    if finding.proof:
        parts.append(Text("Proof: ", "bold green") + prose(finding.proof))
    return Group(*parts)


def _stack_table(stack: Sequence[Frame]) -> Table:
    table = Table.grid(padding=(0, 1, 0, 0))
    table.add_column(justify="right", no_wrap=True)
    table.add_column(overflow="fold")
    for preposition, function, where in words.calls(stack):
        table.add_row(plain(preposition, "dim"), Text.assemble(plain(function, "cyan"), plain(f"   {where}", "dim")))
    return table


def chain_table(chain: Sequence[Link], is_cycle: bool, ascii_only: bool) -> Table:
    table = Table.grid(padding=(0, 3, 0, 0))
    table.add_column(overflow="fold", max_width=_WIDEST_VIA)
    table.add_column(overflow="fold")
    for index, link in enumerate(chain):
        via, what = link.via, link.object
        if is_cycle:
            is_last = index == len(chain) - 1
            via = ("┌─▶" if index == 0 else "└── " if is_last else "│   ") + via
            what = "back to the start" if is_last else what
        elif index:
            via = "  " * min(index - 1, _DEEPEST) + "└ " + via
        if ascii_only:
            via, what = (text.translate(str.maketrans("┌└│─▶→…", "++|->>~")) for text in (via, what))
        details = "" if what != link.object and is_cycle else words.details(link)
        table.add_row(plain(via, "cyan"), plain(what) + plain(f", {details}" if details else "", "dim"))
    return table
