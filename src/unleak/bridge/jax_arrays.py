"""JAX's arrays as the bridge holds them. On the host they may be NumPy's, which a jitted function takes fastest."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np

from unleak.bridge.endpoint import REPEAT_TOLERANCE, SMALL, Array, Arrays, is_on_host

_enable_x64 = (vars(jax.experimental) | vars(jax))["enable_x64"]  # it has moved from the first to the second


@functools.cache
def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def is_numpys_own(dtype: Any) -> bool:
    """bfloat16 and the 8-bit floats are not, and NumPy's DLPack refuses them."""
    return bool(dtype.isbuiltin != 2)


def imported(exported: Any) -> Array:
    """With every value as it was, or else an error."""
    if is_on_host(exported):
        try:
            host = np.from_dlpack(exported)
            return _narrowed(host, jax.dtypes.canonicalize_dtype(host.dtype))
        except (BufferError, RuntimeError):
            pass  # not one of NumPy's own types
    with _enable_x64(True):  # or `from_dlpack` would narrow it unseen
        array = jnp.from_dlpack(exported)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    with _enable_x64(True):
        return _narrowed(array, dtype)


def _narrowed(array: Array, dtype: Any) -> Array:
    if array.dtype == dtype:
        return array
    if not is_float(dtype) and bool(((narrow := array.astype(dtype)) == array).all()):
        return narrow
    harm = f"round a {array.dtype} array to {dtype}" if is_float(dtype) else f"truncate {array.dtype} values to {dtype}"
    raise TypeError(
        f"unleak.wrap: JAX would silently {harm}. "
        f"Use {dtype}, or call `jax.config.update('jax_enable_x64', True)` first."
    )


def on_device(arrays: Arrays) -> Arrays:
    return [a if type(a) is not np.ndarray else jnp.array(a) if a.nbytes < SMALL else jax.device_put(a) for a in arrays]


def unshared(arrays: Arrays, are_new: bool) -> Arrays:
    """`are_new` if one compiled program has just returned them, which gives each a buffer of its own."""
    return [array if array is None else _unshared(array, are_new) for array in arrays]


def _unshared(array: Array, is_new: bool) -> Array:
    if is_new and array.nbytes >= SMALL:
        return array
    is_for_numpy = is_numpys_own(array.dtype) and (type(array) is np.ndarray or is_on_host(array))
    return np.array(array) if is_for_numpy else jnp.array(array, copy=True)


def conjugated(gradients: Arrays) -> Arrays:
    """JAX's gradient for x + iy is dL/dx - i dL/dy, which is the conjugate of the bridge's."""
    return [g if g is None or g.dtype.kind != "c" else g.conj() for g in gradients]


def is_repeated(first: Array, second: Array) -> bool:
    first, second = np.asarray(first), np.asarray(second)
    if first.shape != second.shape or not is_float(first.dtype):
        return bool(np.array_equal(first, second))
    if not is_numpys_own(first.dtype):
        first, second = first.astype(np.float32), second.astype(np.float32)
    slack = REPEAT_TOLERANCE * float(np.abs(first).max(initial=0, where=np.isfinite(first)))
    return bool(np.allclose(first, second, rtol=0, atol=slack, equal_nan=True))


def replaced(values: Sequence[Any], positions: Sequence[int], replacements: Sequence[Any]) -> list[Any]:
    result = list(values)
    for position, replacement in zip(positions, replacements, strict=True):
        result[position] = replacement
    return result
