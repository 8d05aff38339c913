"""PyTorch's side of the bridge."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils.dlpack import from_dlpack

from unleak.autograd import Function
from unleak.bridge.call import Call
from unleak.bridge.endpoint import SMALL, Array, Arrays, Endpoint, HostMemory, Recording, second_order_error

_to_capsule = torch._C._to_dlpack
_from_capsule = torch._C._from_dlpack
# Where PyTorch does not tell, the graph has to count as retained.
_is_retained = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)


class Torch(Endpoint):
    name = "torch"
    array_classes = (torch.Tensor,)
    has_parameters = True
    how_to_connect = (
        "Remove the `torch.no_grad()`, `.detach()` or `.numpy()` that cuts them off, or detach the arguments."
    )

    def export(self, array: torch.Tensor, dense: bool) -> Any:
        array = array.detach()
        if array.is_neg():
            array = array.resolve_neg()
        if dense:
            array = array.contiguous()
        return HostMemory(_to_capsule(array)) if array.is_cpu else array

    def export_result(self, array: torch.Tensor, dense: bool) -> Any:
        is_part = array.untyped_storage().nbytes() > array.nbytes
        return self.export(array.detach().clone() if is_part else array, dense)

    def adopt(self, exported: Any, like: Any = None) -> Array:
        array = _from_capsule(exported.capsule) if type(exported) is HostMemory else from_dlpack(exported)
        return array if like is None or array.shape == like else array.reshape(like)

    def describe(self, array: torch.Tensor) -> Any:
        return array.shape

    def is_float(self, array: torch.Tensor) -> bool:
        return array.is_floating_point()

    def call(self, call: Call, inputs: Arrays) -> Arrays:
        records = torch.is_grad_enabled()
        tracked = [records and array.requires_grad for array in inputs]
        if forward_ad._current_level >= 0:
            duals = [forward_ad.unpack_dual(array).tangent is not None for array in inputs]
            tracked = [backward or forward for backward, forward in zip(tracked, duals, strict=True)]
        outputs, derivative = call.record(inputs, tracked) if any(tracked) else (call.evaluate(inputs), None)
        outputs = [output.clone() if output.nbytes < SMALL else output for output in outputs]
        return outputs if derivative is None else _cross(derivative, outputs, *inputs)

    def evaluate(self, call: Call, inputs: Arrays) -> Arrays:
        before = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)  # a tenth of the time of `no_grad`
        try:
            return call.invoke(inputs)
        finally:
            torch._C._set_grad_enabled(before)

    def record(self, call: Call, inputs: Arrays, tracked: Sequence[bool]) -> Recording:
        return _Graph(call, inputs, tracked)


class _Graph(Recording):
    def __init__(self, call: Call, inputs: Arrays, tracked: Sequence[bool]) -> None:
        self._call = call
        self._inputs = [
            array.requires_grad_() if wanted else array for array, wanted in zip(inputs, tracked, strict=True)
        ]
        before = torch.is_grad_enabled()
        torch._C._set_grad_enabled(before or any(tracked))
        try:
            self.outputs = call.invoke(self._inputs)
        finally:
            torch._C._set_grad_enabled(before)
        self.connected = [output.requires_grad for output in self.outputs]

    def pull(self, cotangents: Arrays, retain: bool) -> Arrays:
        # `backward` rather than `grad`, so that the parameters that the function closes over get theirs too.
        pairs = [(output, given) for output, given in zip(self.outputs, cotangents, strict=True) if given is not None]
        try:
            if pairs:
                outputs, gradients = zip(*pairs, strict=True)
                torch.autograd.backward(outputs, gradients, retain_graph=retain)
            return [array.grad for array in self._inputs]
        finally:
            for array in self._inputs:
                array.grad = None

    def push(self, tangents: Arrays) -> Arrays:
        with torch.no_grad(), forward_ad.dual_level():
            duals = [
                array if tangent is None else forward_ad.make_dual(array.detach(), tangent.reshape(array.shape))
                for array, tangent in zip(self._inputs, tangents, strict=True)
            ]
            return [forward_ad.unpack_dual(output).tangent for output in self._call.invoke(duals)]


class _Crossing(Function):
    @staticmethod
    def forward(ctx: Any, derivative: Any, outputs: list[torch.Tensor], *inputs: torch.Tensor) -> Any:
        ctx.derivative = derivative
        ctx.set_materialize_grads(False)
        if not all(derivative.connected):
            ctx.mark_non_differentiable(
                *(o for o, flows in zip(outputs, derivative.connected, strict=True) if not flows)
            )
        # The target shares their memory, so a write to one must be an error and not a wrong gradient.
        ctx.save_for_backward(*inputs, *(output for output in outputs if output.nbytes >= SMALL))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        saved = ctx.saved_tensors
        gradients = ctx.derivative.pull(cotangents, _is_retained())
        if torch.is_grad_enabled():  # create_graph=True
            sources = [tensor for tensor in (*saved[: len(gradients)], *cotangents) if tensor is not None]
            gradients = [None if g is None else _first_order(g, *sources) for g in gradients]
        return None, None, *gradients

    @staticmethod
    def jvp(ctx: Any, _derivative: None, _outputs: None, *tangents: Any) -> Any:
        return tuple(ctx.derivative.push(tangents))


class _FirstOrder(torch.autograd.Function):
    """Passes a gradient on, and refuses if anyone differentiates it."""

    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        raise second_order_error()


_cross: Callable[..., Arrays] = _Crossing.apply
_first_order: Callable[..., Array] = _FirstOrder.apply

ENDPOINT = Torch()
