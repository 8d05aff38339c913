"""At which steps snapshots are taken, and how closely the steps between them are followed, by replay."""

import pytest
from support.replay import Clock, Meters

from unleak.agent.levels import Levels
from unleak.agent.loops import Nest, TracedLoop
from unleak.agent.pacer import Pacer
from unleak.agent.spans import Span
from unleak.agent.timing import Progress

SCHEDULE = [2, 5, 8, 11, 20, 32, 46, 67, 134, 268]


class Replay:
    """One thread, whose steps take `period` seconds, and cost `tracing` seconds in a window or else `counting`."""

    def __init__(self, period=0.01, tracing=0.0, counting=0.0, records=True, level=lambda step: 0, meter_cost=0.0):
        self.clock, self.nest = Clock(), Nest()
        self.meters = Meters(self.clock, cost=meter_cost)
        self.pacer = Pacer(self, self.meters, self.clock)
        self.period, self.tracing, self.counting, self.records, self.level = period, tracing, counting, records, level
        self.snapshots, self.traced, self.closed_at, self.steps, self.stretch = [], [], None, 0, 1
        self.is_counting = self.is_asked_for_more = False

    def loop(self, parent=None, in_model=False):
        # On one line, since a longer loop is never idle once a lazy framework has been imported.
        return TracedLoop(self.nest, parent, Span("train.py", 1, 1, 1, "<module>"), in_model)

    def run(self, loop, steps, enters=True):
        if enters:
            loop.enter()
        for _ in range(steps):
            if self.closed_at is None:
                self.steps += 1
                self.clock.now += self.period
                self.nest.costs.counting += self.counting * self.is_counting
                self.nest.costs.tracing += self.tracing * (not self.is_counting)
                self.traced += [] if self.is_counting else [self.steps]
                self.tick(loop)
        return self

    def tick(self, loop):
        self.meters.level = 10**8 + self.level(self.steps)
        loop.count_step(self.stretch, Progress(self.clock.now, 10 * self.steps * self.records, 0, 0))
        self.pacer.stepped(loop)

    def epochs(self, count, steps):
        outer = self.loop()
        inner = self.loop(outer)
        outer.enter()
        for _ in range(count):
            self.run(inner, steps).pacer.ended(inner)
            self.tick(outer)
        return self

    def take_snapshot(self, loop, closing):
        self.snapshots.append(self.steps)
        return True

    def report(self, loop):
        pass

    def is_undecided(self):
        return self.is_asked_for_more

    def trace(self):
        self.is_counting = False

    def count(self):
        self.is_counting = True

    def close(self):
        self.closed_at = self.steps


def replay(steps, **settings):
    thread = Replay(**settings)
    return thread.run(thread.loop(), steps)


@pytest.mark.parametrize("period", [0.0002, 0.01, 0.2])
def test_snapshots_come_in_a_burst_and_then_thin_out_however_busy_the_machine(period):
    thread = replay(300, period=period, tracing=0.001, counting=0.00005)
    assert (thread.snapshots, thread.closed_at) == (SCHEDULE, None)


def test_only_the_three_steps_before_a_snapshot_are_traced():
    assert replay(40).traced == [*range(1, 12), 18, 19, 20, 30, 31, 32]


def test_so_are_those_before_the_last_step_that_was_asked_for():
    thread = Replay()
    thread.pacer.last_step = 27
    assert thread.run(thread.loop(), 27).traced == [*range(1, 12), 18, 19, 20, 25, 26, 27]


def test_windows_stop_when_they_have_cost_too_much_but_snapshots_do_not():
    thread = replay(300, tracing=0.2)
    assert thread.traced == [1, 2, 3, 4, 5] and thread.snapshots == SCHEDULE


def test_counting_stops_when_it_costs_too_much_and_a_later_window_has_a_burst():
    thread = Replay(period=0.001, counting=0.002)
    thread.run(loop := thread.loop(), 1_000)
    assert 134 < thread.closed_at == thread.snapshots[-1] < 200
    start, thread.closed_at, thread.stretch, thread.snapshots = thread.steps, None, 2, []
    assert [step - start for step in thread.run(loop, 100).snapshots] == [2, 5, 8, 11] and thread.closed_at


@pytest.mark.parametrize(("stride", "steps"), [(10, 1_007), (0, 20_007)], ids=["a pause", "no more graphs"])
def test_the_step_after_a_gap_shows_whether_its_time_was_a_pause(stride, steps):
    loop = Replay().loop()
    for step in range(1, 6):
        loop.count_step(1, Progress(step, 10 * step, 0, 0))
    loop.count_step(2, Progress(20_006, 10_060, 0, 0))
    loop.count_step(2, Progress(20_007, 10_060 + stride, 0, 0))
    assert loop.iterations == steps


def test_slow_steps_are_counted_for_ever():
    assert replay(20_000, period=0.02, counting=0.0001).closed_at is None


def test_a_leak_that_starts_between_sparse_snapshots_gets_enough_to_show_it():
    leaky = replay(260, level=lambda step: 5_000 * max(step - 150, 0))
    assert len([step for step in leaky.snapshots if 150 < step < 200]) == 4
    assert len(replay(260, level=lambda step: 50_000 * (step > 150)).snapshots[9:]) == 2
    assert replay(260, level=lambda step: 40 * step).snapshots == SCHEDULE[:-1]


def test_a_known_rise_gets_no_more_snapshots_but_a_faster_one_on_top_of_it_does():
    assert replay(300, level=lambda step: 5_000 * step).snapshots == SCHEDULE
    assert len(replay(260, level=lambda step: 700 * step + 5_000 * max(step - 150, 0)).snapshots[9:]) == 4


def test_growth_that_stops_between_sparse_snapshots_gets_one_more():
    snapshots = replay(2_000, level=lambda step: 5_000 * min(step, 1_100)).snapshots
    assert snapshots[-2] == 1_072 and 1_100 < snapshots[-1] < 1_400


def test_a_jump_that_the_background_thread_sees_is_followed_step_by_step():
    thread = Replay(level=lambda step: 10**7 * max(step - 10_000, 0))
    thread.run(loop := thread.loop(), 10_001).pacer.is_alerted = True
    assert len([step for step in thread.run(loop, 15, enters=False).snapshots if step > 10_000]) == 4


def test_an_undecided_series_gets_more_snapshots():
    thread = Replay()
    thread.run(loop := thread.loop(), 100).is_asked_for_more = True
    assert thread.run(loop, 100, enters=False).snapshots[8:] == [134, 150, 168, 189]


def test_a_meter_that_is_slow_beside_the_step_is_read_less_often():
    assert replay(60, meter_cost=0.02).meters.readings < 15 < 55 < replay(60, meter_cost=0.0001).meters.readings


@pytest.mark.parametrize(("gain", "is_idle"), [(8, True), (5_000, False)])
def test_a_quick_loop_without_a_framework_gets_snapshots_only_if_it_allocates(gain, is_idle):
    assert (replay(100, period=1e-6, records=False, level=lambda step: gain * step).snapshots == []) == is_idle


@pytest.mark.parametrize("earlier", [8, 5_000])
def test_a_quick_loop_that_begins_to_leak_late_gets_enough_snapshots(earlier):
    thread = replay(1_900, period=1e-4, records=False, level=lambda step: earlier * step + 10**5 * max(step - 1_500, 0))
    assert len([step for step in thread.snapshots if step > 1_500]) >= 4


def test_a_loop_inside_a_model_is_never_the_step():
    thread = Replay()
    assert thread.run(thread.loop(thread.loop(), in_model=True), 50).snapshots == []


@pytest.mark.parametrize(("steps", "expected"), [(17, [2, 5, 8, 11, 17]), (12, [2, 5, 8, 11]), (7, [2, 5])])
def test_the_end_of_a_loop_gets_a_snapshot_if_that_can_tell_something(steps, expected):
    thread = Replay()
    thread.run(loop := thread.loop(), steps).pacer.ended(loop)
    assert thread.snapshots == expected


def test_an_outer_loop_gets_one_at_each_of_its_first_steps_and_then_takes_over():
    snapshots = Replay().epochs(12, 100).snapshots
    assert [step for step in snapshots if step > 67] == [100, 100, 134, 200, 300, 400, 500, 800, 1_100]


def test_an_undecided_series_gets_no_more_of_an_inner_loops_once_the_outer_has_some():
    asked = Replay()
    asked.is_asked_for_more = True
    later = [[step for step in thread.epochs(3, 15).snapshots if step >= 20] for thread in (asked, Replay())]
    assert later[0] == later[1] != []


def test_long_steps_get_one_each():
    assert replay(5, period=1.0).snapshots == [2, 3, 4, 5]


def test_the_readings_that_are_kept_stay_few_and_have_the_peak_and_both_ends():
    levels = Levels()
    for step in range(1, 10_000):
        levels.add(step, 10**9 if step == 4_321 else step)
    history = levels.history()
    assert 48 <= len(history) < 100 and {(1, 1), (4_321, 10**9), (9_999, 9_999)} <= set(history)


def test_a_loop_that_turns_out_to_be_light_keeps_its_first_gaps():
    replay = Replay(period=200e-6, records=False, level=lambda step: 33_000 * min(step, 25))
    loop = replay.loop()
    replay.run(loop, 11).period = 20e-6
    assert replay.run(loop, 400, enters=False).snapshots == [*SCHEDULE[:8], 335]
