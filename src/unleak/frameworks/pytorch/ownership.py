"""The references that tensors, graph nodes and saved tensors own."""

import contextlib
import functools
import gc
import operator
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from unleak.frameworks.ownership import Owned, Ownership
from unleak.frameworks.pytorch.counts import NodeCounts, count_at, owns_its_tensor
from unleak.frameworks.pytorch.internals import Read
from unleak.frameworks.pytorch.nodes import NODE_BYTES, is_node_class
from unleak.frameworks.pytorch.pins import Pin, pin_deep_graphs
from unleak.frameworks.pytorch.volatile import gradient, graph_node, saved_tensors
from unleak.heap import frames, passive
from unleak.heap.graph import Search
from unleak.heap.other_threads import is_alone
from unleak.heap.shape import Role


@functools.cache
def _node_counts(torch: Any) -> NodeCounts:
    """Probed in a thread of its own, where none of the program's modes or saved-tensor hooks are active."""
    found: list[NodeCounts] = []
    prober = threading.Thread(target=lambda: found.append(NodeCounts(torch)))
    prober.start()
    prober.join()
    return found[0]


class GraphOwnership(Ownership):
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._tensor = torch._C.TensorBase
        self._counts = _node_counts(torch)
        self._roles: dict[int, Role | None] = {id(torch._C._autograd.SavedTensor): Role.PLAIN}
        self._saved: dict[int, list[Any]] = {}
        self._busy: dict[int, object] = {}
        self._pinned: set[int] = set()
        self._postponed_views: set[int] = set()
        self._unused_views: set[int] = set()
        if not self._counts.is_reliable:
            self.obstacle = "this PyTorch version does not let unleak count the references to a graph node"

    def role(self, cls: type) -> Role | None:
        if id(cls) not in self._roles:
            is_tensor = issubclass(cls, self._tensor)
            self._roles[id(cls)] = Role.ARRAY if is_tensor else Role.NODE if is_node_class(cls, self._torch) else None
        return self._roles[id(cls)]

    def protect(self, nodes: list[Any]) -> set[int]:
        self._pinned = pin_deep_graphs(nodes)
        return self._pinned

    def is_protection(self, obj: object) -> bool:
        return type(obj) is Pin

    def survives_cut(self, obj: Any) -> Callable[[object], bool]:
        base = self._tensor._base.__get__(obj)
        return lambda target: base is not None and (target is base or self.role(type(target)) is Role.NODE)

    def watch(self, garbage: Iterable[object]) -> Callable[[], int]:
        nodes, storage_class = 0, self._torch.UntypedStorage
        sizes: dict[int, int] = {}  # by weak reference
        for obj in garbage:
            nodes += self.role(type(obj)) is Role.NODE
            if self.role(type(obj)) is Role.ARRAY:
                with contextlib.suppress(RuntimeError):  # it has no storage
                    storage = self._tensor.untyped_storage(obj)
                    if storage._cdata not in sizes and storage.device.type != "meta":
                        sizes[storage._weak_ref()] = storage.nbytes()

        def freed() -> int:
            total = sum(nbytes for weak, nbytes in sizes.items() if storage_class._expired(weak))
            for weak in sizes:
                storage_class._free_weak_ref(weak)
            return total + nodes * NODE_BYTES

        return freed

    def read_in_full(self, unused: set[int]) -> set[int]:
        self._unused_views = self._postponed_views & unused
        return self._unused_views

    def native_count(self, obj: Any) -> int:
        role = self.role(type(obj))
        if role is Role.NODE:
            address = self._counts.address(obj)
            return count_at(address) - 1 if address else 0
        return int(self._tensor._use_count(obj)) - 1 if role is Role.ARRAY else 0

    def address(self, node: object) -> int:
        return self._counts.address(node)

    def references(self, obj: Any) -> Owned:
        role = self.role(type(obj))
        if role is None:
            return Owned(gc.get_referents(obj), [], [])
        owned = Owned([], [], [])
        if role is Role.PLAIN:  # a saved tensor
            if owns_its_tensor(obj):
                self._add_saved([obj], operator.call, owned)
        elif role is Role.ARRAY:
            self._add_tensor(obj, owned)
        elif self._counts.address(obj):
            self._add_node(obj, owned)
        if id(obj) in self._pinned:
            owned.python.append(obj.metadata)
        return owned

    def _add_tensor(self, tensor: Any, owned: Owned) -> None:
        # The collector is sometimes told of the C++ references too, so those are taken out here.
        owned.python.extend(other for other in gc.get_referents(tensor) if self.role(type(other)) is None)
        owned.native.append(base := self._tensor._base.__get__(tensor))
        # A view's `grad_fn` takes a lock, which a thread that writes to the view may hold while it waits for the GIL.
        if base is not None and id(tensor) not in self._unused_views and not is_alone():
            self._postponed_views.add(id(tensor))
            return
        with contextlib.suppress(RuntimeError):  # a view that refuses
            owned.native.append(graph_node(self._torch, tensor))
            owned.native.append(gradient(self._torch, tensor, self._is_busy))

    def _add_node(self, node: Any, owned: Owned) -> None:
        is_custom = issubclass(type(node), self._torch._C._FunctionBase)
        base = self._torch._C._FunctionBase if is_custom else type(node)
        members = passive.class_namespace(base)
        owned.native.extend(child for child, _ in members["next_functions"].__get__(node))
        if "variable" in members:
            owned.native.append(members["variable"].__get__(node))
        hooks = list(self._counts.hook_dicts(node))
        owned.python.extend(hooks)
        if is_custom:
            owned.python.extend(other for other in gc.get_referents(node) if not any(other is h for h in hooks))
        if id(base) not in self._saved:
            self._saved[id(base)] = [member for name, member in members.items() if name.startswith("_raw_saved_")]
        if not is_custom and base.__name__ == "CopySlices":
            with contextlib.suppress(RuntimeError):
                owned.addresses.extend(self._counts.inner_references(node, self._is_busy))
        for member in self._saved[id(base)]:
            with contextlib.suppress(RuntimeError):  # backward has released it
                self._add_saved(*saved_tensors(node, member.__get__, self._is_busy), owned)

    def _add_saved(self, handles: list[Any], read: Read, owned: Owned) -> None:
        contents = read(list, map(operator.attrgetter("unpack_hook", "data"), handles))
        for saved, (unpack, data) in zip(handles, contents, strict=True):
            if unpack is None:
                owned.native.append(data)
            else:
                pack, node = self._counts.packing_references(saved, read)
                owned.python.extend((data, unpack, pack))
                owned.addresses.append(node)

    def _is_busy(self, obj: object, calls: list[FrameType]) -> bool:
        """Whether it is in the graph of one of these calls of backward."""
        roots = [root for call in calls for root in _first_argument(call)]
        if not all(id(root) in self._busy for root in roots):
            self._busy = {id(member): member for member in self._graph_of(roots)}
        return bool(roots) and id(obj) in self._busy

    def _graph_of(self, roots: list[Any]) -> Iterator[object]:
        yield from roots
        starts = (root.grad_fn if self.role(type(root)) is Role.ARRAY else root.node for root in roots)
        for node in Search([node for node in starts if node is not None], _next_nodes):
            yield from (node, getattr(node, "variable", None) if type(node).__name__ == "AccumulateGrad" else None)


def _next_nodes(node: Any) -> list[Any]:
    return [child for child, _ in node.next_functions if child is not None]


def _first_argument(call: Any) -> tuple[Any, ...]:
    value: Any = next(frames.variables(call), ("", ()))[1]
    return tuple(value) if type(value) in (tuple, list) else ()
