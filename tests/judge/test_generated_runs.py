"""Seeded programs that mix loop shapes, spikes and holders. `clean` must agree with the kernel, as read from outside."""

import os
import random
import re
import textwrap
from pathlib import Path

import pytest

from unleak.thresholds.growth import LARGE_GAIN

SEEDS = range(int(os.environ.get("TEST_SEEDS", "12")))
TOTAL = 120_000_000  # bytes that a holder gains, if it keeps them
START = """\
import collections, ctypes, os, time
libc = ctypes.CDLL(None)
libc.mmap.restype = libc.malloc.restype = libc.calloc.restype = ctypes.c_void_p
class Log:
    def __init__(self):
        self.items = []
kept, table, log, ring, area = [], {}, Log(), collections.deque(maxlen=3), libc.calloc(200, 10**6)
def be_measured():
    print(os.getpid(), flush=True)
    input()
def act(t):
    return t + 1
"""
HOLDERS = {
    "nothing": "data = bytearray(size)",
    "ring": "ring.append(bytearray(size))",
    "filling": "ctypes.memset(area + (step - first) * size, 1, size)",
    "list": "kept.append(bytearray(size))",
    "dict": "table[step] = bytearray(size)",
    "attribute": "log.items.append({'data': bytearray(size)})",
    "small items": "kept.extend(bytes([1]) * 300 for _ in range(size // 340))",
    "one text": "table[0] = table.get(0, bytearray()); table[0] += bytearray(size)",
    "broken bound": "kept.append(bytearray(size)); kept.append(bytearray(size))\nif len(kept) > 5:\n    kept.pop(0)",
    "lumps": "if step % 5 == 0:\n    kept.append(bytearray(5 * size))",
    "malloc": "ctypes.memset(libc.malloc(size), 1, size)",
    "mapping": "ctypes.memset(libc.mmap(None, ctypes.c_size_t(size), 3, 0x22, -1, ctypes.c_long(0)), 1, size)",
}
# Each with its steps. BODY is one step, and takes about a second in all.
SHAPES = {
    "plain": (150, "for step in range(STEPS):\n    BODY\n    time.sleep(0.005)"),
    "quick": (
        6_000,
        "for step in range(STEPS):\n    BODY\n    for t in range(100):\n        act(t)\n    time.sleep(1e-4)",
    ),
    "episodes": (100, "for step in range(STEPS):\n    BODY\n    for t in range(100_000):\n        act(t)"),
    "epochs": (
        200,
        "for epoch in range(10):\n    for step in range(epoch * 20, epoch * 20 + 20):\n"
        "        BODY\n        time.sleep(0.004)",
    ),
    "while": (300, "step = -1\nwhile (step := step + 1) < STEPS:\n    BODY\n    time.sleep(0.003)"),
    "calls": (200, "def handle(step):\n    BODY\n    time.sleep(0.004)\nlist(map(handle, range(STEPS)))"),
}
SPIKES = (
    "pass",
    "spike = bytearray(300_000_000); time.sleep(0.2); del spike",
    "table['spike'] = bytearray(300_000_000)",  # until the measurement
)


def generated(seed):
    """It waits to be measured after a third of its steps, and at its end."""
    draw = random.Random(seed)
    (steps, shape), holder = draw.choice(list(SHAPES.values())), list(HOLDERS.values())[seed % len(HOLDERS)]
    measured, first = steps // 3, int(steps * draw.choice((0, 0.4, 0.7)))
    body = (
        f"if step == {int(measured * draw.uniform(0.5, 0.9))}:\n    {draw.choice(SPIKES)}\n"
        f"if step == {measured}:\n    table.pop('spike', None); be_measured()\n"
        f"if step >= first:\n{textwrap.indent(holder, '    ')}"
    )
    loop = re.sub(r"( +)BODY", lambda found: textwrap.indent(body, found[1]), shape.replace("STEPS", str(steps)))
    return f"{START}first, size = {first}, {TOTAL // (steps - first)}\n{loop}\nbe_measured()\n"


def measure(process):
    status = Path(f"/proc/{int(process.stdout.readline())}/status").read_text()
    process.stdin.write("\n")
    process.stdin.flush()
    return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)))


@pytest.mark.parametrize("seed", SEEDS)
def test_no_clean_run_rises_by_more_than_its_bound_allows(workspace, seed):
    source = generated(seed)
    process = workspace.start_run(workspace.write(source))
    before, after = measure(process), measure(process)
    outcome, holder = workspace.finish(process), list(HOLDERS)[seed % len(HOLDERS)]
    details = f"{source.removeprefix(START)}\n{outcome.stderr}"
    if outcome.verdict == "clean":
        watched = outcome.report["watched"][0]
        assert after - before <= watched["bound"] * watched["loop"]["steps"] + LARGE_GAIN, details
    if holder in ("nothing", "ring"):
        assert outcome.verdict == "clean", details
    else:
        assert after - before > TOTAL / 2 and (outcome.verdict != "clean" or holder == "filling"), details
