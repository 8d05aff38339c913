"""The parts of a graph node that PyTorch gives no Python API for.

No offset is assumed. Each is found by changing a probe node and watching its memory, through reads that fail
instead of crashing. Where a probe does not behave as expected, that part is not read.
"""

import contextlib
import ctypes
import operator
import os
from collections.abc import Callable, Iterator
from typing import Any

from unleak.heap import passive
from unleak.heap.interpreter import python_function
from unleak.heap.other_threads import is_alone

WORD = ctypes.sizeof(ctypes.c_void_p)
NODE_WORDS = 48
_MEMORY = ctypes.cast(WORD, ctypes.POINTER(ctypes.c_size_t))  # ctypes will not index from a null pointer
_capsule = python_function("PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)

Read = Callable[[Callable[[Any], Any], Any], Any]  # calls a function of C's with one argument, where that is safe


def word(address: int) -> int:
    value: int = _MEMORY[address // WORD - 1]
    return value


def volatile_word(address: int, read: Read) -> int:
    return int(read(_MEMORY.__getitem__, address // WORD - 1))


def checked_words(address: int, count: int) -> list[int]:
    """Nothing if the address is bad: the kernel reads it into a pipe, and so reports an error."""
    source, sink = os.pipe()
    try:
        os.write(sink, (ctypes.c_size_t * count).from_address(address))
        return list(memoryview(os.read(source, count * WORD)).cast("P"))
    except OSError:
        return []
    finally:
        os.close(source)
        os.close(sink)


def saved_address(saved: object) -> int:
    """Of the C++ object behind a SavedTensor."""
    return word(id(saved) + object.__basicsize__)


@contextlib.contextmanager
def probing(torch: Any) -> Iterator[None]:
    """Record a graph whatever modes the program is in. A probe that fails just ends."""
    with contextlib.suppress(LookupError, ValueError, AttributeError, RuntimeError, TypeError):  # noqa: SIM117
        with torch.inference_mode(False), torch.enable_grad():
            yield


def in_place_function(torch: Any, contexts: list[object]) -> Any:
    """A custom Function that returns its input as if modified, and leaves its `ctx` in `contexts`."""

    class Probe(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, x: Any) -> Any:
            contexts.append(ctx)
            ctx.mark_dirty(x)
            return x

    return Probe.apply


class NodeInternals:
    def __init__(self, torch: Any) -> None:
        self._context_class = torch._C._FunctionBase
        self._context_offset = passive.basic_size(self._context_class) - WORD
        self._hook_lists: list[tuple[int, int]] = []  # (offset of a vector of hooks, vtable of a Python hook in it)
        self.reads_contexts = False  # a `ctx` owns its node, and ends with the pointer to it
        self._reads_weak_contexts = False  # in older versions it ends with a `weak_ptr`, which is two words
        with probing(torch):
            self._probe_hooks(torch)
            self._probe_context(torch)
        self.shows_packed = hasattr(torch._C._autograd.SavedTensor, "data")
        self._wrap: Callable[[Any], object] | None = None
        self._undefined = 0  # the address that stands for no tensor
        if not self.shows_packed:
            with probing(torch):
                self._probe_saved(torch)

    @property
    def reads_hooks(self) -> bool:
        return bool(self._hook_lists)

    def address(self, node: object) -> int:
        """Of the C++ node behind a wrapper, or 0."""
        if not issubclass(type(node), self._context_class):
            return word(id(node) + object.__basicsize__)
        return word(id(node) + self._context_offset) if self.reads_contexts else 0

    def hook_dicts(self, node: object) -> Iterator[object]:
        """The dicts of Python hooks that the node owns, including those of tensors that have died."""
        if not self._hook_lists or not (address := self.address(node) or self._unowned_address(node)):
            return
        for offset, vtable in self._hook_lists:
            index = (address + offset) // WORD - 1
            for entry in range(_MEMORY[index], _MEMORY[index + 1], WORD):
                if word(hook := word(entry)) == vtable:
                    yield passive.at(word(hook + WORD))

    def saved_data(self, saved: Any, read: Read = operator.call) -> object:
        """Without unpacking it, which would run hooks or recompute a checkpoint."""
        if self.shows_packed:
            return read(operator.attrgetter("data"), saved)
        if self._wrap is None or (address := volatile_word(saved_address(saved), read)) == self._undefined:
            return None
        return read(self._wrap, _capsule(address, None, None))

    def _unowned_address(self, context: object) -> int:
        """Of the node of a `ctx` that does not own it. 0 if it has died, or if another thread could free it."""
        if not self._reads_weak_contexts or not is_alone():
            return 0
        try:
            self._context_class.next_functions.__get__(context)
        except RuntimeError:
            return 0
        return word(id(context) + self._context_offset - WORD)

    def _probe_saved(self, torch: Any) -> None:
        """Where PyTorch does not show a saved tensor, it is still the first thing in its SavedTensor."""
        source = torch.ones(1, requires_grad=True, device="cpu", dtype=torch.float32) + 1
        node = torch.nn.functional.layer_norm(source, (1,)).grad_fn  # it has saved no weight
        first, missing = (
            checked_words(saved_address(saved), 1) for saved in (node._raw_saved_input, node._raw_saved_weight)
        )
        if first == [source._cdata]:
            (self._undefined,) = missing
            self._wrap = torch._C._wrap_tensor_impl

    def _probe_hooks(self, torch: Any) -> None:
        result = torch.ones((), requires_grad=True, device="cpu") + 1
        node = result.grad_fn
        found = []
        for register in (node.register_hook, node.register_prehook, result.register_hook):
            before = checked_words(self.address(node), NODE_WORDS)
            hooks = register(print).hooks_dict_ref()
            after = checked_words(self.address(node), NODE_WORDS)
            index = [old != new for old, new in zip(before, after, strict=True)].index(True)
            (hook,) = checked_words(after[index], 1)
            vtable, payload = checked_words(hook, 2)
            if payload != id(hooks) or after[index + 1] != after[index] + WORD:
                return
            found.append((index * WORD, vtable))
        self._hook_lists = found

    def _probe_context(self, torch: Any) -> None:
        output = in_place_function(torch, [])(torch.ones((), requires_grad=True, device="cpu") + 1)
        hooks = output.grad_fn.register_hook(print).hooks_dict_ref()
        offset, vtable = self._hook_lists[0]

        def leads_to_hook(place: int) -> bool:
            found = [word(id(output.grad_fn) + place) + offset]
            for count in (1, 1, 2):  # the vector's start, its first hook, and that hook's own words
                found = found and checked_words(found[0], count)
            return found == [vtable, id(hooks)]

        self.reads_contexts = leads_to_hook(self._context_offset)
        self._reads_weak_contexts = not self.reads_contexts and leads_to_hook(self._context_offset - WORD)
