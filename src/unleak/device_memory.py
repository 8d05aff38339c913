"""The account of one GPU's memory, which is kept apart from the host's.

    what the driver counts for this process
      = reserved by the frameworks' allocators
          = allocated
              = in arrays that the walk has found
              + in use, with no known holder          Portion.IN_USE
              + the allocator's rounding
          + free, between blocks that are in use      Portion.FRAGMENTS
          + free, in whole segments                   Portion.CACHE
      + outside those allocators                      Portion.OUTSIDE

One part on one device is a row. Each row is judged by itself, so none can hide another.
"""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple


class Portion(StrEnum):
    IN_USE = "in use"
    FRAGMENTS = "fragments"
    CACHE = "cache"
    OUTSIDE = "outside"
    SEGMENTS = "segments"  # only the host has these


class Measure(StrEnum):
    """What is read at the ends of steps, without a walk."""

    ALLOCATED = "allocated"
    RESERVED = "reserved"
    DRIVER = "driver"
    FRAGMENTS = "fragments"


class DeviceUse(NamedTuple):
    """One reading, in bytes. A framework fills the fields up to `fragments`, and the driver the rest."""

    allocated: int
    capacity: int = 0  # the most that the allocator may take. 0 if that is not known
    rounding: int = 0  # of `allocated`, beyond what the program asked for
    cached: int = 0  # reserved, and not allocated
    fragments: int = 0  # of `cached`
    outside: int | None = None  # None if the driver does not say
    free: int | None = None  # on the whole card
    is_whole_card: bool = False  # the driver lists no process, so `outside` may have other processes' memory too

    @property
    def reserved(self) -> int:
        return self.allocated + self.cached

    @property
    def driver(self) -> int | None:
        return None if self.outside is None else self.reserved + self.outside

    def measures(self) -> dict[Measure, int]:
        found = zip(Measure, (self.allocated, self.reserved, self.driver, self.fragments), strict=True)
        return {measure: nbytes for measure, nbytes in found if nbytes is not None}

    def parts(self, walked: int = 0) -> dict[Portion, int]:
        in_use, cache = self.allocated - self.rounding - walked, self.cached - self.fragments
        found = zip(Portion, (in_use, self.fragments, cache, self.outside, None), strict=True)
        return {part: nbytes for part, nbytes in found if nbytes is not None}


class Segment(NamedTuple):
    """One piece of memory that an allocator has taken from the driver, and cuts into blocks."""

    free: int
    blocks: dict[int, int]  # the sizes of those in use, by address
    stream: int
    is_private: bool  # to a captured graph or a memory pool, so the allocator cannot give it back


def row(device: str, part: Portion | Measure) -> str:
    return f"{device} {part}"


def split_row(name: str) -> tuple[str, str]:
    """The device, and the part or measure."""
    device, _, part = name.partition(" ")
    return device, part


def rows(uses: Mapping[str, DeviceUse], walked: Mapping[str, int]) -> dict[str, int]:
    """The size of every row. `walked` has the bytes of the arrays that were found on each device."""
    parts = {device: use.parts(walked.get(device, 0)) for device, use in uses.items()}
    return {row(device, part): nbytes for device in parts for part, nbytes in parts[device].items()}


def rooms(uses: Mapping[str, DeviceUse]) -> dict[str, int]:
    """How much more each device's allocators can hand out, and under its OUTSIDE row how much the card has left."""
    found = {}
    for device, use in uses.items():
        limits = [use.capacity - use.allocated] if use.capacity else []
        if use.free is not None:
            limits.append(use.free + use.cached)
            found[row(device, Portion.OUTSIDE)] = use.free + use.cached
        if limits:
            found[device] = max(min(limits), 0)
    return found
