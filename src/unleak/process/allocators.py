"""Asks whichever allocator serves `malloc` how many bytes it has handed out, and Python's own the same."""

import ctypes
import functools
import mmap
import re
from collections.abc import Callable, Iterator

from unleak.heap.interpreter import libc_function
from unleak.host_memory import MallocHeaps, SmallObjects
from unleak.process import arenas, pages
from unleak.thresholds.growth import LEAST_MAPPED_GAIN

_MALLOC_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
_PROBE_BYTES, _PROBES = 100_000, 8  # below the size at which glibc maps a block, since freeing that would retune it
_TRIES = 3  # other threads may free memory meanwhile
_SMALL_OBJECTS = re.compile(rb"bytes in allocated blocks\s*=\s*([\d,]+)")
_ARENAS = re.compile(rb"bytes/arena\s*=\s*([\d,]+)")
_STATISTICS_BYTES = 16_000
_Size = ctypes.c_size_t


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple((name, _Size) for name in _MALLOC_FIELDS.split())


_mallinfo = libc_function("mallinfo2", _MallocInfo)  # glibc 2.33 and later
_mallctl = libc_function("mallctl", ctypes.c_int, ctypes.c_char_p, *[ctypes.c_void_p] * 3, _Size)
_property = libc_function("MallocExtension_GetNumericProperty", ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)
_python_statistics = libc_function("_PyObject_DebugMallocStats", ctypes.c_int, ctypes.c_void_p)
_fmemopen = libc_function("fmemopen", ctypes.c_void_p, ctypes.c_char_p, _Size, ctypes.c_char_p)
_fclose = libc_function("fclose", ctypes.c_int, ctypes.c_void_p)
_malloc, _free = libc_function("malloc", ctypes.c_void_p, _Size), libc_function("free", None, ctypes.c_void_p)


def _glibc() -> int:
    info = _mallinfo()
    return int(info.uordblks + info.hblkhd)


def _jemalloc() -> int:
    count, length = _Size(), _Size(ctypes.sizeof(_Size))
    _mallctl(b"thread.tcache.flush", None, None, None, 0)  # what waits there counts as handed out
    _mallctl(b"epoch", None, None, ctypes.byref(count), length)  # which brings its statistics up to date
    _mallctl(b"stats.allocated", ctypes.byref(count), ctypes.byref(length), None, 0)
    return count.value


def _tcmalloc() -> int:
    count = _Size()
    _property(b"generic.current_allocated_bytes", ctypes.byref(count))
    return count.value


@functools.cache
def meter() -> Callable[[], int] | None:
    """A function that returns the bytes allocated by malloc, or None if no allocator's counter passes a self-test.

    The test is needed because a preloaded allocator leaves glibc's functions in place, with nothing to count.
    """
    candidates = ((_mallctl, _jemalloc), (_property, _tcmalloc), (_mallinfo, _glibc))
    return next((read for found, read in candidates if found and any(_sees_blocks(read) for _ in range(_TRIES))), None)


def heaps(maps: bytes) -> MallocHeaps | None:
    """Where malloc's memory is, and how much of it is free or unwritten. Only glibc says."""
    if meter() is not _glibc:
        return None
    info, spans = _mallinfo(), arenas.heaps(maps)
    is_worth_a_search = info.hblkhd >= LEAST_MAPPED_GAIN  # or filling them all could not pass for growth
    blocks = arenas.mapped_blocks(_without(pages.private_mappings(maps), spans), int(info.hblkhd) * is_worth_a_search)
    return MallocHeaps(int(info.fordblks), spans, sum(map(pages.absent, spans)), blocks, sum(map(pages.absent, blocks)))


def _without(mappings: list[range], heaps: list[range]) -> Iterator[range]:
    for mapping in mappings:
        start = mapping.start
        for heap in (heap for heap in heaps if heap.start in mapping):
            yield range(start, heap.start)
            start = heap.stop + -heap.stop % mmap.PAGESIZE
        yield range(start, mapping.stop)


def small_objects() -> SmallObjects | None:
    """Python reports these only as text. With PYTHONMALLOC=malloc there are none."""
    text = ctypes.create_string_buffer(_STATISTICS_BYTES)
    if not (_python_statistics and (stream := _fmemopen(text, len(text), b"w"))):
        return None
    _python_statistics(stream)
    _fclose(stream)
    matches = _SMALL_OBJECTS.search(text.value), _ARENAS.search(text.value)
    return SmallObjects(*(int(match[1].replace(b",", b"")) if match else 0 for match in matches))


def reserved() -> int:
    """All that glibc has taken from the kernel, or 0 if it does not say."""
    info = _mallinfo() if meter() is _glibc else _MallocInfo()
    return int(info.arena + info.hblkhd)


def _sees_blocks(read: Callable[[], int]) -> bool:
    before = read()
    blocks = [_malloc(_PROBE_BYTES) for _ in range(_PROBES)]
    gain = read() - before
    for block in blocks:
        _free(block)
    return gain >= _PROBE_BYTES * _PROBES / 2
