"""Releases the locks of glibc's malloc in a forked copy, where the threads that held them do not exist.

A thread that asks the kernel for pages during a fork has to wait, and does so with its arena locked. So this is common,
and the copy would hang as soon as it measured its memory.
"""

import contextlib
import ctypes
import os
import struct
from pathlib import Path

from unleak.frameworks import AUTHORS

_HEAP_ALIGNMENT = 64 << 20
_LARGEST_HEADER = 64
_ARENA_WORDS = 280
_STATES = (0, 1, 2)  # free, held, and waited for
_known: list[ctypes.c_int] = []


def known_locks() -> list[ctypes.c_int]:
    """The arenas' locks, found before a fork because the search uses malloc. Arenas are never freed."""
    if not _known:
        with AUTHORS.suppress(OSError):
            _known[:] = _locks()
    return _known


def unlock() -> None:
    """Release every arena's lock. Only for a throw-away copy, since an arena may be in the middle of a change."""
    with contextlib.suppress(OSError):
        for lock in _locks():
            lock.value = 0


def _locks() -> list[ctypes.c_int]:
    heaps: list[int] = []
    libc: list[range] = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        extent, permissions, *_, name = line.split()
        is_anonymous = name == b"0"  # the inode, with no file after it
        if permissions == b"rw-p" and (is_anonymous or b"/libc.so" in name):
            start, end = (int(address, 16) for address in extent.split(b"-"))
            if is_anonymous:
                heaps += range(start + -start % _HEAP_ALIGNMENT, end, _HEAP_ALIGNMENT)
            else:
                libc.append(range(start, end))
    with open("/proc/self/mem", "rb", buffering=0) as memory:  # another thread may unmap what was listed
        arenas = list(filter(None, (_arena_in(memory.fileno(), heap) for heap in heaps)))
    # The arenas form a ring. It is all that leads from them into the library's data, where the main one is.
    words = (word for arena in arenas for word in (ctypes.c_size_t * _ARENA_WORDS).from_address(arena))
    locks = map(ctypes.c_int.from_address, {*arenas, *(word for word in words for data in libc if word in data)})
    return [lock for lock in locks if lock.value in _STATES]


def _arena_in(memory: int, heap: int) -> int:
    """A thread's first heap starts with the address of its arena, which follows at once, and has no predecessor."""
    with AUTHORS.suppress(OSError):
        arena, previous = struct.unpack("NN", os.pread(memory, struct.calcsize("NN"), heap))
        return int(arena) if heap < arena <= heap + _LARGEST_HEADER and not previous else 0
    return 0
