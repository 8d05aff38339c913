"""Reads what `atexit` holds, which Python has no function to list."""

import atexit
import ctypes
import gc
import re
import struct
import sys

from unleak.heap import interpreter, passive

_IS_LIST = sys.version_info >= (3, 14)  # and before that, an array of C structures
_STATE_BYTES = 16_000  # of the interpreter's state, among which the array's address, length and capacity are
_FIRST_CAPACITY, _CAPACITY_STEP = 32, 16
_state = interpreter.python_function("PyInterpreterState_Get", ctypes.c_void_p)


def _do_nothing() -> None:
    """The handler by which the list is found."""


def _find_list() -> list[tuple[object, ...]]:
    """Finds the list of handlers. It runs at import, while the heap is small and `gc.get_referrers` is quick."""
    atexit.register(_do_nothing)
    entries = [found for found in gc.get_referrers(_do_nothing) if type(found) is tuple]
    return next((found for found in gc.get_referrers(*entries) if type(found) is list and found is not entries), [])


_entries = _find_list() if _IS_LIST and not interpreter.UNSUPPORTED else []


def exit_handlers(alone: bool) -> list[object]:
    """Each function, its arguments and its keywords, oldest first. `alone` says that no other thread can run."""
    if _IS_LIST:
        return [part for entry in _entries[::-1] for part in entry]
    count = atexit._ncallbacks()
    if not (count and alone and interpreter.IS_KNOWN):
        return []
    capacity = max(_FIRST_CAPACITY, -(-count // _CAPACITY_STEP) * _CAPACITY_STEP)
    state = ctypes.string_at(_state(), _STATE_BYTES)
    found = re.finditer(re.escape(struct.pack("ii", count, capacity)), state)
    offsets = [match.start() for match in found if match.start() % 8 == 0]
    if len(offsets) != 1:
        return []
    (array,) = struct.unpack_from("P", state, offsets[0] - 8)
    entries = filter(None, (ctypes.c_size_t * count).from_address(array))  # `unregister` leaves holes
    return [passive.at(part) for entry in entries for part in (ctypes.c_size_t * 3).from_address(entry) if part]
