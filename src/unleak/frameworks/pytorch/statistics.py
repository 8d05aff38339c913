"""Reads the statistics of PyTorch's CUDA allocator straight from its memory, without the allocator's lock.

`torch.cuda.memory_stats` waits for that lock while it holds the GIL, and a `MemPool` can call Python while it holds the
lock, so the two can deadlock. In a forked copy the lock may belong to a thread that no longer exists.

The structures are private and differ between versions. So they are searched for, and accepted only if all nine
statistics fit together. The allocator has a vector of one object for each device, which begins with a lock and then:

    allocation, segment, active, inactive_split, allocated_bytes, reserved_bytes,
    (in newer versions, a table of private pools)
    active_bytes, inactive_split_bytes, requested_bytes

Each has four numbers, of which the first is the current value, for all blocks, the small ones and the large ones.
"""

import ctypes
import functools
import os
from collections.abc import Sequence
from typing import NamedTuple

from unleak.device_memory import DeviceUse

_LIBRARY, _ALLOCATOR = "libc10_cuda.so", "_ZN3c104cuda20CUDACachingAllocator9allocatorE"
_WORD, _STATISTIC = 8, 12  # bytes, and words
_ALLOCATOR_WORDS, _DEVICE_WORDS = 8192, 160  # that are searched
_MOST_DEVICES = 64
_MOST_PADDING = 16  # words, before either group of statistics
_TRIES = 3  # another thread may be halfway through an update


class UnknownLayout(Exception):
    pass


class _Counters(NamedTuple):
    """Views of the allocator's own numbers, which last as long as the process."""

    allocated: ctypes.c_int64
    reserved: ctypes.c_int64
    active: ctypes.c_int64
    fragments: ctypes.c_int64
    requested: ctypes.c_int64


_found: list[_Counters] = []  # for each device
_seen: set[int] = set()  # the devices that have had memory


def read() -> dict[int, DeviceUse]:
    """For each device that PyTorch has used. CUDA must have been started, with the native allocator."""
    if not _found:
        _found[:] = _search()
    uses = {}
    for index, counters in enumerate(_found):
        allocated, reserved, active, fragments, requested = (counter.value for counter in counters)
        if reserved or index in _seen:
            _seen.add(index)
            uses[index] = DeviceUse(allocated, 0, active - requested, reserved - allocated, fragments)
    return uses


def _search() -> list[_Counters]:
    """Nothing as long as no device has had a block, since zeros fit any layout."""
    for _ in range(_TRIES):
        for devices in _vectors():
            contents = [_words(device, _DEVICE_WORDS) for device in devices]
            if places := next(filter(None, map(_places, contents)), None):
                return [_Counters(*(ctypes.c_int64.from_address(d + _WORD * at) for at in places)) for d in devices]
            if all(words and not any(words[_MOST_PADDING : 6 * _STATISTIC]) for words in contents):
                return []
    raise UnknownLayout


@functools.cache
def _vectors() -> list[Sequence[int]]:
    """Whatever in the allocator looks like a vector of pointers to large objects."""
    try:
        allocator = ctypes.c_size_t.in_dll(ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD), _ALLOCATOR).value
    except (OSError, ValueError):  # a build for another vendor's cards
        return []
    words = _words(allocator, _ALLOCATOR_WORDS)
    spans = zip(words, words[1:], words[2:], strict=False)
    vectors = [
        _words(begin, (end - begin) // _WORD)
        for begin, end, limit in spans
        if 0 < begin < end <= limit <= begin + _WORD * _MOST_DEVICES
    ]
    return [
        found for found in vectors if found and all(len(_words(at, _DEVICE_WORDS)) == _DEVICE_WORDS for at in found)
    ]


def _words(address: int, count: int) -> Sequence[int]:
    """As many as can be read. A wrong address does no harm, since the kernel does the reading."""
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            content = os.pread(memory.fileno(), _WORD * count, address)
    except (OSError, OverflowError):
        return []
    return memoryview(content[: len(content) // _WORD * _WORD]).cast("q").tolist()


def _places(words: Sequence[int]) -> tuple[int, ...]:
    """The indices of the `_Counters` in one device's object, if its statistics can be recognised."""
    for first in range(_MOST_PADDING if len(words) == _DEVICE_WORDS else 0):
        if not (front := _currents(words, first, 6)):
            continue
        blocks, segments, active_blocks, _, allocated, reserved = front
        if not (0 < blocks <= min(active_blocks, allocated) and segments < allocated <= reserved):
            continue
        for second in range(first + 6 * _STATISTIC, first + 6 * _STATISTIC + _MOST_PADDING):
            if back := _currents(words, second, 3):
                active, fragments, requested = back
                if allocated <= active <= reserved - fragments and 0 < requested <= active:
                    return first + 4 * _STATISTIC, first + 5 * _STATISTIC, *range(second, len(words), _STATISTIC)[:3]
    return ()


def _currents(words: Sequence[int], start: int, count: int) -> list[int]:
    """The current values of so many statistics, if each is within its peak and the sum of its small and large part."""
    currents = []
    for at in range(start, start + count * _STATISTIC, _STATISTIC):
        (whole, small, large), peaks = words[at : at + _STATISTIC : 4], words[at + 1 : at + _STATISTIC : 4]
        if whole != small + large or not all(
            0 <= now <= peak for now, peak in zip((whole, small, large), peaks, strict=True)
        ):
            return []
        currents.append(whole)
    return currents
