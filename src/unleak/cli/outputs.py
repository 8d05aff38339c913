"""Where a report goes, and the exit status that it earns."""

import argparse
import contextlib
import os
import sys
from pathlib import Path

from unleak.cli.errors import UsageError
from unleak.findings import Report, Verdict

LEAK_STATUS = 3


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", metavar="PATH", type=Path, help="also write the report as JSON")
    parser.add_argument("--strict", action="store_true", help="exit with 3 for growth and inconclusive too")


class Outputs:
    """The paths are tried at once, so that an hour's run is not lost to a typing mistake."""

    def __init__(self, options: argparse.Namespace, inputs: list[str]) -> None:
        self._json: Path | None = options.json
        self._is_strict: bool = options.strict
        if self._json:
            _check_writable(self._json, inputs)

    def deliver(self, report: Report) -> int:
        from unleak.render import terminal  # rich takes a while to import, and the program should start first

        status = (
            LEAK_STATUS
            if report.verdict is Verdict.LEAK or (self._is_strict and report.verdict is not Verdict.CLEAN)
            else 0
        )
        problem = ""
        try:
            if self._json:
                self._json.write_text(report.to_json())
        except OSError as error:
            problem = f"unleak: cannot write the report to {self._json}: {error.strerror}\n"
        with contextlib.suppress(OSError):  # the terminal may have gone, with the hang-up that ended the program
            terminal.print_report(report, sys.stderr)
            sys.stderr.write(problem)
        return status or (2 if problem else 0)


def _check_writable(path: Path, inputs: list[str]) -> None:
    try:
        if not os.path.lexists(path):
            path.touch()
            path.unlink()
        elif any(os.path.exists(given) and path.samefile(given) for given in inputs):
            raise UsageError(f"the report would overwrite {path}")
        elif not path.is_fifo():
            path.open("a").close()
    except OSError as error:
        raise UsageError(f"cannot write the report to {path}: {error.strerror}") from None
