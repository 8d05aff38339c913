"""Decides at which steps to take a snapshot, and when a window of tracing has seen enough."""

import math
import threading
import time
from typing import Protocol

from unleak import frameworks
from unleak.diagnosis.snapshot import Moment
from unleak.heap.shape import HOST
from unleak.watcher.loops import Loop, Progress
from unleak.watcher.meters import Meters

_FIRST, _GAP, _BURST = 2, 3, 4  # four snapshots, three steps apart, fit into a loop of a dozen steps
_LATER = (20, 32, 46, 67)
_BACKOFF, _LIGHT_BACKOFF = 2, 5
_ENOUGH_STEPS = 67
BURST_STEPS = _FIRST + _GAP * (_BURST - 1)

# Seconds of tracing that one nest may cost: freely, until it has had enough steps, and until its first burst.
_CHEAP, _COSTLY, UNBEARABLE = 0.1, 0.8, 2.5

_IDLE_PERIOD = 150e-6
_IDLE_BYTES = 256
_RISE = 2_000
_MOST_RESTARTS = 2


class Subject(Protocol):
    """The thread that is being paced."""

    window: int

    def overhead(self) -> float:
        """Seconds that tracing has cost since the current nest or window began."""

    def photograph(self, loop: Loop, moment: Moment) -> bool: ...

    def report_idle(self, loop: Loop) -> None: ...

    def close(self) -> None: ...


class Pacer:
    def __init__(self, subject: Subject, meters: Meters) -> None:
        self._subject = subject
        self._meters = meters
        self._meter_cost = 0.0

    def ticked(self, loop: Loop) -> None:
        if loop.in_model:
            return
        if loop.seen == 1:
            loop.due, loop.burst, loop.last_snapshot, loop.restarts = _FIRST, _BURST, 0, 0
            loop.levels.clear()
        if not self._is_outranked(loop):
            if loop.seen == 1 or loop.seen >= loop.due or (loop.snapshots and self._meter_cost < 0.2 * loop.period):
                self._read_meter(loop)
            if loop.seen >= loop.due:
                self._due(loop)
        self._close_if_done(loop)

    def ended(self, loop: Loop) -> None:
        """One last look, which shows whether growth went on to the end."""
        is_outer = loop.nest.snapshots > loop.snapshots
        is_first_pass = all(outer.iterations == 0 for outer in loop.lineage() if outer is not loop)
        has_news = loop.seen - loop.last_snapshot >= (1 if is_outer else 2)
        is_long = loop.snapshots >= 3 or (loop.parent is None and is_outer and loop.seen >= 2)
        if is_first_pass and loop.this_pass > 1 and has_news and is_long and self.photograph(loop, closing=True):
            loop.due = max(loop.due, loop.seen + _GAP)

    def is_idle(self, loop: Loop) -> bool:
        """Whether the loop neither computes nor allocates, like one that reads options or fills a small list."""
        is_lazy = loop.parent is None and loop.span.header != loop.span.end and frameworks.is_lazy()
        if is_lazy or not _is_light(loop):
            return False
        return len(loop.levels) < 2 or loop.levels[-1] - loop.levels[-2] < _IDLE_BYTES * (loop.seen // 3 + 1)

    def _is_outranked(self, loop: Loop) -> bool:
        """Once a loop around it turns over, that one sets the pace: its steps end in the same state."""
        outer = loop.parent
        while outer is not None:
            is_turning = outer.window == loop.window and outer.seen >= _FIRST
            if is_turning or outer.steps_per_pass >= max(loop.steps_per_pass, BURST_STEPS):
                return True
            outer = outer.parent
        return False

    def _read_meter(self, loop: Loop) -> None:
        """A leak that starts between two sparse snapshots gets a burst of its own."""
        started = time.perf_counter()
        levels = loop.levels
        levels.append(self._meters.allocated())
        self._meter_cost = time.perf_counter() - started
        if len(levels) < 4 or not loop.snapshots:
            return
        if min(levels[1] - levels[0], levels[2] - levels[1], levels[3] - levels[2]) >= _RISE:
            if not loop.is_rising and not loop.burst and loop.restarts < _MOST_RESTARTS and not _is_light(loop):
                loop.due, loop.burst = max(loop.seen, loop.last_snapshot + _GAP), _BURST - 1
                loop.restarts += 1
            loop.is_rising = True
        elif levels[3] - levels[0] < _RISE:
            loop.is_rising = False

    def _due(self, loop: Loop) -> None:
        is_worthwhile = loop.snapshots > 1 or not self.is_idle(loop)
        if is_worthwhile and self.photograph(loop, closing=False):
            loop.burst = max(loop.burst - 1, 0)
        elif not is_worthwhile:
            self._subject.report_idle(loop)
        sparse = next((step for step in _LATER if step >= loop.seen + _GAP), loop.seen * _BACKOFF)
        if loop.snapshots and _is_light(loop):
            sparse = loop.seen * _LIGHT_BACKOFF
        is_dense = loop.burst and (loop.snapshots or loop.seen < BURST_STEPS)
        loop.due = loop.seen + _GAP if is_dense else sparse

    def photograph(self, loop: Loop, closing: bool) -> bool:
        nest, now = loop.nest, loop.latest
        assert now and nest.start and loop.first
        loop.snapshots += 1
        moment = Moment(
            nest.key,
            loop.key,
            nest.states(),
            self._subject.window,
            closing,
            _work(nest.start, now),
            now.seconds - nest.start.seconds,
            now.backwards > nest.start.backwards,
            threading.get_ident() != threading.main_thread().ident,
            {HOST: self._meters.free, **frameworks.device_room()},
            len(loop.marks) == loop.marks.maxlen and not closing,
        )
        if not self._subject.photograph(loop, moment):
            loop.snapshots -= 1
            return False
        nest.snapshots += 1
        loop.last_snapshot = loop.seen
        return True

    def _close_if_done(self, loop: Loop) -> None:
        step = max(loop.lineage(), key=lambda candidate: candidate.steps_per_pass)
        if step is not loop:
            return
        overhead = self._subject.overhead()
        had_burst = loop.seen >= BURST_STEPS and not (
            loop.burst and loop.last_snapshot and not self._is_outranked(loop)
        )
        is_enough = loop.seen >= _ENOUGH_STEPS and overhead > _CHEAP
        if had_burst and (loop.nest.is_judged or is_enough or overhead > _COSTLY):
            if loop.snapshots and loop.seen - loop.last_snapshot > _GAP:
                self.photograph(loop, closing=False)
            loop.nest.is_judged = True
            self._subject.close()


def _is_light(loop: Loop) -> bool:
    """Quick steps that use no framework, such as those that read a data set."""
    return not (loop.is_marked or _work(loop.first, loop.latest) or math.inf > loop.shortest_period >= _IDLE_PERIOD)


def _work(before: Progress | None, after: Progress | None) -> int:
    if before is None or after is None:
        return 0
    return 2 if after.clock > before.clock or after.backwards > before.backwards else int(after.models > before.models)
