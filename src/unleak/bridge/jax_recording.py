"""A call of a JAX function, recorded so that it can be differentiated in both modes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from unleak.bridge import trees
from unleak.bridge.call import Call, Hollow
from unleak.bridge.endpoint import Array, Arrays, Recording, spread, unrepeatable_error
from unleak.bridge.jax_arrays import conjugated, is_float, is_repeated, on_device, replaced, unshared

_NUMBERS = (int, float, bool, type(None))


def is_jitted(call: Call) -> bool:
    """Whether the call can be traced as a whole. Jitting any other function would freeze what it closes over."""
    options = getattr(call.bridge.function, "_jit_info", None)
    if options is None or options.static_argnums or options.static_argnames or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        return False
    return call.arguments is None or all(type(leaf) in _NUMBERS for leaf in call.arguments.leaves)


@functools.cache
def _bare_arguments(count: int) -> Hollow:
    arguments = Hollow()
    arguments.layout = trees.flatten(((None,) * count, {}), arguments.leaves)
    arguments.places = tuple((index, index) for index in range(count))
    return arguments


def _linearise(
    function: Callable[..., Any],
    static: tuple[trees.Layout, trees.Places, tuple[int, ...]],
    leaves: list[Any],
    inputs: Arrays,
) -> Any:
    layout, places, positions = static

    def floats_and_result(*tracked: Array) -> Any:
        args, kwargs = trees.fill(layout, leaves, places, replaced(inputs, positions, tracked))
        result, flat = function(*args, **kwargs), []  # type: ignore[var-annotated]
        trees.flatten(result, flat)
        return [leaf for leaf in flat if isinstance(leaf, jax.Array) and is_float(leaf.dtype)], result

    return jax.vjp(floats_and_result, *(inputs[position] for position in positions), has_aux=True)[1:]


@jax.jit
def _apply(pullback: Any, cotangents: Arrays) -> Any:
    return pullback(cotangents)


class Pullback(Recording):
    def __init__(self, call: Call, inputs: Arrays, tracked: Sequence[bool]) -> None:
        self._call, self._inputs = call, inputs
        self._pullback: Callable[[Arrays], Arrays]
        self._positions = tuple(index for index, wanted in enumerate(tracked) if wanted)
        self._is_jitted = is_jitted(call)
        if self._is_jitted:
            cache, arguments = call.bridge.cache, call.arguments or _bare_arguments(len(inputs))
            if "linearise" not in cache:
                cache["linearise"] = jax.jit(functools.partial(_linearise, call.bridge.function), static_argnums=0)
            static = arguments.layout, arguments.places, self._positions
            pullback, result = cache["linearise"](static, arguments.leaves, list(inputs))
            outputs, self._pullback = call.take_result(result), functools.partial(_apply, pullback)
        else:
            _, self._pullback, outputs = jax.vjp(self._function(), *self._primals(), has_aux=True)
        self.connected = [is_float(output.dtype) for output in outputs]
        self.outputs = unshared(outputs, self._is_jitted)
        self.likes = [output.shape for output in outputs]

    def pull(self, cotangents: Arrays, retain: bool) -> Arrays:
        triples = zip(self.outputs, conjugated(cotangents), self.connected, strict=True)
        given = [jnp.zeros_like(output) if seed is None else seed for output, seed, flows in triples if flows]
        gradients = unshared(conjugated(self._pullback(given)), self._is_jitted)
        return replaced([None] * len(self._inputs), self._positions, gradients)

    def push(self, tangents: Arrays) -> Arrays:
        primals = self._primals()
        given = on_device([tangents[position] for position in self._positions])
        given = [jnp.zeros_like(p) if t is None else t.reshape(p.shape) for p, t in zip(primals, given, strict=True)]
        floats = [output for output, flows in zip(self.outputs, self.connected, strict=True) if flows]
        try:  # the pullback is linear, and its transpose is the forward derivative of this very run
            (results,) = jax.linear_transpose(self._pullback, floats)(tuple(given))
        except Exception:  # such as a `while_loop`, which has no pullback. JAX raises errors of many types
            _, results, outputs = jax.jvp(self._function(), list(primals), given, has_aux=True)
            if not all(map(is_repeated, self.outputs, outputs)):
                raise unrepeatable_error(
                    "JAX cannot derive forward mode from the function's VJP", "use reverse mode"
                ) from None
        return unshared(spread(results, self.connected), are_new=False)

    def _primals(self) -> Arrays:
        return on_device([self._inputs[position] for position in self._positions])

    def _function(self) -> Callable[..., Any]:
        """It must not refer to `self`, because JAX may hold on to it."""
        call, inputs, positions = self._call, self._inputs, self._positions

        def floats_and_outputs(*tracked: Array) -> Any:
            outputs = call.invoke(on_device(replaced(inputs, positions, tracked)))
            return [output for output in outputs if is_float(output.dtype)], outputs

        return floats_and_outputs
