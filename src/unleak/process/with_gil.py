"""System calls that unleak's background thread makes without releasing the GIL.

Python releases it about seven times to read one file, and a busy program keeps it for 5 ms each time. In that time the
thread would miss whole loops, and its buffers would be measured as the program's growth.
"""

import ctypes
import os
import select

from unleak.heap.interpreter import libc_function

_Buffer = ctypes.c_char * 8192


class _PollRequest(ctypes.Structure):
    _fields_ = (("descriptor", ctypes.c_int), ("wanted", ctypes.c_short), ("found", ctypes.c_short))


_open = libc_function("open", ctypes.c_int, ctypes.c_char_p, ctypes.c_int)
_read = libc_function("read", ctypes.c_ssize_t, ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)
_close = libc_function("close", ctypes.c_int, ctypes.c_int)
_poll = libc_function("poll", ctypes.c_int, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_int)


def read_counters(path: str | os.PathLike[str], may_be_slow: bool = False) -> bytes:
    """Read a short file in /proc or /sys. If it `may_be_slow`, release the GIL once so as not to stall the program."""
    buffer = _Buffer()
    if (descriptor := _open(os.fsencode(path), os.O_RDONLY | os.O_CLOEXEC)) < 0:
        raise OSError(f"cannot open {path}")
    try:
        size = os.readv(descriptor, [buffer]) if may_be_slow else _read(descriptor, buffer, len(buffer))
    finally:
        _close(descriptor)
    if size < 0:
        raise OSError(f"cannot read {path}")
    return buffer.raw[:size]


def is_quiet(descriptor: int) -> bool:
    """Whether the descriptor is open and has nothing to read."""
    return not _poll(ctypes.byref(_PollRequest(descriptor, select.POLLIN)), 1, 0)
