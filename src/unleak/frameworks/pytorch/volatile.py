"""Reads gradients and saved tensors, which another thread may be freeing.

Backward frees them without the GIL. `tensor.grad = None`, as in `zero_grad`, frees the gradient before it forgets it,
and gives up the GIL in between. A read at such a moment would be a use after free, so it is left out.
"""

import dis
import functools
import operator
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from unleak.frameworks.pytorch.internals import Read
from unleak.heap.other_threads import Place, is_alone, read_unless

IsBusy = Callable[[object, list[FrameType]], bool]  # whether these calls of backward may change a tensor or a node

_GRADIENT = frozenset({"grad", "_grad"})
_BY_NAME = frozenset({"setattr", "delattr"})


def _is_any_running(obj: object, calls: list[FrameType]) -> bool:
    return bool(calls)


def gradient(torch: Any, tensor: Any, is_busy: IsBusy = _is_any_running) -> Any:
    """None also where it cannot be read just now."""

    def is_unsafe(places: list[Place]) -> bool:
        is_clearing = any(offset in _clearing_offsets(frame.f_code) for frame, offset in places)
        return is_clearing or is_busy(tensor, _backward_calls(places))

    base = torch._C.TensorBase
    if not (base.is_leaf.__get__(tensor) or base.retains_grad.__get__(tensor)):  # on any other, reading it warns
        return None
    return next(iter(read_unless(is_unsafe, map(base.grad.__get__, [tensor]))), None)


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


@functools.lru_cache(maxsize=256)
def _clearing_offsets(code: CodeType) -> frozenset[int]:
    is_by_name = not (_BY_NAME.isdisjoint(code.co_names) or _GRADIENT.isdisjoint(code.co_consts))
    if _GRADIENT.isdisjoint(code.co_names) and not is_by_name:
        return frozenset()
    return frozenset(
        instruction.offset
        for instruction in dis.get_instructions(code)
        if (instruction.opname in ("STORE_ATTR", "DELETE_ATTR") and instruction.argval in _GRADIENT)
        or (is_by_name and "CALL" in instruction.opname)
    )
