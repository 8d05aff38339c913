"""Where a report goes, and the exit status that it earns."""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from unleak.cli.errors import UsageError
from unleak.cli.output_files import HTML, JSON, OutputFile
from unleak.findings import Report, Verdict

LEAK_STATUS = 3
UNWRITTEN_STATUS = 2


def add_options(parser: argparse.ArgumentParser) -> None:
    add_files(parser)
    add_strict(parser)


def add_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", metavar="PATH", type=Path, help="also write the report as JSON")
    add_html(parser)
    parser.epilog = "In a PATH, {rank} stands for the RANK environment variable, or 0 if that is not set."


def add_html(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", metavar="PATH", type=Path, help="also write the report as one HTML page")


def add_strict(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--strict", action="store_true", help="exit with 3 for growth and inconclusive too")


class Outputs:
    def __init__(self, options: argparse.Namespace) -> None:
        self._json = OutputFile(_with_rank(options.json), JSON) if options.json else None
        self._html = OutputFile(_with_rank(options.html), HTML) if options.html else None
        self._is_strict: bool = getattr(options, "strict", False)
        if self._json and self._html and os.path.realpath(self._json.path) == os.path.realpath(self._html.path):
            raise UsageError(f"--json and --html both name {self._html.path}")

    def write(self, as_json: Callable[[], str], as_page: Callable[[], str]) -> str:
        """The lines that say what went wrong, if anything did."""
        files = (self._json, as_json), (self._html, as_page)
        return "".join(file.write(text().encode()) for file, text in files if file)

    def deliver(self, report: Report) -> int:
        from unleak.report import (  # rich takes a while to import, and the program should start first
            annotations,
            terminal,
        )

        problems = self.write(report.to_json, lambda: page({"": report}))
        with contextlib.suppress(OSError):  # the terminal may have gone, with the hang-up that ended the program
            with annotations.annotated([report], sys.stderr):
                terminal.print_report(report, sys.stderr)
            sys.stderr.write(problems)
        return exit_status([report], self._is_strict, has_failed=bool(problems))


def exit_status(reports: Iterable[Report], is_strict: bool, has_failed: bool) -> int:
    verdicts = {report.verdict for report in reports}
    if Verdict.LEAK in verdicts or (is_strict and verdicts != {Verdict.CLEAN}):
        return LEAK_STATUS
    return UNWRITTEN_STATUS if has_failed else 0


def make_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write the report to {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise UsageError(f"cannot write the report to {folder}: permission denied")
    return folder.absolute()


def page(reports: Mapping[str, Report]) -> str:
    from unleak.report import html  # jinja2 is as slow to import as rich

    return html.page(reports)


def _with_rank(path: Path) -> Path:
    return Path(str(path).replace("{rank}", os.environ.get("RANK") or "0"))
