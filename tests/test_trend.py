"""The test for steady growth, on series whose truth is known."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unleak.diagnosis.trend import Point, piling_up, steady

STEPS = (2, 5, 8, 11, 20, 32, 46, 60)
sizes = st.integers(100, 10**8)
seeded = settings(derandomize=True, database=None, deadline=None)


def series(size):
    return [Point(step, size(step)) for step in STEPS]


@seeded
@given(sizes, sizes, st.integers(0, 19))
def test_a_leak_has_its_rate_whenever_it_starts(base, rate, start):
    assert steady(series(lambda step: base + rate * max(0, step - start))).rate == pytest.approx(rate)


@seeded
@given(sizes, st.integers(0, 45))
def test_a_jump_does_not_hide_a_leak_or_change_its_rate(rate, at):
    assert steady(series(lambda step: rate * (step + 1000 * (step > at)))).rate == pytest.approx(rate)


@seeded
@given(sizes, st.integers(2, 12))
def test_a_leak_in_lumps(lump, period):
    assert steady(series(lambda step: lump * (step // period))).rate == pytest.approx(lump / period, rel=0.3)


@seeded
@given(sizes, sizes, st.integers(1, 48))
def test_a_buffer_that_fills_is_not_steady(base, item, capacity):
    assert steady(series(lambda step: base + item * min(step, capacity))) is None


@seeded
@given(sizes, sizes, st.integers(2, 59), st.integers(0, 1))
def test_a_sawtooth_is_not_steady(base, item, period, offset):
    assert steady(series(lambda step: base + item * ((step + offset) % period))) is None


@seeded
@given(sizes, sizes, st.integers(0, 60), st.integers(0, 60))
def test_two_jumps_are_not_steady(first, second, at, later):
    assert steady(series(lambda step: first * (step > at) + second * (step > later))) is None


@seeded
@given(sizes, st.integers(15, 59))
def test_garbage_counts_although_it_is_collected_now_and_then(item, period):
    assert piling_up(series(lambda step: item * (step % period))).rate == pytest.approx(item)


@seeded
@given(sizes, st.integers(2, 6))
def test_garbage_that_is_collected_often_does_not(item, period):
    assert piling_up(series(lambda step: item * (step % period))) is None


@pytest.mark.parametrize(("pause", "is_growing"), [(9, True), (100, False)])
def test_estimated_steps_allow_a_longer_pause_between_lumps(pause, is_growing):
    lumps = [Point(5 * window + step, 1000 * window, window) for window in range(6) for step in (0, 2)]
    assert bool(steady([*lumps, Point(25 + pause, 5000, 5)])) == is_growing


@pytest.mark.parametrize(("last_rate", "is_growing"), [(100, True), (0, False)])
def test_too_few_estimated_steps_do_not_make_a_counted_pace_look_slow(last_rate, is_growing):
    first = [Point(step, 100 * step, 1) for step in (2, 5, 8, 11)]
    second = [Point(1000 + step, 2_000_000 + last_rate * step, 2) for step in (0, 2000)]
    assert bool(steady(first + second)) == is_growing
