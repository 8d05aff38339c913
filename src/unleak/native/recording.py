"""Reads heaptrack's recording as a stream, and keeps what each call stack gained in each interval of time.

A recording is lines of text. The first letter gives the type, and numbers are hexadecimal:

    v VERSION FORMAT      s LENGTH TEXT      i ADDRESS MODULE [FUNCTION [FILE LINE]]...      t ADDRESS CALLER
    a SIZE STACK          + SORT             - SORT             c MILLISECONDS               R PAGES

Lines of `s`, `i` and `t` are numbered from 1. Each `a` is a sort of allocation, and they are numbered from 0.
"""

import gzip
import itertools
import math
import mmap
import os
import zlib
from array import array
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from unleak.native import CannotRecord
from unleak.thresholds import native as thresholds

FORMAT = 3
_MOST_INTERVALS = 600
_SHORTEST_INTERVAL = 20  # milliseconds: two ticks of heaptrack's clock
_BLOCK = 1 << 18
_MOST_DECODED = 100_000
_ALLOCATE, _FREE, _STACK, _SORT, _CLOCK, _RESIDENT, _ADDRESS, _TEXT, _VERSION = b"+-tacRisv"


class Change(NamedTuple):
    """What one stack did in one interval, relative to its start."""

    stack: int
    bytes: int
    allocations: int
    dip_bytes: int  # at its lowest, so never above zero
    dip_allocations: int  # at that moment


@dataclass(frozen=True)
class Interval:
    packed_changes: "array[int]"
    allocations: int
    frees: int
    resident: int
    known_addresses: int  # by its end
    known_stacks: int

    def changes(self, among: Container[int]) -> Iterator[Change]:
        rows = zip(*[iter(self.packed_changes)] * len(Change._fields), strict=True)
        return (Change(*row) for row in rows if row[0] in among)

    @property
    def stacks(self) -> Sequence[int]:
        return self.packed_changes[:: len(Change._fields)]

    @property
    def counts(self) -> Sequence[int]:
        """The allocations that each of those stacks gained."""
        return self.packed_changes[2 :: len(Change._fields)]

    @property
    def gain(self) -> int:
        return sum(self.packed_changes[1 :: len(Change._fields)])


@dataclass
class Recording:
    interval_ms: int
    intervals: list[Interval] = field(default_factory=list)
    milliseconds: int = 0
    stalled: set[int] = field(default_factory=set)  # the intervals in which even heaptrack's clock stood still
    texts: list[str] = field(default_factory=lambda: [""])
    # Each code address and its module, then function, file and line from the innermost inlined call outwards.
    addresses: list[tuple[int, ...]] = field(default_factory=lambda: [(0, 0)])
    # For each stack: its innermost address, and the stack of its caller.
    stack_addresses: "array[int]" = field(default_factory=lambda: array("I", [0]))
    stack_callers: "array[int]" = field(default_factory=lambda: array("I", [0]))

    def addresses_of(self, stack: int) -> Iterator[int]:
        """Innermost first."""
        while stack:
            yield self.stack_addresses[stack]
            stack = self.stack_callers[stack]


def check_version(line: bytes) -> None:
    words = line.split()
    if words[:1] != [b"v"] or words[2:3] != [b"%x" % FORMAT]:
        raise CannotRecord(
            f"this heaptrack's recordings start with {line[:20].decode('ascii', 'replace')!r}, and unleak reads only "
            f"format {FORMAT}. Install heaptrack 1.4, or upgrade unleak"
        )


def read(file: IO[bytes], seconds: float, keep_going: Callable[[], bool] = lambda: True) -> Recording:
    """The first `seconds` of a compressed recording, or as much as there is. `keep_going` is asked now and then."""
    limit = math.ceil(seconds * 1000)
    reader = _Reader(Recording(max(_SHORTEST_INTERVAL, math.ceil(limit / _MOST_INTERVALS))), limit)
    for batch in whole_lines(file):
        if not (reader.feed(lines(batch)) and keep_going()):
            break
    reader.close_interval()
    return reader.recording


def whole_lines(file: IO[bytes]) -> Iterator[bytes]:
    """Many at a time. A kill can cut the last one anywhere."""
    rest = b""
    with gzip.GzipFile("", "rb", fileobj=file) as stream:
        try:
            while block := stream.read1(_BLOCK):
                batch, end, rest = (rest + block).rpartition(b"\n")
                yield batch + end
        except (EOFError, zlib.error, gzip.BadGzipFile):
            return


def lines(batch: bytes) -> Iterator[bytes]:
    return filter(None, batch.split(b"\n"))


class RawEvents(NamedTuple):
    """What heaptrack wrote before names were put in. Unlike the recording, it has the address of each block."""

    file: IO[bytes]
    keep_going: Callable[[], bool] = lambda: True

    def batches(self) -> Iterator[bytes]:
        self.file.seek(0)
        return itertools.takewhile(lambda _: self.keep_going(), whole_lines(self.file))

    def lines(self) -> Iterator[bytes]:
        return itertools.chain.from_iterable(map(lines, self.batches()))


class _Reader:
    def __init__(self, recording: Recording, limit: int) -> None:
        self.recording = recording
        self._limit = limit
        self._sort_sizes = array("q")
        self._sort_stacks = array("I")
        self._changes: dict[int, list[int]] = {}  # the fields of a `Change`, for each stack in this interval
        self._decoded: dict[bytes, tuple[int, int, bool]] = {}  # a loop writes the same lines again and again
        self._frees = self._resident = 0

    def feed(self, lines: Iterable[bytes]) -> bool:
        """False at the time limit, or at a line that makes no sense. This loop is where all the time goes."""
        sizes, stacks, changes, decoded = self._sort_sizes, self._sort_stacks, self._changes, self._decoded
        add_address, add_caller = self.recording.stack_addresses.append, self.recording.stack_callers.append
        if len(decoded) > _MOST_DECODED:
            decoded.clear()
        try:
            for line in lines:
                event = decoded.get(line)
                if event is None:
                    letter = line[0]
                    if letter == _STACK:
                        _, address, caller = line.split()
                        add_address(int(address, 16))
                        add_caller(int(caller, 16))
                        continue
                    if letter == _SORT:
                        _, amount, owner = line.split()
                        sizes.append(int(amount, 16))
                        stacks.append(int(owner, 16))
                        continue
                    if letter != _ALLOCATE and letter != _FREE:
                        if self._feed_rare(letter, line):
                            continue
                        return False
                    sort = int(line[2:], 16)
                    event = decoded[line] = stacks[sort], sizes[sort], letter == _ALLOCATE
                stack, size, is_allocation = event
                change = changes.get(stack)
                if change is None:
                    change = changes[stack] = [stack, 0, 0, 0, 0]
                if is_allocation:
                    change[1] += size
                    change[2] += 1
                else:
                    self._frees += 1
                    change[1] = level = change[1] - size
                    change[2] -= 1
                    if level < change[3]:
                        change[3], change[4] = level, change[2]
        except (ValueError, IndexError, OverflowError):
            return False
        return True

    def _feed_rare(self, letter: int, line: bytes) -> bool:
        recording = self.recording
        if letter == _CLOCK:
            now = int(line[2:], 16)
            if now - recording.milliseconds >= thresholds.STALL_MILLISECONDS:
                recording.stalled.update(range(len(recording.intervals) + 1, now // recording.interval_ms))
            recording.milliseconds = min(now, self._limit)
            while len(recording.intervals) < recording.milliseconds // recording.interval_ms:
                self.close_interval()
            return now <= self._limit
        if letter == _RESIDENT:
            self._resident = int(line[2:], 16) * mmap.PAGESIZE
        elif letter == _ADDRESS:
            recording.addresses.append(tuple(int(word, 16) for word in line.split()[1:]))
        elif letter == _TEXT:
            recording.texts.append(os.fsdecode(line.split(b" ", 2)[2]))
        elif letter == _VERSION:
            check_version(line)
        return True

    def close_interval(self) -> None:
        recording = self.recording
        changes = [change for change in self._changes.values() if change[1] or change[2] or change[3]]
        allocations = self._frees + sum(change[2] for change in changes)
        packed = array("q", itertools.chain.from_iterable(changes))
        known = len(recording.addresses), len(recording.stack_addresses)
        recording.intervals.append(Interval(packed, allocations, self._frees, self._resident, *known))
        self._changes.clear()
        self._frees = 0
