"""How much more memory the job could have, under the tightest of its limits."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from unleak.frameworks import AUTHORS
from unleak.process.with_gil import read_counters

_ROOT_VARIABLE = "UNLEAK_SYSTEM_ROOT"  # a folder with a `proc` and a `sys` of its own, by which tests set limits
_AVAILABLE = re.compile(rb"MemAvailable:\s*(\d+) kB")


class _Version(NamedTuple):
    limit: str
    usage: str
    # The cache of files. Shared memory and tmpfs are not in it, and cannot be dropped.
    reclaimable: tuple[str, ...]


_V1 = _Version("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
_V2 = _Version("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable"))


class Room:
    def __init__(self) -> None:
        self._root = Path(os.environ.get(_ROOT_VARIABLE, "/"))
        self._groups: list[tuple[Path, _Version]] = []
        with AUTHORS.suppress(OSError):
            self._groups += self._find_groups()

    def free(self) -> int:
        free = 1024 * int(_AVAILABLE.findall(read_counters(self._root / "proc/meminfo"))[0])
        for folder, version in self._groups:
            with AUTHORS.suppress(OSError, ValueError):  # the limit is "max", or the group has no controller
                free = min(free, _free_in(folder, version))
        return max(free, 0)

    def _find_groups(self) -> Iterator[tuple[Path, _Version]]:
        """The process's control groups with their ancestors, as far as they are mounted."""
        memberships = [line.split(":", 2) for line in _lines(self._root / "proc/self/cgroup")]
        for line in _lines(self._root / "proc/self/mountinfo"):
            place, _, system = line.partition(" - ")
            (top, mount_point), (kind, *_, options) = map(_unescaped, place.split()[3:5]), system.split()
            if kind != "cgroup2" and not (kind == "cgroup" and "memory" in options.split(",")):
                continue
            controller, version = ("", _V2) if kind == "cgroup2" else ("memory", _V1)
            for group in (Path(path) for _, controllers, path in memberships if controller in controllers.split(",")):
                inner = group.relative_to(top) if group.is_relative_to(top) else Path()
                yield from ((self._root / mount_point[1:] / part, version) for part in (inner, *inner.parents))


def _free_in(folder: Path, version: _Version) -> int:
    limit = int(read_counters(folder / version.limit))
    stat = read_counters(folder / "memory.stat", may_be_slow=True)  # the kernel first sums up every group below
    counters = {name: int(count) for name, count in map(str.split, stat.decode().splitlines())}
    limit = min(limit, counters.get("hierarchical_memory_limit", limit))  # of ancestors that a container cannot see
    return limit - int(read_counters(folder / version.usage)) + sum(counters.get(n, 0) for n in version.reclaimable)


def _lines(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).splitlines()


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
