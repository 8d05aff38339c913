"""Reads a process's resident memory, from outside."""

import contextlib
import os
import re
import threading
import time
from pathlib import Path

from unleak.judge.children import ChildHistory
from unleak.supervisor.last_moments import LastMoments

_FIELDS = re.compile(r"^(Name|RssAnon|VmLib):\s*(\S+)", re.MULTILINE)


def read(pid: int, history: ChildHistory | None, snapshots: int = 0) -> ChildHistory | None:
    with contextlib.suppress(OSError, KeyError):  # it has just ended
        fields = dict(_FIELDS.findall(Path(f"/proc/{pid}/status").read_text(errors="replace")))
        if history is None or history.libraries != fields["VmLib"]:  # it grows while it imports, and must
            history = ChildHistory(pid, fields["Name"], fields["VmLib"], snapshots)
        history.add(time.monotonic(), int(fields["RssAnon"]) * 1024)
    return history


def pause(started: float) -> float:
    return max(0.1, min((time.monotonic() - started) / 100, 5.0))


class Meter:
    """Of a process that has an agent."""

    def __init__(self, pid: int, connection: tuple[int, int] | None) -> None:
        """`connection` is the agent's descriptor in that process, and its inode."""
        self.history = ChildHistory(pid, "", "", 0)
        self.has_closed_connection = False
        self.moments = LastMoments(pid)
        self._connection = connection
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._read_until_the_end, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        self._is_over.set()
        self._thread.join()

    def _read_until_the_end(self) -> None:
        started = time.monotonic()
        due = started + pause(started)
        while not self._is_over.wait(self.moments.pause):
            self.moments.read()
            if time.monotonic() >= due:
                self.history = read(self.history.pid, self.history) or self.history
                self.has_closed_connection = self.has_closed_connection or self._is_connection_closed()
                due = time.monotonic() + pause(started)

    def _is_connection_closed(self) -> bool:
        if self._connection is None:
            return False
        (descriptor, inode), folder = self._connection, f"/proc/{self.history.pid}"
        try:
            return os.readlink(f"{folder}/fd/{descriptor}") != f"socket:[{inode}]"
        except OSError as error:  # a process that ends loses its memory before its files
            return isinstance(error, FileNotFoundError) and os.path.exists(f"{folder}/exe")
