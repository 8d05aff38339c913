"""torchdiffeq's solvers, without the memory leak of a module that stores its own solution.

torchdiffeq's graph nodes hold `func` for backward, so such a module is in a cycle that Python's collector cannot see.
Here a node lets go of its callables once no backward can need them: after a backward that frees the graph, or when a
later solve finds that nothing can reach the node. Until then it is exactly the node that torchdiffeq made.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torchdiffeq  # type: ignore[import-untyped]
from torch import Tensor

from unleak.autograd import is_graph_retained, skipped_by_compiler
from unleak.shadowing import standard_modules

with standard_modules():
    from unleak.collector import find_unreachable

__all__ = ["odeint", "odeint_adjoint", "odeint_event"]

# Direct backpropagation records tensors only, so there is no cycle to break.
odeint: Callable[..., Any] = torchdiffeq.odeint

# The search for unreachable nodes has a budget, counted in objects visited, so that its cost per solve is bounded.
_VISITS_PER_SOLVE = 50  # under a tenth of the time of the shortest solve with its backward
_ELEMENTS_PER_VISIT = 250  # a large solve earns more, since it takes longer and has more memory at stake
_MOST_SAVED_VISITS = 10_000  # lets a program with a few small solves alive search at every solve


def odeint_adjoint(
    func: Callable[..., Any],
    y0: Tensor | tuple[Tensor, ...],
    t: Tensor,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: dict[str, Any] | None = None,
    event_fn: Callable[..., Tensor] | None = None,
    adjoint_rtol: Any = None,
    adjoint_atol: Any = None,
    adjoint_method: str | None = None,
    adjoint_options: dict[str, Any] | None = None,
    adjoint_params: Iterable[Tensor] | None = None,
) -> Any:
    """Call `torchdiffeq.odeint_adjoint`. The solution holds `func` only while a backward can need it."""
    callables = _callable_ids(func, event_fn, options, adjoint_options)
    _solves.release_unreachable(callables)
    result = torchdiffeq.odeint_adjoint(
        func,
        y0,
        t,
        rtol=rtol,
        atol=atol,
        method=method,
        options=options,
        event_fn=event_fn,
        adjoint_rtol=adjoint_rtol,
        adjoint_atol=adjoint_atol,
        adjoint_method=adjoint_method,
        adjoint_options=adjoint_options,
        adjoint_params=adjoint_params,
    )
    _solves.add(result if event_fn is None else result[1], "OdeintAdjointMethodBackward", callables)
    return result


def odeint_event(
    func: Callable[..., Any],
    y0: Tensor | tuple[Tensor, ...],
    t0: Tensor,
    *,
    event_fn: Callable[..., Tensor],
    reverse_time: bool = False,
    odeint_interface: Callable[..., Any] = odeint,
    **kwargs: Any,
) -> Any:
    """Call `torchdiffeq.odeint_event`. The results hold `func` and `event_fn` only while a backward can need them."""
    callables = _callable_ids(func, event_fn, kwargs.get("options"), kwargs.get("adjoint_options"))
    if odeint_interface in (odeint_adjoint, torchdiffeq.odeint_adjoint):
        odeint_interface = odeint_adjoint
    else:
        _solves.release_unreachable(callables)
    event_t, solution = torchdiffeq.odeint_event(
        func, y0, t0, event_fn=event_fn, reverse_time=reverse_time, odeint_interface=odeint_interface, **kwargs
    )
    _solves.add(event_t, "ImplicitFnGradientReroutingBackward", callables)
    return event_t, solution


class _PendingSolves:
    """The graph nodes that still hold their callables. It refers to them weakly."""

    def __init__(self) -> None:
        self._nodes: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._budget = _MOST_SAVED_VISITS

    @functools.partial(skipped_by_compiler, with_callees=True)
    def add(self, output: Tensor | tuple[Tensor, ...], node_class: str, callables: set[int]) -> None:
        parts = output if isinstance(output, tuple) else (output,)
        if (node := _find_node(parts[0], node_class)) is None:
            return
        node.unleak_callables = callables
        node.register_hook(functools.partial(self._after_backward, id(node)))
        self._nodes[id(node)] = node
        parameters = [child.variable for child, _ in node.next_functions if hasattr(child, "variable")]
        self._budget += sum(tensor.numel() for tensor in (*parts, *parameters)) // _ELEMENTS_PER_VISIT

    @functools.partial(skipped_by_compiler, with_callees=True)
    def release_unreachable(self, in_use: set[int]) -> None:
        """`in_use` has the ids of the new solve's callables. They are alive, so no leak goes through them."""
        self._budget = min(self._budget + _VISITS_PER_SOLVE, _MOST_SAVED_VISITS)
        if self._budget <= 0:
            return
        pending = self._nodes.valuerefs()
        self._budget -= len(pending)
        with contextlib.suppress(Exception):  # a failed search only delays the release, so it must not fail the solve
            suspects = [node for node in pending if not getattr(node(), "unleak_callables", in_use) <= in_use]
            found = find_unreachable(suspects)
            # Garbage is visited only once, so it pays for itself and for as many live objects.
            self._budget += found.garbage_objects - found.live_objects
            for reference in found.nodes:
                if (node := reference()) is not None:  # releasing an earlier one may have freed it
                    self._release(id(node))

    @functools.partial(skipped_by_compiler, with_callees=True)
    def _after_backward(self, key: int, *gradients: object) -> None:
        """PyTorch does not call this if the node's backward raised, so that backward can be tried again."""
        if not is_graph_retained():
            self._release(key)

    def _release(self, key: int) -> None:
        # The attributes stay defined, so that a second backward gets as far as PyTorch's usual error.
        if (node := self._nodes.pop(key, None)) is not None:
            vars(node).update(func=_released, event_fn=_released, adjoint_options={})


_solves = _PendingSolves()


def _callable_ids(func: object, event_fn: object, *options: dict[str, Any] | None) -> set[int]:
    """The ids of what a node may hold. A norm or a grid constructor in the options may be a method of the module."""
    values = [value for table in options for value in (table or {}).values()]
    return {id(value) for value in (func, event_fn, *values) if callable(value)}


def _find_node(output: Tensor, node_class: str) -> Any:
    """The node that torchdiffeq made for `output`, or None if no graph was recorded."""
    node: Any = output.grad_fn
    for _ in range(2):  # torchdiffeq slices and reshapes a tuple state, and negates a reversed event time
        if node is not None and type(node).__name__ != node_class and node.next_functions:
            node = node.next_functions[0][0]
    return node if type(node).__name__ == node_class else None


def _released(*arguments: object) -> NoReturn:
    raise RuntimeError(
        "unleak.ode released the `func` of this ODE solve, because only weak references led to its solution. "
        "Keep an ordinary reference to the solution, or to the module that stores it, until backward."
    )
