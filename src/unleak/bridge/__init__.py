"""One differentiable bridge between PyTorch, Dr.Jit, Warp and JAX."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from unleak.bridge import registry
from unleak.bridge.call import Bridge, Call

Function = Callable[..., Any]


def wrap(source: str | ModuleType, target: str | ModuleType) -> Callable[[Function], Function]:
    """Make a function written in the `target` framework callable, and differentiable, from `source`.

    Each is "torch", "drjit", "warp" or "jax", or that module. Arrays in the arguments and the result, at any depth
    of tuples, lists and dicts, are converted. Everything else passes through as it is.
    """
    caller, callee = registry.endpoint(source, "source"), registry.endpoint(target, "target")

    def decorate(function: Function) -> Function:
        if caller is callee:
            return function
        bridge = Bridge(function, caller, callee)

        @functools.wraps(function, updated=())
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            call = Call(bridge)
            return call.result(caller.call(call, call.take_arguments(args, kwargs)))

        caller.hide_from_compiler(wrapped)
        callee.hide_from_compiler(wrapped)
        return wrapped

    return decorate
