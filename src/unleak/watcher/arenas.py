"""Opens the locks of glibc's malloc in a copy, where the threads that held them do not exist.

A thread that asks for pages while the process is being copied has to wait, and does so with its arena locked. So
this is common, and without it the copy would hang as soon as it read the meters.
"""

import ctypes
from pathlib import Path

_HEAP_ALIGNMENT = 64 << 20
_LARGEST_HEADER = 64
_ARENA_WORDS = 280
_HELD = (1, 2)


def unlock() -> None:
    """For a throw-away copy only: an arena may be left in the middle of a change."""
    arenas: list[int] = []
    libc: list[range] = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        extent, permissions, *_, name = line.split()
        is_anonymous = name == b"0"  # the inode, with no file after it
        if permissions == b"rw-p" and (is_anonymous or b"/libc.so" in name):
            start, end = (int(address, 16) for address in extent.split(b"-"))
            if is_anonymous:
                arenas += filter(None, map(_arena_in, range(start + -start % _HEAP_ALIGNMENT, end, _HEAP_ALIGNMENT)))
            else:
                libc.append(range(start, end))
    # The arenas form a ring. It is all that leads from them into the library's data, where the main one is.
    words = (word for arena in arenas for word in (ctypes.c_size_t * _ARENA_WORDS).from_address(arena))
    for arena in {*arenas, *(word for word in words for data in libc if word in data)}:
        lock = ctypes.c_int.from_address(arena)
        if lock.value in _HELD:
            lock.value = 0


def _arena_in(heap: int) -> int:
    """A thread's first heap starts with the address of its arena, which follows at once, and has no predecessor."""
    arena, previous = (ctypes.c_size_t * 2).from_address(heap)
    return int(arena) if heap < arena <= heap + _LARGEST_HEADER and not previous else 0
