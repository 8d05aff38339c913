"""The frameworks' own counters of the memory on each accelerator."""

from collections.abc import Callable

from unleak.frameworks.reader import DeviceUse, Reader
from unleak.heap.authors import Authors


class Counters:
    """Adds up the frameworks' counters. A framework whose counter fails is left out from then on."""

    def __init__(self, readers: Callable[[], list[Reader]], authors: Authors) -> None:
        self.limits: dict[str, str] = {}  # by framework
        self._readers = readers
        self._authors = authors

    def read(self) -> dict[str, DeviceUse]:
        found: dict[str, DeviceUse] = {}
        for reader in self._readers():
            for device, use in self._read(reader).items():
                other = found.get(device, DeviceUse(0, use.capacity))
                found[device] = DeviceUse(use.used + other.used, max(use.capacity, other.capacity))
        return found

    def _read(self, reader: Reader) -> dict[str, DeviceUse]:
        try:
            return {} if reader.module in self.limits else reader.device_use()
        except Exception as error:
            if self._authors.program_frames(error) or type(error) is RecursionError:
                raise
            reason = str(error).partition("\n")[0].rstrip(".")
            self.limits[reader.module] = (
                f"{reader.title}'s counters of GPU memory could not be read ({reason}). "
                "unleak sees its GPU memory only in arrays that Python objects refer to."
            )
            return {}
