"""`unleak report`: show saved reports."""

import argparse
import io
import os
import sys
from collections.abc import Mapping

from unleak.cli import outputs
from unleak.cli.errors import UsageError
from unleak.findings import Report

SUMMARY = "show saved JSON reports, alone or side by side"
USAGE = "unleak report [OPTIONS] FILE..."


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="+", help="a report that --json saved")
    outputs.add_shared_options(parser)


def execute(options: argparse.Namespace) -> int:
    reports = {file: _load(file) for file in options.files}
    if options.html:
        outputs.check_writable(options.html, inputs=options.files)
    problems = [outputs.write_html(options.html, reports) if options.html else "", _print(reports)]
    sys.stderr.write("".join(problems))
    return outputs.exit_status(reports.values(), options.strict, has_failed=any(problems))


def _load(file: str) -> Report:
    # Imported late, since `unleak run` loads this module too, before it starts the program.
    from unleak import saved
    from unleak.render import words

    try:
        return saved.load(file)
    except saved.UnreadableReport as error:
        raise UsageError(words.printable(f"cannot read {file}: {error}")) from None


def _print(reports: Mapping[str, Report]) -> str:
    """The line that says what went wrong, if anything did."""
    from unleak.render import terminal

    if sys.stdout is None:  # closed, by a caller who wants only the page or the status
        return ""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr is, where `unleak run` prints
    try:
        terminal.print_reports(reports, sys.stdout)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        if not isinstance(error, BrokenPipeError):  # which only means that `head` has seen enough
            return f"unleak: cannot print the report: {error.strerror}\n"
    return ""
