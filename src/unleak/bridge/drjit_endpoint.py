"""Dr.Jit's side of the bridge."""

import copy
import functools
import threading
from collections.abc import Sequence
from typing import Any

import drjit

from unleak.bridge.call import Call, Derivative
from unleak.bridge.endpoint import Array, Arrays, Endpoint, HostMemory, Recording, spread

dr: Any = drjit
_SUSPEND = dr.detail.ADScope.Suspend
_LLVM = dr.JitBackend.LLVM
_CUDA, _DEFAULT_STREAM = 2, 1  # as DLPack numbers them
_HostFloat = dr.llvm.ad.Float


class DrJit(Endpoint):
    name = "drjit"
    array_classes = (dr.ArrayBase,)
    takes_any_strides = False
    how_to_connect = "Remove the `dr.detach` or `dr.suspend_grad()` inside the function, or detach the arguments."

    def export(self, array: Array, dense: bool) -> Any:
        array = dr.detach(array)
        return HostMemory(array.__dlpack__()) if _is_on_host(array.__class__) else array

    def adopt(self, exported: Any, like: Any = None) -> Array:
        try:
            tensor = dr.detail.import_tensor(
                exported.capsule if type(exported) is HostMemory else _in_order(exported), True
            )
        except RuntimeError:
            if type(exported) is HostMemory or (numbers := _complex_numbers(exported)) is None:
                raise
            return numbers
        if like is None:
            return tensor
        cls, shape = like
        if tensor.shape != shape:
            tensor = type(tensor)(tensor.array, shape)
        return tensor if type(tensor) is cls else cls(tensor)

    def describe(self, array: Array) -> Any:
        return type(array), array.shape

    def is_float(self, array: Array) -> bool:
        return bool(dr.is_float_v(array))

    def call(self, call: Call, inputs: Arrays) -> Arrays:
        try:
            return self._call(call, inputs)
        except Exception as error:
            # Code written for `dr.wrap` looks for the function's error in `__cause__`, and other code catches its type.
            if (same := _same_error(error)) is None:
                raise
            try:
                raise same from error
            finally:
                del same  # its traceback holds this frame

    def _call(self, call: Call, inputs: Arrays) -> Arrays:
        # Asked here, because inside a CustomOp every input looks untracked.
        tracked = [dr.grad_enabled(array) for array in inputs]
        anchor = None
        if not any(tracked):
            anchor = _anchor(inputs) if call.bridge.target.has_parameters else None
            if anchor is None:
                return call.evaluate(inputs)
        outputs, derivative = call.record(inputs, tracked)
        if derivative is None:
            return outputs
        arguments = [array for array, wanted in zip(inputs, tracked, strict=True) if wanted]
        flowing = [output for output, flows in zip(outputs, derivative.connected, strict=True) if flows]
        attached = iter(dr.custom(_Crossing, arguments or [anchor], _Parcel(derivative, tracked, flowing)))
        return [
            next(attached) if flows else output for output, flows in zip(outputs, derivative.connected, strict=True)
        ]

    def evaluate(self, call: Call, inputs: Arrays) -> Arrays:
        with dr.detail.ADContextManager(_SUSPEND, []):
            return _unshared(call.invoke(_second_references(inputs)))

    def record(self, call: Call, inputs: Arrays, tracked: Sequence[bool]) -> Recording:
        return _Graph(call, inputs, tracked)


def _in_order(exported: Any) -> Any:
    """Dr.Jit imports without naming a stream. Its own waits for CUDA's default stream, so that one is named for it."""
    return exported.__dlpack__(stream=_DEFAULT_STREAM) if exported.__dlpack_device__()[0] == _CUDA else exported


@functools.cache
def _is_on_host(cls: Any) -> bool:
    return dr.backend_v(cls) is _LLVM


@functools.cache
def _mask_and_flat_types(cls: Any) -> tuple[Any, Any]:
    return dr.mask_t(dr.leaf_t(cls)), dr.leaf_t(cls)


def _same_error(error: Exception) -> Exception | None:
    """Another exception of its type, with its attributes. None if there can be none, or the error is the bridge's."""
    try:
        same = copy.copy(error)
        same.args = error.args
        return same if type(same) is type(error) and not str(error).startswith("unleak.wrap") else None
    except Exception:
        return None


def _complex_numbers(exported: Any) -> Array:
    """Dr.Jit exports its flat complex arrays but cannot import them. None for anything else."""
    import numpy as np  # JAX and Warp bring it, and PyTorch nearly always

    try:
        host = np.from_dlpack(exported)
    except (BufferError, RuntimeError):
        return None
    if host.dtype.kind != "c" or host.ndim > 1:
        return None
    cls = dr.llvm.ad.Complex2f if host.dtype == np.complex64 else dr.llvm.ad.Complex2f64
    return cls(*(dr.value_t(cls)(part.flatten()) for part in (host.real, host.imag)))


def _second_references(inputs: Arrays) -> Arrays:
    """For the function. Its `+=` then changes only these objects, and a scatter copies the memory first."""
    return [type(array)(array) for array in inputs]


def _unshared(arrays: Arrays) -> Arrays:
    """New variables. If an array is still an expression, this is part of its kernel and costs no copy."""
    return [array if array is None else _new_variable(array) for array in arrays]


def _new_variable(array: Array) -> Array:
    if not dr.is_jit_v(array) or 0 in (shape := array.shape):
        return dr.copy(array)
    mask, flat = _mask_and_flat_types(cls := array.__class__)
    always = dr.opaque(mask, True)  # opaque, so that Dr.Jit does not simplify it away
    if dr.is_tensor_v(cls):
        return cls(dr.select(always, dr.detach(array.array), flat(0)), shape)
    return dr.select(always, dr.detach(array), dr.zeros(cls))


def _anchor(inputs: Arrays) -> Array:
    """A tracked variable that keeps the operation in the graph for the target's parameters. None if AD is suspended."""
    on_device = inputs and dr.backend_v(inputs[0]) is not _LLVM
    anchor = dr.float32_array_t(dr.diff_array_t(dr.leaf_t(inputs[0])))(0) if on_device else _HostFloat(0)
    dr.enable_grad(anchor)
    return anchor if dr.grad_enabled(anchor) else None


class _Parcel:
    """Not a pytree, so that `dr.custom` neither looks into it nor keeps a copy."""

    __slots__ = ("derivative", "outputs", "tracked")

    def __init__(self, derivative: Derivative, tracked: Sequence[bool], outputs: Arrays) -> None:
        self.derivative = derivative
        self.tracked = tracked
        self.outputs = outputs


class _Crossing(dr.CustomOp):  # type: ignore[misc]
    """Dr.Jit drops it when backward clears its edges, so it need not be told whether the graph is retained."""

    def eval(self, arguments: Arrays, parcel: _Parcel) -> Arrays:
        self.parcel = parcel
        outputs, parcel.outputs = parcel.outputs, ()
        return outputs

    def backward(self) -> None:
        derivative, tracked = self.parcel.derivative, self.parcel.tracked
        gradients = derivative.pull(spread(self.grad_out(), derivative.connected), retain=True)
        if any(tracked):
            self.set_grad_in("arguments", _gather(gradients, tracked))

    def forward(self) -> None:
        derivative, tracked = self.parcel.derivative, self.parcel.tracked
        tangents = derivative.push(spread(self.grad_in("arguments"), tracked))
        self.set_grad_out(_gather(tangents, derivative.connected))

    def name(self) -> str:
        return "unleak.wrap"


def _is_empty_float(array: Array) -> bool:
    """Dr.Jit does not track an empty array, but the caller's backward pass must still get through."""
    return bool(dr.is_float_v(array)) and 0 in array.shape


def _gather(values: Arrays, mask: Sequence[bool]) -> Arrays:
    return [0 if value is None else value for value, wanted in zip(values, mask, strict=True) if wanted]


class _Graph(Recording):
    def __init__(self, call: Call, inputs: Arrays, tracked: Sequence[bool]) -> None:
        self._inputs = [array if wanted else None for array, wanted in zip(inputs, tracked, strict=True)]
        self._thread = threading.get_ident()
        # The caller wants a gradient, even if some Dr.Jit code further out has suspended its own.
        with dr.detail.ADContextManager(dr.detail.ADScope.Resume, []):
            dr.enable_grad(self._inputs)
            outputs = call.invoke(_second_references(inputs))
            # Each gets a node of its own, in case it is an input or occurs twice. `dr.copy` would keep the node.
            self._results = [output * 1 if dr.grad_enabled(output) else dr.copy(output) for output in outputs]
            self.connected = [dr.grad_enabled(output) or _is_empty_float(output) for output in self._results]
        self.outputs = _unshared(outputs)
        self.likes = list(map(ENDPOINT.describe, self._results))

    def pull(self, cotangents: Arrays, retain: bool) -> Arrays:
        flags = dr.ADFlag.ClearVertices if retain else dr.ADFlag.Default
        return self._traverse(dr.ADMode.Backward, self._results, cotangents, self._inputs, flags)

    def push(self, tangents: Arrays) -> Arrays:
        flowing = [output if flows else None for output, flows in zip(self._results, self.connected, strict=True)]
        return self._traverse(dr.ADMode.Forward, self._inputs, tangents, flowing, dr.ADFlag.ClearVertices)

    def _traverse(self, mode: Any, starts: Arrays, seeds: Arrays, ends: Arrays, flags: Any) -> Arrays:
        if threading.get_ident() != self._thread:  # its variables must come after those of the other thread
            dr.detail.new_scope(dr.backend_v(self._results[0]))
        with dr.detail.ADContextManager(dr.detail.ADScope.Resume, []):
            for start, seed in zip(starts, seeds, strict=True):
                if start is not None and seed is not None and dr.grad_enabled(start):
                    dr.set_grad(start, seed)
                    dr.enqueue(mode, start)
            dr.traverse(mode, flags=flags)
            results = [end if end is None or _is_empty_float(end) else dr.grad(end) for end in ends]
            dr.clear_grad(ends)
        return _unshared(results)


ENDPOINT = DrJit()
