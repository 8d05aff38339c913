"""How much memory the process uses, and how much more it could have."""

import functools
import mmap
import os
import sys

from unleak import frameworks
from unleak.device_memory import row
from unleak.heap.shape import HOST
from unleak.host_memory import CHARGED, HostUse, PageCounts
from unleak.process import allocators, pages
from unleak.process.pages import resident_memory
from unleak.process.room import Room
from unleak.process.segments import Segments

NO_EXACT_METER = "this allocator does not report how much memory is in use"
_BLOCK_BYTES = 48  # roughly the mean size of Python's small objects


class Meters:
    """Readings of the process's memory.

    Reading the free memory catches errors, which could swallow an exception from one of the program's signal handlers.
    So the program's threads use the value that `refresh` last read.
    """

    def __init__(self) -> None:
        self.devices = frameworks.device_counters()
        self.segments = Segments()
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

    def drifting(self) -> int:
        """Memory that also moves without any allocation: resident pages, segments, and the rest of the GPUs'."""
        on_devices = sum(use.cached + (use.outside or 0) for use in self.devices.read_with_driver().values())
        return self.host().charged + on_devices

    def host(self) -> PageCounts:
        """With the segments as they were last counted, since counting them lets the program's threads run."""
        return pages.counted()._replace(segments=self.segments.latest)

    def outside(self) -> int:
        """Private memory that is not malloc's, give or take a constant."""
        resident, mapped = resident_memory()
        return resident - mapped - allocators.reserved()

    def step_level(self) -> tuple[int, dict[str, int]]:
        """All memory in use, and apart from it what the system charges. With GPUs, also each one's and the host's use.

        Unlike `in_use` it has Python's small objects and what only the driver counts, so it takes longer.
        """
        host, uses = self.allocated() + _BLOCK_BYTES * sys.getallocatedblocks(), self.devices.read_with_driver()
        apart = {row(device, name): n for device, use in uses.items() for name, n in use.measures().items()}
        total = host + sum(use.allocated + (use.outside or 0) for use in uses.values())
        self.segments.count()
        return total, {CHARGED: self.host().charged, **(apart and {HOST: host, **apart})}


def host_use(counted: PageCounts) -> HostUse:
    """For a snapshot. `counted` is from the program, since a copy has not touched its files or its shared memory."""
    maps = pages.read_maps()
    private = pages.private_mappings(maps)
    return HostUse(
        counted,
        allocated() if allocators.meter() else None,
        sum(map(len, pages.shared_mappings(maps))),
        private,
        sum(len(span) - pages.absent(span) for span in private) if private else counted.private,
        allocators.heaps(maps),
        allocators.small_objects(),
    )


def allocated() -> int:
    if (read := allocators.meter()) is None:
        raise OSError(NO_EXACT_METER)
    return read()


def free_memory() -> int:
    if sys.platform != "linux":
        return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE - resident_memory()[0]
    return _room().free()


_room = functools.cache(Room)
