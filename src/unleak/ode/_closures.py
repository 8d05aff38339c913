"""Tells from bytecode which closure variables can never be rebound."""

import dis
import inspect
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType


def is_bound_once(code: CodeType, name: str) -> bool:
    """Whether `name`, a free variable of `code`, keeps its first value. False unless its owner is running."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if name in frame.f_code.co_cellvars and code in _readers_if_bound_once(frame.f_code, name):
            return True
    return False


@lru_cache(maxsize=256)
def _readers_if_bound_once(owner: CodeType, name: str) -> tuple[CodeType, ...]:
    readers = tuple(_readers(owner, name))
    stores = _stores(owner, name)
    is_argument = name in owner.co_varnames
    if len(stores) + is_argument > 1 or any(_stores(reader, name) for reader in readers):
        return ()
    jumps = [step for step in dis.get_instructions(owner) if step.opcode in dis.hasjrel]
    in_loop = any(jump.argval <= store <= jump.offset for jump in jumps for store in stores)
    return () if in_loop else readers


def _readers(code: CodeType, name: str) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and name in inner.co_freevars:
            yield inner
            yield from _readers(inner, name)


def _stores(code: CodeType, name: str) -> list[int]:
    return [step.offset for step in dis.get_instructions(code) if step.opname == "STORE_DEREF" and step.argval == name]
