"""Lends the user's callables to torchdiffeq: held strongly during the solve, weakly after it."""

import weakref
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any, Self

import torch
from torch import Tensor

from ._collector import follow_collections
from ._graphs import Node, follows_solve, nodes_behind, refuse_gradient
from ._holds import hold, lock, restore, settle, sweep
from ._shapes import Shape, walk

_loans: "weakref.WeakSet[Loan]" = weakref.WeakSet()


class Loan:
    """The callables of one solve. torchdiffeq's graph nodes reach them only through this object."""

    def __init__(self, adjoint_params: tuple[Tensor, ...]) -> None:
        self._recording = torch.is_grad_enabled()
        self._adjoint_params = tuple(param for param in adjoint_params if param.requires_grad)
        self._callables: list[Any] = []
        self._earlier_solutions: list[Tensor] = []
        self._needed_solutions: list[Tensor] = []
        self._probe_next_call = False
        self._holds: list[Any] | None = None
        self._closure_holds: list[Any] = []
        self._revived: weakref.ref[_Revived] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._callables and error_type is None:
            follow_collections()
            with lock:
                sweep()
                _loans.add(self)
                self._holds = [hold(function) for function in self._callables]
                self._callables, self._earlier_solutions = [], []
                settle(self._holds)

    def lend(self, function: Any, is_dynamics: bool = False) -> Any:
        if not (self._recording and callable(function) and self._holds is None):
            return function
        solve_free: set[Node] = set()
        for value, shape, _ in walk([(function, False)], {}):
            if type(value) is FunctionType and value.__closure__:
                with lock:  # held from now, while the frames that own its variables can be inspected
                    self._closure_holds.append(hold(value))
            elif is_dynamics and shape is Shape.TENSOR and follows_solve(value, solve_free):
                self._earlier_solutions.append(value)
        self._callables.append(function)
        return _StandIn(self, len(self._callables) - 1)

    def lend_dynamics(self, func: Callable[..., Any]) -> Any:
        """Lend the right-hand side, which has to be lent first."""
        stand_in = self.lend(func, is_dynamics=bool(self._adjoint_params))
        self._probe_next_call = bool(self._earlier_solutions)
        return stand_in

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

    def resolve(self, index: int) -> Any:
        if self._holds is None:
            return self._callables[index]
        revived = self._revived() if self._revived else None
        if revived is None:
            params = cache(_all_adjoint_params)
            with lock:
                revived = _Revived(restore(self._holds, lambda values: refuse_gradient(values, params())))
            if torch._C._current_graph_task_id() != -1:
                # The running backward pass owns the strong references, so they go even if it fails.
                torch.autograd.Variable._execution_engine.queue_callback(revived)
                self._revived = weakref.ref(revived)
        return revived.callables[index]

    def _evaluate_and_note_needs(self, t: Tensor, y: Any) -> Any:
        """Record one evaluation, to keep the earlier solutions that `func` computes with, and not those it stores."""
        earlier, self._earlier_solutions = self._earlier_solutions, []
        with torch.enable_grad():
            slope = self._callables[0](t.detach(), _detached(y))
            slopes = [slope] if isinstance(slope, Tensor) else list(slope)
        used = set(nodes_behind(part.grad_fn for part in slopes))
        self._needed_solutions = [tensor for tensor in earlier if tensor.grad_fn in used]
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
            return self._loan.lend(attribute)
        return attribute


class _Revived:
    """The callables for one backward pass. Callable itself, so that the engine can hold it as a callback."""

    def __init__(self, callables: list[Any]) -> None:
        self.callables = callables

    def __call__(self) -> None:
        return None


def _all_adjoint_params() -> list[Tensor]:
    """Solves share a rebuilt module, so a freed solution on it has to refuse the gradient of each."""
    return list({id(param): param for loan in _loans for param in loan._adjoint_params}.values())


def _detached(state: Any) -> Any:
    return state.detach() if isinstance(state, Tensor) else tuple(part.detach() for part in state)
