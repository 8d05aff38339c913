"""Leaks in framework versions that the readers do not understand. `make test-old` runs this in its own environment."""

import sys

import pytest
from conftest import needs_llvm
from support.packages import needs

WRAP_AD = """
import drjit as dr, torch
from drjit.llvm.ad import TensorXf
@dr.wrap_ad(source="drjit", target="torch")
def score(image):
    with torch.set_grad_enabled({tracked}):
        return image.exp().exp().mean()
image, scores = TensorXf(torch.rand(512, 512)), []
for step in range(30):
    with dr.suspend_grad():
        scores.append(score(image))
"""

FROM_TORCH = """
import torch, warp as wp
wp.init()
for step in range(30):
    tensor = torch.rand(512, 512, requires_grad={tracked})
    array = wp.from_torch(tensor)
"""


@needs_llvm
@pytest.mark.parametrize("tracked", [True, False])
def test_drjit_0_4_6(workspace, tracked):
    outcome = workspace.run(workspace.write(WRAP_AD.format(tracked=tracked)))
    print(outcome.stderr)
    assert "does not show what its arrays hold" in " ".join(outcome.report["limits"])
    assert (outcome.verdict == "leak") == tracked
    if tracked:
        assert outcome.finding["known_leak"] == "drjit-wrap-ad"
        assert outcome.finding["bytes_per_step"] == pytest.approx(2 * 512 * 512 * 4, rel=0.1)


@pytest.mark.parametrize("tracked", [True, False])
def test_warp_0_9_0(workspace, tracked):
    outcome = workspace.run(workspace.write(FROM_TORCH.format(tracked=tracked)))
    print(outcome.stderr)
    assert "does not say which array owns its memory" in " ".join(outcome.report["limits"])
    assert outcome.verdict == ("leak" if tracked else "clean")
    if tracked:
        assert outcome.finding["known_leak"] == "warp-from-torch"
        assert outcome.finding["blame"]["source"] == "array = wp.from_torch(tensor)"
        assert outcome.finding["bytes_per_step"] == pytest.approx(512 * 512 * 4, rel=0.1)


@needs("heaptrack")
@pytest.mark.parametrize("tracked", [True, False])
def test_warp_0_9_0_under_heaptrack(workspace, tracked):
    source = FROM_TORCH.format(tracked=tracked).replace("range(30)", "range(500)") + "    time.sleep(0.002)\n"
    program = workspace.write(source, prelude="import time\n")
    outcome = workspace.unleak("native", "--json", "report.json", "--", sys.executable, program)
    print(outcome.stderr)
    assert outcome.verdict == ("leak" if tracked else "clean")
    if tracked:
        finding = outcome.finding
        assert "through ctypes" in finding["explanation"]  # Warp's `alloc_host` jumps to malloc, and leaves no frame
        assert finding["blame"]["source"] == "array = wp.from_torch(tensor)"
        assert finding["bytes_per_second"] / finding["allocations_per_second"] == pytest.approx(512 * 512 * 4, rel=0.01)
