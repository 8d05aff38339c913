"""Finds the tensors that come from a solve, and stands in for those that have been freed."""

from collections.abc import Iterable, Iterator, Set
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import Node

__all__ = ["Node", "follows_solve", "nodes_behind", "refuse_gradient"]

# The two torchdiffeq nodes that hold a callable, and the node that stands in for them.
_SOLVE_NODES = frozenset(
    {"OdeintAdjointMethodBackward", "ImplicitFnGradientReroutingBackward", "_RefuseGradientBackward"}
)


def nodes_behind(roots: Iterable[Node | None], skip: Set[Node] = frozenset()) -> Iterator[Node]:
    seen: set[Node] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node not in skip:
            seen.add(node)
            yield node
            pending.extend(parent for parent, _ in node.next_functions)


def follows_solve(tensor: Tensor, solve_free: set[Node]) -> bool:
    """`solve_free` gathers the nodes with no solve behind them, to spare the next call."""
    visited = []
    for node in nodes_behind([tensor.grad_fn], skip=solve_free):
        if type(node).__name__ in _SOLVE_NODES:
            return True
        visited.append(node)
    solve_free.update(visited)
    return False


def refuse_gradient(values: Tensor, adjoint_params: Iterable[Tensor]) -> Tensor:
    """Tie `values` to the parameters, so that a gradient lost with their graph is an error and not a wrong number."""
    with torch.inference_mode(False), torch.enable_grad():
        tied: Tensor = _RefuseGradient.apply(values, *adjoint_params)  # type: ignore[no-untyped-call]
    return tied


class _RefuseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, *adjoint_params: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(
            "func computes with an ODE solution that its first evaluation did not use, and the object that "
            "stored it has been freed. Keep func alive until backward, or detach that solution."
        )
