"""Shared memory that this process has made and no longer maps. The kernel charges it to the job, but to no process."""

import os
import re
import stat
import sys
import time
from collections.abc import Iterable, Iterator

from unleak.frameworks import AUTHORS
from unleak.process import pages, segment_paths
from unleak.process.segment_paths import FOLDER
from unleak.thresholds import pacing

_DESCRIPTORS = "/proc/self/fd"
_PRETEND_GPU = "/memfd:cuda-stand-in"  # it has the device's bytes, which are in the device's account
_BLOCK_BYTES = 512
_CREDIT = 0.25  # seconds
_FEW_PATHS = 16
_MAPPED = re.compile(rb" (\d+) +(?:/dev/shm/|/memfd:)")


class Segments:
    def __init__(self) -> None:
        self.latest = 0  # bytes, at the latest count
        self._paths: set[str] = set()
        self._prefixes = segment_paths.Prefixes()
        self._may_follow_open = False
        self._started, self._spent = time.time(), 0.0
        self._recount_at = 0  # paths
        self._in_the_system: int | None = None

    def follow_from_start(self) -> None:
        """Not for a process that unleak attaches to, which must be left as it was."""
        segment_paths.follow_shm_open(self._note_created)
        self._may_follow_open = True
        self.note_constants(argument.rpartition("=")[2] for argument in sys.orig_argv)

    def note_constants(self, constants: Iterable[object]) -> None:
        """Of one of the program's functions. Only a program that mentions /dev/shm pays for following its files."""
        if prefixes := [text for text in constants if segment_paths.is_in_folder(text)]:
            self._prefixes.add(prefixes)
            if self._may_follow_open:
                self._may_follow_open = False
                segment_paths.follow_open(self._note_opened)

    def count(self, for_snapshot: bool = False) -> int:
        """Nothing is counted while the system's own total stays the same, or while counting has cost too much.

        A snapshot gets a count at any cost, since an old one would look as if the growth had stopped.
        """
        is_affordable = self._spent < _CREDIT + pacing.ALLOWANCE * (time.time() - self._started)
        if sys.platform == "linux" and (is_affordable or for_snapshot):
            before, self._in_the_system = self._in_the_system, pages.shared_in_the_system()
            if before != self._in_the_system:
                started = time.thread_time()
                self.recount()
                self._spent += time.thread_time() - started
        return self.latest

    def _note_opened(self, path: str) -> None:
        self._prefixes.drop_above(path)
        self._note_created(path)

    def _note_created(self, path: str) -> None:
        """Counting whenever the paths have doubled forgets those that are gone, and shows growth that no step sees."""
        if len(self._paths) >= self._recount_at:
            self.recount()
        self._paths.add(path)

    def recount(self) -> int:
        files = [*self._open_files(), *self._named_files()]
        files += self._prefixes.files({file.st_ino for file in files})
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
                    is_segment = path.startswith((FOLDER, "/memfd:")) and not path.startswith(_PRETEND_GPU)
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


def _detached_bytes() -> int:
    """In the System V segments that this process has created, and that no process has attached."""
    with AUTHORS.suppress(OSError, KeyError), open("/proc/sysvipc/shm") as table:
        names, *lines = map(str.split, table)
        segments = (dict(zip(names, line, strict=False)) for line in lines)
        return sum(int(each["rss"]) for each in segments if (each["cpid"], each["nattch"]) == (str(os.getpid()), "0"))
    return 0
