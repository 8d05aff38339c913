"""Decides when `--collect` runs `unleak.collect()`."""

import time
from typing import final

from unleak.collector import collect
from unleak.findings import Collected
from unleak.watcher.meters import Meters

_LEAST_GROWTH = 16_000_000
_ALLOWANCE = 0.1  # of the program's time
_CREDIT = 10.0  # seconds


@final
class Cleaner:
    """A collection is due when memory has grown by a threshold. That doubles while collections free little, or
    cost too much, so a healthy program pays for only a few."""

    def __init__(self, meters: Meters) -> None:
        self.collected = Collected()
        self.left: set[str] = set()
        self._meters = meters
        self._floor: int | None = None
        self._threshold = _LEAST_GROWTH
        self._started = time.monotonic()
        self._spent = 0.0

    def is_due(self) -> bool:
        return self._floor is not None and self._meters.in_use() - self._floor >= self._threshold

    def between_steps(self) -> bool:
        """Whether it collected. Call it only after a loop's first snapshots, which must still find the cycles."""
        if self._floor is None:
            self._floor = self._meters.in_use()
        if not self.is_due():
            return False
        started, before = time.monotonic(), self._meters.in_use()
        result = collect()
        self._floor = self._meters.in_use()
        self._spent += time.monotonic() - started
        self.left = set(result.left)
        total = self.collected
        self.collected = Collected(total.runs + 1, total.cycles + result.cycles, total.bytes + result.bytes)
        was_useful = max(result.bytes, before - self._floor) >= self._threshold / 4
        if was_useful and self._spent <= _CREDIT + _ALLOWANCE * (time.monotonic() - self._started):
            self._threshold = max(self._threshold // 2, _LEAST_GROWTH)
        else:
            self._threshold = max(min(2 * self._threshold, self._meters.free // 4), _LEAST_GROWTH)
        return True
