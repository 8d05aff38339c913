"""Lists the objects that were made after a given moment.

The collector keeps its objects in linked lists, roughly in order of age. A marker is one object put into those
lists at that moment. Listing every object instead would make a forked copy duplicate most of Python's heap.
"""

import ctypes
import gc
import sys
from collections.abc import Callable

from unleak.heap import passive
from unleak.heap.shape import GC_HEADER

_GENERATION_SIZE = 24  # a list head, a threshold and a count
_LARGE_IMPORT = 15  # modules
_KNOWN_LAYOUT = sys.version_info < (3, 14) and ctypes.sizeof(ctypes.c_void_p) == 8
_retain, _release = (
    ctypes.PYFUNCTYPE(None, ctypes.py_object)((name, ctypes.pythonapi)) for name in ("Py_IncRef", "Py_DecRef")
)


class Marker:
    __slots__ = ("_modules", "_tracked")

    def __init__(self) -> None:
        self._tracked: list[None] = []
        self._modules = len(sys.modules)
        # A collection moves to the end of its list whatever only other young objects hold.
        _retain(self._tracked)

    def __del__(self, release: Callable[[object], None] = _release) -> None:  # a default: globals go first at exit
        release(self._tracked)

    @property
    def is_swamped(self) -> bool:
        """Whether a large import has come since. Its objects would all have to be sorted, at every snapshot."""
        return len(sys.modules) > self._modules + _LARGE_IMPORT

    def younger(self, alone: bool) -> list[object]:
        """Every tracked object made since the marker, and perhaps a few older ones.

        `alone` says that no other thread can run and the collector is off, so the lists may be followed by hand.
        """
        if not _KNOWN_LAYOUT:
            return gc.get_objects()
        youngest = gc.get_objects(0)  # first, or it would hold the other list, and lead to all that is in it
        recent = gc.get_objects(1) + youngest
        if any(obj is self._tracked for obj in recent):
            return self._after_marker(recent)
        return recent + (self._follow_list() if alone else self._after_marker(gc.get_objects(2)))

    def _after_marker(self, objects: list[object]) -> list[object]:
        return objects[next((index for index, obj in enumerate(objects) if obj is self._tracked), 0) :]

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


def _youngest_head() -> int:
    """The newest object is followed by the head of the youngest generation's list."""
    address = ctypes.c_size_t()
    pointer = ctypes.POINTER(ctypes.c_size_t).from_buffer(address)
    newest: list[None] = []  # nothing after this may make a tracked object
    address.value = id(newest) - GC_HEADER
    return int(pointer[0]) & ~3
