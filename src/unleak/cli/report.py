"""`unleak report`: show saved reports."""

import argparse
import glob
import io
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from unleak import event_log
from unleak.cli import outputs, replay
from unleak.cli.errors import UsageError
from unleak.cli.output_files import HTML, OutputFile
from unleak.findings import Report
from unleak.plain_data import InvalidData

if TYPE_CHECKING:
    from unleak.peak.results import PeakReport

SUMMARY = "show saved JSON reports, alone or side by side"
USAGE = "unleak report [OPTIONS] (FILE | DIR)..."
EXAMPLE = "unleak report --html both.html before.json after.json"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="+", help="what --json, --folder or --log saved")
    outputs.add_html(parser)
    outputs.add_strict(parser)


def execute(options: argparse.Namespace) -> int:
    from unleak.peak import page, showing
    from unleak.report import annotations, terminal

    loaded = {file: _load(file) for file in options.files}
    reports = {file: report for file, report in loaded.items() if isinstance(report, Report)}
    peak = next((report for report in loaded.values() if not isinstance(report, Report)), None)
    if peak and len(loaded) > 1:
        raise UsageError("a report of `unleak peak` is shown alone")
    html = OutputFile(options.html, HTML) if options.html else None

    def show() -> None:
        if peak:
            showing.print_report(peak, sys.stdout)
            return
        with annotations.annotated(reports.values(), sys.stdout):
            terminal.print_reports(reports, sys.stdout)

    problems = html.write((page.page(peak) if peak else outputs.page(reports)).encode()) if html else ""
    problems += _print(show)
    sys.stderr.write(problems)
    return outputs.exit_status(reports.values(), options.strict and not peak, has_failed=bool(problems))


def _load(file: str) -> "Report | PeakReport":
    # Imported late, since `unleak run` loads this module too, before it starts the program.
    from unleak.judge import merging
    from unleak.peak.results import PeakReport
    from unleak.report import saved, words

    if os.path.isdir(file):
        if not (names := sorted(glob.glob("*.json", root_dir=file))):
            raise UsageError(words.printable(f"cannot read {file}: there is no report in that folder"))
        found = [_load(os.path.join(file, name)) for name in names]
        reports = [report for report in found if isinstance(report, Report)]
        return merging.merge(reports) if reports else found[0]
    try:
        if command := event_log.command_of(file):
            return replay.replay(file, command)
        report: Report | PeakReport = saved.load(file, with_peak=PeakReport)
        return report
    except InvalidData as error:
        raise UsageError(words.printable(f"cannot read {file}: {error}")) from None


def _print(show: Callable[[], None]) -> str:
    """The line that says what went wrong, if anything did."""
    if sys.stdout is None:  # closed, by a caller who wants only the page or the status
        return ""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr is, where `unleak run` prints
    try:
        show()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        if not isinstance(error, BrokenPipeError):  # which only means that `head` has seen enough
            return f"unleak: cannot print the report: {error.strerror}\n"
    return ""
