"""Keeps the latest readings of a process from outside, which are all the evidence there is if it is killed."""

import contextlib
import mmap
import re
import time
from collections import deque
from dataclasses import replace
from pathlib import Path

from unleak.journal import source
from unleak.judge.events import LastSeen
from unleak.process import remote_stack
from unleak.protocol import StackLayout
from unleak.thresholds.growth import LARGE_GAIN
from unleak.thresholds.judging import MAJOR_GAIN

_KILLS = re.compile(r"^oom_kill (\d+)", re.MULTILINE)
_WHILE_LEVEL, _WHILE_JUMPING = 0.05, 0.01  # seconds between readings. A gigabyte takes under a second to fill
_LONGEST_STALL = 1.0  # seconds. At a limit the kernel first tries to reclaim memory, and the rise pauses
_KEPT = 10  # readings. The last few may be of a process whose memory the kernel is already taking back


class LastMoments:
    def __init__(self, pid: int) -> None:
        self.layout: StackLayout | None = None  # once its agent has said
        self.pause = _WHILE_LEVEL
        self._pid = pid
        self._readings: deque[LastSeen] = deque(maxlen=_KEPT)
        self._line: tuple[str, int] | None = None
        self._peak = 0
        self._started = self._rising_since = self._rose_at = self._counted_at = time.monotonic()
        self._kills = deque([_kills_for_memory()], maxlen=2)  # the newer count may already have this process's

    def last_seen(self) -> LastSeen:
        highest = max(reversed(self._readings.copy()), key=lambda reading: reading.resident, default=LastSeen())
        line = source.locate(*self._line) if self._line else None
        return replace(highest, line=line, is_by_kernel=_kills_for_memory() != self._kills[0])

    def read(self) -> None:
        with contextlib.suppress(OSError):
            if pages := int(Path(f"/proc/{self._pid}/statm").read_bytes().split()[1]):  # none once it is ending
                self._add(pages * mmap.PAGESIZE, time.monotonic())

    def _add(self, resident: int, now: float) -> None:
        last = self._readings[-1] if self._readings else LastSeen(resident, resident)
        before_rise, is_rising = last.before_rise, resident - last.resident >= MAJOR_GAIN
        if is_rising:
            self._rose_at = now
        elif now - self._rose_at > _LONGEST_STALL or resident - before_rise < LARGE_GAIN or resident < last.resident:
            before_rise, self._rising_since = resident, now
        self._readings.append(LastSeen(resident, before_rise, now - self._rising_since, now - self._started))
        is_jumping = is_rising and resident - before_rise >= LARGE_GAIN
        self.pause = _WHILE_JUMPING if is_jumping else _WHILE_LEVEL
        if self.layout and (is_jumping or resident >= self._peak + MAJOR_GAIN):
            self._peak = max(resident, self._peak)
            self._line = remote_stack.users_line(self._pid, self.layout) or self._line
        if now - self._counted_at > _LONGEST_STALL:
            self._counted_at = now
            self._kills.append(_kills_for_memory())


def _kills_for_memory() -> list[str]:
    """By the kernel, on the whole machine."""
    with contextlib.suppress(OSError):
        return _KILLS.findall(Path("/proc/vmstat").read_text())
    return []
