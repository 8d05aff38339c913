"""Tensors and their storages."""

import contextlib
from collections.abc import Iterable
from typing import Any

from unleak.edits import Action, Edit
from unleak.findings import Advice
from unleak.frameworks.pytorch.driver_objects import is_pinned
from unleak.frameworks.pytorch.vocabulary import VOCABULARY, WORDING
from unleak.frameworks.pytorch.volatile import gradient, graph_node
from unleak.heap.shape import INTERNAL, STORAGE, Buffer, Edge, Role, Shape, unnamed_edges

# The C++ side of a tensor and of a storage, as the allocator sees it.
_TENSOR_BYTES = 260
_STORAGE_BYTES = 160
_GRADIENT_ADVICE = Advice(
    "gives a tensor a `.grad` whose graph refers back to that same tensor",
    "Use `torch.autograd.grad(..., create_graph=True)`, which returns the gradient and leaves `.grad` alone, "
    "or set `.grad = None` once you have used it.",
    (Edit(Action.CLEAR, "{}.grad = None", "grad"),),
)
_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_bsr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices", "values"),
}


class Tensor(Shape):
    """Everything is read through the C base class, so that a subclass's overrides never run."""

    role = Role.ARRAY
    wording = WORDING
    graph_label = ".grad_fn"
    gradient_label = VOCABULARY.gradient_attribute

    def __init__(self, cls: type, torch: Any) -> None:
        super().__init__(cls)
        self._torch = torch
        self._base = torch._C.TensorBase
        self._may_wrap = cls is not torch.Tensor and cls is not torch.nn.Parameter

    def _get(self, obj: Any, name: str) -> Any:
        return self._base.__dict__[name].__get__(obj)

    def _is_wrapper(self, obj: Any) -> bool:
        """A subclass with `__torch_dispatch__` keeps its data in attributes, and may compute its size in Python."""
        return self._may_wrap and bool(self._torch._C._dispatch_keys(obj).has(self._torch._C.DispatchKey.Python))

    def _is_dense(self, obj: Any) -> bool:
        return not self._is_wrapper(obj) and self._get(obj, "layout") is self._torch.strided

    def _node(self, obj: Any) -> Any:
        try:
            return graph_node(self._torch, obj)
        except RuntimeError:  # some views refuse once their base has been written to; the base leads on
            return None

    def edges(self, obj: Any) -> Iterable[Edge]:
        node = self._node(obj)
        yield self.graph_label, node
        with contextlib.suppress(RuntimeError):
            yield self.gradient_label, gradient(self._torch, obj)
        yield "._base", self._get(obj, "_base")
        yield "._backward_hooks", self._get(obj, "_backward_hooks")
        yield "._post_accumulate_grad_hooks", self._get(obj, "_post_accumulate_grad_hooks")
        with contextlib.suppress(RuntimeError):  # mkldnn and functorch tensors have no storage to show
            yield from ((STORAGE, self._base.untyped_storage(part)) for part in self._parts(obj))
        yield from ((INTERNAL, other) for _, other in unnamed_edges(obj) if other is not node)

    def _parts(self, obj: Any) -> list[Any]:
        if self._is_wrapper(obj):
            return []
        if self._is_dense(obj):
            return [obj]
        with self._torch.no_grad():
            return [getattr(self._base, part)(obj) for part in _SPARSE_PARTS.get(str(self._get(obj, "layout")), ())]

    def size(self, obj: Any) -> int:
        return self._size + _TENSOR_BYTES

    def shown(self, obj: Any) -> int:
        return sum(self._base.numel(part) * self._base.element_size(part) for part in self._parts(obj))

    def lent_at(self, obj: Any) -> tuple[str, int] | None:
        if self._is_dense(obj) and self._base._use_count(obj) > 1:
            return str(self._get(obj, "device")), self._base.data_ptr(obj)
        return None

    def is_scalar(self, obj: Any) -> bool:
        return self._is_dense(obj) and self._base.numel(obj) == 1

    def birth(self, obj: Any) -> int | None:
        node = self._node(obj)
        return None if node is None else int(node._sequence_nr())

    def cycle_advice(self, obj: Any, label: str) -> Advice | None:
        return _GRADIENT_ADVICE if label == self.gradient_label else None

    def describe(self, obj: Any) -> str:
        if self._is_wrapper(obj) or self._get(obj, "is_nested"):
            return self.name
        device = self._get(obj, "device")
        where = "" if device.type == "cpu" else f" on {device}"
        dtype = str(self._get(obj, "dtype")).removeprefix("torch.")
        return f"{self.name} {dtype}{list(self._get(obj, 'shape'))}{where}"


class Storage(Shape):
    def __init__(self, cls: type, torch: Any) -> None:
        super().__init__(cls)
        self._torch = torch
        self._base = torch._C.StorageBase
        self._has_gpu = torch.cuda.is_initialized()

    def namespace(self, obj: Any) -> None:
        return None

    def edges(self, obj: Any) -> Iterable[Edge]:
        return ()

    def size(self, obj: Any) -> int:
        return _STORAGE_BYTES + self._pinned_padding(obj)

    def driver_buffer(self, obj: Any) -> tuple[str, int, int] | None:
        """Most blocks on a device only go back to PyTorch's cache, but nothing tells which have had `record_stream`."""
        if self._has_gpu and (self._base.device.__get__(obj).type == "cuda" or is_pinned(self._torch, obj)):
            return "torch", self._base._cdata.__get__(obj), self._base.nbytes(obj) + self._pinned_padding(obj)
        return None

    def _pinned_padding(self, obj: Any) -> int:
        """Pinned blocks are rounded up to a power of two."""
        if not (self._has_gpu and is_pinned(self._torch, obj) and (nbytes := int(self._base.nbytes(obj)))):
            return 0
        return (1 << (nbytes - 1).bit_length()) - nbytes

    def buffer(self, obj: Any) -> Buffer | None:
        device = self._base.device.__get__(obj)
        if device.type == "meta":
            return None
        # Memory that came from NumPy or DLPack cannot be resized.
        return Buffer(str(device), self._base.data_ptr(obj), self._base.nbytes(obj), not self._base.resizable(obj))

    def describe(self, obj: Any) -> str:
        return "storage"
