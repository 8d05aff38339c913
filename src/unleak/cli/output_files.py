"""Writes a report or a patch. It overwrites only an empty file, or one that unleak wrote in the same format."""

import itertools
import os
import re
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from unleak.cli.errors import UsageError
from unleak.plain_data import InvalidData

_HEAD_BYTES = 1 << 14  # enough for a page's title, or a diff's two paths and its first hunk's header


class FileFormat(NamedTuple):
    name: str
    is_ours: Callable[[Path], bool]  # whether unleak wrote this file, in this format


def _is_saved_report(path: Path) -> bool:
    # Imported late, since this check comes before the program starts.
    from unleak.peak.results import PeakReport
    from unleak.report import saved

    try:
        saved.load(str(path), with_peak=PeakReport)
    except InvalidData:
        return False
    return True


def _starts_with(pattern: bytes) -> Callable[[Path], bool]:
    def matches(path: Path) -> bool:
        with path.open("rb") as file:
            return re.match(pattern, file.read(_HEAD_BYTES)) is not None

    return matches


JSON = FileFormat("a JSON report", _is_saved_report)
HTML = FileFormat(
    "an HTML report", _starts_with(rb'\s*<!DOCTYPE html>\s*<html lang="en">\s*<head>(\s*<meta .*>)+\s*<title>unleak: ')
)
PATCH = FileFormat("a patch", _starts_with(rb"--- a/.*\n\+\+\+ b/.*\n@@ [-+, \d]+ @@ unleak fix\n"))


class OutputFile:
    """The path is checked before the job starts, so that a typing mistake does not cost an hour's run."""

    def __init__(self, path: Path, file_format: FileFormat) -> None:
        self.path, self._format = path, file_format
        try:
            if not os.path.lexists(path):
                path.touch()
                path.unlink(missing_ok=True)  # another rank may be trying the same path
            elif self._is_taken():
                raise UsageError(f"that would overwrite {path}, which is not {file_format.name} from unleak")
            elif not path.is_fifo():
                path.open("a").close()
        except OSError as error:
            raise UsageError(self._cannot_write(error)) from None

    def write(self, content: bytes) -> str:
        """Return a line that says what went wrong, or "" on success."""
        try:
            if self._is_taken():
                spare = self._write_beside(content)
                return f"unleak: another program wrote {self.path} during the run, so unleak wrote {spare} instead\n"
            with self.path.open("ab" if self._is_standard_stream() else "wb") as file:
                file.write(content)
        except OSError as error:
            return f"unleak: {self._cannot_write(error)}\n"
        return ""

    def _is_taken(self) -> bool:
        try:
            found = self.path.stat()
        except FileNotFoundError:
            return False
        has_content = stat.S_ISREG(found.st_mode) and found.st_size > 0
        return has_content and not (self._is_standard_stream() or self._format.is_ours(self.path))

    def _is_standard_stream(self) -> bool:
        """Whether the path is our stdout or stderr. If the shell redirected that to a log, the log is appended to."""
        streams = (os.fstat(stream.fileno()) for stream in (sys.__stdout__, sys.__stderr__) if stream)
        return self.path.exists() and any(os.path.samestat(self.path.stat(), stream) for stream in streams)

    def _write_beside(self, content: bytes) -> Path:
        names = (self.path.with_stem(f"{self.path.stem}.unleak-{number}") for number in itertools.count(1))
        spare = next(name for name in names if not os.path.lexists(name))
        with spare.open("xb") as file:
            file.write(content)
        return spare

    def _cannot_write(self, error: OSError) -> str:
        return f"cannot write the {self._format.name.split()[-1]} to {self.path}: {error.strerror}"
