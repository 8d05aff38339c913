"""Measures all the memory in use: malloc's, Python's own allocator's, shared mappings and the frameworks' pools."""

import ctypes
import mmap

from unleak import frameworks
from unleak.heap.interpreter import libc_function
from unleak.process import allocators, meters, pages

_advise = libc_function("madvise", ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)  # fails once unmapped
_malloc = libc_function("malloc", ctypes.c_void_p, ctypes.c_size_t)
_free = libc_function("free", None, ctypes.c_void_p)
_CACHED_SIZES = range(24, 1033, 16)  # the size classes of glibc's per-thread cache
_CACHED_BLOCKS = 16  # of each class. The cache takes 7 by default


class ExactMeter:
    """For a forked copy only."""

    def __init__(self) -> None:
        self._mappings = pages.shared_mappings(pages.read_maps())

    def read(self) -> int:
        in_pools = frameworks.pooled_bytes() + sum(frameworks.device_bytes_in_copy().values())
        in_mappings = sum(len(span) for span in self._mappings if not _advise(span.start, len(span), mmap.MADV_NORMAL))
        in_objects = small.in_use if (small := allocators.small_objects()) else 0
        _fill_thread_cache()
        return in_objects + meters.allocated() + in_pools + in_mappings


def _fill_thread_cache() -> None:
    """glibc counts the freed blocks in its per-thread cache as still in use, which hid half of a small graph.

    With the cache full at every reading, the difference between two readings is exact.
    """
    for size in _CACHED_SIZES:
        for block in [_malloc(size) for _ in range(_CACHED_BLOCKS)]:
            _free(block)
