"""When another window opens, by replay. An hour takes a few milliseconds."""

import itertools

import pytest
from support.replay import Clock, Meters

from unleak.agent.windows import WindowPolicy


def replay(level, seconds, expects_growth=False, is_behind=False, cost=0.05, resident=lambda time: 0):
    """The times at which windows open after the first, which closed at 1 s, and the policy."""
    clock = Clock()
    meters, started, opened = Meters(clock), clock.now, []
    policy, closed_at = WindowPolicy(meters, clock), started + 1
    for time in range(1, seconds):
        clock.now, meters.level, meters.resident = started + time, 10**8 + level(time), 10**8 + resident(time)
        policy.read_meters(is_tracing=time == 1)
        if time > 1 and policy.is_due(closed_at, expects_growth, is_behind):
            opened.append(time)
            closed_at, policy.spent = clock.now, policy.spent + cost
    return opened, policy


@pytest.mark.parametrize("level", [lambda time: 0, lambda time: -(10**7) * (time % 7 != 1)], ids=["flat", "sawtooth"])
def test_memory_below_its_peak_opens_none_and_counts_as_flat(level):
    opened, policy = replay(level, 3_600)
    assert opened == [] and policy.flat_seconds == 3_598


def test_a_leak_that_starts_after_fifty_minutes_is_looked_at_at_once():
    opened, policy = replay(lambda time: 100_000 * max(time - 3_000, 0), 3_600)
    assert opened[0] == 3_003 and policy.flat_seconds < 3_100


def test_windows_on_a_steady_leak_thin_out_but_never_end():
    opened, _ = replay(lambda time: 10**6 * time, 3_600, expects_growth=True)
    gaps = [after - before for before, after in itertools.pairwise(opened)]
    assert gaps == sorted(gaps) and gaps[-1] == 60 and opened[-1] > 3_500


def test_costly_windows_keep_to_the_allowance():
    opened, policy = replay(lambda time: 10**6 * time, 3_600, expects_growth=True, cost=2.0)
    assert len(opened) > 5 and policy.spent < 0.01 * 3_600


@pytest.mark.parametrize("is_behind", [False, True])
def test_growth_that_has_stopped_is_looked_at_again_ever_more_rarely(is_behind):
    opened, _ = replay(lambda time: 10**6 * min(time, 100), 3_600, expects_growth=True, is_behind=is_behind)
    later = [time for time in opened if time > 100]
    assert 100 < later[0] < 115 and 2 <= len(later) <= 4
    assert len(opened) - len(later) == 1 or not is_behind


@pytest.mark.parametrize(("drift", "opens"), [(10_000_000, False), (40_000_000, True)])
def test_resident_memory_may_drift(drift, opens):
    assert bool(replay(lambda time: 0, 100, resident=lambda time: drift * time // 100)[0]) == opens


def test_a_new_loop_is_measured_from_its_own_level_and_not_from_the_peak_of_loading():
    clock = Clock()
    meters = Meters(clock, level=10**9)
    policy = WindowPolicy(meters, clock)
    policy.read_meters(is_tracing=True)
    policy.forget_peaks()
    for meters.level in (9 * 10**8, 9 * 10**8 + 10**6):
        clock.now += 1
        policy.read_meters(is_tracing=False)
    assert policy.is_due(clock.now - 2, expects_growth=False, is_behind=False)


def test_slow_meters_are_read_less_often():
    for cost, is_due in ((1e-5, True), (0.02, False)):
        clock = Clock()
        policy = WindowPolicy(Meters(clock, cost=cost), clock)
        policy.read_meters(is_tracing=False)
        clock.now += 1
        assert policy.are_meters_due() == is_due


def test_a_leak_below_an_earlier_spike_is_looked_at_at_once():
    opened, policy = replay(lambda time: 10**9 * (time == 100) + 10**7 * max(time - 110, 0), 120)
    assert opened[:3] == [100, 102, 112] and policy.flat_seconds < 110


def test_a_jump_does_not_hide_a_later_leak():
    opened, _ = replay(lambda time: 10**9 * (time >= 1_000) + 10**7 * max(time - 1_020, 0), 1_040)
    assert opened[:2] == [1_000, 1_022]


def test_the_teeth_of_a_large_sawtooth_soon_stop_passing_for_spikes():
    opened, _ = replay(lambda time: 10**7 * (time % 20), 3_600)
    assert opened and opened[-1] < 400


@pytest.mark.parametrize(("rises", "is_counted"), [(1, False), (5, True)])
def test_a_rise_that_no_window_saw_is_kept_unless_it_was_one_jump(rises, is_counted):
    clock = Clock()
    policy = WindowPolicy(meters := Meters(clock), clock)
    policy.read_meters(is_tracing=True)
    for _ in range(rises):
        meters.resident += 10**8 // rises
        policy.read_meters(is_tracing=False)
    assert policy.unseen_gain == 10**8 * is_counted
