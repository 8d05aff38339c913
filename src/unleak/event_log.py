"""The event log: everything that the judge was told about a run, so that its verdict can be replayed.

The file is gzipped JSON lines. The first line names the command, and each later one is an event of one process. It is
not a stable format: read it with the version of unleak that wrote it.
"""

import gzip
import io
import json
import re
import threading
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from unleak.plain_data import InvalidData, from_plain, to_plain

JOB = 0  # in place of a process's number, for an event of the whole job

_OPENING = b'{"unleak log of": '
_LONGEST_LINE = 256_000_000  # bytes. It keeps a crafted file from filling the memory
_QUOTED = re.compile(r"""(?<![\w`])(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")  # and not an apostrophe
_SOURCE = "source"  # the field that quotes a line of the program


class EventLog:
    """Collects events from any thread. It is kept compressed in memory, so a full disk cannot disturb the run."""

    def __init__(self, command: str) -> None:
        self._content = io.BytesIO()
        self._file = gzip.GzipFile(fileobj=self._content, mode="wb", compresslevel=6, mtime=0)
        self._file.write(_OPENING + json.dumps(command).encode() + b"}\n")
        self._aliases: dict[str, str] = {}
        self._lock = threading.Lock()

    def add(self, event: object, process: int = JOB) -> None:
        """`event` is an annotated dataclass or named tuple."""
        plain = to_plain(event)
        with self._lock:
            line = json.dumps([process, type(event).__name__, self._without_data(plain)], separators=(",", ":"))
            self._file.write(line.encode() + b"\n")

    def replace_with(self, content: bytes) -> None:
        """Take over the finished log of the forked process that has received the events."""
        self.finish()
        self._content = io.BytesIO(content)

    def finish(self) -> bytes:
        """The content of the file."""
        with self._lock:
            self._file.close()
            return self._content.getvalue()

    def _without_data(self, value: Any) -> Any:
        """Reference paths and errors quote dict keys, which may be data, such as a name. Each gets an alias."""
        if isinstance(value, str):
            return _QUOTED.sub(self._alias, value)
        if isinstance(value, dict):
            return {name: item if name == _SOURCE else self._without_data(item) for name, item in value.items()}
        return [self._without_data(item) for item in value] if isinstance(value, list) else value

    def _alias(self, quoted: re.Match[str]) -> str:
        return self._aliases.setdefault(quoted[0][1:-1], f"'key{len(self._aliases) + 1}'")


def command_of(path: str | Path) -> str | None:
    """The command that wrote this log, or None if the file is not one."""
    try:
        with gzip.open(path) as file:
            opening = file.readline(100)
        return str(next(iter(json.loads(opening).values()))) if opening.startswith(_OPENING) else None
    except (OSError, EOFError, ValueError, zlib.error):
        return None


def read(path: str | Path, event_types: Iterable[type]) -> Iterator[tuple[int, Any]]:
    """Each event with the number of its process. Raises `InvalidData`."""
    by_name = {event_type.__name__: event_type for event_type in event_types}
    try:
        with gzip.open(path) as file:
            file.readline(_LONGEST_LINE)
            while line := file.readline(_LONGEST_LINE):
                process, name, plain = json.loads(line)
                if name not in by_name:
                    raise InvalidData("another version of unleak wrote this log")
                yield from_plain(process, int, "a process's number"), from_plain(plain, by_name[name], name)
    except (OSError, EOFError, ValueError, TypeError, RecursionError, zlib.error):
        raise InvalidData("it is truncated or damaged") from None
