"""Reads a frame's variables without changing what they keep alive.

Before Python 3.13, `frame.f_locals` copies the variables into a dict that pins them past `del`, and a trace
function writes that copy back over the real ones. So the slots are read directly, where their layout is known.
"""

import _thread
import ctypes
import gc
import inspect
import itertools
import operator
import sys
from collections.abc import Container, Iterator
from types import CellType, CodeType, FrameType
from typing import Any

from unleak.heap import interpreter, passive

# The frame object points at an interpreter frame, whose slots follow a header.
_DATA_OFFSET = object.__basicsize__ + 8
_HAS_TAGS = sys.version_info >= (3, 14)  # the low bits of a slot then say that it owns no reference, or is a number
_HEADER_WORDS = 10 if _HAS_TAGS else 9
_STACK_TOP_OFFSET = 64  # of an index, or with tags of an address
_UNOWNED, _NUMBER = 1, 3
_Objects = ctypes.POINTER(ctypes.py_object)

UNBOUND = object()


def slot_names(code: CodeType) -> tuple[str, ...]:
    """The names of a function's variables, in the order of their slots."""
    return tuple(dict.fromkeys(code.co_varnames + code.co_cellvars + code.co_freevars))


def read(frame: FrameType, slot: int, name: str) -> object:
    """The value of one variable of a function, or UNBOUND."""
    if _HAS_TAGS or not interpreter.IS_KNOWN:
        return frame.f_locals.get(name, UNBOUND)
    slots = _Objects.from_address(id(frame) + _DATA_OFFSET)
    try:
        # One subscript follows both pointers, so another thread cannot move the frame in between.
        value: object = slots[_HEADER_WORDS + slot]
    except ValueError:
        return UNBOUND
    return _unwrapped(value)


def forget(frame: FrameType, ids: Container[int]) -> None:
    """In a throw-away copy: put None into each of a function's variables that has one of these objects."""
    if interpreter.IS_KNOWN and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        interpreter.forget(_data(frame) + 8 * _HEADER_WORDS, len(slot_names(frame.f_code)), ids)


def variables(frame: FrameType) -> Iterator[tuple[str, object]]:
    """The bound variables of a function's frame. A module's frame has none: its variables are globals."""
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        for slot, name in enumerate(slot_names(frame.f_code)):
            if (value := read(frame, slot, name)) is not UNBOUND:
                yield name, value


def temporaries(frame: FrameType) -> Iterator[object]:
    """What a paused frame holds without a name, such as the iterator of its `for` loop.

    The frame's thread must not run meanwhile. A frame that is inside a call to C shows nothing.
    """
    if not interpreter.IS_KNOWN:
        return
    first, top_address = _data(frame) + 8 * _HEADER_WORDS, _data(frame) + _STACK_TOP_OFFSET
    if _HAS_TAGS:
        top = (ctypes.c_size_t.from_address(top_address).value - first) // 8
    else:
        top = ctypes.c_int.from_address(top_address).value
    for word in (ctypes.c_size_t * max(top, 0)).from_address(first)[len(slot_names(frame.f_code)) :]:
        address = 0 if word & _NUMBER == _NUMBER else word & ~_UNOWNED
        if address and (value := _unwrapped(passive.at(address))) is not UNBOUND:
            yield value


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def outline(thread: int) -> list[tuple[int, tuple[str, dict[str, Any]]]]:
    """For each frame of another thread, innermost first: its id, with its file and its globals.

    One call into C takes the frames, reads them and drops them. So that thread cannot leave a frame while it is held.
    """
    held: list[FrameType] = []
    top: Iterator[Any] = map(operator.methodcaller("get", thread), map(operator.call, [sys._current_frames]))
    chain = itertools.takewhile(bool, itertools.accumulate(itertools.chain(top, itertools.repeat("f_back")), getattr))
    places = map(operator.attrgetter("f_code.co_filename", "f_globals"), held)
    found: list[tuple[int, tuple[str, dict[str, Any]]]] = []
    pairs = zip(map(id, held), places, strict=True)
    list(itertools.chain(map(held.extend, [chain]), map(found.extend, [pairs]), map(list.clear, [held])))
    return found


def other_tops() -> dict[int, FrameType]:
    """The innermost frame of each thread but this one, whose frame would hold itself."""
    tops = sys._current_frames()
    del tops[_thread.get_ident()]
    return tops


def of_other_threads() -> list[FrameType]:
    return [frame for top in other_tops().values() for frame in stack(top)]


def _data(frame: FrameType) -> int:
    return ctypes.c_size_t.from_address(id(frame) + _DATA_OFFSET).value


def _unwrapped(value: object) -> object:
    return next(iter(gc.get_referents(value)), UNBOUND) if type(value) is CellType else value
