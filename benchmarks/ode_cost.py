"""CPU time of `unleak.ode` against torchdiffeq: a solve and its backward pass, on a module that stores it."""

import statistics
import time
from types import ModuleType
from typing import Any

import torch
import torchdiffeq
from torch import Tensor, nn

from unleak import ode

PAIRS = 40
CASES: dict[str, dict[str, Any]] = {
    "dopri5": {"rtol": 1e-5, "atol": 1e-7},
    "rk4, 20 steps": {"method": "rk4", "options": {"step_size": 0.05}},
    "rk4, 1 step": {"method": "rk4"},
}


class Field(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16))

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        return self.net(y)


def seconds(library: ModuleType, field: Field, y0: Tensor, settings: dict[str, Any]) -> float:
    start = time.process_time()
    field.solution = library.odeint_adjoint(field, y0, torch.tensor([0.0, 1.0]), **settings)
    field.solution.sum().backward()
    return time.process_time() - start


def main() -> None:
    torch.set_num_threads(1)
    fields = {ode: Field(), torchdiffeq: Field()}
    y0 = torch.randn(64, 16)
    for name, settings in CASES.items():
        pairs = []
        for pair in range(PAIRS):
            order = (ode, torchdiffeq) if pair % 2 else (torchdiffeq, ode)
            pairs.append({library: seconds(library, fields[library], y0, settings) for library in order})
        baseline = statistics.median(pair[torchdiffeq] for pair in pairs)
        ratio = statistics.median(pair[ode] / pair[torchdiffeq] for pair in pairs)
        print(f"{name:14} torchdiffeq {baseline * 1000:6.1f} ms   unleak.ode {ratio:.3f}x")


if __name__ == "__main__":
    main()
