"""The user's files as they were at the diagnosis: the diff to their edited text, and writing that."""

import contextlib
import difflib
import io
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from unleak.findings import Location
from unleak.frameworks import AUTHORS
from unleak.heap.authors import Author

Sources = dict[str, bytes]  # by real path


class NotWritten(Exception):
    """The message has the file and the cause."""


class Originals:
    def __init__(self, since: float) -> None:
        self.read: Sources = {}
        self._since = since

    def is_editable(self, place: Location | None) -> bool:
        """It also reads the file, the first time."""
        if place is None or not is_users(path := os.path.realpath(place.file)):
            return False
        if path not in self.read and not self._since <= os.path.getmtime(path) <= time.time():
            self.read[path] = Path(path).read_bytes()
        return path in self.read


def moved(place: Location, before: Sources, after: Sources) -> Location:
    """Where the line is after an edit."""
    if (path := os.path.realpath(place.file)) not in after:
        return place
    old, new = ([line.strip() for line in files[path].splitlines()] for files in (before, after))
    changes = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    shifts = (end - stop for _, start, stop, _, end in changes if start < place.line <= stop)
    return replace(place, line=place.line + next(shifts, 0))


def is_users(path: str) -> bool:
    return os.path.isfile(path) and AUTHORS.of_code(path, {}) is Author.USER


def diff(originals: Mapping[str, bytes], edited: Mapping[str, bytes]) -> bytes:
    """As `git apply` takes it in the working folder. The hunks' headings tell it from a diff of the user's own."""
    lines: list[bytes] = []
    for path in sorted(edited):
        name = os.fsencode(os.path.relpath(path))
        name += b"\t" * (b" " in name)
        before, after = (io.BytesIO(files[path]).readlines() for files in (originals, edited))
        lines += difflib.diff_bytes(difflib.unified_diff, before, after, b"a/" + name, b"b/" + name)
    lines = [line[:-1] + b" unleak fix\n" if line.startswith(b"@@") else line for line in lines]
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def write(originals: Mapping[str, bytes], edited: Mapping[str, bytes]) -> None:
    """All or none. The paths are real ones, so a link stays a link."""
    path = ""
    try:
        with contextlib.ExitStack() as folders:
            ready = {}
            for path, content in edited.items():
                if not os.access(path, os.W_OK):
                    raise NotWritten(f"{os.path.relpath(path)} is read-only")
                folder = folders.enter_context(tempfile.TemporaryDirectory(prefix=".unleak-", dir=Path(path).parent))
                ready[path] = _prepared(Path(folder, "edited"), path, content)
            for path in edited:
                if Path(path).read_bytes() != originals[path]:
                    raise NotWritten(f"{os.path.relpath(path)} has changed since unleak read it")
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
            folders.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            for path, prepared in ready.items():
                prepared.replace(path)
    except OSError as error:
        raise NotWritten(f"{os.path.relpath(path)}: {error.strerror}") from None


def _prepared(new: Path, path: str, content: bytes) -> Path:
    with new.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    with contextlib.suppress(PermissionError):
        os.chown(new, os.stat(path).st_uid, os.stat(path).st_gid)
    shutil.copymode(path, new)
    return new
