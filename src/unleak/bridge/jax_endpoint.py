"""JAX's side of the bridge."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from unleak.bridge import trees
from unleak.bridge.call import Call, Derivative, Hollow
from unleak.bridge.endpoint import SMALL, Array, Arrays, Endpoint, Recording, is_on_host, second_order_error

_NUMBERS = (int, float, bool, type(None))


class Jax(Endpoint):
    """Host memory is adopted as a NumPy array, which a jitted function takes faster than anything else."""

    name = "jax"
    array_classes = (jax.Array, jax.core.Tracer)
    takes_any_strides = False
    how_to_connect = "Return JAX arrays."

    def export(self, array: Array, dense: bool) -> Any:
        if type(array) is np.ndarray:  # DLPack cannot say that memory is read-only
            return array if array.flags.writeable else array.copy()
        return array

    def export_result(self, array: Array, dense: bool) -> Any:
        is_small = array.nbytes < SMALL and is_on_host(array)
        return np.array(array) if is_small else self.export(array, dense)

    def adopt(self, exported: Any, like: Any = None) -> Array:
        array = np.from_dlpack(exported) if is_on_host(exported) else jnp.from_dlpack(exported)
        if array.dtype == np.float64 and not jax.config.read("jax_enable_x64"):
            raise TypeError(
                "unleak.wrap: JAX would silently round a float64 array to float32. "
                "Use float32, or call `jax.config.update('jax_enable_x64', True)` first."
            )
        return array if like is None or array.shape == like else array.reshape(like)

    def describe(self, array: Array) -> Any:
        return array.shape

    def is_float(self, array: Array) -> bool:
        return _is_float(array.dtype)

    def call(self, call: Call, inputs: Arrays) -> Arrays:
        if _are_concrete(inputs):
            return _on_device(call.evaluate(inputs))
        return list(_traced_call(call, list(inputs)))

    def evaluate(self, call: Call, inputs: Arrays) -> Arrays:
        return call.invoke(inputs if _is_jitted(call) else _on_device(inputs))

    def record(self, call: Call, inputs: Arrays, tracked: Sequence[bool]) -> Recording:
        return _Pullback(call, inputs, tracked)


@functools.cache
def _is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _are_concrete(arrays: Arrays) -> bool:
    return not any(isinstance(array, jax.core.Tracer) for array in arrays)


def _on_device(arrays: Arrays) -> Arrays:
    return [a if type(a) is not np.ndarray else jnp.array(a) if a.nbytes < SMALL else jax.device_put(a) for a in arrays]


def _is_jitted(call: Call) -> bool:
    """Whether the call can be traced as a whole. Jitting any other function would freeze what it closes over."""
    options = getattr(call.bridge.function, "_jit_info", None)
    if options is None or options.static_argnums or options.static_argnames:
        return False
    return call.arguments is None or all(type(leaf) in _NUMBERS for leaf in call.arguments.leaves)


@functools.cache
def _bare_arguments(count: int) -> Hollow:
    arguments = Hollow()
    arguments.layout = trees.flatten(((None,) * count, {}), arguments.leaves)
    arguments.positions = list(range(count))
    return arguments


def _replaced(values: Sequence[Any], positions: Sequence[int], replacements: Sequence[Any]) -> list[Any]:
    result = list(values)
    for position, replacement in zip(positions, replacements, strict=True):
        result[position] = replacement
    return result


def _linearise(function: Callable[..., Any], layout: trees.Layout, positions: tuple[int, ...], leaves: Arrays) -> Any:
    def floats_and_result(*tracked: Array) -> Any:
        args, kwargs = trees.unflatten(layout, iter(_replaced(leaves, positions, tracked)))
        result, flat = function(*args, **kwargs), []  # type: ignore[var-annotated]
        trees.flatten(result, flat)
        return [leaf for leaf in flat if leaf is not None and _is_float(leaf.dtype)], result

    return jax.vjp(floats_and_result, *(leaves[position] for position in positions), has_aux=True)[1:]


@jax.jit
def _apply(pullback: Any, cotangents: Arrays) -> Any:
    return pullback(cotangents)


class _Pullback(Recording):
    def __init__(self, call: Call, inputs: Arrays, tracked: Sequence[bool]) -> None:
        self._call, self._inputs = call, inputs
        self._pullback: Callable[[Arrays], Arrays]
        self._positions = [index for index, wanted in enumerate(tracked) if wanted]
        if _is_jitted(call):
            cache, arguments = call.bridge.cache, call.arguments or _bare_arguments(len(inputs))
            if "linearise" not in cache:
                cache["linearise"] = jax.jit(functools.partial(_linearise, call.bridge.function), static_argnums=(0, 1))
            positions = tuple(arguments.positions[index] for index in self._positions)
            pullback, result = cache["linearise"](arguments.layout, positions, arguments.filled_leaves(inputs))
            self.outputs, self._pullback = call.take_result(result), functools.partial(_apply, pullback)
        else:
            _, self._pullback, self.outputs = jax.vjp(self._function(), *self._primals(), has_aux=True)
        self.connected = [_is_float(output.dtype) for output in self.outputs]

    def pull(self, cotangents: Arrays, retain: bool) -> Arrays:
        triples = zip(self.outputs, cotangents, self.connected, strict=True)
        given = [
            jnp.zeros_like(output) if cotangent is None else cotangent for output, cotangent, flows in triples if flows
        ]
        return _replaced([None] * len(self._inputs), self._positions, self._pullback(given))

    def push(self, tangents: Arrays) -> Arrays:
        primals = self._primals()
        given = [tangents[position] for position in self._positions]
        given = [jnp.zeros_like(p) if t is None else t.reshape(p.shape) for p, t in zip(primals, given, strict=True)]
        results = iter(jax.jvp(self._function(), list(primals), given, has_aux=True)[1])
        return [next(results) if flows else None for flows in self.connected]

    def _primals(self) -> Arrays:
        return _on_device([self._inputs[position] for position in self._positions])

    def _function(self) -> Callable[..., Any]:
        """It must not refer to `self`, because JAX may hold on to it."""
        call, inputs, positions = self._call, self._inputs, self._positions

        def floats_and_outputs(*tracked: Array) -> Any:
            outputs = call.invoke(_on_device(_replaced(inputs, positions, tracked)))
            return [output for output in outputs if _is_float(output.dtype)], outputs

        return floats_and_outputs


@jax.tree_util.register_static
class _Residual:
    """The target's recording, carried from the forward pass to the backward pass outside JAX's sight."""

    def __init__(self, call: Call, tracked: list[bool], derivative: Derivative | None) -> None:
        self.call, self.tracked, self.derivative = call, tracked, derivative


def _evaluate(call: Call, inputs: Arrays) -> Arrays:
    if _are_concrete(inputs):
        return _on_device(call.evaluate(inputs))
    # JAX needs the result's shapes before there are values, and only running the function tells them.
    with jax.ensure_compile_time_eval():
        samples = _on_device(call.evaluate(_on_device([np.ones(array.shape, array.dtype) for array in inputs])))
    return _callback(call.evaluate, samples, inputs)


def _forward(call: Call, primals: Any) -> Any:
    inputs = [primal.value for primal in primals]
    tracked = [primal.perturbed and _is_float(primal.value.dtype) for primal in primals]
    if not _are_concrete(inputs):
        return _evaluate(call, inputs), (_Residual(call, tracked, None), inputs)
    outputs, derivative = call.record(inputs, tracked)
    return _on_device(outputs), (_Residual(call, tracked, derivative), inputs)


def _backward(_: Call, saved: Any, cotangents: Arrays) -> Any:
    residual, inputs = saved
    given = [
        None if isinstance(c, jax.custom_derivatives.SymbolicZero) or not _is_float(c.dtype) else c for c in cotangents
    ]
    if residual.derivative is not None and _are_concrete(given):
        return (_on_device(residual.derivative.pull(given, retain=True)),)

    def run_again(arrays: Arrays) -> Arrays:
        values, seeds = arrays[: len(inputs)], arrays[len(inputs) :]
        derivative = residual.derivative or residual.call.record(values, residual.tracked)[1]
        gradients = (
            derivative.pull(seeds, retain=residual.derivative is not None) if derivative else [None] * len(values)
        )
        triples = zip(values, gradients, residual.tracked, strict=True)
        return [
            np.zeros(v.shape, v.dtype) if gradient is None else gradient for v, gradient, wanted in triples if wanted
        ]

    positions = [index for index, wanted in enumerate(residual.tracked) if wanted]
    gradients = _callback(run_again, [inputs[position] for position in positions], [*inputs, *given])
    return (_replaced([None] * len(inputs), positions, gradients),)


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
