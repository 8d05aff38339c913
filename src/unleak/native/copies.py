"""A copy of a stopped program's memory, in a file."""

import bisect
import contextlib
import functools
import mmap
import os
import re
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from unleak.native.heaptrack import Recorder
from unleak.session.tracing import WORD, RegisterIndex, StoppedThread
from unleak.thresholds import native as thresholds

_PRIVATE_MAPPING = re.compile(rb"^(\w+)-(\w+) r(.)(.)p \w+ \S+ \d+ *(.*)$", re.MULTILINE)
_CHUNK = 1 << 18
_ZEROS = bytes(_CHUNK)


class CopiedRange(NamedTuple):
    start: int
    end: int
    path: str  # as in /proc/PID/maps
    offset: int = 0  # in the copy's file


class MemoryCopy:
    """Of a process whose threads are stopped. The file's first page is left free, for a core file's header."""

    def __init__(self, recorder: Recorder, threads: list[StoppedThread], most_bytes: int) -> None:
        self.time = time.monotonic()
        deadline, folder = self.time + thresholds.COPY_SECONDS, Path(f"/proc/{threads[0].id}")
        self.threads = threads
        self.mark = recorder.mark()
        self.executable = os.readlink(folder / "exe")
        self.auxiliary_vector = (folder / "auxv").read_bytes()
        self.is_whole = True
        self.ranges: list[CopiedRange] = []
        with contextlib.ExitStack() as on_failure, open(folder / "mem", "rb", buffering=0) as memory:
            self.file = on_failure.enter_context(tempfile.TemporaryFile(buffering=0))
            offset = mmap.PAGESIZE
            for wanted in self._wanted((folder / "maps").read_bytes()):
                address = wanted.start
                while address < wanted.end and most_bytes > 0 and time.monotonic() < deadline:
                    chunk = _read(memory.fileno(), address, min(_CHUNK, wanted.end - address))
                    if not _ZEROS.startswith(chunk):
                        most_bytes -= os.pwrite(self.file.fileno(), chunk, offset + address - wanted.start)
                    address = min(address + _CHUNK, wanted.end)
                self.is_whole &= address == wanted.end
                self.ranges.append(wanted._replace(end=address, offset=offset))
                offset += address - wanted.start
            self.file.truncate(offset)
            on_failure.pop_all()
        self.ranges.sort()
        self._starts = [copied.start for copied in self.ranges]

    def _wanted(self, maps: bytes) -> list[CopiedRange]:
        """What the program can write to, and what a debugger needs. Large buffers are mostly numbers, and come last."""
        wanted = []
        for first, last, writes, runs, name in _PRIVATE_MAPPING.findall(maps):
            start, end, path = int(first, 16), int(last, 16), os.fsdecode(name)
            is_for_debugger = path == "[vdso]" or (path == self.executable and runs == b"-")
            if path.startswith("/dev/") or not (writes == b"w" or is_for_debugger):
                continue
            for thread in self.threads:
                top, own = thread.registers[RegisterIndex.STACK], thread.registers[RegisterIndex.THREAD]
                if start <= top < end and (path == "[stack]" or top < own < end):
                    start = top & -mmap.PAGESIZE
            wanted.append(CopiedRange(start, end, path))
        return sorted(
            wanted, key=lambda r: (not r.path and r.end - r.start > thresholds.LARGE_MAPPING, r.end - r.start)
        )

    @functools.cached_property
    def contents(self) -> mmap.mmap:
        return mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ)

    @functools.cached_property
    def _words(self) -> memoryview:
        return memoryview(self.contents).cast("Q")

    def range_at(self, address: int) -> CopiedRange | None:
        copied = self.ranges[bisect.bisect(self._starts, address) - 1]
        return copied if copied.start <= address < copied.end else None

    def words(self, start: int, end: int) -> memoryview:
        """From an aligned address, as far as they were copied."""
        first, last, _, offset = self.ranges[bisect.bisect(self._starts, start) - 1]
        if not first <= start < last:
            return self._words[:0]
        return self._words[(offset + start - first) // WORD : (offset + min(end, last) - first) // WORD]

    def word(self, address: int) -> int:
        return next(iter(self.words(address, address + WORD)), 0)


def _read(memory: int, address: int, size: int) -> bytes:
    try:
        return os.pread(memory, size, address)
    except OSError:  # a driver's pages, or those of a file that was cut short
        return b""
