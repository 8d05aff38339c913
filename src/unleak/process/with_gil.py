"""System calls that the background thread makes without giving up the GIL.

Python gives it up about seven times to read one file, and a busy program keeps it for 5 ms each time. Meanwhile the
thread would miss whole loops, and its buffers would show on the meter as the program's growth.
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
    """One of the kernel's short files. The program must not wait for one that `may_be_slow`, so that costs one turn."""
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
    """Whether it is open, and has nothing to be read."""
    return not _poll(ctypes.byref(_PollRequest(descriptor, select.POLLIN)), 1, 0)
