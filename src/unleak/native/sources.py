"""Finds the source line of a call."""

import itertools
import os
from pathlib import Path

from unleak.findings import Frame, Location
from unleak.native.stacks import NativeCall


def frame(call: NativeCall) -> Frame:
    location = _locate(call) if call.file and call.line else None
    return Frame(call.function, os.path.basename(call.module), location, call.offset)


def _locate(call: NativeCall) -> Location:
    """Cargo's paths are relative to the project, which is some folder above the executable."""
    for folder in (*Path(os.path.realpath(call.module)).parents, Path()):
        path = os.path.normpath(folder / call.file)
        if os.path.isfile(path) and os.access(path, os.R_OK):
            with open(path, encoding="utf-8", errors="replace") as text:
                return Location(path, call.line, next(itertools.islice(text, call.line - 1, None), "").strip())
    return Location(os.path.normpath(call.file), call.line)
