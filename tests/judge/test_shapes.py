"""Seeded programs of a known shape, replayed through the pacer and the analysis together."""

import random
from dataclasses import replace

import pytest
from agent.test_pacer import Replay

from unleak.heap.shape import Role
from unleak.judge.growth import find_growth
from unleak.judge.undecided import find_undecided
from unleak.protocol import Moment, Summary, Totals

ITEM = 100_000


class Program(Replay):
    """A global list has `length(step)` items."""

    def __init__(self, length):
        super().__init__(level=lambda step: ITEM * length(step))
        self.length, self.summaries = length, []

    def take_snapshot(self, loop, closing):
        count = self.length(self.steps)
        sites = {
            1: Totals(None, "GLOBAL", Role.ROOT, 1, 0, 0, 0, ITEM * count + 100, {}),
            2: Totals(1, "kept", Role.CONTAINER, 1, count, 0, 100, ITEM * count + 100, {}),
        }
        sites |= {3: Totals(2, "[*]", Role.PLAIN, count, 0, 0, ITEM * count, ITEM * count, {})} if count else {}
        self.summaries.append(Summary(Moment(1, loop.key, {loop.key: loop.state()}, closing), sites))
        return True


def verdict(length, steps):
    """The items per step, 0 if it is flat, or None if it is undecided."""
    program = Program(length)
    program.run(loop := program.loop(), steps).pacer.ended(loop)
    if growths := find_growth(program.summaries):
        return growths[0].trend.rate / ITEM
    return None if find_undecided(program.summaries, (), 1_024) else 0


def late_ramp(rng, steps):
    start = rng.randrange(steps - 15 - steps // 20)
    return lambda step: max(step - start, 0), 1


def lumps(rng, steps):
    period = rng.randint(2, steps // 5)
    return lambda step: step // period, 1 / period


def drifting_sawtooth(rng, steps):
    period = rng.randint(3, steps // 8)
    left = rng.randint(period // 3, period - 1)
    return lambda step: step // period * left + step % period, left / period


def sawtooth(rng, steps):
    period = rng.randint(2, steps // 3)
    return lambda step: step % period


def plateau(rng, steps):
    capacity = rng.randint(1, int(0.6 * steps))
    return lambda step: min(step, capacity)


def jump(rng, steps):
    at = rng.randrange(steps)
    return lambda step: 30 * (step > at)


def noise(rng, steps):
    lengths = [rng.randrange(50) for _ in range(steps + 1)]
    return lengths.__getitem__


def runs(shape):
    for seed in range(100):
        rng = random.Random(seed)
        steps = rng.choice([60, 100, 300, 1_000])
        yield shape(rng, steps), steps


@pytest.mark.parametrize("shape", [late_ramp, lumps, drifting_sawtooth])
def test_what_grows_is_found_at_its_rate_and_never_called_flat(shape):
    found = [(verdict(length, steps), rate) for (length, rate), steps in runs(shape)]
    assert sum(seen == 0 for seen, _ in found) == 0
    assert sum(seen == pytest.approx(rate, rel=0.35) for seen, rate in found) >= 90


@pytest.mark.parametrize("shape", [sawtooth, plateau, jump, noise])
def test_what_does_not_grow_is_never_a_leak_and_seldom_undecided(shape):
    found = [verdict(length, steps) for length, steps in runs(shape)]
    assert sum(map(bool, found)) == 0 and found.count(None) <= 5


def test_a_short_run_of_a_list_that_is_trimmed_by_less_than_it_gains():
    assert verdict(lambda step: step // 10 * 3 + step % 10, 60) == pytest.approx(0.3, rel=0.25)


@pytest.mark.parametrize(("period", "dropped"), [(10, 7), (6, 3), (9, 4)])
def test_the_rate_of_a_sawtooth_that_drifts(period, dropped):
    program = Program(lambda step: step - dropped * (step // period))
    program.run(program.loop(), 70)
    (growth,) = find_growth(program.summaries)
    assert growth.trend.rate == pytest.approx(ITEM * (1 - dropped / period), rel=0.15)


@pytest.mark.parametrize(
    ("is_library_call", "is_concurrent", "buffers", "items", "is_open"),
    [
        (True, True, {}, 20, False),
        (True, True, {"cpu": ITEM}, 1, False),
        (True, True, {"cpu": ITEM}, 20, True),
        (False, True, {}, 1, True),
        (True, False, {}, 1, True),
    ],
)
def test_two_late_rises_are_left_open_unless_they_are_steps_under_way(
    is_library_call, is_concurrent, buffers, items, is_open
):
    program = Program(lambda step: 1 + items * ((step > 43) + (step > 46)))
    program.run(program.loop(), 49)
    summaries = []
    for summary in program.summaries:
        root = summary.sites[1]._replace(label="LOCAL", is_library_call=is_library_call)
        sites = summary.sites | {1: root, 3: summary.sites[3]._replace(buffers=buffers)}
        summaries.append(Summary(replace(summary.moment, is_concurrent=is_concurrent), sites))
    assert [found.path for found in find_undecided(summaries, (), 1_024)] == ["kept"] * is_open
