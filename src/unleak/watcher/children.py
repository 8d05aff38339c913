"""Reads the meters of the program's child processes, from outside."""

import contextlib
import re
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from unleak.diagnosis.children import ChildGrowth, child_growth
from unleak.diagnosis.trend import Point

_MOST_READINGS = 64
_LEAST_SNAPSHOTS = 2
_LONG_LIFE = 120.0  # seconds
_FIELDS = re.compile(r"^(Name|RssAnon|VmLib):\s*(\S+)", re.MULTILINE)


@dataclass
class _Child:
    name: str
    libraries: str  # the size of its loaded code
    snapshots_before: int
    readings: list[Point] = field(default_factory=list)

    def read(self, seconds: float, nbytes: int) -> None:
        """The readings stay evenly spaced, and few."""
        readings = self.readings
        if len(readings) > _MOST_READINGS:
            del readings[1::2]
        if len(readings) < 2 or seconds - readings[-1].step >= 0.5 * (readings[1].step - readings[0].step):
            readings.append(Point(seconds, nbytes))


class Children:
    def __init__(self, program: int) -> None:
        self.snapshots = 0  # taken of the program so far
        self.ours: deque[int] = deque(maxlen=100)  # pids that are unleak's
        self._program = program
        self._living: dict[int, _Child] = {}
        self._growing: deque[ChildGrowth] = deque(maxlen=100)
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._keep_watch, daemon=True)
        self._thread.start()

    def finish(self) -> list[ChildGrowth]:
        self._is_over.set()
        self._thread.join()
        last = [growth for pid in list(self._living) if (growth := self._judge(pid))]
        # Workers that are made anew for each epoch do not add up.
        return last or sorted(self._growing, key=lambda growth: growth.gain)[-1:]

    def _keep_watch(self) -> None:
        """Finding the children means reading every process of the machine, so it is done less often."""
        started = next_search = time.monotonic()
        pids: set[int] = set()
        while not self._is_over.wait(max(0.1, min((time.monotonic() - started) / 100, 5.0))):
            if self.snapshots and time.monotonic() >= next_search:
                before = time.thread_time()
                with contextlib.suppress(psutil.Error):
                    pids = {child.pid for child in psutil.Process(self._program).children(recursive=True)}
                next_search = time.monotonic() + 100 * (time.thread_time() - before)
            self._read_all(pids - set(self.ours))

    def _read_all(self, pids: set[int]) -> None:
        for pid in self._living.keys() - pids:
            if growth := self._judge(pid):
                self._growing.append(growth)
        for pid in pids:
            with contextlib.suppress(OSError, KeyError):  # it has just ended
                fields = dict(_FIELDS.findall(Path(f"/proc/{pid}/status").read_text(errors="replace")))
                child = self._living.get(pid)
                if child is None or child.libraries != fields["VmLib"]:  # it grows while it imports, and must
                    child = self._living[pid] = _Child(fields["Name"], fields["VmLib"], self.snapshots)
                child.read(time.monotonic(), int(fields["RssAnon"]) * 1024)

    def _judge(self, pid: int) -> ChildGrowth | None:
        """Only if it worked beside the loop. One that the program waited for, such as a compiler, may grow."""
        child = self._living.pop(pid)
        life = child.readings[-1].step - child.readings[0].step if child.readings else 0
        is_beside = self.snapshots - child.snapshots_before >= _LEAST_SNAPSHOTS or life >= _LONG_LIFE
        return child_growth(pid, child.name, child.readings) if is_beside and pid not in self.ours else None
