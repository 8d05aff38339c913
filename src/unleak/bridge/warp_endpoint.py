"""Warp's side of the bridge."""

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import warp

from unleak.bridge.call import Call, Derivative
from unleak.bridge.endpoint import Array, Arrays, Editing, Endpoint, HostMemory, Recording, is_on_host

wp: Any = warp
wp.init()
_runtime = sys.modules[wp.launch.__module__].runtime
_FLOATS = (wp.float16, wp.float32, wp.float64)
_CPU = wp.get_device("cpu")


class _Editing(Editing):
    def copy(self, array: Array) -> Array:
        if array.device.is_cpu:
            return _sharing(_on_host(array).copy(), array.dtype, array.shape)
        return _device_copy(array)

    def differs(self, copy: Array, original: Array) -> bool:
        if not copy.device.is_cpu:
            return differs_by_kernel(copy, original)
        first, second = _on_host(copy), _on_host(original)
        bits = f"u{first.itemsize}"
        return not np.array_equal(first.view(bits), second.view(bits))


def _device_copy(array: Array) -> Array:
    with _RecordingOn(None):
        return wp.clone(array, requires_grad=False)


def _mark_difference(first: wp.array(dtype=wp.uint8), second: wp.array(dtype=wp.uint8), found: wp.array(dtype=int)):  # type: ignore[no-untyped-def, valid-type]
    index = wp.tid()
    if first[index] != second[index]:
        found[0] = 1


_difference_kernel = warp.kernel(_mark_difference, enable_backward=False)


def differs_by_kernel(first: Array, second: Array) -> bool:
    """For dense arrays, where they are."""
    size, device = first.size * wp.types.type_size_in_bytes(first.dtype), first.device
    found = wp.zeros(1, dtype=int, device=device)
    views = [wp.array(ptr=array.ptr, dtype=wp.uint8, shape=size, device=device) for array in (first, second)]
    wp.launch(_difference_kernel, size, inputs=[*views, found], device=device, record_tape=False)
    return bool(found.numpy()[0])


class Warp(Endpoint):
    name = "warp"
    array_classes = (wp.array,)
    takes_any_strides = False  # a gradient gets the strides of its array, so elements must not overlap
    editing = _Editing()
    copies_cotangents = True
    how_to_connect = "Allocate each result with `requires_grad=True`, and write it in a kernel."

    def export(self, array: Array, dense: bool) -> Any:
        if type(array) is np.ndarray:
            return HostMemory(array.__dlpack__())
        if not array.device.is_cpu:
            return array.contiguous() if dense else array
        host = _on_host(array)
        return HostMemory((np.ascontiguousarray(host) if dense else host).__dlpack__())

    def adopt(self, exported: Any, like: Any = None) -> Array:
        """Warp has no 0-d arrays, so a scalar arrives with one element."""
        if not is_on_host(exported):
            array = wp.from_dlpack(exported, dtype=like and like[0])
            return array if like is None else array.reshape(like[1])
        host = np.from_dlpack(exported)
        if not host.flags.c_contiguous:
            host = host.copy()
        dtype, shape = like or (wp.dtype_from_numpy(host.dtype), host.shape or (1,))
        return _sharing(host, dtype, shape)

    def describe(self, array: Array) -> Any:
        return array.dtype, array.shape

    def is_float(self, array: Array) -> bool:
        return _scalar_type(array) in _FLOATS

    def call(self, call: Call, inputs: Arrays) -> Arrays:
        tape = _runtime.tape
        tracked = [tape is not None and array.requires_grad and self.is_float(array) for array in inputs]
        with _RecordingOn(None):
            if tape is None or not (any(tracked) or call.bridge.target.has_parameters):
                return call.evaluate(inputs)
            outputs, derivative = call.record(inputs, tracked)
        if derivative is not None:
            _attach(
                tape, derivative, [a if wanted else None for a, wanted in zip(inputs, tracked, strict=True)], outputs
            )
        return outputs

    def evaluate(self, call: Call, inputs: Arrays) -> Arrays:
        with _RecordingOn(None):
            return list(map(_unshared, call.invoke(inputs)))

    def record(self, call: Call, inputs: Arrays, tracked: Sequence[bool]) -> Recording:
        return _Tape(call, inputs, tracked)


def _scalar_type(array: Array) -> Any:
    return getattr(array.dtype, "_wp_scalar_type_", array.dtype)


def _sharing(host: Any, dtype: Any, shape: tuple[int, ...]) -> Array:
    array = wp.array(ptr=host.ctypes.data, dtype=dtype, shape=shape, device=_CPU)
    array._ref = host
    if host.shape == shape:
        array._unleak_host = host  # asking Warp for it takes as long as making the array
    return array


def _on_host(array: Array) -> Any:
    host = getattr(array, "_unleak_host", None)
    if host is not None and host.flags.writeable:  # NumPy takes a plain capsule as read-only, and will not export that
        return host
    if _scalar_type(array).__name__ == "bfloat16":  # NumPy would show its bits as integers
        raise TypeError("unleak.wrap: an array of bfloat16 cannot be passed to or from Warp on the CPU. Use float32.")
    return np.asarray(array) if array.size else array.numpy()


def _track(array: Array) -> None:
    """Give it a gradient buffer of our own, never the caller's. NumPy makes one faster than Warp does."""
    if (host := getattr(array, "_unleak_host", None)) is not None and host.size:
        array.grad = _sharing(np.zeros(host.shape, host.dtype), array.dtype, array.shape)
    else:
        array.requires_grad = True


class _RecordingOn:
    """Tapes cannot nest, so the caller's is set aside."""

    def __init__(self, tape: Any) -> None:
        self._tape = tape

    def __enter__(self) -> None:
        self._outer, _runtime.tape = _runtime.tape, self._tape

    def __exit__(self, *_: object) -> None:
        _runtime.tape = self._outer


def _unshared(array: Array) -> Array:
    """Always a copy: the function may write to the array again, and the tape reads it. On the host it is NumPy's."""
    return _on_host(array).copy() if array.device.is_cpu else _device_copy(array)


def _attach(tape: Any, derivative: Derivative, inputs: Arrays, outputs: Arrays) -> None:
    """A tape can always be run again, so the state stays until the tape is reset or dropped."""
    flowing = [output if flows else None for output, flows in zip(outputs, derivative.connected, strict=True)]
    for output in flowing:
        if output is not None:
            output.requires_grad = True

    def backward() -> None:
        with _RecordingOn(None):
            gradients = derivative.pull([None if output is None else output.grad for output in flowing], retain=True)
            for array, gradient in zip(inputs, gradients, strict=True):
                if array is not None and gradient is not None:
                    _accumulate(array.grad, gradient)
            for output in flowing:
                if output is not None:
                    output.grad.zero_()  # as a kernel does

    tape.record_func(backward, [array for array in (*inputs, *flowing) if array is not None])


def _accumulate(total: Array, gradient: Array) -> None:
    if total.device.is_cpu:  # no kernel to compile
        host = _on_host(total)
        host += _on_host(gradient)
    else:
        total += gradient


class _Tape(Recording):
    def __init__(self, call: Call, inputs: Arrays, tracked: Sequence[bool]) -> None:
        self._inputs, self._tracked = inputs, tracked
        for array in itertools.compress(inputs, tracked):
            _track(array)
        self._tape = wp.Tape()
        self._is_used = False
        with _RecordingOn(self._tape):
            self._results = call.invoke(inputs)
        self.connected = [output.requires_grad and ENDPOINT.is_float(output) for output in self._results]
        self._check_connections()
        self.outputs = list(map(_unshared, self._results))
        self.likes = list(map(ENDPOINT.describe, self._results))

    def check_edits(self, edited: Sequence[bool]) -> None:
        for array, wanted in itertools.compress(zip(self._inputs, self._tracked, strict=True), edited):
            if wanted or not self._is_only_an_output(array):
                raise RuntimeError(
                    "unleak.wrap: the function wrote to an argument, and Warp's backward pass would read the new "
                    "values instead of the old ones. Write to a new array. If the argument needs no gradient and is "
                    "only written to, list it under `outputs=` in `wp.launch`."
                )

    def _is_only_an_output(self, array: Array) -> bool:
        """Whether no kernel lists any of its memory as an input before the last one that lists it as an output."""
        span = range(array.ptr, array.ptr + array.capacity)
        uses = [
            is_output
            for launch in self._tape.launches
            if not callable(launch)
            for is_output, arrays in enumerate(launch[3:5])
            if any(isinstance(listed, wp.array) and (listed.ptr or 0) in span for listed in arrays)
        ]
        return not uses or (bool(uses[0]) and uses == sorted(uses, reverse=True))

    def pull(self, cotangents: Arrays, retain: bool) -> Arrays:
        if self._is_used:
            for array in (*self._inputs, *self._results):
                if array.requires_grad:
                    array.grad.zero_()
            self._tape.zero()
        for output, cotangent in zip(self._results, cotangents, strict=True):
            if cotangent is not None and output.size:
                _accumulate(output.grad, cotangent)  # two outputs may be one array
        self._is_used = True
        with _RecordingOn(None):
            self._tape.backward()
        gradients = [array.grad if wanted else None for array, wanted in zip(self._inputs, self._tracked, strict=True)]
        return [gradient if gradient is None or not retain else _unshared(gradient) for gradient in gradients]

    def push(self, tangents: Arrays) -> Arrays:
        raise RuntimeError("unleak.wrap: Warp has no forward mode. Use reverse mode (backward) with target='warp'.")

    def _check_connections(self) -> None:
        """Warp silently gives zeros where an array on the way lacks a gradient."""
        needed = {output.ptr for output in self._results} - {array.ptr for array in self._inputs}
        for launch in reversed(self._tape.launches):
            if callable(launch):
                continue
            read, written = ([a for a in arrays if isinstance(a, wp.array)] for arrays in launch[3:5])
            if any(array.requires_grad for array in read):
                for array in written or read:
                    if not array.requires_grad and array.ptr in needed and ENDPOINT.is_float(array):
                        raise RuntimeError(
                            f"unleak.wrap: an array that kernel {launch[0].key} writes has no gradient, so none would "
                            "flow through it. Allocate it with `requires_grad=True`."
                        )
            needed.update(array.ptr for array in (read if written else ()))


ENDPOINT = Warp()
