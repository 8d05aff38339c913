"""torchdiffeq's solvers, without the cycle between a module and the solution that it stores."""

from collections.abc import Callable, Iterable
from typing import Any

import torchdiffeq  # type: ignore[import-untyped]
from torch import Tensor, nn
from torchdiffeq._impl.adjoint import find_parameters  # type: ignore[import-untyped]

from ._loan import Loan

__all__ = ["odeint", "odeint_adjoint", "odeint_event"]

# Direct backpropagation records tensors only, so there is no cycle to break.
odeint: Callable[..., Any] = torchdiffeq.odeint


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
    """Call `torchdiffeq.odeint_adjoint` so that the solution does not keep `func`, or its module, alive."""
    if adjoint_params is not None:
        adjoint_params = tuple(adjoint_params)
    elif isinstance(func, nn.Module):
        adjoint_params = tuple(find_parameters(func))
    with Loan(adjoint_params or ()) as loan:
        return torchdiffeq.odeint_adjoint(
            loan.lend_dynamics(func),
            y0,
            t,
            rtol=rtol,
            atol=atol,
            method=method,
            options=loan.lend_options(options),
            event_fn=event_fn,  # the adjoint node does not keep it
            adjoint_rtol=adjoint_rtol,
            adjoint_atol=adjoint_atol,
            adjoint_method=adjoint_method,
            adjoint_options=loan.lend_options(adjoint_options),
            adjoint_params=adjoint_params,
        )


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
    """Call `torchdiffeq.odeint_event` so that the results keep neither `func` nor `event_fn` alive."""
    interface = odeint_adjoint if odeint_interface is torchdiffeq.odeint_adjoint else odeint_interface

    def solve_with_originals(_stand_in: object, start: Any, times: Tensor, **_lent: object) -> Any:
        # The interface may need the real module, to find its parameters.
        return interface(func, start, times, event_fn=event_fn, **kwargs)

    with Loan(adjoint_params=()) as loan:
        return torchdiffeq.odeint_event(
            loan.lend(func),
            y0,
            t0,
            event_fn=loan.lend(event_fn),
            reverse_time=reverse_time,
            odeint_interface=solve_with_originals,
        )
