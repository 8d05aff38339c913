"""Reads the allocated memory after each line, to blame growth that no Python object accounts for."""

import math
import time
from collections import defaultdict
from collections.abc import Callable

from unleak.journal.lines import Line, line_at, line_id, unmetered_numbers
from unleak.thresholds import pacing

_CHANGES = 2_048
_LEAST_CHANGE = 256  # bytes
_SEARCHED = 64  # of the latest rises, for the one that a fall undoes
_AGE_PENALTY = 0.02  # for each rise that has come since, beside the logarithm of the sizes' ratio


class LineGains:
    """By how much each of the latest lines has changed the bytes in use. One thread at a time reads the meter."""

    def __init__(self, meter: Callable[[], int], credit: float, clock: Callable[[], float] = time.perf_counter) -> None:
        """Reading `meter` may cost `credit` seconds by `clock`, and then a share of the run."""
        self.reader = 0  # the thread, or 0 while the meter is not read
        self._meter, self._first_credit, self._clock = meter, credit, clock
        self._started, self._spent = time.perf_counter(), 0.0
        self._level: int | None = None
        self._nest = self._count = 0
        self._changes, self._lines = unmetered_numbers(_CHANGES), unmetered_numbers(_CHANGES)

    def resume(self, thread: int, nest: int) -> None:
        """Between steps: read on, once several steps are affordable. A release must be seen with its allocation."""
        if nest != self._nest:  # what other loops have stored is beside the point
            self.reader, self._nest, self._count = 0, nest, 0
        if self.reader != thread and self._credit() >= self._first_credit / 2:
            self.reader, self._level = thread, None

    def pause(self, thread: int) -> None:
        if self.reader == thread:
            self.reader = 0

    def read(self, line: Line | None) -> None:
        """Note how much `line`, which has run since the last call, has changed the allocated memory."""
        started = self._clock()
        before, level = self._level, self._meter()
        if before is not None and abs(level - before) >= _LEAST_CHANGE:
            index = self._count % _CHANGES
            self._changes[index], self._lines[index] = level - before, line_id(line)
            self._count += 1
        self._level = level
        self._spent += self._clock() - started
        if self._credit() <= 0:
            self.reader = 0

    def keeping_line(self, share: float = 1.0) -> Line | None:
        """The line that made about this share of the allocations that were never released, if there is one."""
        order = [index % _CHANGES for index in range(max(self._count - _CHANGES, 0), self._count)]
        kept: dict[Line | None, list[int]] = defaultdict(list)
        for index, nbytes in lasting_rises([self._changes[index] for index in order]).items():
            kept[line_at(self._lines[order[index]])].append(nbytes)
        totals = {line: steady_total(sizes) for line, sizes in kept.items()}
        expected = share * sum(totals.values())
        fitting = [line for line, total in totals.items() if total >= max(pacing.LINE_SHARE * expected, 1)]
        return min(fitting, key=lambda line: abs(math.log(totals[line] / expected)), default=None)

    def _credit(self) -> float:
        return self._first_credit + pacing.LINE_METER_SHARE * (time.perf_counter() - self._started) - self._spent


def steady_total(sizes: list[int]) -> int:
    """The sum of one line's lasting allocations, with the largest few capped. It is 0 if they are too few to tell.

    Warm-up and the unfinished step leave large ones of their own. A median would not do, since a line may leave one
    large and one small allocation in each step.
    """
    rank = max(pacing.RISES, len(sizes) // 4)
    cap = sorted(sizes)[-rank] if len(sizes) >= rank else 0
    return sum(min(size, cap) for size in sizes)


def lasting_rises(changes: list[int]) -> dict[int, int]:
    """What remains of each allocation, by index. Each drop is matched to a recent allocation of similar size."""
    rises: list[tuple[int, int]] = []  # each with its index
    for index, change in enumerate(changes):
        if change > 0:
            rises.append((index, change))
        while change <= -_LEAST_CHANGE and rises:
            ages = range(1, min(len(rises), _SEARCHED) + 1)
            _, age = min((abs(math.log(rises[-age][1] / -change)) + _AGE_PENALTY * age, age) for age in ages)
            change += rises[-age][1]  # now what is left of the one or the other
            rises[-age] = (rises[-age][0], change)
            if change < _LEAST_CHANGE:
                del rises[-age]
    return dict(rises)
