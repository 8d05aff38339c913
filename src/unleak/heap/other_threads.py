"""Reads what another thread may be changing, at a moment when it is not.

A check in Python will not do, since the GIL can pass to that thread between the check and the read.
"""

import _thread
import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TypeVar

from unleak.heap import frames

T = TypeVar("T")
Place = tuple[FrameType, int]  # with the offset of the instruction that it is running

_TRIES = 3
_offset = operator.attrgetter("f_lasti")


def is_alone() -> bool:
    return len(sys._current_frames()) == 1


def read_unless(is_unsafe: Callable[[list[Place]], bool], reads: Iterator[T]) -> list[T]:
    """Nothing if the other threads' places are unsafe, or keep changing. `reads` must be lazy, and run only C."""
    if is_alone():
        return list(reads)
    for _ in range(_TRIES):
        tops = sys._current_frames()
        try:
            others = [f for thread, top in tops.items() if thread != _thread.get_ident() for f in frames.stack(top)]
            offsets = list(map(_offset, others))
            if is_unsafe(list(zip(others, offsets, strict=True))):
                break
            # One call into C sees that no thread has moved, and reads.
            now = itertools.chain(map(operator.call, [sys._current_frames]), map(_offset, others))
            is_unmoved = map(all, [map(operator.eq, [tops, *offsets], now)])
            if found := list(map(list, itertools.compress([reads], is_unmoved))):
                return found[0]
        finally:
            tops.clear()  # or this frame would hold itself
    return []
