"""How much memory the process uses, and how much more it could have."""

import contextlib
import ctypes
from pathlib import Path

import psutil

from unleak import frameworks
from unleak.diagnosis.growth import ALLOCATED, RESIDENT


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            "arena",
            "ordblks",
            "smblks",
            "hblks",
            "hblkhd",
            "usmblks",
            "fsmblks",
            "uordblks",
            "fordblks",
            "keepcost",
        )
    )


_mallinfo = getattr(ctypes.PyDLL(None), "mallinfo2", None)  # glibc 2.33 and later
if _mallinfo:
    _mallinfo.restype = _MallocInfo


class Meters:
    """psutil catches errors, and so could swallow one from a signal handler. The program's threads therefore
    use the values that `refresh` last read."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self.refresh(with_free=True)

    def refresh(self, with_free: bool) -> None:
        self.resident = int(self._process.memory_info().rss)
        if with_free:
            self.free = free_memory()

    def allocated(self) -> int:
        """Bytes that malloc has handed out. It is exact where resident memory drifts, but only glibc tells."""
        return allocated() if _mallinfo else self.resident

    def in_use(self) -> int:
        """Allocated bytes on the host and on every device."""
        return self.allocated() + sum(frameworks.device_bytes().values())


def readings(in_copy: bool) -> dict[str, int]:
    """The meters for a snapshot. A copy has not touched the program's files, so only its own pages compare."""
    found = {ALLOCATED: allocated()} if _mallinfo else {}
    if in_copy:
        memory = psutil.Process().memory_info()
        spare = _mallinfo().fordblks if _mallinfo else 0  # malloc's holes, which come and go and have no holder
        found[RESIDENT] = memory.rss - memory.shared - spare
    return found


def allocated() -> int:
    if not _mallinfo:
        raise OSError("this C library does not tell how much memory is allocated")
    info = _mallinfo()
    return int(info.uordblks + info.hblkhd)


def free_memory() -> int:
    """What the machine has left, or the control group if that is less."""
    free = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):
        root = Path("/sys/fs/cgroup")
        group = root / Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
        for folder in (group, *group.parents):
            if folder.is_relative_to(root) and (limit := folder / "memory.max").exists():
                with contextlib.suppress(ValueError):  # "max"
                    used = int((folder / "memory.stat").read_text().split()[1])  # anonymous memory comes first
                    free = min(free, int(limit.read_text()) - used)
    return max(free, 0)
