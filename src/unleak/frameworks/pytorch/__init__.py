"""PyTorch: tensors, storages, graph nodes, modules and TorchScript."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from unleak.device_memory import DeviceUse, Segment
from unleak.findings import OutOfMemory
from unleak.frameworks.pytorch import devices, driver_objects, errors
from unleak.frameworks.pytorch.compiled import Recompiled, RecompiledShape, recompiled_roots
from unleak.frameworks.pytorch.internals import NodeInternals
from unleak.frameworks.pytorch.modules import Module, ScriptModule
from unleak.frameworks.pytorch.nodes import Node, SavedTensor, is_node_class
from unleak.frameworks.pytorch.ownership import GraphOwnership
from unleak.frameworks.pytorch.pins import pin_deep_graphs
from unleak.frameworks.pytorch.probes import probe
from unleak.frameworks.pytorch.tensors import Storage, Tensor
from unleak.frameworks.pytorch.training import PyTorchTrainer
from unleak.frameworks.pytorch.vocabulary import VOCABULARY
from unleak.frameworks.reader import UNLISTED_CODE, Activity, Reader
from unleak.heap.authors import Authors
from unleak.heap.roots import Root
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
    vocabulary = VOCABULARY
    trainer = PyTorchTrainer
    probe = staticmethod(probe)
    oldest = (2, 5)
    out_of_memory = errors.SIGNS

    @classmethod
    def failed_allocation(cls, message: str) -> OutOfMemory:
        return errors.failed_allocation(message)

    @functools.cached_property
    def _internals(self) -> NodeInternals:
        internals = NodeInternals(self.library)
        if not internals.reads_hooks:
            self.limits.add(
                "This PyTorch version hides the hooks of graph nodes, so unleak cannot name a cycle through a hook."
            )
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
        return RecompiledShape(cls) if cls is Recompiled else None

    def roots(self, authors: Authors) -> list[Root]:
        try:
            return recompiled_roots()
        except AttributeError:
            self.limits.add(UNLISTED_CODE.format(self.title))
            return []

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        with self.library._C.DisableTorchFunction(), self.library._C._DisableTorchDispatch():
            yield

    def clock(self) -> Callable[[], int] | None:
        return getattr(self.library._C._autograd, "_get_sequence_nr", None)

    def hide_from_compiler(self, code: CodeType) -> None:
        with contextlib.suppress(AttributeError):
            frames = self.library._C._dynamo.eval_frame
            frames.set_code_exec_strategy(
                code, frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
            )

    def device_use(self, with_shares: bool) -> dict[str, DeviceUse]:
        return devices.device_use(self.library, with_shares)

    def cached_pinned_bytes(self) -> int:
        return devices.cached_pinned_bytes(self.library)

    def device_bytes_in_copy(self) -> dict[str, int]:
        return devices.device_bytes_in_copy(self.library)

    def segments(self, device: str) -> list[Segment]:
        return devices.segments(self.library, device)

    def needs_driver(self, cls: type) -> bool:
        return driver_objects.needs_driver(self.library, cls)

    def hold_buffer(self, handle: int) -> Callable[[], bool]:
        return driver_objects.hold_storage(self.library, handle)

    def cut(self, obj: Any, gradient_only: bool = False) -> bool:
        base = self.library._C.TensorBase
        if not issubclass(type(obj), base):
            return False
        base.grad.__set__(obj, None)
        if not gradient_only and base._base.__get__(obj) is None and not base.is_leaf.__get__(obj):
            base.detach_(obj)
        return True

    def ownership(self) -> GraphOwnership:
        return GraphOwnership(self.library)

    def leave(self, heap: Heap) -> None:
        pin_deep_graphs([node for node in heap.nodes if isinstance(heap.shape(node), Node)])
