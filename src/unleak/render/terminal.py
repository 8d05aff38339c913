"""The report for a terminal or a log file. It is built from `Text`, so the program's words are never markup."""

from typing import TextIO

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from unleak.findings import Finding, Report, Verdict
from unleak.render import words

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
    console = _console(stream)
    with console.capture() as capture:
        console.print(_report(report, console.options.ascii_only))
    stream.write("\n" + "".join(f"{line.rstrip()}\n" for line in capture.get().splitlines()))
    stream.flush()


def print_alert(finding: Finding, stream: TextIO) -> None:
    where = f" at {words.place(finding.blame)}" if finding.blame else ""
    line = _text("unleak: ") + Text("LEAK", _STYLES["leak"]) + _text(f"{where}, {words.rate(finding)}. Report at exit.")
    _console(stream).print(line, soft_wrap=True)


def _console(stream: TextIO) -> Console:
    console = Console(file=stream, highlight=False, force_jupyter=False)
    console.width = min(console.width, _WIDEST)
    return console


def _text(text: str, style: str = "") -> Text:
    return Text(words.printable(text), style)


def _prose(text: str) -> Text:
    prose = _text(text)
    prose.highlight_regex(r"`[^`]*`", "cyan")
    return prose


def _report(report: Report, ascii_only: bool) -> RenderableType:
    verdict = report.verdict.upper() if report.verdict in (Verdict.LEAK, Verdict.GROWTH) else report.verdict.value
    parts: list[RenderableType] = [
        _text("unleak: ") + Text(verdict, _STYLES[report.verdict]) + _text(words.headline(report))
    ]
    parts += [Padding(_finding(finding, report, ascii_only), (1, 0, 0, 2)) for finding in report.findings]
    if remarks := [_text(remark, "dim") for remark in words.remarks(report)]:
        parts.append(Padding(Group(*remarks), (1, 0, 0, 2)))
    return Group(*parts)


def _finding(finding: Finding, report: Report, ascii_only: bool) -> RenderableType:
    parts: list[RenderableType] = []
    if len(report.findings) > 1 or finding.severity != report.verdict.value or set(finding.devices) - {"cpu"}:
        loop = (
            f" (loop at {words.place(finding.loop.location)})" if finding.loop and finding.loop != report.loop else ""
        )
        rate = f", {words.rate(finding)}{loop}" if finding.bytes_per_step else ""
        parts.append(Text(finding.severity.capitalize(), _STYLES[finding.severity]) + _text(rate + ":"))
    explanation = finding.explanation
    if finding.blame:
        parts.append(_text(words.place(finding.blame), "bold") + _text(f"   {finding.blame.source}"))
    elif explanation[:1].islower():
        explanation = f"A line that unleak did not see {explanation}"
    parts.append(_prose(explanation))
    if finding.chain:
        parts.append(Padding(_chain(finding, ascii_only), (1, 0, 0, 0)))
    parts.append(Padding(Text("Fix: ", "bold green") + _prose(finding.fix), (1, 0, 0, 0)))
    return Group(*parts)


def _chain(finding: Finding, ascii_only: bool) -> Table:
    table = Table.grid(padding=(0, 3, 0, 0))
    table.add_column(overflow="fold", max_width=_WIDEST_VIA)
    table.add_column(overflow="fold")
    for index, link in enumerate(finding.chain):
        via, what = link.via, link.object
        if finding.cycle:
            is_last = index == len(finding.chain) - 1
            via = ("┌─▶" if index == 0 else "└── " if is_last else "│   ") + via
            what = "back to the start" if is_last else what
        elif index:
            via = "  " * min(index - 1, _DEEPEST) + "└ " + via
        if ascii_only:
            via, what = (text.translate(str.maketrans("┌└│─▶→…", "++|->>~")) for text in (via, what))
        details = "" if what != link.object and finding.cycle else words.details(link)
        table.add_row(_text(via, "cyan"), _text(what) + _text(f", {details}" if details else "", "dim"))
    return table
