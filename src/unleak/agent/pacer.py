"""Decides at which steps to take a snapshot, and how closely a thread is followed in between."""

import math
import time
from typing import Protocol

from unleak import frameworks
from unleak.agent.account import Costs, Credit, is_affordable
from unleak.agent.clock import Clock
from unleak.agent.levels import Levels
from unleak.agent.loops import TracedLoop
from unleak.agent.schedule import Standing
from unleak.host_memory import CHARGED
from unleak.process.meters import Meters
from unleak.series import Answer, Point, estimate
from unleak.thresholds import pacing
from unleak.thresholds.growth import LARGE_GAIN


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
        self.last_step = 0  # of `--steps`. With one, steps are counted whatever it costs
        self.awaits_growth = False  # in a worker, where snapshots of every loop would cost too much
        self._thread = thread
        self._meters = meters
        self._clock = clock
        self._meter_cost = 0.0

    def stepped(self, loop: TracedLoop) -> None:
        """Called when a step of `loop` has been counted."""
        if loop.in_model:
            return
        schedule = loop.schedule
        if loop.timing.seen == 1 and loop.iterations > 1:  # steps were missed, so what is known may be out of date
            _restart(loop, self._read_memory(loop))
        if self.is_alerted and loop.snapshots:
            self.is_alerted, schedule.extras = False, pacing.BURST_SNAPSHOTS
            # Long enough for a burst in which each snapshot waits for its gap, and then for a rise.
            schedule.alert_ends = loop.iterations + pacing.BURST_SNAPSHOTS * (pacing.BURST_GAP + pacing.RISES)
        sets_pace = not _is_outranked(loop)
        if sets_pace and loop.iterations >= schedule.due:
            self._take_regular(loop, self._read_memory(loop))
            schedule.due = self._next_due(loop)
        elif (sets_pace or (loop.snapshots and not loop.turns_with_outer)) and self._is_reading_due(loop):
            self._take_extra(loop, self._read_memory(loop))
        self._choose_mode(loop, sets_pace)

    def ended(self, loop: TracedLoop) -> None:
        """Called when `loop` exits. A last snapshot shows whether growth went on to the end."""
        if loop.in_model:
            return
        is_outer = loop.schedule.is_outer
        has_news = loop.iterations - loop.schedule.last >= (1 if is_outer else pacing.CLOSING_STEPS)
        completes_burst = loop.snapshots >= pacing.RISES or (loop.parent is None and is_outer)
        if (loop.passes == 1 or loop.parent is None) and loop.this_pass > 1 and has_news and completes_burst:
            self._take(loop, self._read_memory(loop), closing=True)
        is_due_outside = any(
            outer.schedule.is_outer and outer.iterations + 1 >= outer.schedule.due for outer in loop.outer_loops()
        )
        if loop.parent is None or (loop.snapshots and is_due_outside and _can_trace(loop, Credit.FIRST_VERDICT)):
            self._thread.trace()  # to find the next loop, or to see the rest of the outer one's step

    def before_stop(self, loop: TracedLoop) -> None:
        """Take a last snapshot, since the program is about to be stopped."""
        if loop.iterations > loop.schedule.last:
            self._take(loop, self._read_memory(loop))

    def is_idle(self, loop: TracedLoop) -> bool:
        """Whether the loop neither computes nor allocates, like one that reads options or fills a small list."""
        if loop.parent and not loop.has_worked and loop.iterations < pacing.FIRST_STEP + pacing.BURST_GAP:
            return True  # most such loops have a few items, and their first steps say little
        if loop.levels and loop.levels.largest_gain >= LARGE_GAIN and (loop.parent is None or loop.passes == 1):
            return self._is_waiting(loop) and not _is_growing(loop)  # a little at each step has added up
        if self._is_waiting(loop):
            return not _is_growing(loop)
        is_lazy = loop.span.header != loop.span.end and frameworks.is_lazy()
        may_grow_unseen = loop.parent is None and (is_lazy or not self._meters.is_exact)
        if may_grow_unseen or not is_light(loop):
            return False
        if loop.levels is None:
            return True
        step, level = loop.levels.when_due
        return loop.levels.latest[-1] - level < pacing.IDLE_RATE * max(loop.levels.step - step, pacing.BURST_GAP)

    def can_count(self, costs: Costs, loop: TracedLoop | None, credit: float = Credit.FIRST_VERDICT) -> bool:
        return self.last_step > 0 or is_affordable(costs.counting, credit, loop.nest.seconds if loop else 0.0)

    def _is_waiting(self, loop: TracedLoop) -> bool:
        """Whether it is a worker's loop that gets no snapshots until its memory grows."""
        return self.awaits_growth and not (loop.snapshots or loop.is_marked or loop.nest.has_worked)

    def _is_reading_due(self, loop: TracedLoop) -> bool:
        if loop.levels is None:
            return True
        steps, schedule = loop.iterations - loop.levels.step, loop.schedule
        is_spaced = steps > loop.iterations // pacing.READINGS_PER_DOUBLING or loop.iterations <= schedule.alert_ends
        is_metered = bool(loop.snapshots) or (loop.parent is None and schedule.is_idle)
        return is_metered and is_spaced and self._meter_cost < pacing.METER_SHARE * steps * loop.timing.period

    def _read_memory(self, loop: TracedLoop) -> Levels:
        levels, started = loop.levels or Levels(), self._clock.thread_time()
        levels.add(loop.iterations, *self._meters.step_level())
        self._meter_cost = self._clock.thread_time() - started
        if loop.levels is None:
            loop.levels, levels.when_due = levels, (levels.step, levels.latest[-1])
        return levels

    def _take(self, loop: TracedLoop, levels: Levels, closing: bool = False) -> bool:
        loop.snapshots += 1
        if not self._thread.take_snapshot(loop, closing):
            loop.snapshots -= 1
            return False
        loop.nest.snapshots += 1
        levels.is_rising = _has_risen(loop, levels, readings=1)
        for each in (levels, levels.apart[CHARGED]):
            each.at_snapshots.append(each.latest[-1])
        loop.schedule.last = loop.iterations
        for outer in loop.outer_loops():
            if outer.timing.seen < pacing.FIRST_STEP and not (outer.snapshots or outer.schedule.is_outer):
                # Its steps are long and few, so its burst also takes in the warm-up.
                outer.schedule.standing, outer.schedule.due = Standing.OUTER, 1
                outer.schedule.burst = pacing.FIRST_STEP - 1 + pacing.BURST_SNAPSHOTS
        return True

    def _take_regular(self, loop: TracedLoop, levels: Levels) -> None:
        """Take the snapshot that is due, unless the loop is idle."""
        schedule, level = loop.schedule, levels.latest[-1]
        if not schedule.is_outer:
            schedule.standing = Standing.IDLE if loop.snapshots <= 1 and self.is_idle(loop) else Standing.ORDINARY
        (step_before, level_before), levels.when_due = levels.when_due, (loop.iterations, level)
        levels.rates.append((level - level_before) / max(loop.iterations - step_before, 1))
        if self._is_waiting(loop):
            schedule.gap = pacing.LATE_BURST_GAP
            schedule.trial_readings -= 1
        if schedule.is_idle:
            self._thread.report(loop)
        elif self._take(loop, levels):
            schedule.burst, schedule.extras = max(schedule.burst - 1, 0), pacing.BURST_SNAPSHOTS

    def _take_extra(self, loop: TracedLoop, levels: Levels) -> None:
        """Take a snapshot between two regular ones, if growth has started, sped up or stopped."""
        schedule, step = loop.schedule, loop.iterations
        may_ask = step < pacing.BURST_STEPS or not self._is_waiting(loop)  # the estimator is slow
        if schedule.is_idle and may_ask and not self.is_idle(loop):
            schedule.due = step + 1
        if not loop.snapshots or step - schedule.last < pacing.BURST_GAP:
            return
        is_due_soon = not _is_outranked(loop) and schedule.due - step <= pacing.BURST_GAP
        has_levelled = levels.is_rising and step - levels.peak_step > max(
            pacing.RECENT_SHARE * step, pacing.BURST_STEPS
        )
        known_rate = min(levels.rates, default=0.0)
        if levels.fall > known_rate * pacing.BURST_STEPS:  # a few snapshots do not show how a sawtooth drifts
            known_rate = 0.0
        is_faster = _has_risen(loop, levels, pacing.RISES, pacing.FASTER_FACTOR * known_rate)
        is_faster = is_faster or _is_charged_more(levels)
        if schedule.extras and not is_due_soon and (is_faster or (has_levelled and not is_light(loop))):
            schedule.extras -= self._take(loop, levels)
            levels.is_rising = is_faster

    def _next_due(self, loop: TracedLoop) -> int:
        schedule, step = loop.schedule, loop.iterations
        dense = step + (1 if schedule.is_outer or loop.timing.shortest_period >= pacing.SLOW_SECONDS else schedule.gap)
        if schedule.burst and (loop.snapshots or step < pacing.BURST_STEPS):
            return dense
        # A loop can turn out to be light only after its burst. Backing off then would leave its last rise undecided.
        is_midway = step > pacing.BURST_STEPS and step in pacing.LATER_STEPS[:-1]
        if loop.snapshots and is_light(loop) and not is_midway:
            return step * pacing.LIGHT_BACKOFF
        if self._is_waiting(loop):
            return dense if schedule.trial_readings > 0 else step + max(schedule.gap, int(step * pacing.WAITING_SHARE))
        sparse = next((later for later in pacing.LATER_STEPS if later >= dense), step * pacing.BACKOFF)
        # An outer loop with snapshots decides, and many within one of its steps would look like a plateau.
        if self._thread.is_undecided() and not any(outer.snapshots for outer in loop.outer_loops()):
            return min(sparse, max(dense, step + int(step * pacing.RECENT_SHARE)))
        return sparse

    def _choose_mode(self, loop: TracedLoop, sets_pace: bool) -> None:
        """Trace the steps just before a snapshot, count the others, and close the tracer once that costs too much."""
        nest, schedule = loop.nest, loop.schedule
        if not loop.snapshots:  # an inner loop is then only a part of a step, and decides nothing until it is costly
            is_cheap = is_affordable(nest.costs.tracing + nest.costs.counting, Credit.WINDOWS, nest.seconds)
            if loop.iterations < pacing.BURST_STEPS or (loop.parent and (is_cheap or not _is_step(loop))):
                return
        due = min(schedule.due, self.last_step) if self.last_step > loop.iterations else schedule.due
        is_near = sets_pace and bool(loop.snapshots) and due - loop.iterations <= pacing.BURST_GAP
        is_waiting = self._is_waiting(loop)
        if is_near and not _has_long_steps(loop) and _can_trace(loop, Credit.WINDOWS):
            self._thread.trace()
        elif (
            self.can_count(nest.costs, loop, Credit.COUNTING_IN_WORKER if is_waiting else _counting_credit(loop))
            or (sets_pace and loop.snapshots and schedule.burst)
            or (is_waiting and schedule.trial_readings > 0)
            or not _is_step(loop)
        ):
            self._thread.count()
        else:
            if loop.snapshots and loop.iterations - schedule.last > pacing.BURST_GAP:
                self._take(loop, self._read_memory(loop))
            self._thread.close()


def is_counted(loop: TracedLoop) -> bool:
    """Whether --steps counts the steps of this loop. It does not count those of one that only sets things up."""
    is_working = loop.is_marked or loop.has_worked or (bool(loop.snapshots) and frameworks.clock() is None)
    return is_working and not loop.in_model and _is_step(loop)


def is_light(loop: TracedLoop) -> bool:
    """Whether its steps are quick and use no framework, like those that read a data set."""
    return not (loop.is_marked or loop.has_worked or math.inf > loop.timing.shortest_period >= pacing.LIGHT_SECONDS)


def _restart(loop: TracedLoop, levels: Levels) -> None:
    """Begin a new burst, after steps that were not followed."""
    schedule = loop.schedule
    is_loading = levels.is_rising and loop.snapshots >= pacing.BURST_SNAPSHOTS and is_light(loop)
    schedule.due, schedule.trial_readings = loop.iterations + 1, pacing.TRIAL_READINGS
    schedule.burst = pacing.LOADING_SNAPSHOTS if is_loading else pacing.BURST_SNAPSHOTS
    levels.when_due = loop.iterations, levels.latest[-1]  # a rate across the missed steps would be only an estimate
    if loop.steps_per_pass >= pacing.BURST_STEPS:
        schedule.own_passes = loop.passes + 1


def _is_outranked(loop: TracedLoop) -> bool:
    """Whether a loop around it sets the pace. Its steps all end in the same state, so they compare better."""
    has_had_its_turn = loop.passes > loop.schedule.own_passes and any(outer.snapshots for outer in loop.outer_loops())
    return has_had_its_turn or loop.turns_with_outer


def _is_step(loop: TracedLoop) -> bool:
    """Whether it has more iterations in a pass than any loop around it."""
    return all(outer.steps_per_pass < loop.steps_per_pass for outer in loop.outer_loops())


def _has_long_steps(loop: TracedLoop) -> bool:
    """Whether its steps have a long loop inside, so that tracing whole steps would cost too much."""
    inner = (other for other in loop.nest.loops.values() if other.snapshots and loop in other.outer_loops())
    return loop.schedule.is_outer and any(other.steps_per_pass >= pacing.BURST_STEPS for other in inner)


def _has_risen(loop: TracedLoop, levels: Levels, readings: int, rate: float = 0.0) -> bool:
    """Whether the latest `readings` all lie above those at the latest snapshots, by more than `rate` explains."""
    if not levels.at_snapshots:
        return False
    least = pacing.RISE_BYTES + max(rate, pacing.RISE_RATE) * (loop.iterations - loop.schedule.last)
    return min(list(levels.latest)[-readings:]) > max(levels.at_snapshots) + least


def _is_charged_more(levels: Levels) -> bool:
    """Whether resident memory has begun to rise since the latest snapshots, where the memory in use may not show it."""
    charged = levels.apart[CHARGED]
    before = charged.at_snapshots
    return min(charged.latest) - before[-1] > max(pacing.LEAST_RESIDENT_GROWTH, (before[-1] - before[0]) / pacing.RISES)


def _is_growing(loop: TracedLoop) -> bool:
    if loop.levels is None or (loop.parent is not None and loop.lineage()[-1].span.is_call):
        return False
    in_use, charged = ([Point(*reading) for reading in s.history()] for s in (loop.levels, loop.levels.apart[CHARGED]))
    trends = estimate(in_use, pacing.IDLE_RATE, pacing.WAITING_NOISE), estimate(charged, noise=LARGE_GAIN)
    return any(trend.answer is Answer.GROWS for trend in trends)


def _can_trace(loop: TracedLoop, credit: float) -> bool:
    return is_affordable(loop.nest.costs.tracing, credit, loop.nest.seconds)


def _counting_credit(loop: TracedLoop) -> float:
    if loop.parent and any(outer.schedule.is_outer and outer.schedule.burst for outer in loop.outer_loops()):
        return Credit.FIRST_VERDICT
    return Credit.COUNTING if loop.nest.snapshots else Credit.COUNTING_IDLE
