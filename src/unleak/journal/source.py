"""The text and syntax of the program's files, as they were when each was first needed."""

import ast
import functools
import linecache
import re
import tokenize
import warnings

from unleak.findings import Location
from unleak.frameworks import AUTHORS

_NAME = "<unleak source>"
_QUIET = ("ignore", None, Warning, re.compile(_NAME), 0)


@functools.lru_cache(maxsize=512)
def _lines(file: str) -> list[str]:
    try:
        with tokenize.open(file) as stream:
            return stream.readlines()
    except (OSError, SyntaxError, ValueError) as error:
        if AUTHORS.program_frames(error):
            raise
    return linecache.getlines(file)  # notebooks keep their cells there


def text(file: str, line: int) -> str:
    lines = _lines(file)
    return lines[line - 1].strip() if 0 < line <= len(lines) else ""


def locate(file: str, line: int) -> Location:
    return Location(file, line, text(file, line))


def parse(file: str) -> ast.Module:
    """The file's syntax tree, which is empty if the source cannot be had."""
    # Python has already warned about this file. `catch_warnings` would make it repeat its other warnings.
    filters: list[object] = warnings.filters  # type: ignore[assignment]
    filters.insert(0, _QUIET)
    try:
        return ast.parse("".join(_lines(file)), _NAME)
    except SyntaxError:
        return ast.Module([], [])
    finally:
        filters.remove(_QUIET)
