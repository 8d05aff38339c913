"""Asks the kernel which of the process's memory is mapped, and which is resident."""

import ctypes
import functools
import mmap
import os
import re
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

from unleak.heap.interpreter import libc_function
from unleak.host_memory import PageCounts
from unleak.process.with_gil import read_counters

_SHMEM = re.compile(rb"RssShmem:\s*(\d+) kB")
# Mappings that are memory, and not a file on a disk or a device's window.
_SHARED = re.compile(
    rb"^(\w+)-(\w+) r..s \S+ \S+ \d+ +(?:/dev/zero|/dev/shm/|/memfd:|/SYSV|\[anon_shmem)", re.MULTILINE
)
_PRIVATE = re.compile(rb"^(\w+)-(\w+) rw.p \S+ \S+ 0\b", re.MULTILINE)
_MOST_PAGES = os.sysconf("SC_PHYS_PAGES")
_mincore = libc_function("mincore", ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_char_p)
_sysinfo = libc_function("sysinfo", ctypes.c_int, ctypes.c_void_p)
_SystemInfo, _SHAREDRAM = ctypes.c_ulong * 16, 6  # `struct sysinfo`, and the index of that field


def resident_memory() -> tuple[int, int]:
    """Resident bytes, and how many of them are mapped files or shared memory. macOS reports only the peak."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, 0
    _, resident, shared, *_ = read_counters("/proc/self/statm").split()
    return int(resident) * mmap.PAGESIZE, int(shared) * mmap.PAGESIZE


def counted() -> PageCounts:
    """Without the segments, which the kernel counts for no process."""
    resident, mapped = resident_memory()
    shared = _resident_shared((mapped, shared_in_the_system())) if sys.platform == "linux" else 0
    return PageCounts(resident - mapped, shared, max(mapped - shared, 0))


def shared_in_the_system() -> int:
    """`Shmem` of /proc/meminfo, in a tenth of the time that reading that file takes. Linux only."""
    _sysinfo(info := _SystemInfo())
    return int(info[_SHAREDRAM])


@functools.lru_cache(maxsize=1)
def _resident_shared(_totals: tuple[int, int]) -> int:
    """This file is slow to read at every step. Its figure changes only together with one of the totals."""
    return sum(1024 * int(kilobytes) for kilobytes in _SHMEM.findall(read_counters("/proc/self/status")))


def read_maps() -> bytes:
    return Path("/proc/self/maps").read_bytes() if sys.platform == "linux" else b""


def shared_mappings(maps: bytes) -> list[range]:
    return [range(int(start, 16), int(end, 16)) for start, end in _SHARED.findall(maps)]


def private_mappings(maps: bytes) -> list[range]:
    """Those that can be written and have no file behind them. Neighbours are joined, since `madvise` splits them."""
    joined: list[range] = []
    for start, end in ((int(start, 16), int(end, 16)) for start, end in _PRIVATE.findall(maps)):
        joined.append(range(joined.pop().start if joined and joined[-1].stop == start else start, end))
    return joined


def absent(span: range) -> int:
    """The bytes in the whole pages of `span` that are not resident."""
    whole = range(span.start + -span.start % mmap.PAGESIZE, span.stop - span.stop % mmap.PAGESIZE)
    return len(whole) - _residence(whole).count(1) * mmap.PAGESIZE


def present(span: range) -> Iterator[range]:
    """The runs of resident pages in a mapping."""
    runs = (run.span() for run in re.finditer(b"\1+", _residence(span)))
    return (span[first * mmap.PAGESIZE : end * mmap.PAGESIZE] for first, end in runs)


def _residence(span: range) -> bytes:
    """1 for each page that is resident, or that cannot be asked about. Of a vast reservation, only the start."""
    flags = ctypes.create_string_buffer(min(len(span) // mmap.PAGESIZE, _MOST_PAGES))
    return b"\1" * len(flags) if _mincore(span.start, len(flags) * mmap.PAGESIZE, flags) else flags.raw
