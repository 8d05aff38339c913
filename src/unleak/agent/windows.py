"""Reads the memory in use as time passes, and decides when a thread that is not being traced gets a new window."""

import operator
import time
from collections.abc import Callable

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
        self._below: tuple[int, int] | None = None  # the peaks since memory fell far below `_peaks`, if it has
        self._fell_at, self._patience = 0.0, pacing.LEVEL_SECONDS
        self._has_fallen = False  # the last window saw a spike, and none has seen its end
        self._large_rises = 0  # since the last window
        self._last_large_rise = 0.0

    @property
    def unseen_gain(self) -> int:
        """What memory has gained since the last window, if it has risen bit by bit and not fallen back."""
        is_lasting = self._large_rises >= pacing.RISES and not self._below
        return max(map(operator.sub, self._peaks, self._known)) if is_lasting else 0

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
        levels = (self._meters.in_use(), self._meters.drifting())
        self._meter_cost = self._clock.thread_time() - started
        before, self._last_read = self._last_read, self._clock.monotonic()
        is_large = max(map(operator.sub, levels, self._peaks)) >= pacing.LEAST_GROWTH
        if is_large:
            self._last_large_rise, self._large_rises = self._last_read, self._large_rises + 1
        if is_large or levels[0] > self._peaks[0]:
            self._last_rise = self._last_read
        self._peaks = levels if self._is_new else _each(max, levels, self._peaks)
        self._forget_spike(levels)
        if is_tracing or self._is_new:
            self._see()
            self._is_new = False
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
        wants_check = self._has_fallen or (expects_growth and has_levelled)
        is_after_jump = self._threshold > pacing.LEAST_RESIDENT_GROWTH and not expects_growth
        if is_after_jump and self._last_read - self._last_large_rise > self._patience:
            self._start_afresh()
        if is_behind and self._threshold > pacing.LEAST_GROWTH:
            if not has_levelled:  # the growth is among the snapshots that wait, so the room that is left is for its end
                return False
        elif growth >= self._threshold and (is_rested or not expects_growth):
            self._threshold = 2 * growth  # so that these, which ignore the allowance, stay few
        elif not ((is_allowed and growth >= pacing.LEAST_GROWTH) or wants_check):
            return False
        self._last_opened = now
        self._see()
        return True

    def _see(self) -> None:
        self._known, self._large_rises, self._has_fallen = self._peaks, 0, False

    def _forget_spike(self, levels: tuple[int, int]) -> None:
        """Once memory has stayed far below its peak for a while, growth is measured from there."""
        below = _each(max, levels, self._below or levels)
        if max(map(operator.sub, self._peaks, below)) < pacing.LEAST_RESIDENT_GROWTH:
            self._below = None
        elif self._below is None:
            self._below, self._fell_at = below, self._last_read
        elif self._last_read - self._fell_at < self._patience:
            self._below = below
        else:
            self._has_fallen = max(map(operator.sub, self._known, below)) >= pacing.LEAST_RESIDENT_GROWTH
            self._peaks, self._known, self._below = below, _each(min, below, self._known), None
            self._start_afresh()

    def _start_afresh(self) -> None:
        """A spike or a jump must not hide a later leak. The wait doubles, so that a sawtooth's teeth cost little."""
        self._threshold = min(self._threshold, pacing.LEAST_RESIDENT_GROWTH)
        self._patience *= pacing.BACKOFF

    def _growth(self) -> int:
        return max(self._peaks[0] - self._known[0], self._peaks[1] - self._known[1] - pacing.LEAST_RESIDENT_GROWTH)


def _each(choose: Callable[[int, int], int], one: tuple[int, int], other: tuple[int, int]) -> tuple[int, int]:
    return choose(one[0], other[0]), choose(one[1], other[1])
