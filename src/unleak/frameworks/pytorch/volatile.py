"""Reads gradients, nodes and saved tensors, which another thread may be freeing.

Backward frees them without the GIL. `tensor.grad = None`, as in `zero_grad`, and `tensor.detach_()` free the old value
before they forget it, and give up the GIL in between. A read then would be a use after free, so it is left out.
"""

import dis
import functools
import itertools
import operator
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from unleak.frameworks.pytorch.internals import Read
from unleak.heap.other_threads import Place, is_alone, read_unless

IsBusy = Callable[[object, list[FrameType]], bool]  # whether these calls of backward may change a tensor or a node

_CLEARS_GRADIENT = frozenset({"grad", "_grad", "setattr", "delattr"})
_CLEARS_NODE = frozenset({"detach_"})


def _is_any_running(obj: object, calls: list[FrameType]) -> bool:
    return bool(calls)


def gradient(torch: Any, tensor: Any, is_busy: IsBusy = _is_any_running) -> Any:
    """None also where it cannot be read just now."""

    def is_unsafe(places: list[Place]) -> bool:
        return _is_clearing(_CLEARS_GRADIENT, places) or is_busy(tensor, _backward_calls(places))

    base = torch._C.TensorBase
    if not (base.is_leaf.__get__(tensor) or base.retains_grad.__get__(tensor)):  # on any other, reading it warns
        return None
    return next(iter(read_unless(is_unsafe, map(base.grad.__get__, [tensor]))), None)


def graph_node(torch: Any, tensor: Any) -> Any:
    """Its `grad_fn`. None also where that cannot be read just now."""
    reads = map(torch._C.TensorBase.grad_fn.__get__, [tensor])
    return next(iter(read_unless(functools.partial(_is_clearing, _CLEARS_NODE), reads)), None)


def guarded_read(node: object, is_busy: IsBusy, check: Callable[[], object]) -> Read:
    """It raises RuntimeError while backward may be releasing what the node has saved. `check` must raise after that."""

    def read(function: Callable[[Any], Any], argument: Any) -> Any:
        calls: list[Callable[[], object]] = [check, functools.partial(function, argument)]
        reads = map(operator.call, calls)
        if not (found := read_unless(lambda places: is_busy(node, _backward_calls(places)), reads)):
            raise RuntimeError("another thread may be freeing the saved tensors")
        return found[1]

    return operator.call if is_alone() else read


def saved_tensors(node: object, get: Callable[[Any], Any], is_busy: IsBusy = _is_any_running) -> tuple[list[Any], Read]:
    """The handles that `get` gives, and the way to read through them. They do not keep the node alive: store none."""
    read = guarded_read(node, is_busy, functools.partial(get, node))
    saved = read(get, node)
    return [one for one in (saved if type(saved) is tuple else (saved,)) if one is not None], read


def _backward_calls(places: list[Place]) -> list[FrameType]:
    return [frame for frame, _ in places if frame.f_code.co_name == "_engine_run_backward"]


def _is_clearing(names: frozenset[str], places: list[Place]) -> bool:
    codes = ((frame.f_code, offset) for frame, offset in places)
    return any(
        not names.isdisjoint(code.co_names) and offset in _clearing_offsets(code, names) for code, offset in codes
    )


@functools.lru_cache(maxsize=256)
def _clearing_offsets(code: CodeType, names: frozenset[str]) -> set[int]:
    """Of the instructions that store one of these attributes, or call one of these functions."""
    instructions, found = list(dis.get_instructions(code)), []
    for index, named in enumerate(instructions):
        if named.opcode not in dis.hasname or named.argval not in names:
            continue
        if named.opname in ("STORE_ATTR", "DELETE_ATTR"):
            found.append(named)
        elif named.argval in _CLEARS_NODE or (named.argval.endswith("attr") and not names.isdisjoint(code.co_consts)):
            later = instructions[index + 1 :]
            # A call without arguments follows at once. With them, it may be any of the later ones.
            found += list(itertools.takewhile(_is_call, later)) or filter(_is_call, later)
    return {instruction.offset for instruction in found}


def _is_call(instruction: dis.Instruction) -> bool:
    return "CALL" in instruction.opname
