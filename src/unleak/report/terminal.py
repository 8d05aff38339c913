"""The report for a terminal or a log file. It is built from `Text`, so the program's words are never markup."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TextIO

from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from unleak.findings import Finding, Frame, Holder, Link, Location, Report
from unleak.report import grouping, process_names, words
from unleak.sizes import size

_STYLES = {
    "leak": "bold red",
    "growth": "bold yellow",
    "clean": "bold green",
    "inconclusive": "bold yellow",
    "note": "bold",
}
_CODE = r"`[^`]*`"
_JOINING_SPACE = "\ud800"  # unprintable, so the program's words never have it
_WIDEST = 110
_WIDEST_VIA = 32
_WIDELY_INDENTED = 5  # links, by two spaces each. Any further ones get one


def print_report(report: Report, stream: TextIO) -> None:
    console = console_on(stream)
    stream.write("\n" + lines(console, whole_report(report, console.options.ascii_only)))
    stream.flush()


def print_reports(reports: Mapping[str, Report], stream: TextIO) -> None:
    """Side by side under their names, unless there is only one."""
    if len(reports) == 1:
        print_report(next(iter(reports.values())), stream)
        return
    console = console_on(stream)
    stream.write(lines(console, _comparison(reports, console.options.ascii_only)))
    stream.flush()


def print_exhaustion(report: Report, stream: TextIO) -> None:
    """Without the verdict, which has been printed before."""
    console = console_on(stream)
    sections = [*_exhaustion(report), *(diagnosis(finding, console.options.ascii_only) for finding in report.findings)]
    sections += [_holder_list(*found) for found in words.holder_lists(report)]
    stream.write(lines(console, Group(*(Padding(section, (1, 0, 0, 0)) for section in sections))))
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


def lines(console: Console, content: RenderableType) -> str:
    with console.capture() as capture:
        console.print(content)
    return "".join(f"{line.rstrip()}\n" for line in capture.get().splitlines())


def plain(text: str, style: str = "") -> Text:
    return Text(words.printable(text), style)


def prose(text: str) -> Text:
    marked = plain(text)
    marked.highlight_regex(_CODE, "cyan")
    return marked


class Paragraph:
    """Text that is wrapped between its pieces of code, and not inside one that fits on a line."""

    def __init__(self, text: Text) -> None:
        self._text = text

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        def joined(code: re.Match[str]) -> str:
            return code[0].replace(" ", _JOINING_SPACE) if len(code[0]) < options.max_width - 2 else code[0]

        text = self._text.copy()
        text.plain = re.sub(_CODE, joined, text.plain)
        for line in text.wrap(console, options.max_width):
            line.plain = line.plain.replace(_JOINING_SPACE, " ")
            yield line


def whole_report(report: Report, ascii_only: bool) -> RenderableType:
    headline = plain("unleak: ") + _verdict(report) + plain(words.headline(report))
    findings = [_finding(finding, report, ascii_only) for finding in report.findings]
    if rows := words.evidence(report):
        findings.insert(0, _evidence(rows))
    findings += [_holder_list(*found) for found in words.holder_lists(report)]
    if rows := words.account(report):
        findings.append(_evidence(rows))
    return layout(headline, [*_exhaustion(report), *findings], words.remarks(report))


def _exhaustion(report: Report) -> list[RenderableType]:
    if (error := report.out_of_memory) is None:
        return []
    parts: list[RenderableType] = [Paragraph(plain(words.ran_out(error), "bold red") + prose(f" {error.explanation}"))]
    if error.location:
        parts.append(plain(words.LAST_RISE) + source_line(error.location))
    if fix := words.against_exhaustion(report):
        parts.append(Paragraph(Text("Fix: ", "bold green") + prose(fix)))
    return [Group(*parts)]


def _evidence(rows: list[list[str]]) -> Table:
    table = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False)
    table.add_column(rows[0][0], overflow="fold")
    for heading in rows[0][1:]:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows[1:]:
        table.add_row(*map(plain, row))
    return table


def _holder_list(heading: str, holders: Sequence[Holder]) -> RenderableType:
    return Group(plain(heading, "bold"), holder_table(holders))


def holder_table(holders: Sequence[Holder]) -> Table:
    table = Table.grid(padding=(0, 2, 0, 0))
    table.add_column(justify="right", no_wrap=True)
    table.add_column(overflow="fold")
    table.add_column(overflow="fold")
    for holder in holders:
        table.add_row(plain(size(holder.bytes)), plain(holder.name, "cyan"), prose(words.contents(holder)))
    return table


def _comparison(reports: Mapping[str, Report], ascii_only: bool) -> RenderableType:
    findings = [_equal_findings(group, len(reports), ascii_only) for group in grouping.group_findings(reports)]
    headline = plain(f"unleak: {words.tally(reports.values())}")
    return layout(headline, [_summary(reports), *findings], grouping.group_remarks(reports))


def layout(headline: Text, sections: list[RenderableType], remarks: list[str]) -> RenderableType:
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
    return Group(heading, Padding(table, (0, 0, 0, 2)), diagnosis(gravest, ascii_only))


def _severity(finding: Finding) -> Text:
    return Text(finding.severity.capitalize(), _STYLES[finding.severity])


def _finding(finding: Finding, report: Report, ascii_only: bool) -> RenderableType:
    body = diagnosis(finding, ascii_only)
    if where := process_names.where(finding, report):
        body = Group(plain(where, "bold"), body)
    if len(report.findings) > 1 or finding.severity != report.verdict.value:
        pace = words.pace(finding, report)
        return Group(_severity(finding) + plain(f", {pace}:" if pace else ":"), body)
    return body


def source_line(location: Location) -> Text:
    return plain(words.place(location), "bold") + plain(f"   {location.source}")


def diagnosis(finding: Finding, ascii_only: bool) -> RenderableType:
    """The body of a finding, for every command: the line, the explanation, the references and the fix."""
    parts: list[RenderableType] = []
    if finding.blame:
        parts.append(source_line(finding.blame))
    elif finding.stack:
        parts.append(plain(words.function(finding.stack[0]), "bold"))
    parts.append(Paragraph(prose(words.explanation(finding))))
    if finding.stack:
        parts += [Text(), _stack_table(finding.stack)]
    if finding.chain:
        parts += [Text(), chain_table(finding.chain, finding.cycle, ascii_only)]
    for holder in finding.other_holders:
        parts.append(Text())
        if holder.blame:
            parts.append(source_line(holder.blame))
        parts += [prose(words.also_held(holder)), Text(), chain_table(holder.chain, holder.cycle, ascii_only)]
    parts.append(Text())
    if finding.held_bytes is not None:
        parts.append(Paragraph(Text("Holds now: ", "bold") + plain(words.held(finding))))
    parts.append(Paragraph(Text("Fix: ", "bold green") + prose(finding.fix)))
    if finding.proof:
        parts.append(Paragraph(Text("Proof: ", "bold green") + prose(finding.proof)))
    return Group(*parts)


def _stack_table(stack: Sequence[Frame]) -> Table:
    table = Table.grid(padding=(0, 1, 0, 0))
    table.add_column(justify="right", no_wrap=True)
    table.add_column(overflow="fold")
    for preposition, function, where in words.calls(stack):
        table.add_row(plain(preposition, "dim"), Text.assemble(plain(function, "cyan"), plain(f"   {where}", "dim")))
    return table


def chain_table(chain: Sequence[Link], is_cycle: bool, ascii_only: bool) -> RenderableType:
    """A name that is too wide for its column gets a line of its own, so that it is never broken."""
    rows = [_chain_row(chain, index, is_cycle, ascii_only) for index in range(len(chain))]
    width = max((via.cell_len for via, _ in rows if via.cell_len <= _WIDEST_VIA), default=2)
    parts: list[RenderableType] = []
    for via, what in rows:
        if via.cell_len > width:
            parts.append(via)
            via = plain(("|" if ascii_only else "│") if is_cycle else "", "cyan")
        table = Table.grid()
        table.add_column(width=width + 3)
        table.add_column(overflow="fold")
        table.add_row(via, what)
        parts.append(table)
    return Group(*parts)


def _chain_row(chain: Sequence[Link], index: int, is_cycle: bool, ascii_only: bool) -> tuple[Text, Text]:
    link = chain[index]
    via, what = link.via, link.object
    if is_cycle:
        is_last = index == len(chain) - 1
        via = ("┌─▶" if index == 0 else "└── " if is_last else "│   ") + via
        what = "back to the start" if is_last else what
    elif index:
        via = " " * (index - 1 + min(index - 1, _WIDELY_INDENTED)) + "└ " + via
    if ascii_only:
        via, what = (text.translate(str.maketrans("┌└│─▶→…", "++|->>~")) for text in (via, what))
    details = "" if what != link.object and is_cycle else words.details(link)
    return plain(via, "cyan"), plain(what) + plain(f", {details}" if details else "", "dim")
