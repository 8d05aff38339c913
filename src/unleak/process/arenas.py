"""Finds the memory of glibc's malloc. A forked copy must release the arenas' locks, as their threads are not in it.

A thread that asks the kernel for pages during a fork has to wait, and does so with its arena locked. So this is common,
and the copy would hang as soon as it measured its memory.
"""

import contextlib
import ctypes
import itertools
import mmap
import os
import re
import struct
from collections.abc import Iterable
from typing import NamedTuple

from unleak.frameworks import AUTHORS
from unleak.process import pages

_HEAP_ALIGNMENT = 64 << 20
_LARGEST_HEADER = 64
_IS_MAPPED, _READ_BYTES = 2, 1 << 18
_ARENA_WORDS = 280
_STATES = (0, 1, 2)  # free, held, and waited for
_MAIN_HEAP = re.compile(rb"^(\w+)-(\w+) .* \[heap\]$", re.MULTILINE)
_LIBC_DATA = re.compile(rb"^(\w+)-(\w+) rw-p .*/libc\.so", re.MULTILINE)
_known: list[ctypes.c_int] = []


class _Header(NamedTuple):
    arena: int
    previous: int  # heap of the same arena
    size: int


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


def heaps(maps: bytes) -> list[range]:
    """The memory that the arenas cut their blocks from, in order. `maps` is the text of /proc/self/maps."""
    found = [range(int(start, 16), int(end, 16)) for start, end in _MAIN_HEAP.findall(maps)]
    with AUTHORS.suppress(OSError):
        headers = _headers(maps)
        arenas = _arenas(headers)
        found += [range(heap, heap + header.size) for heap, header in headers.items() if header.arena in arenas]
    return sorted(found, key=lambda heap: heap.start)


def mapped_blocks(mappings: Iterable[range], total: int) -> list[range]:
    """Of the large blocks that malloc has mapped one by one, `total` bytes in all: at least those with absent pages.

    Nothing lists them, but each starts on a page with a zero, and then its size in whole pages with a flag.
    """
    found: list[range] = []
    with AUTHORS.suppress(OSError), open("/proc/self/mem", "rb", buffering=0) as memory:
        for run in (run for mapping in mappings for run in pages.present(mapping) if run.stop < mapping.stop):
            at = max(run.start, found[-1].stop if found else 0)
            while at < run.stop and total > 0:
                words = memoryview(os.pread(memory.fileno(), min(run.stop - at, _READ_BYTES), at)).cast("P")
                firsts, sizes = (words[offset :: mmap.PAGESIZE // words.itemsize] for offset in (0, 1))
                headers = enumerate(zip(firsts, sizes, strict=True))
                starts = (
                    (at + page * mmap.PAGESIZE, size - _IS_MAPPED)
                    for page, (first, size) in headers
                    if size % mmap.PAGESIZE == _IS_MAPPED and not first and _IS_MAPPED < size <= total + _IS_MAPPED
                )
                start, size = next(starts, (at + _READ_BYTES, 0))
                found += [range(start, start + size)] * bool(size)
                at, total = start + size, total - size
    return found


def _locks() -> list[ctypes.c_int]:
    maps = pages.read_maps()
    libc = [range(int(start, 16), int(end, 16)) for start, end in _LIBC_DATA.findall(maps)]
    arenas = _arenas(_headers(maps))
    # The arenas form a ring. It is all that leads from them into the library's data, where the main one is.
    words = (word for arena in arenas for word in (ctypes.c_size_t * _ARENA_WORDS).from_address(arena))
    locks = map(ctypes.c_int.from_address, {*arenas, *(word for word in words for data in libc if word in data)})
    return [lock for lock in locks if lock.value in _STATES]


def _headers(maps: bytes) -> dict[int, _Header]:
    """The first words at each address where a thread's heap could start."""
    mappings, found = pages.private_mappings(maps), {}
    starts = (range(span.start + -span.start % _HEAP_ALIGNMENT, span.stop, _HEAP_ALIGNMENT) for span in mappings)
    with open("/proc/self/mem", "rb", buffering=0) as memory:  # another thread may unmap what was listed
        for heap in itertools.chain.from_iterable(starts):
            if pages.absent(range(heap, heap + mmap.PAGESIZE)):  # reading it would make it present
                continue
            with AUTHORS.suppress(OSError):
                found[heap] = _Header(*struct.unpack("NNN", os.pread(memory.fileno(), struct.calcsize("NNN"), heap)))
    return found


def _arenas(headers: dict[int, _Header]) -> set[int]:
    """A thread's first heap has no predecessor, and its arena follows its header at once."""
    first = ((heap, header.arena) for heap, header in headers.items() if not header.previous)
    return {arena for heap, arena in first if heap < arena <= heap + _LARGEST_HEADER}
