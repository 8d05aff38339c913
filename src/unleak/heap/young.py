"""Lists the objects that were made after a given moment.

The collector keeps its objects in linked lists, roughly in order of age. A marker is one object put into those
lists at that moment. Listing every object instead would make a forked copy duplicate most of Python's heap.
"""

import ctypes
import gc
import sys
from array import array
from collections.abc import Callable

from unleak.heap import interpreter, passive, tracked
from unleak.heap.other_threads import is_alone
from unleak.heap.shape import GC_HEADER

_GENERATION_SIZE = 24  # a list head, a threshold and a count
_LARGE_IMPORT = 15  # modules
_VERY_MANY, _FEW = 60_000, 3_000  # objects
# The incremental collector of these releases shuffles all but the newest objects.
_KEEPS_ORDER = interpreter.IS_KNOWN and not (3, 14) <= sys.version_info < (3, 14, 5)


class Marker:
    __slots__ = ("_modules", "_older", "_tracked")

    def __init__(self) -> None:
        self._tracked: list[None] = []
        self._modules = len(sys.modules)
        # A collection moves to the end of its list whatever only other young objects hold.
        interpreter.retain(id(self._tracked))
        self._older = array("Q", () if _KEEPS_ORDER else map(id, tracked.lazily(None)))

    def __del__(self, release: Callable[[int], None] = interpreter.release) -> None:  # globals go first at exit
        release(id(self._tracked))

    @property
    def precedes_large_import(self) -> bool:
        """Whether many modules were imported after the marker. Each snapshot would sort their objects as orphans."""
        return len(sys.modules) > self._modules + _LARGE_IMPORT

    def younger(self, alone: bool) -> list[object]:
        """Every tracked object made since the marker, and perhaps a few older ones.

        `alone` says that no other thread can run and the collector is off, so the lists may be followed by hand.
        """
        if alone or is_alone():
            return self._younger(gc.get_objects, alone)
        return tracked.with_tuples(self._younger(tracked.all_but_tuples, alone))

    def newest(self) -> list[object] | None:
        """The newest few of the younger objects if there are very many, or else None. No other thread may run.

        Counting them reads their links, and so duplicates no page.
        """
        if not _KEEPS_ORDER:
            return None
        heads, link = _youngest_head(), id(self._tracked) - GC_HEADER
        for _ in range(_VERY_MANY):
            if heads <= (link := _next(link)) < heads + 4 * _GENERATION_SIZE:
                return None
        youngest = gc.get_objects(0)
        recent = gc.get_objects(1) + youngest
        if id(self._tracked) in map(id, recent):  # the program has turned the collector off
            return None
        found: list[object] = []
        link = heads + 2 * _GENERATION_SIZE
        while len(found) < _FEW and not heads <= (link := _previous(link)) < heads + 4 * _GENERATION_SIZE:
            found.append(passive.at(link + GC_HEADER))
        return found[::-1] + recent

    def older_generation(self) -> list[object]:
        """The objects that `newest` may have left out. Unlike `younger`, it omits those made since that call."""
        return self._follow_list()

    def collect_younger(self) -> None:
        """In a throw-away copy: a collection that takes all older objects to be alive, and so writes to none.

        The younger part of the oldest generation's list is moved to the front of the middle one's.
        """
        if not _KEEPS_ORDER:
            gc.collect()
            return
        middle = _youngest_head() + _GENERATION_SIZE
        oldest, first = middle + _GENERATION_SIZE, id(self._tracked) - GC_HEADER
        link = first
        while not middle - _GENERATION_SIZE <= link < oldest + 2 * _GENERATION_SIZE:
            link = _next(link)
        if link == oldest:
            last, follower = _previous(oldest), _next(middle)
            _join(_previous(first), oldest)
            _join(middle, first)
            _join(last, follower)
        gc.collect(1)

    def _younger(self, listing: Callable[[int | None], list[object]], alone: bool) -> list[object]:
        youngest = listing(0)  # first, or it would hold the other list, and lead to all that is in it
        if not _KEEPS_ORDER:
            has_marker = id(self._tracked) in map(id, youngest)
            return self._after_marker(youngest) if has_marker else self._by_id(listing(None), youngest)
        recent = listing(1) + youngest
        if id(self._tracked) in map(id, recent):
            return self._after_marker(recent)
        return recent + (self._follow_list() if alone else self._after_marker(listing(2)))

    def _after_marker(self, objects: list[object]) -> list[object]:
        return objects[next((index for index, obj in enumerate(objects) if obj is self._tracked), 0) :]

    def _by_id(self, everything: list[object], ours: list[object]) -> list[object]:
        """Tells young from old by address, and so misses the few objects that reuse the address of an older one."""
        older = {*self._older, id(ours)}
        return [obj for obj in everything if id(obj) not in older]

    def _follow_list(self) -> list[object]:
        heads = _youngest_head()
        found = []
        link = _next(id(self._tracked) - GC_HEADER)
        while not heads <= link < heads + 4 * _GENERATION_SIZE:
            found.append(passive.at(link + GC_HEADER))
            link = _next(link)
        frozen = link != heads + 2 * _GENERATION_SIZE
        return found + gc.get_objects(2) if frozen else found


def _next(link: int) -> int:
    return ctypes.c_size_t.from_address(link).value & ~3


def _previous(link: int) -> int:
    return _next(link + GC_HEADER // 2)


def _join(link: int, follower: int) -> None:
    back = ctypes.c_size_t.from_address(follower + GC_HEADER // 2)
    back.value = link | back.value & 3  # the low bits are flags
    ctypes.c_size_t.from_address(link).value = follower


def _youngest_head() -> int:
    """The newest object is followed by the head of the youngest generation's list."""
    address = ctypes.c_size_t()
    pointer = ctypes.POINTER(ctypes.c_size_t).from_buffer(address)
    newest: list[None] = []  # nothing after this may make a tracked object
    address.value = id(newest) - GC_HEADER
    return int(pointer[0]) & ~3
