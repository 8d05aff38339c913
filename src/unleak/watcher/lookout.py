"""Between windows nothing is traced. This decides when another window is worth its cost."""

import time
from types import FrameType
from typing import TYPE_CHECKING

from unleak.heap import frames
from unleak.heap.authors import Author
from unleak.watcher.codes import Codes
from unleak.watcher.meters import Meters

if TYPE_CHECKING:
    from unleak.watcher.tracer import ThreadTracer

_ALLOWANCE = 0.006  # of the program's time
_OPENING_CREDIT = 3.0  # seconds, for finding new loops
_LEAST_GROWTH = 256_000
_LEAST_RESIDENT_GROWTH = 16_000_000
_LONGEST_REST = 60.0
_PLATEAU_BACKOFF = 8
_LONGEST_MUTE = 0.5


class Lookout:
    def __init__(self, codes: Codes, meters: Meters) -> None:
        self._codes = codes
        self._meters = meters
        self._started = self._last_read = self._last_rise = self._last_opened = time.monotonic()
        self._first_closed = 0.0
        self._peaks = self._marks = (0, 0)  # of the allocated and the resident bytes
        self._threshold = _LEAST_GROWTH
        self._meter_cost = 0.0
        self.flat_seconds = 0.0  # in all, between windows

    def are_meters_due(self) -> bool:
        """On a fragmented heap, asking malloc takes milliseconds."""
        now = time.monotonic()
        return now - self._last_read >= max(min((now - self._started) / 200, 0.25), 0.04, 300 * self._meter_cost)

    def read_meters(self, is_watching: bool) -> None:
        """While a window is open it sees for itself, so what grows meanwhile is no news afterwards."""
        self._meters.refresh(with_free=is_watching)
        started = time.thread_time()
        levels = (self._meters.in_use(), self._meters.resident)
        self._meter_cost, before, self._last_read = time.thread_time() - started, self._last_read, time.monotonic()
        if levels[0] > self._peaks[0]:
            self._last_rise = time.monotonic()
        self._peaks = (max(levels[0], self._peaks[0]), max(levels[1], self._peaks[1]))
        if is_watching:
            self._peaks = self._marks = levels if levels[0] < self._marks[0] / 2 else self._peaks
        elif self._growth() < _LEAST_GROWTH:
            self.flat_seconds += self._last_read - before

    def has_lost_track(self, tracer: "ThreadTracer", top: FrameType) -> bool:
        """Whether a muted call has ended unnoticed, or has turned out to run the user's code."""
        runs_user_code = False
        for frame in frames.stack(top):
            is_user = self._codes.of(frame).author is Author.USER
            if id(frame) == tracer.muted_frame:
                return runs_user_code and not is_user and time.monotonic() - tracer.muted_at > _LONGEST_MUTE
            runs_user_code = runs_user_code or is_user
        return True

    def has_moved_on(self, tracer: "ThreadTracer", top: FrameType, spent: float) -> bool:
        """Whether the thread has left the loop that was judged, and so may be in a new one."""
        if spent > _OPENING_CREDIT + _ALLOWANCE * (time.monotonic() - self._started) or not self.runs_program(top):
            return False
        span = tracer.root and tracer.root.nest.is_judged and tracer.root.span
        return not span or not any(
            f.f_code.co_filename == span.file and span.covers(f.f_lineno or 0) for f in frames.stack(top)
        )

    def runs_program(self, top: FrameType) -> bool:
        return any(self._codes.of(frame).author in (Author.USER, Author.LIBRARY) for frame in frames.stack(top))

    def wants_another_look(self, closed_at: float, spent: float, expects_growth: bool, is_behind: bool) -> bool:
        """Whether memory has grown, or growth that was found has to be checked again."""
        now = time.monotonic()
        self._first_closed = self._first_closed or closed_at
        age = now - self._first_closed
        growth = self._growth()
        is_rested = now - closed_at >= min((now - self._started) / 3, _LONGEST_REST)
        is_affordable = is_rested and spent <= 1.0 + _ALLOWANCE * (now - self._started)
        # One look at the plateau may be too brief to settle it, so more follow, ever more rarely.
        level_when_seen = self._last_opened - self._last_rise
        has_levelled = now - self._last_rise > max(0.15, age / 10, _PLATEAU_BACKOFF * level_when_seen)
        if is_behind and self._threshold > _LEAST_GROWTH:
            if not has_levelled:  # the growth is among the snapshots that wait, so the room that is left is for its end
                return False
        elif growth >= self._threshold and (is_rested or not expects_growth):
            self._threshold = 2 * growth  # so that these, which ignore the allowance, stay few
        elif not ((is_affordable and growth >= _LEAST_GROWTH) or (expects_growth and has_levelled)):
            return False
        self._last_opened = now
        self._marks = self._peaks
        return True

    def _growth(self) -> int:
        return max(self._peaks[0] - self._marks[0], self._peaks[1] - self._marks[1] - _LEAST_RESIDENT_GROWTH)
