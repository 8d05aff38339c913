"""The cause of an out-of-memory error, from its figures. tests/gpu/test_causes.py has real errors."""

import random
from dataclasses import replace

import pytest
from support.reports import FINDING

from unleak.findings import ErrorCause, Location, Loop, OutOfMemory
from unleak.frameworks.pytorch.errors import failed_allocation
from unleak.judge.exhaustion import explained

GIB = 1 << 30
MESSAGE = (
    "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 3 has a total capacity of 80.00 GiB of which 512.00 MiB is "
    "free. Process 7 has 1.50 GiB memory in use. Including non-PyTorch memory, this process has 78.00 GiB memory in "
    "use. 79.00 GiB allowed; Of the allocated memory 60.00 GiB is allocated by PyTorch, with 0 bytes allocated in "
    "private pools (e.g., CUDA Graphs), and 17.00 GiB is reserved by PyTorch but unallocated."
)


def leak(nbytes, device="cuda:0"):
    loop = Loop(Location("train.py", 1), 100)
    return replace(FINDING, devices={device: nbytes // 100}, loop=loop, history=((0, 0), (100, nbytes)))


def full_card(fragments=0, outside=0, others=0):
    own = 80 * GIB - others
    return OutOfMemory("cuda:0", GIB, 80 * GIB, 0, None, own - outside - fragments, own - outside, own)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (MESSAGE, OutOfMemory("cuda:3", 2 * GIB, 80 * GIB, GIB // 2, 79 * GIB, 60 * GIB, 77 * GIB, 78 * GIB)),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 4096 bytes.", OutOfMemory("cpu", 4096)),
        ("CUDA error: out of memory", OutOfMemory("cuda")),
    ],
)
def test_the_figures_of_pytorchs_messages(message, expected):
    assert failed_allocation(message) == expected


@pytest.mark.parametrize("seed", range(20))
def test_the_largest_waste_is_the_cause_unless_a_leak_on_that_device_covers_the_shortfall(seed):
    chance = random.Random(seed)
    causes = {
        "fragments": ErrorCause.FRAGMENTATION,
        "outside": ErrorCause.OUTSIDE_ALLOCATOR,
        "others": ErrorCause.OTHER_PROCESS,
    }
    ordinary = {name: chance.randrange(4 * GIB) for name in causes}
    largest = chance.choice(list(causes))
    wasteful = full_card(**ordinary | {largest: chance.randrange(9 * GIB, 40 * GIB)})
    assert explained(full_card(**ordinary), [], []).cause is ErrorCause.LARGE_STEP
    assert explained(wasteful, [leak(GIB // 2), leak(9 * GIB, "cpu")], []).cause is causes[largest]
    assert explained(wasteful, [leak(2 * GIB)], []).cause is ErrorCause.LEAK
    assert explained(replace(wasteful, requested=100 * GIB), [leak(2 * GIB)], []).cause is ErrorCause.LARGE_STEP
