"""The parts of a graph node that PyTorch gives no Python API for.

No offset is assumed. Each is found by changing a probe node and watching its memory, through reads that fail
instead of crashing. Where the probe does not behave as expected, the part is not read.
"""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from typing import Any

from unleak.heap import passive

_WORD = ctypes.sizeof(ctypes.c_void_p)
_NODE_WORDS = 48


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _checked_words(address: int, count: int) -> list[int]:
    """Read through a pipe: the kernel answers a bad address with OSError."""
    source, sink = os.pipe()
    try:
        os.write(sink, (ctypes.c_size_t * count).from_address(address))
        return list(memoryview(os.read(source, count * _WORD)).cast("P"))
    finally:
        os.close(source)
        os.close(sink)


class NodeInternals:
    def __init__(self, torch: Any) -> None:
        self._context_class = torch._C._FunctionBase
        self._context_offset = passive.basic_size(self._context_class) - _WORD
        self._hook_lists: list[tuple[int, int]] = []  # (offset of a vector of hooks, vtable of a Python hook in it)
        self._reads_contexts = False
        with contextlib.suppress(Exception), torch.inference_mode(False), torch.enable_grad():
            self._probe(torch)

    @property
    def reads_hooks(self) -> bool:
        return bool(self._hook_lists)

    def hook_dicts(self, node: object) -> Iterator[object]:
        """The dicts of Python hooks that the node owns, including those of tensors that have died."""
        if not self._hook_lists or not (address := self._address(node)):
            return
        for offset, vtable in self._hook_lists:
            for entry in range(_word(address + offset), _word(address + offset + _WORD), _WORD):
                if _word(hook := _word(entry)) == vtable:
                    yield passive.at(_word(hook + _WORD))

    def _address(self, node: object) -> int:
        if not issubclass(type(node), self._context_class):
            return _word(id(node) + object.__basicsize__)
        return _word(id(node) + self._context_offset) if self._reads_contexts else 0

    def _probe(self, torch: Any) -> None:
        leaf = torch.ones((), requires_grad=True, device="cpu")
        result = leaf + 1
        node = result.grad_fn
        address = self._address(node)
        found = []
        for register in (node.register_hook, node.register_prehook, result.register_hook):
            before = _checked_words(address, _NODE_WORDS)
            hooks = register(print).hooks_dict_ref()
            after = _checked_words(address, _NODE_WORDS)
            index = next(index for index in range(_NODE_WORDS) if before[index] != after[index])
            (hook,) = _checked_words(after[index], 1)
            vtable, payload = _checked_words(hook, 2)
            if payload != id(hooks) or after[index + 1] != after[index] + _WORD:
                return
            found.append((index * _WORD, vtable))
        self._hook_lists = found

        class Probe(torch.autograd.Function):  # type: ignore[misc]
            @staticmethod
            def forward(ctx: Any, x: Any) -> Any:
                return x + 1

        output = Probe.apply(leaf)
        context = output.grad_fn
        hooks = context.register_hook(print).hooks_dict_ref()
        offset, vtable = found[0]
        (begin,) = _checked_words(_word(id(context) + self._context_offset) + offset, 1)
        self._reads_contexts = _checked_words(_checked_words(begin, 1)[0], 2) == [vtable, id(hooks)]
