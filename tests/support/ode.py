"""What the tests of `unleak.ode` share."""

import gc

import pytest
import torch

from unleak import ode
from unleak.frameworks.pytorch import PyTorch


@pytest.fixture(autouse=True)
def new_program(monkeypatch):
    """No solve of an earlier test is pending, and Python's collector is off."""
    monkeypatch.setattr(ode, "_solves", ode._PendingSolves())
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def node_counts():
    """For a test in which a solve must find an earlier one unreachable."""
    if obstacle := PyTorch().ownership().obstacle:
        assert torch.__version__ < "2.13", "the probe has failed on a version where it must work"
        pytest.skip(obstacle)


def solve_again():
    """An unrelated solve, which releases the earlier ones that nothing can reach."""
    ode.odeint_adjoint(lambda t, y: y, torch.ones(1), torch.tensor([0.0, 1.0]), method="euler", adjoint_params=())
