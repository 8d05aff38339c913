"""Running out of memory, on the host and on a GPU."""

from dataclasses import replace

import pytest
import torch
from conftest import TORCH
from support.reports import FINDING

from unleak.judge.time_left import steps_left

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

FIRST_STEP = """
    model.to("{device}")
    data = torch.zeros(500_000, device="{device}")
    def train():
        for step in range(100):
            output = model(torch.zeros(10_000, 64, device="{device}"))
            {failure}
    train()
"""


@pytest.mark.parametrize(
    ("device", "failure"),
    [
        ("cpu", "torch.empty(1 << 46)"),
        ("cpu", "raise ValueError('wrapped') from torch.OutOfMemoryError('out of memory')"),
        pytest.param("cuda:0", "torch.empty(1 << 40, device='cuda')", marks=needs_gpu),
    ],
)
def test_the_largest_holders_are_listed_even_on_the_first_step(workspace, device, failure):
    outcome = workspace.run(workspace.write(FIRST_STEP.format(device=device, failure=failure), prelude=TORCH))
    first, second = outcome.report["largest_holders"][:2]
    assert (outcome.status, first["name"], second["name"]) == (1, "output", "data"), outcome.stderr
    assert first["devices"][device] == pytest.approx(10_000 * (64 + 256 + 8) * 4, rel=0.01)
    assert "What held the most memory when it ran out" in outcome.stderr
    assert (outcome.report["out_of_memory"]["device"], outcome.report["out_of_memory"]["cause"]) == (
        device,
        "large-step",
    )


@pytest.mark.parametrize(("stored", "cause"), [("bytearray(5_000_000)", "leak"), ("bytearray(100_000)", "large-step")])
@pytest.mark.parametrize("way", ["run", "watch"])
def test_the_cause_on_the_host(workspace, way, stored, cause):
    source = f"""
        import unleak
        kept = []
        for step in unleak.watch(range(100)):
            kept.append({stored})
            model(batch())
            if step == 30:
                raise MemoryError
    """
    outcome = getattr(workspace, "run" if way == "run" else "python")(workspace.write(source, prelude=TORCH))
    said = {"leak": "The cause is a leak", "large-step": "The cause is a step that is too large"}[cause]
    assert f"Memory ran out on the host. {said}" in " ".join(outcome.stderr.split()), outcome.stderr


@pytest.mark.parametrize(("failure", "lists"), [("torch.empty(1 << 46)", True), ("1 / 0", False)])
def test_watch_lists_the_holders_after_the_traceback(workspace, failure, lists):
    source = FIRST_STEP.format(device="cpu", failure=failure).replace("range(100)", "unleak.watch(range(100))")
    outcome = workspace.python(workspace.write(source, prelude=TORCH + "import unleak\n"))
    listing = outcome.stderr.partition("Traceback")[2].partition("What held the most memory when it ran out")[2]
    assert (outcome.status, "output" in listing) == (1, lists), outcome.stderr


def test_another_error_lists_none(workspace):
    outcome = workspace.run(workspace.write(FIRST_STEP.format(device="cpu", failure="1 / 0"), prelude=TORCH))
    assert (outcome.report["largest_holders"], outcome.report["out_of_memory"]) == ([], None)


def test_the_device_that_fills_first_sets_the_time_left():
    finding = replace(FINDING, devices={"cpu": 1_000, "cuda:0": 1_000_000, "cuda:1": 10})
    assert steps_left([finding, finding], {"cpu": 10**9, "cuda:0": 10**9}) == (500, "cuda:0")
    assert steps_left([finding], {"cpu": 10**5, "cuda:0": 10**9}) == (100, "cpu")


@needs_gpu
@pytest.mark.parametrize("stored", ["loss", "loss.item()"])
def test_a_leak_is_counted_on_its_device(workspace, stored):
    outcome = workspace.diagnose(
        f"""
        model.cuda()
        losses = []
        for step in range(40):
            loss = model(batch().cuda()).sum()
            losses.append({stored})
        """
    )
    assert outcome.verdict == ("leak" if stored == "loss" else "clean")
    if stored == "loss":
        assert outcome.finding["devices"]["cuda:0"] == pytest.approx(128 * (64 + 256) * 4, rel=0.1)
        assert outcome.report["runs_out_on"] == "cuda:0"


@needs_gpu
def test_cuda_is_not_initialised(workspace):
    source = "for step in range(40):\n    model(batch())\nprint(torch.cuda.is_initialized())"
    assert workspace.diagnose(source).stdout == "False\n"
