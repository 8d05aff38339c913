"""Measures how long the blocks of a suspected leak live, from heaptrack's raw events."""

import statistics
from collections.abc import Container, Iterable

from unleak.native.events import BlockAges

_ALLOCATE, _FREE, _CLOCK = b"+-c"


def block_ages(lines: Iterable[bytes], stacks: Container[int], start: int, end: int) -> BlockAges:
    """Follow the blocks that `stacks` allocated early in the period from millisecond `start` to `end`."""
    births: dict[bytes, int] = {}
    freed: list[int] = []  # the births of the old blocks that were freed
    now, third = 0, (end - start) / 3
    for line in lines:
        if (letter := line[0]) == _FREE:
            birth = births.pop(line[2:], None)
            if birth is not None and now >= end - third:
                freed.append(birth)
        elif letter == _ALLOCATE and start <= now < start + third:
            _, _, stack, address = line.split()
            if int(stack, 16) in stacks:
                births[address] = now
        elif letter == _CLOCK and (now := int(line[2:], 16)) >= end:
            break
    is_in_order = not freed or statistics.median(freed) <= min(births.values(), default=end)
    return BlockAges(len(births) + len(freed), len(freed), is_in_order)
