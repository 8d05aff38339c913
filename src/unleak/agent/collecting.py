"""Decides when `--collect` runs `unleak.collect()`."""

import atexit
import contextlib
import os
import threading
import time
from typing import final

from unleak.agent.clock import Clock
from unleak.collector import collect
from unleak.findings import Collected
from unleak.process.meters import Meters

_LEAST_GROWTH = 16_000_000
_ALLOWANCE = 0.1  # of the program's time
_CREDIT = 10.0  # seconds
_POLL_SECONDS = 0.1
_METER_SHARE = 0.005  # of the time, since asking malloc is slow on a fragmented heap
_collecting_in: set[int] = set()  # by pid, since a forked child has no such thread


@final
class CollectPolicy:
    """A collection is due when memory has grown by a threshold. That doubles while collections free little, or
    cost too much, so a healthy program pays for only a few."""

    def __init__(self, meters: Meters, clock: Clock = time) -> None:
        self.collected = Collected()
        self.left: set[str] = set()
        self._meters = meters
        self._clock = clock
        self._floor: int | None = None
        self._threshold = _LEAST_GROWTH
        self._started = self._clock.monotonic()
        self._spent = 0.0

    def is_due(self) -> bool:
        return self._floor is not None and self._meters.in_use() - self._floor >= self._threshold

    def between_steps(self) -> bool:
        """Whether it collected. Call it only after a loop's first snapshots, which must still find the cycles."""
        if self._floor is None:
            self._floor = self._meters.in_use()
        if not self.is_due():
            return False
        started, before = self._clock.monotonic(), self._meters.in_use()
        result = collect()
        self._floor = self._meters.in_use()
        self._spent += self._clock.monotonic() - started
        self.left = set(result.left)
        total = self.collected
        self.collected = Collected(total.runs + 1, total.cycles + result.cycles, total.bytes + result.bytes)
        was_useful = max(result.bytes, before - self._floor) >= self._threshold / 4
        if was_useful and self._spent <= _CREDIT + _ALLOWANCE * (self._clock.monotonic() - self._started):
            self._threshold = max(self._threshold // 2, _LEAST_GROWTH)
        else:
            self._threshold = max(min(2 * self._threshold, self._meters.free // 4), _LEAST_GROWTH)
        return True


def collect_for_good() -> None:
    """Keep collecting after `unleak attach` has left. Run it in a thread of its own."""
    if (pid := os.getpid()) in _collecting_in:
        return
    _collecting_in.add(pid)
    # After the exit handlers, Python ends a thread that wants the GIL. Inside a framework's C++, that aborts the job.
    at_work = threading.Lock()
    atexit.register(lambda: os.getpid() == pid and at_work.acquire())
    policy = CollectPolicy(meters := Meters())
    while True:
        started, has_collected = time.thread_time(), False
        with at_work, contextlib.suppress(Exception):  # Python would print it on the program's stderr
            meters.refresh(with_free=policy.is_due())
            has_collected = policy.between_steps()
        time.sleep(max(_POLL_SECONDS, 0 if has_collected else (time.thread_time() - started) / _METER_SHARE))
