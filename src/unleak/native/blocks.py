"""Replays heaptrack's raw events up to the moment of a copy, which gives every block that was live in it.

These are the lines that matter. Numbers are hexadecimal, and stacks are numbered as in the recording:

    + SIZE STACK ADDRESS      - ADDRESS      c MILLISECONDS      m LENGTH PATH BASE [START SIZE]...
"""

import bisect
import itertools
import os
from array import array
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from unleak.native import recording
from unleak.native.copies import MemoryCopy
from unleak.native.heaptrack import last_clock

_ALLOCATE, _FREE, _CLOCK, _MODULE = b"+-cm"
_MOST_MATCHES = 1000


class LoadedModule(NamedTuple):
    path: str
    base: int  # what is added to the addresses in its file
    segments: tuple[range, ...]


class StreamPlace(NamedTuple):
    """Where a copy was made in the raw events."""

    position: int
    millisecond: int


@dataclass(frozen=True)
class LiveBlocks:
    """A block is an index into the first three, which are in the order of addresses."""

    starts: list[int]
    sizes: "array[int]"
    stacks: "array[int]"
    growing: list[int]  # those of the stacks that were asked for, oldest first
    lasting: set[int]  # of the growing ones, those that were not freed while the program worked
    modules: list[LoadedModule]  # in the order of loading

    def at(self, address: int) -> int | None:
        block = bisect.bisect(self.starts, address) - 1
        return block if block >= 0 and address < self.starts[block] + max(1, self.sizes[block]) else None

    def extent(self, block: int) -> tuple[int, int]:
        return self.starts[block], self.starts[block] + self.sizes[block]


def place_of(copy: MemoryCopy) -> StreamPlace:
    """The latest events were still in heaptrack's buffer. They are what the next ones and the copy have in common."""
    following, waiting, place = bytes(copy.mark.following), b"", -1
    first_line = following[: following.find(b"\n") + 1]
    for _ in range(_MOST_MATCHES if first_line else 0):
        if (place := copy.contents.find(first_line, place + 1)) < 0:
            break
        pairs = zip(following, copy.contents[place : place + len(following)], strict=False)
        waiting = max(waiting, bytes(ours for ours, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    waiting = waiting[: waiting.rfind(b"\n") + 1]
    return StreamPlace(copy.mark.position + len(waiting), last_clock(waiting, copy.mark.millisecond))


def replay(batches: Iterator[bytes], copy: MemoryCopy, stacks: Container[int], last_millisecond: int) -> LiveBlocks:
    before, after = _split(batches, place_of(copy).position)
    live: dict[bytes, bytes] = {}
    modules: list[LoadedModule] = []
    for line in before:
        if (letter := line[0]) == _ALLOCATE:
            live[line[line.rfind(b" ") + 1 :]] = line
        elif letter == _FREE:
            live.pop(line[2:], None)
        elif letter == _MODULE:
            modules = [] if line == b"m 1 -" else [*modules, _module(line, copy.executable)]
    numbers = array("Q", (int(word, 16) for line in live.values() for word in line.split()[1:]))
    live.clear()
    sizes, owners, addresses = numbers[::3], numbers[1::3], numbers[2::3]
    growing = [address for address, stack in zip(addresses, owners, strict=True) if stack in stacks]
    lasting = {b"%x" % address for address in growing}
    for line in after:
        if line[0] == _FREE:
            lasting.discard(line[2:])
        elif line[0] == _CLOCK and int(line[2:], 16) >= last_millisecond:
            break
    order = sorted(range(len(addresses)), key=addresses.__getitem__)
    starts = [addresses[index] for index in order]
    return LiveBlocks(
        starts,
        array("Q", map(sizes.__getitem__, order)),
        array("I", map(owners.__getitem__, order)),
        [bisect.bisect_left(starts, address) for address in growing],
        {bisect.bisect_left(starts, int(address, 16)) for address in lasting},
        modules,
    )


def _split(batches: Iterator[bytes], position: int) -> tuple[Iterator[bytes], Iterator[bytes]]:
    """The lines before that position and those after it. They are to be read in this order."""
    rest: list[bytes] = []

    def until_position(left: int) -> Iterator[bytes]:
        for batch in batches:
            if len(batch) > left:
                cut = batch.rfind(b"\n", 0, left) + 1
                rest.append(batch[cut:])
                yield batch[:cut]
                return
            left -= len(batch)
            yield batch

    halves = until_position(position), itertools.chain(rest, batches)
    before, after = (itertools.chain.from_iterable(map(recording.lines, half)) for half in halves)
    return before, after


def _module(line: bytes, executable: str) -> LoadedModule:
    _, digits, rest = line.split(b" ", 2)
    length = int(digits, 16)
    base, *numbers = (int(word, 16) for word in rest[length:].split())
    segments = (
        range(base + start, base + start + size) for start, size in zip(numbers[::2], numbers[1::2], strict=True)
    )
    return LoadedModule(executable if rest[:length] == b"x" else os.fsdecode(rest[:length]), base, tuple(segments))
