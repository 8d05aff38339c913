"""CPU time of `unleak.ode` against torchdiffeq, on modules that store their solutions."""

import gc
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torchdiffeq
from torch import Tensor, nn

from unleak import ode

WARM_UP, PAIRS = 30, 60
RK4 = {"method": "rk4", "options": {"step_size": 0.05}}


class Field(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16))

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        return self.net(y)


def solve(library: ModuleType, modules: int, **settings: Any) -> Tensor:
    """Solve with each of some new modules in turn."""
    fields = [Field() for _ in range(modules)]
    state = torch.randn(64, 16)
    for field in fields:
        state = field.solution = library.odeint_adjoint(field, state, torch.tensor([0.0, 1.0]), **settings)[-1]
    return state.sum()


CASES: dict[str, Callable[[ModuleType], object]] = {
    "dopri5 and backward": lambda library: solve(library, 1, rtol=1e-5, atol=1e-7).backward(),
    "rk4, 20 steps, and backward": lambda library: solve(library, 1, **RK4).backward(),
    "rk4, 1 step, and backward": lambda library: solve(library, 1, method="rk4").backward(),
    "three modules in a row, and backward": lambda library: solve(library, 3, **RK4).backward(),
    "no backward": lambda library: solve(library, 1, **RK4),
}


def main() -> None:
    torch.set_num_threads(1)
    gc.freeze()  # or a full collection of what the imports made would fall on one side by chance
    for name, step in CASES.items():
        # Totals, since only some solves search for unreachable ones. The warm-up spends the saved budget for that.
        seconds = {ode: 0.0, torchdiffeq: 0.0}
        for pair in range(-WARM_UP, PAIRS):
            for library in (ode, torchdiffeq) if pair % 2 else (torchdiffeq, ode):
                start = time.process_time()
                step(library)
                seconds[library] += (time.process_time() - start) * (pair >= 0)
        baseline, ratio = seconds[torchdiffeq] / PAIRS, seconds[ode] / seconds[torchdiffeq]
        print(f"{name:37} torchdiffeq {baseline * 1000:6.1f} ms   unleak.ode {ratio:.2f}x")


if __name__ == "__main__":
    main()
