"""Which rises of the meter last, in seeded steps with a known leak."""

import collections
import random

import pytest

from unleak.journal.gains import lasting_rises, steady_total


@pytest.mark.parametrize("seed", range(40))
def test_the_leak_is_what_is_left_when_passing_memory_has_been_freed(seed):
    rng = random.Random(seed)
    leak, passing = rng.randrange(5_000, 200_000), [int(10 ** rng.uniform(3, 7)) for _ in range(rng.randrange(1, 7))]
    rises = [("leak", leak), *(("passing", size) for size in passing)]
    rng.shuffle(rises)
    step = rises + [("free", -size) for size in rng.sample(passing, len(passing))]
    lines, changes = zip(*step * 10, strict=True)
    left = collections.Counter()
    for index, nbytes in lasting_rises(list(changes)).items():
        left[lines[index]] += nbytes
    assert left["leak"] >= 0.8 * left.total() and left.total() == pytest.approx(10 * leak, rel=0.1)


@pytest.mark.parametrize(
    ("sizes", "total"),
    [
        ([600_000] * 9 + [18_000] * 10, 5_580_000),  # a leak, and a little more in each step
        ([9_000_000, 9_000_000] + [500] * 10, 6_000),  # warm-up and the unfinished step
        ([9_000_000] * 4 + [500] * 20, 12_000),
        ([9_000_000, 9_000_000], 0),
    ],
)
def test_a_line_is_credited_with_what_it_keeps_in_every_step(sizes, total):
    assert steady_total(sizes) == total
