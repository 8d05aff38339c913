"""Which files in /dev/shm are this process's. Other jobs write there too, so each file needs evidence of its writer.

Python tells which files it opens for writing. Compiled code, which saves checkpoints, does not. Its files are
looked for under the paths that the program mentions, and count as far as the process's own writes explain them.
"""

import functools
import glob
import importlib
import inspect
import itertools
import os
import re
import stat
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, TypeGuard

from unleak.frameworks import AUTHORS
from unleak.process.with_gil import read_counters
from unleak.thresholds.growth import MOST

FOLDER = "/dev/shm/"
_MOST_FILES = 20_000  # under one prefix, which may be that of a whole data set
_WRITTEN = re.compile(rb"wchar: (\d+)")


def is_in_folder(text: object) -> TypeGuard[str]:
    return type(text) is str and f"{text}/".startswith(FOLDER)


def follow_shm_open(on_created: Callable[[str], None]) -> None:
    """Wrap the function by which `multiprocessing.shared_memory` makes its segments."""
    module: Any = importlib.import_module("_posixshmem")
    shm_open = inspect.unwrap(module.shm_open)  # a forked worker has its parent's wrapper

    @functools.wraps(shm_open)
    def noting(path: str, flags: int, *arguments: Any, **options: Any) -> Any:
        descriptor = shm_open(path, flags, *arguments, **options)
        if flags & os.O_CREAT:
            with AUTHORS.suppress(Exception):
                on_created(FOLDER + path.lstrip("/"))
        return descriptor

    module.shm_open = noting


def follow_open(on_created: Callable[[str], None]) -> None:
    """`on_created` is called just before the file exists. An audit hook slows `id()` and can never be removed."""
    process, is_finalizing = os.getpid(), sys.is_finalizing  # at exit, this module's globals may be gone

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        # A forked worker adds a hook of its own.
        if event in ("open", "os.rename") and not is_finalizing() and os.getpid() == process:
            with AUTHORS.suppress(Exception):
                path = arguments[0 if event == "open" else 1]
                if is_in_folder(path) and (event != "open" or arguments[2] & os.O_CREAT):
                    on_created(path)

    sys.addaudithook(audit)


class Prefixes:
    """The texts in the program that start a path in /dev/shm, and the files that compiled code has written there."""

    def __init__(self) -> None:
        self._prefixes: set[str] = set()
        self._dropped: set[str] = set()
        self._started = time.time()
        self._sizes: dict[int, int] = {}  # by inode, at the latest look
        self._written = 0  # bytes, by then
        self._own: set[int] = set()
        self._has_other_writer = False

    def add(self, prefixes: Iterable[str]) -> None:
        self._prefixes.update(set(prefixes) - self._dropped)

    def drop_above(self, path: str) -> None:
        """Python has written this file, so it names the process's files here, and any other is another's."""
        self._dropped.update(filter(path.startswith, list(self._prefixes)))
        self._prefixes -= self._dropped

    def files(self, known: Collection[int]) -> list[os.stat_result]:
        """`known` has the inodes that are the process's on better evidence."""
        if not self._prefixes:
            return []
        before = _bytes_written()
        found = {file.st_ino: file for prefix in list(self._prefixes) for file in self._files_under(prefix)}
        # A write that ends during a look may come too late for it, so it counts for the next look too.
        written, self._written = _bytes_written() - self._written, before
        gains = {inode: file.st_size - self._sizes.get(inode, 0) for inode, file in found.items()}
        self._sizes = {inode: file.st_size for inode, file in found.items()}
        self._own.update(
            self._explained({i: gain for i, gain in gains.items() if gain > 0 and i not in known}, written)
        )
        self._own.intersection_update(found)
        return [file for inode, file in found.items() if inode in self._own]

    def _explained(self, gains: dict[int, int], written: int) -> list[int]:
        """The files that `written` bytes are enough for. Beside another writer, most of those must have gone there."""
        totals = dict(zip(gains, itertools.accumulate(gains.values()), strict=True))
        fitting = [inode for inode, total in totals.items() if total <= written]
        self._has_other_writer |= len(fitting) < len(gains)
        is_chance = self._has_other_writer and sum(map(gains.__getitem__, fitting)) < MOST * written
        return [] if is_chance else fitting

    def _files_under(self, prefix: str) -> Iterator[os.stat_result]:
        tops = glob.iglob(f"{glob.escape(prefix)}*")
        found = itertools.chain.from_iterable(map(_paths_in, tops))
        for path in itertools.islice(found, _MOST_FILES):
            with AUTHORS.suppress(OSError):
                file = os.lstat(path)
                if stat.S_ISREG(file.st_mode) and file.st_uid == os.geteuid() and file.st_mtime >= self._started:
                    yield file


def _paths_in(top: str) -> Iterator[str]:
    yield top
    yield from (os.path.join(folder, name) for folder, _, names in os.walk(top) for name in names)


def _bytes_written() -> int:
    """By all of the process's threads and by the children that it has waited for, to any file."""
    with AUTHORS.suppress(OSError):
        return sum(map(int, _WRITTEN.findall(read_counters("/proc/self/io"))))
    return 0
