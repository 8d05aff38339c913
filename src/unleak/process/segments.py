"""Shared memory that this process has made and no longer maps. The kernel charges it to the job, but to no process.

Other programs use /dev/shm too, so a file there counts only on evidence that it is this one's: Python created it with
`shm_open`, the process has it open for writing, or its path starts with a text in the program's code.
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
from collections.abc import Iterable, Iterator
from typing import Any

from unleak.frameworks import AUTHORS
from unleak.process import pages
from unleak.thresholds import pacing

_FOLDER = "/dev/shm/"
_DESCRIPTORS = "/proc/self/fd"
_PRETEND_GPU = "/memfd:cuda-stand-in"  # it has the device's bytes, which are in the device's account
_BLOCK_BYTES = 512
_CREDIT = 0.25  # seconds
_FEW_PATHS = 16
_MOST_FILES = 20_000  # under one prefix, which may be that of a whole data set
_MAPPED = re.compile(rb" (\d+) +(?:/dev/shm/|/memfd:)")


class Segments:
    def __init__(self) -> None:
        self.latest = 0  # bytes, at the latest count
        self._paths: set[str] = set()
        self._prefixes: set[str] = set()
        self._started, self._spent = time.time(), 0.0
        self._recount_at = 0  # paths
        self._in_the_system: int | None = None

    def note_constants(self, constants: Iterable[object]) -> None:
        """Of one of the program's functions."""
        self._prefixes.update(text for text in constants if type(text) is str and f"{text}/".startswith(_FOLDER))

    def follow_shm_open(self) -> None:
        """Wrap the function by which `multiprocessing.shared_memory` makes its segments."""
        module: Any = importlib.import_module("_posixshmem")
        shm_open = inspect.unwrap(module.shm_open)  # a forked worker has its parent's wrapper

        @functools.wraps(shm_open)
        def noting(path: str, flags: int, *arguments: Any, **options: Any) -> Any:
            descriptor = shm_open(path, flags, *arguments, **options)
            if flags & os.O_CREAT:
                with AUTHORS.suppress(Exception):
                    self._note_created(path)
            return descriptor

        module.shm_open = noting

    def count(self) -> int:
        """Nothing is counted while the system's own total stays the same, or while counting has cost too much."""
        is_affordable = self._spent < _CREDIT + pacing.ALLOWANCE * (time.time() - self._started)
        if sys.platform == "linux" and is_affordable:
            before, self._in_the_system = self._in_the_system, pages.shared_in_the_system()
            if before != self._in_the_system:
                started = time.thread_time()
                self.recount()
                self._spent += time.thread_time() - started
        return self.latest

    def _note_created(self, name: str) -> None:
        """Counting whenever the paths have doubled forgets those that are gone, and shows growth that no step sees."""
        self._paths.add(_FOLDER + name.lstrip("/"))
        if len(self._paths) >= self._recount_at:
            self.recount()

    def recount(self) -> int:
        files = [*self._open_files(), *self._named_files()]
        mapped = set(map(int, _MAPPED.findall(pages.read_maps()))) if files else ()
        sizes = {(file.st_dev, file.st_ino): file.st_blocks for file in files if file.st_ino not in mapped}
        self.latest = _BLOCK_BYTES * sum(sizes.values()) + _detached_bytes()
        self._recount_at = 2 * len(self._paths) + _FEW_PATHS
        return self.latest

    def _open_files(self) -> Iterator[os.stat_result]:
        with AUTHORS.suppress(OSError):
            for link in (f"{_DESCRIPTORS}/{number}" for number in os.listdir(_DESCRIPTORS)):
                with AUTHORS.suppress(OSError):
                    path = os.readlink(link)
                    is_segment = path.startswith((_FOLDER, "/memfd:")) and not path.startswith(_PRETEND_GPU)
                    if is_segment and os.lstat(link).st_mode & stat.S_IWUSR:
                        self._paths.update([path] if os.path.isfile(path) else ())
                        yield os.stat(link)

    def _named_files(self) -> Iterator[os.stat_result]:
        for path in list(self._paths):
            try:
                yield os.lstat(path)
            except OSError as error:
                if AUTHORS.program_frames(error):
                    raise
                self._paths.discard(path)
        for prefix in map(glob.escape, list(self._prefixes)):
            found = itertools.chain(glob.iglob(f"{prefix}*"), glob.iglob(f"{prefix}*/**", recursive=True))
            for path in itertools.islice(found, _MOST_FILES):
                with AUTHORS.suppress(OSError):
                    if (file := os.lstat(path)).st_uid == os.geteuid() and file.st_mtime >= self._started:
                        yield file


def _detached_bytes() -> int:
    """In the System V segments that this process has created, and that no process has attached."""
    with AUTHORS.suppress(OSError, KeyError), open("/proc/sysvipc/shm") as table:
        names, *lines = map(str.split, table)
        segments = (dict(zip(names, line, strict=False)) for line in lines)
        return sum(int(each["rss"]) for each in segments if (each["cpid"], each["nattch"]) == (str(os.getpid()), "0"))
    return 0
