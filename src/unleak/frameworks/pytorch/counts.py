"""The C++ reference counts of graph nodes, and the references that hide in saved tensors and in-place views.

As in `internals`, everything here is found by a probe and used only if the probe behaved.
"""

import contextlib
import ctypes
import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

from unleak.frameworks.pytorch.internals import (
    NODE_WORDS,
    WORD,
    NodeInternals,
    Read,
    checked_words,
    in_place_function,
    probing,
    saved_address,
    volatile_word,
    word,
)
from unleak.frameworks.pytorch.volatile import IsBusy, guarded_read

_SAVED_WORDS = 20
_COPY_SLICES_WORDS = 100


def count_at(address: int) -> int:
    """It follows the vtable pointer."""
    return ctypes.c_uint32.from_address(address + WORD).value


def _through(pointer: int, item: Any) -> Callable[[int], Any]:
    """Indexes whatever the pointer at this address points to at the time. A null one raises ValueError."""
    items: Any = ctypes.POINTER(item).from_address(pointer)
    return items.__getitem__  # type: ignore[no-any-return]


def owns_its_tensor(saved: object) -> bool:
    """A SavedTensor that came from a node is a mere handle, and pybind11 leaves its holder empty."""
    return word(id(saved) + object.__basicsize__ + WORD) == saved_address(saved)


class NodeCounts(NodeInternals):
    def __init__(self, torch: Any) -> None:
        super().__init__(torch)
        self.is_reliable = False
        self._packing: tuple[int, int, int, int] | None = None  # offsets of the node, hooks and pack hook; a vtable
        self._slices: tuple[int, int, int] | None = None  # offsets of the inner node and of edges; an edge's size
        # Each probe relies on those before it, and would otherwise read at random.
        if self.reads_contexts:
            with probing(torch):
                self._probe_counts(torch)
        for probe in (self._probe_packing, self._probe_slices) if self.is_reliable else ():
            with probing(torch):
                probe(torch)

    def packing_references(self, saved: object, read: Read) -> tuple[object, int]:
        """A packed tensor's pack hook, and the address of the node that it keeps to restore the tensor."""
        if self._packing is None:
            return None, 0
        node_offset, hooks_offset, pack_offset, vtable = self._packing
        pack, hooks = None, saved_address(saved) + hooks_offset
        with contextlib.suppress(ValueError):  # backward has released it
            if read(_through(hooks, ctypes.c_size_t), 0) == vtable:
                pack = read(_through(hooks, ctypes.py_object), pack_offset // WORD)
        return pack, volatile_word(saved_address(saved) + node_offset, read)

    def inner_references(self, copy_slices: object, is_busy: IsBusy) -> list[int]:
        """The address of the node that a CopySlices wraps or, if it alone owns that, of that node's children."""
        if self._slices is None:
            return []
        inner_offset, edges_offset, stride = self._slices
        pointer = self.address(copy_slices) + inner_offset
        count = functools.partial(_through(pointer, ctypes.c_uint32), WORD // ctypes.sizeof(ctypes.c_uint32))
        read, inner = guarded_read(copy_slices, is_busy, count), word(pointer)
        try:
            if read(operator.call, count) != 1:
                return [inner]
            first, end = (volatile_word(inner + edges_offset + offset, read) for offset in (0, WORD))
            return [volatile_word(edge, read) for edge in range(first, end, stride)]
        except ValueError:  # backward has released it
            return []

    def _probe_counts(self, torch: Any) -> None:
        """The wrapper holds one C++ reference. While there are others, C++ holds one Python reference."""
        leaf = torch.ones((), requires_grad=True, device="cpu")
        observed = []
        for is_custom in (False, True):
            result = in_place_function(torch, [])(leaf + 1) if is_custom else leaf + 1
            node = result.grad_fn
            alone = sys.getrefcount(result), result._use_count(), count_at(self.address(node))
            product = result * result
            shared = sys.getrefcount(result), result._use_count(), count_at(self.address(node))
            held = sys.getrefcount(node)
            del product, result
            changes = [after - before for before, after in zip(alone, shared, strict=True)]
            observed.append((alone[1:], changes, held - sys.getrefcount(node), count_at(self.address(node))))
        self.is_reliable = observed == 2 * [((1, 2), [1, 2, 2], 1, 1)]

    def _probe_packing(self, torch: Any) -> None:
        def pack(tensor: object) -> None:
            return None

        source = torch.ones((), requires_grad=True, device="cpu") + 1
        address = self.address(source.grad_fn)
        before = count_at(address)
        with torch.autograd.graph.saved_tensors_hooks(pack, print):
            result = source.sin()
        words = checked_words(saved_address(result.grad_fn._raw_saved_self), _SAVED_WORDS)
        blocks = [checked_words(value, 4) for value in words]
        index = [id(pack) in block for block in blocks].index(True)
        if count_at(address) == before + 2:  # the edge, and the saved tensor
            self._packing = (
                words.index(address) * WORD,
                index * WORD,
                blocks[index].index(id(pack)) * WORD,
                blocks[index][0],
            )

    def _probe_slices(self, torch: Any) -> None:
        contexts: list[object] = []
        base = torch.ones(2, requires_grad=True, device="cpu") + 1
        in_place_function(torch, contexts)(base[0])
        inner = checked_words(self.address(base.grad_fn), _COPY_SLICES_WORDS).index(self.address(contexts.pop()))
        result = base.neg()
        words = checked_words(self.address(result.grad_fn), NODE_WORDS)
        edges = [checked_words(value, 1) for value in words].index([self.address(base.grad_fn)])
        if 0 < (stride := words[edges + 1] - words[edges]) <= 4 * WORD:
            self._slices = inner * WORD, edges * WORD, stride
