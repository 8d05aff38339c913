"""JAX's side of the bridge."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from unleak.bridge.call import Call, Derivative
from unleak.bridge.endpoint import Array, Arrays, Endpoint, Recording, second_order_error, unrepeatable_error
from unleak.bridge.jax_arrays import (
    conjugated,
    imported,
    is_float,
    is_numpys_own,
    is_repeated,
    on_device,
    replaced,
    unshared,
)
from unleak.bridge.jax_recording import Pullback, is_jitted


class Jax(Endpoint):
    name = "jax"
    array_classes = (jax.Array, jax.core.Tracer)
    takes_any_strides = False
    how_to_connect = "Return JAX arrays."

    def export(self, array: Array, dense: bool) -> Any:
        if not isinstance(array, np.ndarray | np.generic):
            return array
        if not is_numpys_own(array.dtype):
            return jnp.asarray(array)
        return array if array.flags.writeable else np.array(array)  # DLPack cannot say that memory is read-only

    def adopt(self, exported: Any, like: Any = None) -> Array:
        array = imported(exported)
        return array if like is None or array.shape == like else array.reshape(like)

    def describe(self, array: Array) -> Any:
        return array.shape

    def is_float(self, array: Array) -> bool:
        return is_float(array.dtype)

    def call(self, call: Call, inputs: Arrays) -> Arrays:
        if _are_concrete(inputs):
            return on_device(call.evaluate(inputs))
        return list(_traced_call(call, list(inputs)))

    def evaluate(self, call: Call, inputs: Arrays) -> Arrays:
        jitted = is_jitted(call)
        return unshared(call.invoke(inputs if jitted else on_device(inputs)), jitted)

    def record(self, call: Call, inputs: Arrays, tracked: Sequence[bool]) -> Recording:
        return Pullback(call, inputs, tracked)


def _are_concrete(arrays: Arrays) -> bool:
    return not any(isinstance(array, jax.core.Tracer) for array in arrays)


@jax.tree_util.register_static
class _Residual:
    """The target's recording, carried from the forward pass to the backward pass outside JAX's sight."""

    def __init__(self, call: Call, tracked: list[bool], derivative: Derivative | None) -> None:
        self.call, self.tracked, self.derivative = call, tracked, derivative

    def pull(self, inputs: Arrays, outputs: Arrays, cotangents: Arrays) -> Arrays:
        """A traced forward pass leaves no recording, since nothing would free it if backward never came."""
        derivative = self.derivative
        if derivative is None and outputs:
            again, derivative = self.call.record(inputs, self.tracked)
            if not all(map(is_repeated, outputs, again)):
                raise unrepeatable_error("JAX traced the function's call", "call it outside `jit`, `vmap` and `scan`")
        if derivative is None:
            return [None] * len(inputs)
        return conjugated(derivative.pull(conjugated(cotangents), retain=self.derivative is not None))


def _evaluate(call: Call, inputs: Arrays) -> Arrays:
    if _are_concrete(inputs):
        return on_device(call.evaluate(inputs))
    return _callback(call.evaluate, _sample_outputs(call, inputs), inputs)


def _sample_outputs(call: Call, inputs: Arrays) -> Arrays:
    """JAX needs the result's shapes before there are values, and only running the function tells them."""
    with jax.ensure_compile_time_eval():
        return call.evaluate(on_device([np.ones(array.shape, array.dtype) for array in inputs]))


def _forward(call: Call, primals: Any) -> Any:
    inputs = [primal.value for primal in primals]
    tracked = [primal.perturbed and is_float(primal.value.dtype) for primal in primals]
    if _are_concrete(inputs):
        outputs, derivative = call.record(inputs, tracked)
        return on_device(outputs), (_Residual(call, tracked, derivative), inputs, [])
    # Recorded as it will be in backward, because a function may compute another way when nothing is tracked.
    outputs = _callback(lambda values: call.record(values, tracked)[0], _sample_outputs(call, inputs), inputs)
    return outputs, (_Residual(call, tracked, None), inputs, outputs)


def _backward(_: Call, saved: Any, cotangents: Arrays) -> Any:
    residual, inputs, outputs = saved
    given = [
        None if isinstance(c, jax.custom_derivatives.SymbolicZero) or not is_float(c.dtype) else c for c in cotangents
    ]
    if residual.derivative is not None and _are_concrete(given):
        return (on_device(residual.pull(inputs, outputs, given)),)
    positions = [index for index, wanted in enumerate(residual.tracked) if wanted]
    first_output, first_seed = len(inputs), len(inputs) + len(outputs)

    def pull(arrays: Arrays) -> Arrays:
        found = residual.pull(arrays[:first_output], arrays[first_output:first_seed], arrays[first_seed:])
        return [np.zeros_like(arrays[index]) if found[index] is None else found[index] for index in positions]

    gradients = _callback(pull, [inputs[position] for position in positions], [*inputs, *outputs, *given])
    return (replaced([None] * len(inputs), positions, gradients),)


def _callback(function: Callable[[Arrays], Arrays], likes: Arrays, inputs: Arrays) -> Arrays:
    shapes = [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in likes]

    def on_host(arrays: Arrays) -> Arrays:
        results = function([None if array is None else np.asarray(array) for array in arrays])
        return [np.asarray(result, shape.dtype) for result, shape in zip(results, shapes, strict=True)]

    @jax.custom_jvp
    def run(arrays: Arrays) -> Any:
        return jax.pure_callback(on_host, shapes, arrays, vmap_method="sequential")

    @run.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise second_order_error()

    return list(run(list(inputs)))


_traced_call: Any = jax.custom_vjp(_evaluate, nondiff_argnums=(0,))
_traced_call.defvjp(_forward, _backward, symbolic_zeros=True)

ENDPOINT = Jax()
