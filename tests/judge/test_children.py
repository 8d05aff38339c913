"""Growth in a child process, from recorded readings of its meter."""

import random

import pytest

from unleak.findings import Location, Loop
from unleak.judge.children import ChildHistory

MB = 1_000_000


def growth(megabytes, seconds=10, snapshots=5):
    """`megabytes` takes the share of its life that has passed."""
    child = ChildHistory(7, "worker", "", snapshots_before=0)
    for tick in range(10 * seconds):
        child.add(tick / 10, int(MB * (200 + megabytes(tick / 10 / seconds))))
    return child.growth(snapshots)


@pytest.mark.parametrize("seconds", [2, 10, 1000])
@pytest.mark.parametrize(
    "megabytes",
    [
        lambda age: 100 * age,
        lambda age: 100 * age + 900 * min(age, 0.2),
        lambda age: 100 * min(age, 0.9) if age < 0.95 else -150,
    ],
    ids=["ramp", "after warm-up", "idles and ends"],
)
def test_a_growing_worker_has_its_rate(megabytes, seconds):
    finding = growth(megabytes, seconds).finding(Loop(Location("train.py", 1), 100), seconds_per_step=seconds / 100)
    assert finding.bytes_per_step == pytest.approx(MB, rel=0.05)


@pytest.mark.parametrize("seconds", [2, 10, 1000])
@pytest.mark.parametrize(
    "megabytes",
    [
        lambda age: 15 * age,
        lambda age: 500 * min(age, 0.6),
        lambda age: 500 * (age > 0.7),
        lambda age: 500 * (age % 0.2),
        lambda age: random.Random(age).uniform(0, 50),
    ],
    ids=["drift", "plateau", "jump", "sawtooth", "noise"],
)
def test_a_healthy_worker_does_not_grow(megabytes, seconds):
    assert growth(megabytes, seconds) is None


@pytest.mark.parametrize(("seconds", "snapshots", "counts"), [(10, 1, False), (10, 2, True), (200, 0, True)])
def test_only_a_child_that_works_beside_the_loop_counts(seconds, snapshots, counts):
    assert (growth(lambda age: 100 * age, seconds, snapshots) is not None) == counts
