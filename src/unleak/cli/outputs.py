"""Where a report goes, and the exit status that it earns."""

import argparse
import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from unleak.cli.errors import UsageError
from unleak.cli.output_files import HTML, JSON, FileFormat, OutputFile
from unleak.event_log import EventLog, command_of
from unleak.findings import Report, Verdict

LEAK_STATUS = 3
UNWRITTEN_STATUS = 2

_LOG = FileFormat("an event log", lambda path: command_of(path) is not None)


def add_options(parser: argparse.ArgumentParser) -> None:
    add_files(parser)
    add_strict(parser)


def add_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", metavar="PATH", type=Path, help="also write the report as JSON")
    add_html(parser)
    parser.epilog = "In a PATH, {rank} stands for the RANK environment variable, or 0 if that is not set."


def add_html(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", metavar="PATH", type=Path, help="also write the report as one HTML page")


def add_log(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--log", metavar="PATH", type=Path, help="save the event log, to send with a bug report")


def add_strict(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--strict", action="store_true", help="exit with 3 for growth and inconclusive too")


class Outputs:
    def __init__(self, options: argparse.Namespace) -> None:
        formats = {"json": JSON, "html": HTML, "log": _LOG}
        paths = {name: _with_rank(path) for name in formats if (path := getattr(options, name, None))}
        self._files = {name: OutputFile(path, formats[name]) for name, path in paths.items()}
        self._is_strict: bool = getattr(options, "strict", False)
        self.log = EventLog(options.command) if "log" in paths else None  # for the command to add its events to
        for one, other in itertools.combinations(paths, 2):
            if os.path.realpath(paths[one]) == os.path.realpath(paths[other]):
                raise UsageError(f"--{one} and --{other} both name {paths[other]}")

    def write(self, as_json: Callable[[], str], as_page: Callable[[], str]) -> str:
        """Write each file that was asked for. Returns the lines that say what went wrong, if anything did."""
        texts = {"json": as_json, "html": as_page}
        problems = [file.write(texts[name]().encode()) for name, file in self._files.items() if name in texts]
        if self.log:
            problems.append(self._files["log"].write(self.log.finish()))
        return "".join(problems)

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
