"""Small tensors that are kept among large, short-lived ones split malloc's heap.

Whether they do depends on how the heap happens to be aligned, also under plain Python. So the program reads from the
kernel whether its memory really rose, and is run again if it did not.
"""

import pytest
from support.cases import variant

PROGRAM = """\
import torch
torch.set_num_threads(1); torch.manual_seed(0)
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096
model = torch.nn.Sequential(torch.nn.Linear(16, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 4))
scores, before = [], resident()
with torch.no_grad():
    for step in range(400):
        output = model(torch.randn(256, 16))
        scores.append(output.mean())  ## scores.append(output.mean().item())
import sys; print(resident() - before, file=sys.stderr)
"""
LEAST = 60_000_000
TRIES = 6


def rise(outcome):
    return next(int(line) for line in outcome.stderr.splitlines() if line.lstrip("-").isdigit())


@pytest.mark.cold
def test_the_holder_its_line_and_its_cures(workspace):
    outcomes = (workspace.diagnose(variant(PROGRAM, is_healthy=False), prelude="") for _ in range(TRIES))
    outcome = next(outcome for outcome in outcomes if rise(outcome) > LEAST)
    finding = outcome.finding
    assert (outcome.verdict, finding["kind"], outcome.path.split()[0]) == ("leak", "fragmentation", "scores")
    assert finding["blame"]["source"].startswith("scores.append") and "`output.mean().item()`" in finding["fix"]
    first, last = outcome.report["accounts"]
    assert last["free"] - first["free"] == pytest.approx(rise(outcome), rel=0.3)
    healthy = workspace.diagnose(variant(PROGRAM, is_healthy=True), prelude="")
    assert healthy.verdict == "clean" and rise(healthy) < LEAST / 2, healthy.stderr


@pytest.mark.cold
def test_the_setting_that_is_advised_works(workspace):
    workspace.environment["MALLOC_MMAP_THRESHOLD_"] = "131072"
    outcome = workspace.diagnose(variant(PROGRAM, is_healthy=False), prelude="")
    assert outcome.verdict == "clean" and rise(outcome) < LEAST / 2, outcome.stderr


def test_the_holes_of_a_ring_that_has_filled_are_no_leak(workspace):
    source = "kept = []\nfor step in range(9_000):\n    kept.append(model(batch()).mean())\n    del kept[:-1500]"
    outcome = workspace.diagnose(source)
    assert outcome.verdict == "clean", outcome.stderr


@pytest.mark.cold
def test_fix_keeps_numbers(workspace):
    name = workspace.write(variant(PROGRAM, is_healthy=False))
    outcomes = (workspace.unleak("fix", name) for _ in range(TRIES))
    outcome = next(outcome for outcome in outcomes if "no leak to fix" not in outcome.stderr)
    assert "+        scores.append(output.mean().item())" in outcome.stdout and "FIXED" in outcome.stderr, (
        outcome.stderr
    )
