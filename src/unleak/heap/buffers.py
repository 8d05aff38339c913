"""Counts each buffer once, even if several arrays or frameworks share it."""

import bisect
from collections import defaultdict
from collections.abc import Iterator

from unleak.heap.shape import Buffer, Shape


class Buffers:
    def __init__(self) -> None:
        self._sizes: dict[tuple[str, int], int] = {}
        self._starts: list[tuple[str, int]] = []
        self._lenders: dict[tuple[str, int], list[tuple[Shape, object]]] = defaultdict(list)

    def claim(self, buffer: Buffer) -> bool:
        """Whether the buffer is yet to be counted. Call `seal` before borrowed ones, which may lie inside another."""
        start = buffer.device, buffer.address
        if start in self._sizes:
            return False
        if buffer.borrowed and (index := bisect.bisect_right(self._starts, start)):
            device, address = before = self._starts[index - 1]
            if device == buffer.device and buffer.address < address + self._sizes[before]:
                return False
        self._sizes[start] = buffer.nbytes
        return True

    def on(self, device: str) -> Iterator[range]:
        """The addresses of the buffers that have been counted there."""
        return (range(at, at + nbytes) for (place, at), nbytes in self._sizes.items() if place == device and at > 0)

    def seal(self) -> None:
        self._starts = sorted(start for start in self._sizes if start[1] > 0)

    def offer(self, shape: Shape, obj: object) -> None:
        """Notes an array that may have been exported. DLPack leaves no reference to it, only the same address."""
        if start := shape.lent_at(obj):
            self._lenders[start].append((shape, obj))

    def lenders(self, borrower: Shape, buffer: Buffer | None) -> list[object]:
        """The objects of other frameworks that `buffer` may be keeping alive."""
        offers = self._lenders.get(buffer[:2], ()) if buffer and buffer.borrowed else ()
        return [obj for shape, obj in offers if type(shape).__module__ != type(borrower).__module__]
