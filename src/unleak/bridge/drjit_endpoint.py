"""Dr.Jit's side of the bridge."""

import threading
from collections.abc import Sequence
from typing import Any

import drjit

from unleak.bridge.call import Call, Derivative
from unleak.bridge.endpoint import Array, Arrays, Endpoint, HostMemory, Recording

dr: Any = drjit
_SUSPEND = dr.detail.ADScope.Suspend
_LLVM = dr.JitBackend.LLVM
_HostFloat = dr.llvm.ad.Float


class DrJit(Endpoint):
    name = "drjit"
    array_classes = (dr.ArrayBase,)
    takes_any_strides = False
    how_to_connect = "Remove the `dr.detach` or `dr.suspend_grad()` that cuts them off, or detach the arguments."

    def export(self, array: Array, dense: bool) -> Any:
        array = dr.detach(array)
        return HostMemory(array.__dlpack__()) if dr.backend_v(array) is _LLVM else array

    def adopt(self, exported: Any, like: Any = None) -> Array:
        tensor = dr.detail.import_tensor(exported.capsule if type(exported) is HostMemory else exported, True)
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
            return call.invoke(inputs)

    def record(self, call: Call, inputs: Arrays, tracked: Sequence[bool]) -> Recording:
        return _Graph(call, inputs, tracked)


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
        gradients = derivative.pull(_spread(self.grad_out(), derivative.connected), retain=True)
        if any(tracked):
            self.set_grad_in("arguments", _gather(gradients, tracked))

    def forward(self) -> None:
        derivative, tracked = self.parcel.derivative, self.parcel.tracked
        tangents = derivative.push(_spread(self.grad_in("arguments"), tracked))
        self.set_grad_out(_gather(tangents, derivative.connected))

    def name(self) -> str:
        return "unleak.wrap"


def _is_empty_float(array: Array) -> bool:
    """Dr.Jit does not track an empty array, but the caller's backward pass must still get through."""
    return bool(dr.is_float_v(array)) and 0 in array.shape


def _spread(values: Arrays, mask: Sequence[bool]) -> Arrays:
    remaining = iter(values)
    return [next(remaining) if wanted else None for wanted in mask]


def _gather(values: Arrays, mask: Sequence[bool]) -> Arrays:
    return [0 if value is None else value for value, wanted in zip(values, mask, strict=True) if wanted]


class _Graph(Recording):
    def __init__(self, call: Call, inputs: Arrays, tracked: Sequence[bool]) -> None:
        self._inputs = [array if wanted else None for array, wanted in zip(inputs, tracked, strict=True)]
        self._thread = threading.get_ident()
        # The caller wants a gradient, even if some Dr.Jit code further out has suspended its own.
        with dr.detail.ADContextManager(dr.detail.ADScope.Resume, []):
            dr.enable_grad(self._inputs)
            # Each output gets a node of its own, in case it is an input or occurs twice.
            self.outputs = [dr.copy(output) for output in call.invoke(inputs)]
            self.connected = [dr.grad_enabled(output) or _is_empty_float(output) for output in self.outputs]

    def pull(self, cotangents: Arrays, retain: bool) -> Arrays:
        flags = dr.ADFlag.ClearVertices if retain else dr.ADFlag.Default
        return self._traverse(dr.ADMode.Backward, self.outputs, cotangents, self._inputs, flags)

    def push(self, tangents: Arrays) -> Arrays:
        flowing = [output if flows else None for output, flows in zip(self.outputs, self.connected, strict=True)]
        return self._traverse(dr.ADMode.Forward, self._inputs, tangents, flowing, dr.ADFlag.ClearVertices)

    def _traverse(self, mode: Any, starts: Arrays, seeds: Arrays, ends: Arrays, flags: Any) -> Arrays:
        if threading.get_ident() != self._thread:  # its variables must come after those of the other thread
            dr.detail.new_scope(dr.backend_v(self.outputs[0]))
        with dr.detail.ADContextManager(dr.detail.ADScope.Resume, []):
            for start, seed in zip(starts, seeds, strict=True):
                if start is not None and seed is not None and dr.grad_enabled(start):
                    dr.set_grad(start, seed)
                    dr.enqueue(mode, start)
            dr.traverse(mode, flags=flags)
            results = [end if end is None or _is_empty_float(end) else dr.grad(end) for end in ends]
            dr.clear_grad(ends)
        return results


ENDPOINT = DrJit()
