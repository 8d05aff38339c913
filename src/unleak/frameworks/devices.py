"""The memory on each accelerator, by the frameworks' own counters and by the driver's."""

import operator
from collections.abc import Callable

from unleak.device_memory import DeviceUse
from unleak.frameworks import cuda_driver
from unleak.frameworks.reader import Reader
from unleak.heap.authors import Authors

_UNLISTED = (
    "Several processes use {}, and its driver does not say which is this one, as in many containers. "
    "So unleak cannot see a leak there outside the framework's allocator."
)


class Counters:
    """Adds up the frameworks' counters. A framework whose counter fails is left out from then on."""

    def __init__(self, readers: Callable[[], list[Reader]], authors: Authors) -> None:
        self.limits: dict[str, str] = {}  # by framework, or by device
        self._readers = readers
        self._authors = authors
        self._latest: dict[str, DeviceUse] = {}  # with the driver's figures

    def read(self, with_shares: bool = False) -> dict[str, DeviceUse]:
        """The frameworks' figures alone, which are quick to read. See `Reader.device_use` for `with_shares`."""
        found: dict[str, DeviceUse] = {}
        for reader in self._readers():
            for device, use in self._read(reader, with_shares).items():
                found[device] = _together(found[device], use) if device in found else use
        return found

    def read_with_driver(self, with_shares: bool = False) -> dict[str, DeviceUse]:
        return {device: self._with_driver(device, use) for device, use in self.read(with_shares).items()}

    def cached_pinned_bytes(self) -> int:
        with self._authors.suppress(Exception):  # those bytes then count as in use
            return sum(reader.cached_pinned_bytes() for reader in self._readers())
        return 0

    def _with_driver(self, device: str, use: DeviceUse) -> DeviceUse:
        if (card := cuda_driver.card_use(device)) is None:  # only some threads can ask, so the last answer stands
            last = self._latest.get(device, use)
            return use._replace(outside=last.outside, free=last.free, is_whole_card=last.is_whole_card)
        if card.own is None:
            self.limits[device] = _UNLISTED.format(device)
        outside = None if card.own is None else card.own - use.reserved
        self._latest[device] = use._replace(outside=outside, free=card.free, is_whole_card=card.is_whole_card)
        return self._latest[device]

    def _read(self, reader: Reader, with_shares: bool) -> dict[str, DeviceUse]:
        try:
            return {} if reader.module in self.limits else reader.device_use(with_shares)
        except Exception as error:
            if self._authors.program_frames(error) or type(error) is RecursionError:
                raise
            reason = str(error).partition("\n")[0].rstrip(".")
            self.limits[reader.module] = (
                f"{reader.title}'s counters of GPU memory could not be read ({reason}). "
                "unleak sees its GPU memory only in arrays that Python objects refer to."
            )
            return {}


def _together(one: DeviceUse, other: DeviceUse) -> DeviceUse:
    sums = map(operator.add, one[2:5], other[2:5])
    return DeviceUse(one.allocated + other.allocated, max(one.capacity, other.capacity), *sums)
