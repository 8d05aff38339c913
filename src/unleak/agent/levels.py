"""The memory in use at the ends of one loop's steps."""

from array import array
from collections import deque
from collections.abc import Mapping

from unleak.thresholds import pacing

_MOST_KEPT = 96


class Levels:
    """Its size is fixed from the start, or its own growth would show in the readings."""

    def __init__(self) -> None:
        self.step = 0  # of the latest reading
        self.peak = self.peak_step = 0
        self.fall = 0  # the most that it has been below an earlier peak
        self.latest: deque[int] = deque(maxlen=pacing.RISES)
        self.when_due = (0, 0)  # the step and the level when a regular snapshot was last due
        self.rates: deque[float] = deque(maxlen=2)  # bytes per step, between the latest times that one was
        self.at_snapshots: deque[int] = deque(maxlen=pacing.BURST_SNAPSHOTS)
        self.is_rising = False  # at the latest snapshot
        self.apart: dict[str, Levels] = {}  # what the system charges, and see `Meters.step_level`
        self._steps, self._levels = (array("q", bytes(8 * _MOST_KEPT)) for _ in range(2))
        self._count = 0
        self._spacing = 1

    def add(self, step: int, level: int, apart: Mapping[str, int] | None = None) -> None:
        for name, nbytes in (apart or {}).items():
            (self.apart.get(name) or self.apart.setdefault(name, Levels())).add(step, nbytes)
        self.step = step
        self.fall = max(self.fall, self.peak - level)
        self.latest.append(level)
        if level > self.peak:
            self.peak, self.peak_step = level, step
        if self._count and step < self._steps[self._count - 1] + self._spacing:
            return
        if self._count == _MOST_KEPT:
            self._count, self._spacing = _MOST_KEPT // 2, 2 * self._spacing
            for kept in (self._steps, self._levels):
                kept[: self._count] = kept[::2]
        self._steps[self._count], self._levels[self._count] = step, level
        self._count += 1

    @property
    def gain(self) -> int:
        """Since the first reading."""
        return self.latest[-1] - self._levels[0]

    @property
    def largest_gain(self) -> int:
        """Of this and of the series apart from it, since the first reading."""
        return max(levels.gain for levels in (self, *self.apart.values()))

    def history(self) -> tuple[tuple[int, int], ...]:
        """Evenly spaced readings, with the highest and the latest."""
        kept = dict(zip(self._steps[: self._count], self._levels, strict=False))
        return tuple(sorted((kept | {self.peak_step: self.peak, self.step: self.latest[-1]}).items()))
