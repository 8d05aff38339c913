"""Decides at which steps to take a snapshot, and how closely a thread is followed in between."""

import math
import time
from typing import Protocol

from unleak import frameworks
from unleak.agent.clock import Clock
from unleak.agent.levels import Levels
from unleak.agent.loops import Costs, TracedLoop
from unleak.process.meters import Meters
from unleak.series import Answer, Point, estimate
from unleak.thresholds import pacing


class Paced(Protocol):
    """The thread that is being paced."""

    def take_snapshot(self, loop: TracedLoop, closing: bool) -> bool: ...

    def report(self, loop: TracedLoop) -> None: ...

    def is_undecided(self) -> bool:
        """Whether the supervisor has asked for more snapshots."""

    def trace(self) -> None:
        """Open a window, in which every call is seen."""

    def count(self) -> None:
        """Close the window, and go on counting steps."""

    def close(self) -> None:
        """Follow nothing."""


class Pacer:
    def __init__(self, thread: Paced, meters: Meters, clock: Clock = time) -> None:
        self.is_alerted = False  # the background thread has seen memory jump
        self.last_step = 0  # with one, steps are counted whatever it costs
        self.awaits_growth = False  # in a worker, where snapshots of every loop would cost too much
        self._thread = thread
        self._meters = meters
        self._clock = clock
        self._meter_cost = 0.0

    def ticked(self, loop: TracedLoop) -> None:
        if loop.in_model:
            return
        if loop.seen == 1 and loop.iterations > 1:  # steps were missed, so what was known of it may be out of date
            self._read_meter(loop)
            _restart(loop)
        if self.is_alerted and loop.snapshots:
            self.is_alerted = False
            loop.extras, loop.alert_ends = pacing.MOST_EXTRA, loop.iterations + pacing.ALERT_STEPS
        is_pacing = not _is_outranked(loop)
        if is_pacing and loop.iterations >= loop.due:
            self._read_meter(loop)
            self._due(loop)
        elif (is_pacing or (loop.snapshots and not loop.turns_with_outer)) and self._is_reading_due(loop):
            self._read_meter(loop)
            self._follow_meter(loop)
        self._choose_mode(loop, is_pacing)

    def ended(self, loop: TracedLoop) -> None:
        """One last look, which shows whether growth went on to the end."""
        if loop.in_model:
            return
        has_news = loop.iterations - loop.last_snapshot >= (1 if loop.is_outer else pacing.CLOSING_STEPS)
        is_long = loop.snapshots >= pacing.LONG_LOOP_SNAPSHOTS or (loop.parent is None and loop.is_outer)
        if (loop.passes == 1 or loop.parent is None) and loop.this_pass > 1 and has_news and is_long:
            self._read_meter(loop)
            self.take_snapshot(loop, closing=True)
        is_due_outside = any(outer.is_outer and outer.iterations + 1 >= outer.due for outer in loop.outer_loops())
        if loop.parent is None or (loop.snapshots and is_due_outside and _can_afford(loop, pacing.UNBEARABLE_SECONDS)):
            self._thread.trace()  # to find the next loop, or to see the rest of the outer one's step

    def is_idle(self, loop: TracedLoop) -> bool:
        """Whether the loop neither computes nor allocates, like one that reads options or fills a small list."""
        if loop.parent and not loop.has_worked and loop.iterations < pacing.FIRST_STEP + pacing.BURST_GAP:
            return True  # most such loops have a few items, and their first steps say little
        if self._is_waiting(loop):
            return not _is_growing(loop)
        is_lazy = loop.parent is None and loop.span.header != loop.span.end and frameworks.is_lazy()
        if is_lazy or not _is_light(loop):
            return False
        if loop.levels is None:
            return True
        step, level = loop.last_judged
        return loop.levels.latest[-1] - level < pacing.IDLE_RATE * max(loop.levels.step - step, pacing.BURST_GAP)

    def take_snapshot(self, loop: TracedLoop, closing: bool) -> bool:
        loop.snapshots += 1
        if not self._thread.take_snapshot(loop, closing):
            loop.snapshots -= 1
            return False
        loop.nest.snapshots += 1
        loop.is_rising = _has_risen(loop, readings=1)
        loop.last_snapshot = loop.iterations
        loop.snapshot_levels.extend([loop.levels.latest[-1]] if loop.levels else [])
        for outer in loop.outer_loops():
            if outer.seen < pacing.FIRST_STEP and not (outer.snapshots or outer.is_outer):
                outer.is_outer, outer.due, outer.burst = True, 1, pacing.OUTER_BURST_SNAPSHOTS
        return True

    def finish(self, loop: TracedLoop) -> None:
        """The program is about to be stopped, so this is the time for a last snapshot."""
        if loop.iterations > loop.last_snapshot:
            self._read_meter(loop)
            self.take_snapshot(loop, closing=False)

    def can_count(self, costs: Costs, loop: TracedLoop | None, credit: float = pacing.UNBEARABLE_SECONDS) -> bool:
        return self.last_step > 0 or costs.counting < credit + (_allowance(loop) if loop else 0.0)

    def _is_waiting(self, loop: TracedLoop) -> bool:
        """Whether only its meter's growth is to start its snapshots."""
        return self.awaits_growth and not (loop.snapshots or loop.is_marked or loop.nest.has_worked)

    def _is_reading_due(self, loop: TracedLoop) -> bool:
        if loop.levels is None:
            return True
        steps = loop.iterations - loop.levels.step
        is_spaced = steps > loop.iterations // pacing.READINGS_PER_DOUBLING or loop.iterations <= loop.alert_ends
        is_metered = bool(loop.snapshots) or (loop.is_idle and loop.parent is None)
        return is_metered and is_spaced and self._meter_cost < pacing.METER_SHARE * steps * loop.period

    def _read_meter(self, loop: TracedLoop) -> None:
        levels, started = loop.levels or Levels(), self._clock.thread_time()
        levels.add(loop.iterations, self._meters.with_objects())
        self._meter_cost = self._clock.thread_time() - started
        if loop.levels is None:
            loop.levels, loop.last_judged = levels, (levels.step, levels.latest[-1])

    def _follow_meter(self, loop: TracedLoop) -> None:
        """Growth that starts or stops between two sparse snapshots gets some of its own."""
        steps = loop.iterations - loop.last_snapshot
        is_asked = not self._is_waiting(loop) or loop.iterations < pacing.BURST_STEPS  # the estimator is slow
        if loop.is_idle and is_asked and not self.is_idle(loop):
            loop.due = loop.iterations + 1
        if not (loop.snapshots and loop.levels) or steps < pacing.BURST_GAP:
            return
        is_soon = not _is_outranked(loop) and loop.due - loop.iterations <= pacing.BURST_GAP
        level_steps = loop.iterations - loop.levels.peak_step
        has_levelled = loop.is_rising and level_steps > max(pacing.LEVELLED_SHARE * loop.iterations, pacing.BURST_STEPS)
        known = min(loop.rates, default=0.0)
        if loop.levels.fall > known * pacing.BURST_STEPS:  # a sawtooth's drift is not shown by a few snapshots
            known = 0.0
        is_faster = _has_risen(loop, pacing.RISE_READINGS, pacing.FASTER_FACTOR * known)
        if loop.extras and not is_soon and (is_faster or (has_levelled and not _is_light(loop))):
            loop.extras -= self.take_snapshot(loop, closing=False)
            loop.is_rising = is_faster

    def _due(self, loop: TracedLoop) -> None:
        assert loop.levels
        loop.is_idle = not (loop.snapshots > 1 or loop.is_outer) and self.is_idle(loop)
        (before, level), loop.last_judged = loop.last_judged, (loop.iterations, loop.levels.latest[-1])
        loop.rates.append((loop.levels.latest[-1] - level) / max(loop.iterations - before, 1))
        if self._is_waiting(loop):
            loop.gap = pacing.LATE_BURST_GAP
            loop.trial_readings -= 1
        if loop.is_idle:
            self._thread.report(loop)
        elif self.take_snapshot(loop, closing=False):
            loop.burst = max(loop.burst - 1, 0)
            loop.extras = pacing.MOST_EXTRA
        step = loop.iterations
        dense = step + (1 if loop.is_outer or loop.shortest_period >= pacing.SLOW_SECONDS else loop.gap)
        sparse = next((later for later in pacing.LATER_STEPS if later >= dense), step * pacing.BACKOFF)
        if loop.snapshots and _is_light(loop):
            sparse = step * pacing.LIGHT_BACKOFF
        elif self._is_waiting(loop):
            sparse = dense if loop.trial_readings > 0 else step + max(loop.gap, int(step * pacing.WAITING_SHARE))
        elif self._thread.is_undecided() and not any(outer.snapshots for outer in loop.outer_loops()):
            # Otherwise the outer loop decides, and a crowd of snapshots in one of its steps would look like a plateau.
            sparse = min(sparse, max(dense, step + int(step * pacing.UNDECIDED_SHARE)))
        loop.due = dense if loop.burst and (loop.snapshots or step < pacing.BURST_STEPS) else sparse

    def _choose_mode(self, loop: TracedLoop, is_pacing: bool) -> None:
        """An inner loop without snapshots is part of a step, and has no say until it becomes costly."""
        costs = loop.nest.costs
        if not loop.snapshots:
            is_costly = costs.tracing + costs.counting > pacing.COSTLY_SECONDS + _allowance(loop)
            if loop.iterations < pacing.BURST_STEPS or (loop.parent and not (is_costly and _is_step(loop))):
                return
        due = min(loop.due, self.last_step) if self.last_step > loop.iterations else loop.due
        is_near = is_pacing and bool(loop.snapshots) and due - loop.iterations <= pacing.BURST_GAP
        if is_near and not _has_long_steps(loop) and _can_afford(loop, pacing.COSTLY_SECONDS):
            self._thread.trace()
        elif (
            self.can_count(costs, loop, pacing.WAITING_CREDIT if self._is_waiting(loop) else _counting_credit(loop))
            or (is_pacing and loop.snapshots and loop.burst)
            or (self._is_waiting(loop) and loop.trial_readings > 0)
            or not _is_step(loop)
        ):
            self._thread.count()
        else:
            if loop.snapshots and loop.iterations - loop.last_snapshot > pacing.BURST_GAP:
                self._read_meter(loop)
                self.take_snapshot(loop, closing=False)
            self._thread.close()


def is_counted(loop: TracedLoop) -> bool:
    """Whether it is a loop whose steps --steps counts: not one that only sets things up."""
    is_working = loop.is_marked or loop.has_worked or (bool(loop.snapshots) and frameworks.clock() is None)
    return is_working and not loop.in_model and _is_step(loop)


def _restart(loop: TracedLoop) -> None:
    is_loading = loop.is_rising and loop.snapshots >= pacing.BURST_SNAPSHOTS and _is_light(loop)
    loop.due, loop.burst = loop.iterations + 1, pacing.LOADING_SNAPSHOTS if is_loading else pacing.BURST_SNAPSHOTS
    loop.trial_readings = pacing.TRIAL_READINGS
    if loop.levels:  # the steps since then are an estimate, and so would be the rate
        loop.last_judged = loop.iterations, loop.levels.latest[-1]
    if loop.steps_per_pass >= pacing.BURST_STEPS:
        loop.own_passes = loop.passes + 1


def _is_outranked(loop: TracedLoop) -> bool:
    """Once a loop around it turns over, that one sets the pace: its steps end in the same state."""
    has_had_its_turn = loop.passes > loop.own_passes and any(outer.snapshots for outer in loop.outer_loops())
    return has_had_its_turn or loop.turns_with_outer


def _is_step(loop: TracedLoop) -> bool:
    return all(outer.steps_per_pass < loop.steps_per_pass for outer in loop.outer_loops())


def _has_long_steps(loop: TracedLoop) -> bool:
    """Whether they have a long loop inside, so that a window on whole steps would cost too much."""
    inner = (other for other in loop.nest.loops.values() if other.snapshots and loop in other.outer_loops())
    return loop.is_outer and any(other.steps_per_pass >= pacing.BURST_STEPS for other in inner)


def _has_risen(loop: TracedLoop, readings: int, rate: float = 0.0) -> bool:
    """Whether so many of the latest readings lie above those at the latest snapshots, by more than `rate` explains."""
    if not (loop.levels and loop.snapshot_levels):
        return False
    least = pacing.RISE_BYTES + max(rate, pacing.RISE_RATE) * (loop.iterations - loop.last_snapshot)
    return min(list(loop.levels.latest)[-readings:]) > max(loop.snapshot_levels) + least


def _is_growing(loop: TracedLoop) -> bool:
    if loop.levels is None or (loop.parent is not None and loop.lineage()[-1].span.is_call):
        return False
    readings = [Point(*reading) for reading in loop.levels.history()]
    return estimate(readings, pacing.IDLE_RATE, pacing.WAITING_NOISE).answer is Answer.GROWS


def _is_light(loop: TracedLoop) -> bool:
    """Quick steps that use no framework, such as those that read a data set."""
    return not (loop.is_marked or loop.has_worked or math.inf > loop.shortest_period >= pacing.LIGHT_SECONDS)


def _allowance(loop: TracedLoop) -> float:
    return pacing.ALLOWANCE * loop.nest.seconds


def _can_afford(loop: TracedLoop, credit: float) -> bool:
    return loop.nest.costs.tracing < credit + _allowance(loop)


def _counting_credit(loop: TracedLoop) -> float:
    if any(outer.is_outer and outer.burst for outer in loop.outer_loops()):
        return pacing.OUTER_CREDIT
    return pacing.COUNTING_CREDIT if loop.nest.snapshots else pacing.LIGHT_CREDIT
