"""Finds the source line of a call."""

import functools
import os
from pathlib import Path

from unleak.findings import Location


def locate(module: str, file: str, line: int) -> Location:
    path, lines = _read(module, file)
    return Location(path, line, lines[line - 1].strip() if line <= len(lines) else "")


@functools.cache
def _read(module: str, file: str) -> tuple[str, list[str]]:
    """Cargo's paths are relative to the project, which is some folder above the executable."""
    for folder in (*Path(os.path.realpath(module)).parents, Path()):
        path = os.path.normpath(folder / file)
        if os.path.isfile(path) and os.access(path, os.R_OK):
            with open(path, encoding="utf-8", errors="replace") as text:
                return path, text.readlines()
    return os.path.normpath(file), []
