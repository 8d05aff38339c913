"""Lends the user's callables to torchdiffeq: held strongly during the solve, weakly after it."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from ._graphs import Node, SolveCutter, nodes_behind
from ._twins import Twin


class Loan:
    """The callables of one solve. torchdiffeq's graph nodes reach them only through this object."""

    def __init__(self, adjoint_params: tuple[Tensor, ...]) -> None:
        self._recording = torch.is_grad_enabled()
        self._adjoint_params = tuple(param for param in adjoint_params if param.requires_grad)
        self._callables: list[Any] = []
        self._needed_nodes: set[Node] = set()
        self._probe_next_call = False
        self._twin: Twin | None = None
        self._revived: weakref.ref[_Revived] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # Copied after the solve, because a module may set state, such as noise, on its first evaluation.
        if self._callables and error_type is None:
            self._twin = Twin(self._callables, SolveCutter(self._adjoint_params, self._needed_nodes).cut)
            self._callables = []
            self._needed_nodes = set()

    def lend(self, function: Any) -> Any:
        if not (self._recording and callable(function)):
            return function
        self._callables.append(function)
        return _StandIn(self, len(self._callables) - 1)

    def lend_dynamics(self, func: Callable[..., Any]) -> Any:
        """Lend the right-hand side, which has to be lent first."""
        if self._recording and self._adjoint_params:
            rehearsal = SolveCutter(self._adjoint_params, set())
            Twin([func], rehearsal.note)
            self._probe_next_call = rehearsal.found_any
        return self.lend(func)

    def lend_options(self, options: dict[str, Any] | None) -> dict[str, Any] | None:
        """A norm or a grid constructor stays on the graph too, and may be a method of the module."""
        if options is None:
            return None
        return {
            name: self.lend(value) if name in ("norm", "grid_constructor") else value for name, value in options.items()
        }

    def call(self, index: int, /, *args: Any, **kwargs: Any) -> Any:
        if self._probe_next_call and index == 0:
            self._probe_next_call = False
            return self._evaluate_and_note_needs(*args)
        return self.resolve(index)(*args, **kwargs)

    def call_method(self, index: int, name: str, *args: Any) -> Any:
        return getattr(self.resolve(index), name)(*args)

    def resolve(self, index: int) -> Any:
        if self._twin is None:
            return self._callables[index]
        revived = self._revived() if self._revived else None
        if revived is None:
            revived = _Revived(self._twin.revive())
            if torch._C._current_graph_task_id() != -1:
                # The running backward pass owns the strong references, so they go even if it fails.
                torch.autograd.Variable._execution_engine.queue_callback(revived)
                self._revived = weakref.ref(revived)
        return revived.callables[index]

    def _evaluate_and_note_needs(self, t: Tensor, y: Any) -> Any:
        """Record one evaluation, to tell an earlier solution that `func` computes with from one it only stores."""
        with torch.enable_grad():
            slope = self._callables[0](t.detach(), _detached(y))
            slopes = [slope] if isinstance(slope, Tensor) else list(slope)
        self._needed_nodes.update(nodes_behind(part.grad_fn for part in slopes))
        return _detached(slope if isinstance(slope, Tensor) else slopes)


class _StandIn:
    """What torchdiffeq gets in place of a callable."""

    def __init__(self, loan: Loan, index: int) -> None:
        self._loan = loan
        self._index = index

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._loan.call(self._index, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        attribute = getattr(self._loan.resolve(self._index), name)
        if name.startswith("callback_"):
            # torchdiffeq keeps callbacks, and a bound method would hold the module.
            return partial(self._loan.call_method, self._index, name)
        return attribute


class _Revived:
    """The callables for one backward pass. Callable itself, so that the engine can hold it as a callback."""

    def __init__(self, callables: list[Any]) -> None:
        self.callables = callables

    def __call__(self) -> None:
        return None


def _detached(state: Any) -> Any:
    return state.detach() if isinstance(state, Tensor) else tuple(part.detach() for part in state)
