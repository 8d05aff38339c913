"""A call of a PyTorch function, recorded so that it can be differentiated in both modes."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.autograd.graph import _engine_run_backward, get_gradient_edge, increment_version

from unleak.bridge.call import Call
from unleak.bridge.endpoint import REPEAT_TOLERANCE, Array, Arrays, Recording, spread, unrepeatable_error

# The same memory behind a node of its own. Unlike a leaf, or a view of one, it may be written to.
_editable = torch.ops.aten._unsafe_view.default


def _users(storage: torch.UntypedStorage) -> int:
    return int(torch._C._storage_Use_Count(storage._cdata))


def _users_of_a_new_tensor() -> int:
    tensor = torch.empty(1, device="cpu")
    return _users(tensor.untyped_storage())


_ONE_USER = _users_of_a_new_tensor()


def unshared(arrays: list[Array]) -> list[Array]:
    """Detaches the arrays inside the list. Whatever still uses their memory then is someone else, and forces a copy."""
    arrays[:] = [None if array is None else array.detach() for array in arrays]
    return [array if array is None or _is_only_user(array) else array.clone() for array in arrays]


def _is_only_user(array: torch.Tensor) -> bool:
    storage = array.untyped_storage()
    is_torchs_own = storage.resizable()  # and not NumPy's or the caller's
    return is_torchs_own and storage.nbytes() == array.nbytes and _users(storage) == _ONE_USER


class Graph(Recording):
    def __init__(self, call: Call, inputs: Arrays, tracked: Sequence[bool]) -> None:
        self._call = call
        before = torch.is_grad_enabled()
        if any(tracked) and torch.is_inference_mode_enabled():
            raise RuntimeError(
                "unleak.wrap: the arguments need gradients, which PyTorch cannot compute under "
                "`torch.inference_mode()`. Call the function outside that block."
            )
        torch._C._set_grad_enabled(before or any(tracked))
        try:
            outputs = self._run(inputs, tracked)
            # Edges and not tensors, so that a result which the graph did not save is handed over without a copy.
            self._edges = [get_gradient_edge(output) if output.requires_grad else None for output in outputs]
        finally:
            torch._C._set_grad_enabled(before)
        self.connected = [edge is not None for edge in self._edges]
        self.outputs = unshared(outputs)
        self.likes = [output.shape for output in outputs]

    def _run(self, inputs: Arrays, tracked: Sequence[bool]) -> list[Array]:
        self._inputs = [array.detach().requires_grad_(wanted) for array, wanted in zip(inputs, tracked, strict=True)]
        if self._call.shares_arguments:  # PyTorch refuses to write to a leaf, before any harm is done
            return self._call.invoke(self._inputs)
        given = [_editable(array, array.shape) if array.requires_grad else array.detach() for array in self._inputs]
        outputs = self._call.invoke(given)
        for array, editable in zip(self._inputs, given, strict=True):
            if array.requires_grad and editable._version:
                increment_version(array)
        return outputs

    def pull(self, cotangents: Arrays, retain: bool) -> Arrays:
        # It accumulates, so that the parameters that the function closes over get theirs too. This is what
        # `torch.autograd.backward` calls, after checks that the engine repeats and that take a tenth of a small call.
        pairs = [(edge, given) for edge, given in zip(self._edges, cotangents, strict=True) if given is not None]
        try:
            if pairs:
                edges, seeds = zip(*pairs, strict=True)
                _engine_run_backward(edges, seeds, retain, False, (), allow_unreachable=True, accumulate_grad=True)
            gradients = [array.grad for array in self._inputs]
        finally:
            for array in self._inputs:
                array.grad = None
        return unshared(gradients)

    def push(self, tangents: Arrays) -> Arrays:
        tangents = [t if t is None else t.reshape(array.shape) for array, t in zip(self._inputs, tangents, strict=True)]
        if all(tangent is None for tangent in tangents):
            return [None] * len(self.outputs)
        results = None
        with contextlib.suppress(RuntimeError), torch.enable_grad():  # some operations have no second derivative
            results = self._push_through_graph(tangents)
        return unshared(results or self._push_by_running_again(tangents))

    def _push_through_graph(self, tangents: Arrays) -> list[Array] | None:
        """Backward is linear in its seeds, so its derivative in them is the forward derivative of this very run."""
        inputs = [array for array, tangent in zip(self._inputs, tangents, strict=True) if tangent is not None]
        given = [tangent for tangent in tangents if tangent is not None]
        edges = [edge for edge in self._edges if edge is not None]
        seeds = [_random_like(output) for output, flows in zip(self.outputs, self.connected, strict=True) if flows]
        gradients = torch.autograd.grad(edges, inputs, seeds, create_graph=True, allow_unused=True)
        used = [(gradient, t) for gradient, t in zip(gradients, given, strict=True) if gradient is not None]
        if not used:
            return [None] * len(self.outputs)
        results = torch.autograd.grad(
            [gradient for gradient, _ in used], seeds, [t for _, t in used], retain_graph=True, materialize_grads=True
        )
        # A backward that leaves PyTorch, for NumPy say, drops out of that derivative with no error.
        return (
            spread(results, self.connected)
            if _have_equal_products(used, list(zip(seeds, results, strict=True)))
            else None
        )

    def _push_by_running_again(self, tangents: Arrays) -> list[Array]:
        with torch.no_grad(), forward_ad.dual_level():
            duals = [
                array.clone() if tangent is None else forward_ad.make_dual(array.clone(), tangent.clone())
                for array, tangent in zip(self._inputs, tangents, strict=True)
            ]
            values, results = zip(*map(forward_ad.unpack_dual, self._call.invoke(duals)), strict=True)
            if not all(map(_is_repeated, self.outputs, values)):
                raise unrepeatable_error("the function's graph has no forward derivative", "use reverse mode")
            return list(results)


def _random_like(array: torch.Tensor) -> torch.Tensor:
    generator = torch.Generator(array.device).manual_seed(0)  # the program's own random numbers stay as they were
    return torch.randn(array.shape, dtype=array.dtype, device=array.device, generator=generator, requires_grad=True)


def _have_equal_products(left: list[tuple[Any, Any]], right: list[tuple[Any, Any]]) -> bool:
    """Whether the two sums of inner products agree, up to the rounding of their terms."""
    with torch.no_grad():
        terms = [[(a.conj() * b).real for a, b in pairs] for pairs in (left, right)]
        first, second = (sum(float(term.sum(dtype=torch.float64)) for term in side) for side in terms)
        flat = [term for side in terms for term in side]
        slack = sum(float(term.double().norm()) * torch.finfo(term.dtype).eps ** 0.5 for term in flat)
    return abs(first - second) <= slack


def _is_repeated(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape or not (first.numel() and (first.is_floating_point() or first.is_complex())):
        return torch.equal(first, second)
    slack = REPEAT_TOLERANCE * float(first.abs().nan_to_num(0, 0, 0).max())
    return torch.allclose(first, second, rtol=0, atol=slack, equal_nan=True)
