"""The estimator of growth, on series whose truth is known."""

import itertools
import math
import random

import pytest

from unleak.series import Answer, Point, estimate, straight_floor

GROWS, FLAT, UNDECIDED = Answer.GROWS, Answer.FLAT, Answer.UNDECIDED
SNAPSHOTS = (2, 5, 8, 11, 20, 32, 46, 67, 134, 268, 536, 1000)
RUNS = 200


def points(values, steps=SNAPSHOTS):
    return [Point(step, value) for step, value in zip(steps, values, strict=False)]


def sampled(size, steps=SNAPSHOTS):
    return [Point(step, size(step)) for step in steps]


# Each kind takes a source of chance and the length of the run. It gives the size at each step, and the true rate.


def late_ramp(chance, length):
    start = chance.uniform(0, length / 8)
    return lambda step: 50_000 * (step > 2) + 100 * max(0, step - start), 100


def ramp_with_jump(chance, length):
    at = chance.uniform(0, length)
    return lambda step: 100 * step + 10**7 * (step > at), 100


def ramp_after_warm_up(chance, length):
    end = chance.uniform(0, length / 10)
    return lambda step: 100 * step + 10**6 * min(step, end), 100


def noisy_ramp(chance, length):
    return lambda step: chance.gauss(100 * step, 3 * length), 100


def lumps(chance, length):
    period, phase = length / chance.uniform(5, 20), chance.random()
    return lambda step: 1000 * int(step / period + phase), 1000 / period


def random_lumps(chance, length):
    times = [chance.uniform(0, length) for _ in range(20)]
    return lambda step: 1000 * sum(time < step for time in times), 20_000 / length


def unlike_items(chance, length):
    totals = [0, *itertools.accumulate(chance.lognormvariate(0, 1.5) for _ in range(length))]
    return totals.__getitem__, totals[-1] / length


def drifting_sawtooth(chance, length):
    period, phase = chance.uniform(2, length / 6), chance.random()
    return lambda step: 100 * (step + period * ((step / period + phase) % 1)), 100


def sawtooth(chance, length):
    period = chance.randint(2, int(0.7 * length))
    phase = chance.choice([0, chance.randrange(period)])
    return lambda step: 100 * ((step + phase) % period), 0


def two_jumps(chance, length):
    jumps = [(chance.uniform(0, length / 2), chance.uniform(1, 10**6)) for _ in range(2)]
    return lambda step: sum(size for at, size in jumps if step > at), 0


def plateau(chance, length):
    capacity = chance.uniform(1, length / 2)
    return lambda step: 100 * min(step, capacity), 0


def noise(chance, length):
    return lambda step: chance.gauss(0, 100), 0


def drift_under_noise(chance, length):
    return lambda step: chance.gauss(step / length, 1), 1 / length


def drift_under_sawtooth(chance, length):
    period, phase = chance.uniform(2, length / 3), chance.random()
    return lambda step: (step / period + phase) % 1 + 0.5 * step / length, 0.5 / length


def filling_cache(chance, length):
    scale = length / chance.uniform(1, 4)
    return lambda step: 10**6 * (1 - math.exp(-step / scale)), 0


def sparse(chance):
    return SNAPSHOTS[: chance.randint(8, len(SNAPSHOTS))]


def dense(chance):
    return range(1, chance.randint(100, 400))


def trials(kind, sampling):
    for chance in map(random.Random, range(RUNS)):
        steps = sampling(chance)
        size, rate = kind(chance, steps[-1])
        yield estimate(sampled(size, steps)), rate


each_sampling = pytest.mark.parametrize("sampling", [sparse, dense])


@each_sampling
@pytest.mark.parametrize("kind", [late_ramp, ramp_with_jump, ramp_after_warm_up])
def test_a_ramp_has_its_exact_rate(kind, sampling):
    for trend, rate in trials(kind, sampling):
        assert trend.answer is GROWS
        assert (trend.low, trend.rate, trend.high) == pytest.approx((rate, rate, rate))


@each_sampling
@pytest.mark.parametrize(
    ("kind", "least_found"),
    [(lumps, 0.98), (noisy_ramp, 0.95), (drifting_sawtooth, 0.95), (unlike_items, 0.9), (random_lumps, 0.85)],
)
def test_uneven_growth_is_found_and_its_interval_usually_holds_the_rate(kind, least_found, sampling):
    results = list(trials(kind, sampling))
    found = [(trend, rate) for trend, rate in results if trend.answer is GROWS]
    assert len(found) >= least_found * RUNS
    assert sum(trend.answer is FLAT for trend, _ in results) <= 0.02 * RUNS
    assert sum(trend.rate == pytest.approx(rate, rel=0.25) for trend, rate in found) >= 0.75 * len(found)
    assert sum(trend.low <= rate <= trend.high for trend, rate in found) >= 0.8 * len(found)


@pytest.mark.parametrize(
    ("kind", "sampling", "least_flat", "most_growing"),
    [
        (two_jumps, sparse, 1, 0),
        (two_jumps, dense, 1, 0),
        (plateau, sparse, 0.98, 0),  # one level interval after the last rise does not decide
        (plateau, dense, 1, 0),
        (sawtooth, sparse, 0.75, 0.04),  # one long tooth is undecided, and a few samples of several may climb
        (sawtooth, dense, 0.99, 0),
        (noise, sparse, 0.88, 0.03),
        (noise, dense, 0.99, 0),
    ],
)
def test_what_does_not_grow_is_flat(kind, sampling, least_flat, most_growing):
    answers = [trend.answer for trend, _ in trials(kind, sampling)]
    assert answers.count(FLAT) >= least_flat * RUNS
    assert answers.count(GROWS) <= most_growing * RUNS


@each_sampling
@pytest.mark.parametrize("kind", [drift_under_noise, drift_under_sawtooth])
def test_a_flat_bound_is_not_below_a_drift_too_small_to_see(kind, sampling):
    holds = [trend.high >= rate for trend, rate in trials(kind, sampling) if trend.answer is FLAT]
    assert len(holds) >= RUNS / 2
    assert sum(holds) >= 0.95 * len(holds)


@each_sampling
def test_growth_that_slows_is_undecided(sampling):
    assert {trend.answer for trend, _ in trials(filling_cache, sampling)} == {UNDECIDED}


@pytest.mark.parametrize(
    ("values", "answer"),
    [
        ([], UNDECIDED),
        ([1], UNDECIDED),
        ([1, 1], UNDECIDED),
        ([1, 1, 1], FLAT),
        ([3, 2, 1], FLAT),
        ([1, 2, 2], UNDECIDED),
        ([1, 2, 3], UNDECIDED),
        ([1, 2, 3, 4], GROWS),
        ([0, 90, 91, 92], GROWS),
        ([1, 4, 9, 16, 25, 64], GROWS),
        ([0, 5, 5, 5], FLAT),
        ([0, 5, 9, 9], FLAT),
        ([0, 0, 0, 0, 0, 5], UNDECIDED),
        ([0, 5, 5, 5, 6, 9], UNDECIDED),
        ([1, 2, 3, 4, 4], UNDECIDED),
        ([1, 2, 3, 4, 4, 4], FLAT),
        ([10, 20, 30, 40, 50, 55], UNDECIDED),
        ([1, 2, 900, 4, 5, 8], GROWS),
        ([900, 2, 3, 4, 5, 8], GROWS),
    ],
)
def test_a_few_passes(values, answer):
    assert estimate(points(values, (1, 2, 3, 4, 5, 8))).answer is answer


def test_a_list_that_is_trimmed_by_less_than_it_gains():
    trend = estimate(points([2, 5, 8, 4, 6, 11, 18, 18], (2, 5, 8, 11, 20, 32, 46, 60)))
    assert trend.answer is GROWS
    assert trend.rate == pytest.approx(0.3, rel=0.25)


@pytest.mark.parametrize("period", range(12, 67))
def test_a_sawtooth_that_first_resets_late_does_not_grow(period):
    assert estimate(sampled(lambda step: step % period, SNAPSHOTS[:10])).answer is not GROWS


@pytest.mark.parametrize(("idle", "answer"), [(40, GROWS), (95, GROWS), (150, UNDECIDED), (300, FLAT)])
def test_growth_in_lumps_may_be_late_by_one(idle, answer):
    trend = estimate(sampled(lambda step: min(step, 1000) // 50, (*SNAPSHOTS, 1000 + idle)))
    assert trend.answer is answer


def test_a_trend_says_where_the_growth_began():
    trend = estimate(points([70, 70, 70, 70, 70, 82, 96, 117, 184]))
    assert (trend.start, trend.steps, trend.gain, trend.share) == (4, 114, 114, 4 / 8)
    assert estimate(sampled(lambda step: max(step, 333), range(1000))).start == 333


def test_warm_up_and_a_jump_do_not_inflate_a_bound():
    trend = estimate(sampled(lambda step: 10**6 * min(step, 8) + 10**7 * (step > 40)), noise=5000)
    assert trend.answer is FLAT
    assert trend.high == pytest.approx(5000 / (1000 - 46))


def test_an_undecided_bound_allows_for_the_latest_rise():
    assert estimate(points([0, 0, 0, 0, 900])).high == 100


@pytest.mark.parametrize(
    ("limits", "answer"),
    [({"least_rate": 9}, GROWS), ({"least_rate": 11}, FLAT), ({"noise": 9000}, GROWS), ({"noise": 11_000}, FLAT)],
)
def test_growth_below_the_least_rate_or_within_the_noise_is_flat(limits, answer):
    trend = estimate(sampled(lambda step: 10 * step), **limits)
    assert trend.answer is answer
    assert trend.high >= 10


def test_a_jump_does_not_lift_a_drift_above_the_noise():
    assert estimate(sampled(lambda step: step + 10**6 * (step > 40)), noise=2000).answer is FLAT


def bursts(size, too_few):
    """Counted steps in bursts, 1000 steps apart. The steps between are estimated, and `too_few` times too few."""
    steps = itertools.product(range(5), (0, 3, 6))
    return [Point(1000 * burst / too_few + step, size(1000 * burst + step), burst) for burst, step in steps]


@pytest.mark.parametrize("too_few", [1, 3, 10])
def test_counted_steps_give_the_rate(too_few):
    trend = estimate(bursts(lambda step: 100 * step, too_few))
    assert (trend.answer, trend.rate) == (GROWS, pytest.approx(100))
    assert estimate(bursts(lambda step: 100 * min(step, 3500), too_few)).answer is FLAT


def test_lumps_between_the_counted_steps_have_a_wide_interval():
    trend = estimate(bursts(lambda step: 5000 * (step // 50), 3))
    assert trend.answer is GROWS
    assert trend.low <= 100 <= trend.high


def test_a_lump_among_the_counted_steps_does_not_give_the_rate():
    trend = estimate(bursts(lambda step: 5000 * ((step + 48) // 50), 1))
    assert (trend.answer, trend.rate) == (GROWS, pytest.approx(100, rel=0.1))


CROWDED = (2, 5, 8, 11, 14, 20, 23, 26, 32, 35, 38, 41, 46, 49, 52, 58, 67, 71, 77, 83, 89, 97)


def under_spikes(chance, size):
    """Two readings in five are lifted, by as much as a ramp of 80 a step gains in the whole run."""
    return sampled(lambda step: size(step) + chance.gauss(0, 20) + chance.choice([0, 0, 0, 4700, 9400]), CROWDED)


def test_a_ramp_under_many_spikes_has_a_straight_floor():
    runs = [under_spikes(random.Random(seed), lambda step: 80 * step - 3000 * (step < 4)) for seed in range(RUNS)]
    assert sum(estimate(run).answer is GROWS for run in runs) < 0.2 * RUNS
    assert sum(estimate(straight_floor(run)).rate == pytest.approx(80, rel=0.05) for run in runs) >= 0.95 * RUNS


@pytest.mark.parametrize("kind", [two_jumps, plateau, sawtooth, noise, filling_cache])
@pytest.mark.parametrize("has_spikes", [False, True])
def test_what_does_not_grow_has_no_straight_floor_that_does(kind, has_spikes):
    floors = []
    for chance in map(random.Random, range(RUNS)):
        size, _ = kind(chance, CROWDED[-1])
        floors.append(straight_floor(under_spikes(chance, size) if has_spikes else sampled(size, CROWDED)))
    assert sum(estimate(floor, least_rate=4).answer is GROWS for floor in floors) == 0


def test_any_series_has_an_answer():
    for chance in map(random.Random, range(3000)):
        changes = [chance.choice([-3, 0, 0, 1, 1, 2, 50]) for _ in range(chance.choice([2, 4, 6, 12, 80]))]
        steps = itertools.accumulate(chance.choice([0, 1, 3, 100]) for _ in changes)
        gaps = itertools.accumulate(chance.random() < 0.2 for _ in changes)
        series = list(map(Point, steps, itertools.accumulate(changes), gaps))
        trend = estimate(series)
        assert 0 <= trend.low <= trend.rate <= trend.high
        assert (trend.rate > 0) == (trend.answer is GROWS)
        assert trend.gain == series[-1].value - series[trend.start].value


@pytest.mark.parametrize(("rate", "answer"), [(100, GROWS), (0, FLAT)])
def test_growth_after_a_long_spike_is_measured_from_the_floor(rate, answer):
    series = sampled(lambda step: 10**6 * (20 <= step < 35) + rate * max(step - 50, 0), range(1, 100))
    assert (estimate(series).answer, estimate(series).rate) == (answer, rate)


def test_the_first_tooth_of_a_sawtooth_is_no_spike():
    assert estimate(sampled(lambda step: 100 * (step % 40), range(1, 76))).answer is not GROWS
