"""Reads a frame's variables without changing what they keep alive.

Before Python 3.13, `frame.f_locals` copies the variables into a dict that pins them past `del`, and a trace
function writes that copy back over the real ones. So the slots are read directly, where their layout is known.
"""

import ctypes
import gc
import inspect
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FrameType

# CPython 3.11 to 3.13: the frame object points at an interpreter frame, whose slots follow a nine-word header.
_DATA_OFFSET = object.__basicsize__ + 8
_HEADER_WORDS = 9
_STACK_TOP_INDEX = 16  # in ints
_Objects = ctypes.POINTER(ctypes.py_object)
_Ints = ctypes.POINTER(ctypes.c_int)
_KNOWN_LAYOUT = sys.version_info < (3, 14) and ctypes.sizeof(ctypes.c_void_p) == 8

UNBOUND = object()


def slot_names(code: CodeType) -> tuple[str, ...]:
    """The names of a function's variables, in the order of their slots."""
    return tuple(dict.fromkeys(code.co_varnames + code.co_cellvars + code.co_freevars))


def read(frame: FrameType, slot: int, name: str) -> object:
    """The value of one variable of a function, or UNBOUND."""
    if not _KNOWN_LAYOUT:
        return frame.f_locals.get(name, UNBOUND)
    slots = _Objects.from_address(id(frame) + _DATA_OFFSET)
    try:
        # One subscript follows both pointers, so another thread cannot move the frame in between.
        value: object = slots[_HEADER_WORDS + slot]
    except ValueError:
        return UNBOUND
    return next(iter(gc.get_referents(value)), UNBOUND) if type(value) is CellType else value


def slots(frame: FrameType) -> tuple[int, int]:
    """The address of a function's variables, and how many there are. None are known of an unknown layout."""
    if not _KNOWN_LAYOUT or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return id(frame), 0
    data = ctypes.c_size_t.from_address(id(frame) + _DATA_OFFSET).value
    return data + 8 * _HEADER_WORDS, len(slot_names(frame.f_code))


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
    if _KNOWN_LAYOUT:
        top = _Ints.from_address(id(frame) + _DATA_OFFSET)[_STACK_TOP_INDEX]
        for slot in range(len(slot_names(frame.f_code)), top):
            if (value := read(frame, slot, "")) is not UNBOUND:
                yield value


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back
