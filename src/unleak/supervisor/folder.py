"""Keeps a job's report up to date in a folder that its machines share."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from unleak.findings import Report

_UNFINISHED = "Some processes were still running when they last reported, or were killed."
_FIRST_PAUSE, _LONGEST_PAUSE, _PAUSE_SHARE = 0.5, 30.0, 0.05  # seconds, and a share of the time so far


class FolderWriter:
    def __init__(self, folder: Path, so_far: Callable[[], Report | None]) -> None:
        self._path = folder / f"{socket.gethostname()}-{os.getpid()}-{int(time.time())}.json"
        self._so_far = so_far
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._write_until_the_end, daemon=True)
        self._thread.start()

    def finish(self, report: Report) -> None:
        self._is_over.set()
        self._thread.join()
        self._write(report)

    def _write_until_the_end(self) -> None:
        started, written = time.monotonic(), None
        while not self._is_over.wait(min(_FIRST_PAUSE + _PAUSE_SHARE * (time.monotonic() - started), _LONGEST_PAUSE)):
            if (report := self._so_far()) and report != written:
                with contextlib.suppress(OSError):  # a shared folder may be back by the next time
                    self._write(replace(report, limits=(*report.limits, _UNFINISHED)))
                    written = report

    def _write(self, report: Report) -> None:
        """A reader never sees half of it."""
        partial = self._path.with_suffix(".partial")
        partial.write_text(report.to_json(), encoding="utf-8")
        partial.replace(self._path)
