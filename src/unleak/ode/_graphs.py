"""Decides which tensors a twin may keep with their graphs."""

import weakref
from collections.abc import Iterable, Iterator, Set
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import Node

__all__ = ["Node", "SolveCutter", "nodes_behind"]

# The two torchdiffeq nodes that hold a callable, and through it a twin.
_SOLVE_NODES = frozenset({"OdeintAdjointMethodBackward", "ImplicitFnGradientReroutingBackward"})

# Twins share their cuts, or a module that keeps n solutions would cost n squared tensors.
_cuts: weakref.WeakValueDictionary[tuple[int, frozenset[int]], Tensor] = weakref.WeakValueDictionary()


def nodes_behind(roots: Iterable[Node | None], skip: Set[Node] = frozenset()) -> Iterator[Node]:
    seen: set[Node] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node not in skip:
            seen.add(node)
            yield node
            pending.extend(parent for parent, _ in node.next_functions)


class SolveCutter:
    """Cuts tensors from earlier solves, which would otherwise chain each twin to the one before."""

    def __init__(self, adjoint_params: tuple[Tensor, ...], needed_nodes: Set[Node]) -> None:
        self.found_any = False
        self._adjoint_params = adjoint_params
        self._param_ids = frozenset(map(id, adjoint_params))
        self._needed_nodes = needed_nodes
        self._solve_free: set[Node] = set()

    def note(self, tensor: Tensor) -> Tensor:
        """Set `found_any` if `cut` would change this tensor."""
        self.found_any = self.found_any or self._should_cut(tensor)
        return tensor

    def cut(self, tensor: Tensor) -> Tensor:
        if not self._should_cut(tensor):
            return tensor
        key = (id(tensor), self._param_ids)
        cut = _cuts.get(key)
        if cut is None or vars(cut)["source"]() is not tensor:  # ids are reused
            cut = _RefuseGradient.apply(tensor.detach(), *self._adjoint_params)  # type: ignore[no-untyped-call]
            vars(cut)["source"] = weakref.ref(tensor)
            if all(param.is_leaf for param in self._adjoint_params):  # the cut holds leaves, so their ids stay valid
                _cuts[key] = cut
        return cut

    def _should_cut(self, tensor: Tensor) -> bool:
        node = tensor.grad_fn
        if node is None or id(tensor) in self._param_ids or node in self._needed_nodes:
            return False
        return self._follows_solve(node)

    def _follows_solve(self, root: Node) -> bool:
        visited = []
        for node in nodes_behind([root], skip=self._solve_free):
            if type(node).__name__ in _SOLVE_NODES:
                return True
            visited.append(node)
        self._solve_free.update(visited)
        return False


class _RefuseGradient(torch.autograd.Function):
    """Ties a cut tensor to the parameters, so that a gradient lost to the cut is an error and not a wrong number."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, *adjoint_params: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(
            "func computes with an earlier ODE solution that its first evaluation did not use, and the object that "
            "stored it has been freed. Keep func alive until backward, or detach that solution."
        )
