"""How much memory the process uses, and how much more it could have."""

import functools
import mmap
import os
import re
import resource
import sys
from pathlib import Path

from unleak import frameworks
from unleak.device_memory import row
from unleak.heap.shape import HOST
from unleak.process import allocators
from unleak.process.room import Room
from unleak.process.with_gil import read_counters
from unleak.protocol import ALLOCATED, RESIDENT

NO_EXACT_METER = "this allocator does not report how much memory is in use"
_BLOCK_BYTES = 48  # roughly the mean size of Python's small objects
# Mappings that are memory, and not a file on a disk or a device's window.
_SHARED = re.compile(
    rb"^(\w+)-(\w+) r..s \S+ \S+ \d+ +(?:/dev/zero|/dev/shm/|/memfd:|/SYSV|\[anon_shmem)", re.MULTILINE
)


class Meters:
    """Readings of the process's memory.

    Reading the free memory catches errors, which could swallow an exception from one of the program's signal handlers.
    So the program's threads use the value that `refresh` last read.
    """

    def __init__(self) -> None:
        self.devices = frameworks.device_counters()
        self._allocated = allocators.meter()
        self.refresh(with_free=True)

    @property
    def is_exact(self) -> bool:
        return self._allocated is not None

    def refresh(self, with_free: bool) -> None:
        self.resident = resident_memory()[0]
        if with_free:
            self.free = free_memory()

    def allocated(self) -> int:
        """Bytes that malloc has handed out. If it does not say, resident memory, which drifts."""
        return self._allocated() if self._allocated else resident_memory()[0]

    def in_use(self) -> int:
        """Allocated bytes on the host and on every device."""
        return self.allocated() + sum(use.allocated for use in self.devices.read().values())

    def unallocated_on_devices(self) -> int:
        """What the process has on the GPUs beyond its allocated bytes."""
        return sum(use.cached + (use.outside or 0) for use in self.devices.read_with_driver().values())

    def step_level(self) -> tuple[int, dict[str, int]]:
        """All memory in use, and if there are GPUs the host's share and each of their measures.

        Unlike `in_use` it has Python's small objects and what only the driver counts, so it takes longer.
        """
        host, uses = self.allocated() + _BLOCK_BYTES * sys.getallocatedblocks(), self.devices.read_with_driver()
        apart = {row(device, name): n for device, use in uses.items() for name, n in use.measures().items()}
        total = host + sum(use.allocated + (use.outside or 0) for use in uses.values())
        return total, apart and {HOST: host, **apart}


def readings(in_copy: bool) -> dict[str, int]:
    """The memory figures for a snapshot. A copy has not touched mapped files, so only private pages are counted."""
    found = {ALLOCATED: allocated()} if allocators.meter() else {}
    if in_copy:
        resident, shared = resident_memory()
        found[RESIDENT] = resident - shared - allocators.holes()
    in_mappings = sum(map(len, shared_mappings()))
    return {name: reading + in_mappings for name, reading in found.items()}


def allocated() -> int:
    if (read := allocators.meter()) is None:
        raise OSError(NO_EXACT_METER)
    return read()


def shared_mappings() -> list[range]:
    maps = Path("/proc/self/maps").read_bytes() if sys.platform == "linux" else b""
    return [range(int(start, 16), int(end, 16)) for start, end in _SHARED.findall(maps)]


def resident_memory() -> tuple[int, int]:
    """Resident bytes, and how many of them are mapped files or shared memory. macOS reports only the peak."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, 0
    _, resident, shared, *_ = read_counters("/proc/self/statm").split()
    return int(resident) * mmap.PAGESIZE, int(shared) * mmap.PAGESIZE


def free_memory() -> int:
    if sys.platform != "linux":
        return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE - resident_memory()[0]
    return _room().free()


_room = functools.cache(Room)
