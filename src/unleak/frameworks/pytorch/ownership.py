"""Exactly which references an object owns, in Python and in C++.

The walk may name an edge twice or miss one. Here a reference that is counted must exist, because counts decide
what may be freed. One that is missed only leaves its target looking alive.
"""

import contextlib
import gc
import sys
import threading
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from unleak.frameworks.pytorch.counts import NodeCounts, count_at, owns_its_tensor
from unleak.frameworks.pytorch.nodes import is_node_class
from unleak.heap import frames, passive


class Sort(Enum):
    PYTHON = auto()
    TENSOR = auto()
    NODE = auto()
    SAVED = auto()


class Owned(NamedTuple):
    python: list[object]
    native: list[object]
    addresses: list[int]  # native references to nodes that may have no wrapper


class Ownership:
    def __init__(self, torch: Any, counts: NodeCounts) -> None:
        self._torch = torch
        self._tensor = torch._C.TensorBase
        self._counts = counts
        self._sorts: dict[int, Sort] = {}
        self._saved: dict[int, list[Any]] = {}
        self._busy: dict[int, object] = {}

    def sort(self, cls: type) -> Sort:
        sort = self._sorts.get(id(cls))
        if sort is None:
            sort = Sort.NODE if is_node_class(cls, self._torch) else Sort.PYTHON
            if issubclass(cls, self._tensor):
                sort = Sort.TENSOR
            elif cls is self._torch._C._autograd.SavedTensor:
                sort = Sort.SAVED
            self._sorts[id(cls)] = sort
        return sort

    def native_count(self, obj: Any) -> int:
        """References from C++, apart from that of the object's own wrapper."""
        sort = self.sort(type(obj))
        if sort is Sort.NODE:
            address = self._counts.address(obj)
            return count_at(address) - 1 if address else 0
        return int(self._tensor._use_count(obj)) - 1 if sort is Sort.TENSOR else 0

    def address(self, node: object) -> int:
        return self._counts.address(node)

    def references(self, obj: Any) -> Owned:
        sort = self.sort(type(obj))
        if sort is Sort.PYTHON:
            return Owned(gc.get_referents(obj), [], [])
        owned = Owned([], [], [])
        if sort is Sort.SAVED:
            if owns_its_tensor(obj):
                self._add_saved(obj, owned)
        elif sort is Sort.TENSOR:
            self._add_tensor(obj, owned)
        elif self._counts.address(obj):
            self._add_node(obj, owned)
        return owned

    def _add_tensor(self, tensor: Any, owned: Owned) -> None:
        # The collector is sometimes told of the C++ references too, so those are taken out here.
        owned.python.extend(other for other in gc.get_referents(tensor) if self.sort(type(other)) is Sort.PYTHON)
        members = self._tensor.__dict__
        owned.native.append(members["_base"].__get__(tensor))
        with contextlib.suppress(RuntimeError):  # a view that refuses
            owned.native.append(members["grad_fn"].__get__(tensor))
            has_grad = members["is_leaf"].__get__(tensor) or members["retains_grad"].__get__(tensor)
            if has_grad and not self._is_busy(tensor):
                owned.native.append(members["grad"].__get__(tensor))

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
        is_copy_slices = not is_custom and base.__name__ == "CopySlices"
        if not (self._saved[id(base)] or is_copy_slices) or self._is_busy(node):
            return
        if is_copy_slices:
            owned.addresses.extend(self._counts.inner_references(node))
        for member in self._saved[id(base)]:
            with contextlib.suppress(RuntimeError):  # backward has released it
                saved = member.__get__(node)
                for one in saved if type(saved) is tuple else (saved,):
                    self._add_saved(one, owned)

    def _add_saved(self, saved: Any, owned: Owned) -> None:
        if (unpack := saved.unpack_hook) is None:
            owned.native.append(saved.data)
            return
        pack, node = self._counts.packing_references(saved)
        owned.python.extend((saved.data, unpack, pack))
        owned.addresses.append(node)

    def _is_busy(self, obj: object) -> bool:
        """Whether another thread's backward may be changing it. That runs without the GIL, so do not look."""
        tops = sys._current_frames()
        del tops[threading.get_ident()]  # or this frame would hold itself
        if not tops:
            return False
        calls = [f for top in tops.values() for f in frames.stack(top) if f.f_code.co_name == "_engine_run_backward"]
        roots = [root for call in calls for root in _first_argument(call)]
        if not all(id(root) in self._busy for root in roots):
            self._busy = {id(member): member for member in self._graph_of(roots)}
        return bool(roots) and id(obj) in self._busy

    def _graph_of(self, roots: list[Any]) -> Iterator[object]:
        yield from roots
        pending = [root.grad_fn if self.sort(type(root)) is Sort.TENSOR else root.node for root in roots]
        seen: dict[int, object] = {}
        while pending:
            if (node := pending.pop()) is not None and id(node) not in seen:
                seen[id(node)] = node
                pending += [child for child, _ in node.next_functions]
                yield from (node, getattr(node, "variable", None) if type(node).__name__ == "AccumulateGrad" else None)


def _first_argument(call: Any) -> tuple[Any, ...]:
    value: Any = next(frames.variables(call), ("", ()))[1]
    return tuple(value) if type(value) in (tuple, list) else ()
