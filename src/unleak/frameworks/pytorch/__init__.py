"""PyTorch: tensors, storages, graph nodes, modules and TorchScript."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from unleak.frameworks.pytorch.internals import NodeInternals
from unleak.frameworks.pytorch.modules import Module, ScriptModule
from unleak.frameworks.pytorch.nodes import Node, SavedTensor, is_node_class
from unleak.frameworks.pytorch.pins import pin_deep_graphs
from unleak.frameworks.pytorch.tensors import Storage, Tensor
from unleak.frameworks.reader import Activity, Reader
from unleak.heap.shape import Shape
from unleak.heap.walk import Heap


class PyTorch(Reader):
    module = "torch"
    title = "PyTorch"
    activities = (
        ("torch.nn.modules.module", "_call_impl", Activity.MODEL),
        ("torch.autograd", "backward", Activity.BACKWARD),
        ("torch.autograd", "grad", Activity.BACKWARD),
    )
    out_of_memory = ("out of memory", "can't allocate memory")

    @functools.cached_property
    def _internals(self) -> NodeInternals:
        internals = NodeInternals(self.library)
        if not internals.reads_hooks:
            self.limits.add("This PyTorch version hides the hooks of graph nodes, so a cycle through one has no name.")
        return internals

    def shape(self, cls: type) -> Shape | None:
        torch = self.library
        if issubclass(cls, torch._C.TensorBase):
            return Tensor(cls, torch)
        if issubclass(cls, torch._C.StorageBase):
            return Storage(cls, torch)
        if issubclass(cls, torch.jit.ScriptModule):
            return ScriptModule(cls, torch)
        if issubclass(cls, torch.nn.Module):
            return Module(cls)
        if cls is torch._C._autograd.SavedTensor:
            return SavedTensor(cls, self._internals)
        if is_node_class(cls, torch):
            return Node(cls, torch, self._internals)
        return None

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        with self.library._C.DisableTorchFunction(), self.library._C._DisableTorchDispatch():
            yield

    def clock(self) -> Callable[[], int] | None:
        return getattr(self.library._C._autograd, "_get_sequence_nr", None)

    def device_bytes(self) -> dict[str, int]:
        cuda = self.library.cuda
        if not cuda.is_initialized():
            return {}
        statistics = {index: cuda.memory_stats_as_nested_dict(index) for index in range(cuda.device_count())}
        return {f"cuda:{i}": found["allocated_bytes"]["all"]["current"] for i, found in statistics.items() if found}

    def device_room(self) -> dict[str, int]:
        # Asking the driver would count other processes too, but makes a context where there is none.
        total = self.library.cuda.get_device_properties
        return {device: total(device).total_memory - used for device, used in self.device_bytes().items() if used}

    def leave(self, heap: Heap) -> None:
        pin_deep_graphs([node for node in heap.nodes if isinstance(heap.shape(node), Node)])
