"""PyTorch's side of the bridge."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.dlpack import from_dlpack

from unleak.bridge.call import Call, Derivative
from unleak.bridge.endpoint import SMALL, Array, Arrays, Editing, Endpoint, HostMemory, Recording, second_order_error
from unleak.bridge.torch_recording import Graph, unshared

_to_capsule = torch._C._to_dlpack
_from_capsule = torch._C._from_dlpack
_is_batched = torch._C._functorch.is_legacy_batchedtensor
# Where PyTorch does not tell, the graph has to count as retained.
_is_retained = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Editing(Editing):
    counts_edits = True

    def copy(self, array: torch.Tensor) -> Array:
        return (array.data if array.requires_grad else array).clone(memory_format=torch.contiguous_format)

    def differs(self, copy: torch.Tensor, original: torch.Tensor) -> bool:
        return not torch.equal(_bits(copy), _bits(original))

    def overwrite(self, original: torch.Tensor, copy: torch.Tensor) -> None:
        with torch.no_grad():
            original.copy_(copy)  # counts as an edit, so a graph that saved the old values will refuse to run

    def is_worth_sharing(self, arrays: Arrays) -> bool:
        for array in arrays:
            if array.nbytes >= SMALL:  # in inference mode, edits are not counted
                return not (torch.is_inference_mode_enabled() or any(map(torch.is_inference, arrays)))
        return False

    def edit_count(self, array: torch.Tensor) -> int:
        return array._version

    def watch(self, array: torch.Tensor) -> Callable[[], bool]:
        return StorageWeakRef(array.untyped_storage()).expired


def _bits(array: torch.Tensor) -> torch.Tensor:
    """So that NaN equals itself."""
    array = torch.view_as_real(array.resolve_conj()) if array.is_complex() else array
    return array.resolve_neg().view(_INTEGERS[array.element_size()])


class Torch(Endpoint):
    name = "torch"
    array_classes = (torch.Tensor,)
    has_parameters = True
    editing = _Editing()
    how_to_connect = (
        "Remove the `torch.no_grad()`, `.detach()` or `.numpy()` inside the function, or detach the arguments."
    )

    def export(self, array: torch.Tensor, dense: bool) -> Any:
        if array.requires_grad or array.is_neg():
            array = array.detach().resolve_neg()  # a flag that DLPack does not carry, like the conjugate's
        if dense:
            array = array.contiguous()
        if array.is_complex():  # not as a capsule, which can be tried only once
            return array.resolve_conj()
        return HostMemory(_to_capsule(array)) if array.is_cpu else array

    def adopt(self, exported: Any, like: Any = None) -> Array:
        array = _from_capsule(exported.capsule) if type(exported) is HostMemory else from_dlpack(exported)
        return array if like is None or array.shape == like else array.reshape(like)

    def describe(self, array: torch.Tensor) -> Any:
        return array.shape

    def is_float(self, array: torch.Tensor) -> bool:
        return array.is_floating_point() or array.is_complex()

    def hide_from_compiler(self, function: Callable[..., Any]) -> None:
        """What `torch.compiler.disable` does, without importing the compiler or slowing each call."""
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        vars(function)["_torchdynamo_disable"] = True

    def call(self, call: Call, inputs: Arrays) -> Arrays:
        if torch._C._are_functorch_transforms_active():
            raise _transform_error()
        if forward_ad._current_level >= 0:
            primals, tangents = zip(*map(forward_ad.unpack_dual, inputs), strict=True) if inputs else ((), ())
            if any(tangent is not None for tangent in tangents):
                return _call_with_tangents(call, primals, tangents)
        tracked = _tracked(inputs)
        outputs, derivative = call.record(inputs, tracked) if any(tracked) else (call.evaluate(inputs), None)
        return _attached(outputs, derivative, inputs, has_tangents=False)

    def evaluate(self, call: Call, inputs: Arrays) -> Arrays:
        before = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)  # a tenth of the time of `no_grad`
        try:
            return unshared(call.invoke([array.detach() for array in inputs]))
        finally:
            torch._C._set_grad_enabled(before)

    def record(self, call: Call, inputs: Arrays, tracked: Sequence[bool]) -> Recording:
        return Graph(call, inputs, tracked)


def _transform_error() -> RuntimeError:
    return RuntimeError(
        "unleak.wrap does not work under torch.func (grad, vmap, jvp and the like) or with batched gradients. "
        "Use torch.autograd.grad or torch.autograd.forward_ad, and a loop in place of vmap."
    )


def _tracked(inputs: Arrays) -> list[bool]:
    records = torch.is_grad_enabled()
    return [records and array.requires_grad for array in inputs]


def _attached(outputs: Arrays, derivative: Derivative | None, inputs: Arrays, has_tangents: bool) -> Arrays:
    outputs = [output.clone() if output.nbytes < SMALL else output for output in outputs]
    return outputs if derivative is None else _cross((derivative, outputs, has_tangents), *inputs)[:-1]


def _call_with_tangents(call: Call, primals: Arrays, tangents: Arrays) -> Arrays:
    pairs = zip(_tracked(primals), tangents, strict=True)
    outputs, derivative = call.record(primals, [backward or tangent is not None for backward, tangent in pairs])
    pushed = derivative.push(tangents) if derivative else [None] * len(outputs)
    sources = [array for array in (*primals, *tangents) if array is not None]
    return [
        output if tangent is None else forward_ad.make_dual(output, _first_order(tangent, *sources))
        for output, tangent in zip(_attached(outputs, derivative, primals, has_tangents=True), pushed, strict=True)
    ]


class _Crossing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recorded: tuple[Derivative, Arrays, bool], *inputs: torch.Tensor) -> Any:
        ctx.derivative, outputs, ctx.has_tangents = recorded
        ctx.set_materialize_grads(False)
        if not all(connected := ctx.derivative.connected):
            ctx.mark_non_differentiable(*(o for o, flows in zip(outputs, connected, strict=True) if not flows))
        link = torch.empty(0)  # leads backward to the inputs' graphs, without keeping their values
        ctx.save_for_backward(link)
        return (*outputs, link)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        given = [cotangent for cotangent in cotangents if cotangent is not None]
        if torch._C._are_functorch_transforms_active() or any(map(_is_batched, given)):
            raise _transform_error()
        if forward_ad._current_level >= 0 and (
            ctx.has_tangents or any(forward_ad.unpack_dual(cotangent).tangent is not None for cotangent in given)
        ):
            raise second_order_error()  # the gradient would be expected to have a tangent
        retain, creates_graph = _is_retained(), torch.is_grad_enabled()
        # After a backward pass that freed the graph, this raises PyTorch's usual error.
        sources = (*ctx.saved_tensors, *given) if creates_graph or ctx.derivative is None else ()
        gradients = ctx.derivative.pull(cotangents[:-1], retain)
        if not retain:
            ctx.derivative = None
        if creates_graph:
            gradients = [None if gradient is None else _first_order(gradient, *sources) for gradient in gradients]
        return None, *gradients


class _FirstOrder(torch.autograd.Function):
    """Passes a derivative on, and refuses if anyone differentiates it."""

    @staticmethod
    def forward(ctx: Any, derivative: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return derivative.clone()

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        raise second_order_error()


# The compiled `apply`. The one in Python adds only the support of torch.func, which `call` has refused.
_cross: Callable[..., Arrays] = super(torch.autograd.Function, _Crossing).apply
_first_order: Callable[..., Array] = _FirstOrder.apply

ENDPOINT = Torch()
ENDPOINT.hide_from_compiler(_Crossing.backward)
