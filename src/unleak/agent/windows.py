"""Reads the memory in use as time passes, and decides when a thread that is not being traced gets a new window."""

import time

from unleak.agent.account import Credit, is_affordable
from unleak.agent.clock import Clock
from unleak.process.meters import Meters
from unleak.thresholds import pacing


class WindowPolicy:
    def __init__(self, meters: Meters, clock: Clock = time) -> None:
        self.spent = 0.0  # seconds that all windows have cost
        self.flat_seconds = 0.0  # in all, while no step was counted
        self._meters = meters
        self._clock = clock
        self._started = self._last_read = self._last_rise = self._last_opened = clock.monotonic()
        self._first_closed = 0.0
        self._peaks = self._known = (0, 0)  # allocated bytes, and those that drift more: now, and at the last window
        self._threshold = pacing.LEAST_GROWTH
        self._meter_cost = 0.0
        self._is_new = False

    def are_meters_due(self) -> bool:
        """On a fragmented heap, asking malloc takes milliseconds."""
        now = self._clock.monotonic()
        return now - self._last_read >= max(min((now - self._started) / 200, 0.25), 0.04, 300 * self._meter_cost)

    def forget_peaks(self) -> None:
        """A new loop has peaks of its own, which may lie far below those of loading the data."""
        self._is_new = True

    def read_meters(self, is_tracing: bool, is_counting: bool = False) -> None:
        """Growth during a window is seen by its snapshots, and so is no reason for another window."""
        self._meters.refresh(with_free=is_tracing or is_counting)
        started = self._clock.thread_time()
        levels = (self._meters.in_use(), self._meters.resident + self._meters.unallocated_on_devices())
        self._meter_cost = self._clock.thread_time() - started
        before, self._last_read = self._last_read, self._clock.monotonic()
        if levels[0] > self._peaks[0]:
            self._last_rise = self._last_read
        self._peaks = levels if self._is_new else (max(levels[0], self._peaks[0]), max(levels[1], self._peaks[1]))
        if is_tracing or self._is_new:
            self._known, self._is_new = self._peaks, False
        elif self._growth() < pacing.LEAST_GROWTH and not is_counting:
            self.flat_seconds += self._last_read - before

    def can_afford(self, credit: float) -> bool:
        return is_affordable(self.spent, credit, self._clock.monotonic() - self._started)

    def is_due(self, closed_at: float, expects_growth: bool, is_behind: bool) -> bool:
        """Whether memory has grown, or growth that was found has to be checked again."""
        now, growth = self._clock.monotonic(), self._growth()
        self._first_closed = self._first_closed or closed_at
        is_rested = now - closed_at >= min(pacing.REST_SHARE * (now - self._started), pacing.LONGEST_REST)
        is_allowed = is_rested and self.can_afford(Credit.WINDOWS)
        has_levelled = now - self._last_rise > max(
            pacing.LEVEL_SECONDS,
            pacing.LEVEL_SHARE * (now - self._first_closed),
            pacing.LEVEL_BACKOFF * (self._last_opened - self._last_rise),
        )
        if is_behind and self._threshold > pacing.LEAST_GROWTH:
            if not has_levelled:  # the growth is among the snapshots that wait, so the room that is left is for its end
                return False
        elif growth >= self._threshold and (is_rested or not expects_growth):
            self._threshold = 2 * growth  # so that these, which ignore the allowance, stay few
        elif not ((is_allowed and growth >= pacing.LEAST_GROWTH) or (expects_growth and has_levelled)):
            return False
        self._last_opened = now
        self._known = self._peaks
        return True

    def _growth(self) -> int:
        return max(self._peaks[0] - self._known[0], self._peaks[1] - self._known[1] - pacing.LEAST_RESIDENT_GROWTH)
