"""Removes references to objects. This wrecks the process, so it is for a throw-away copy only."""

import collections
import contextlib
import gc
import sys
from types import CellType, FrameType, FunctionType, GeneratorType
from typing import Any

from unleak import frameworks
from unleak.heap import cuts, frames, interpreter, passive
from unleak.heap.python_shapes import CACHE_TYPE
from unleak.protocol import Cut


class Cutter:
    """Makes one `Cut`. It holds its objects until then, so that an earlier cut cannot leave their ids dangling."""

    def __init__(self, cut: Cut, threads: dict[int, FrameType]) -> None:
        self._call = cut.call
        self._threads = threads
        self._readers = frameworks.loaded()
        self._objects = [list(map(passive.at, ids)) for ids in (cut.dropped, cut.holders, cut.broken)]
        self._removed = set(cut.removed)
        self._shortened = [(passive.at(address), length) for address, length in cut.shortened]

    def cut(self) -> None:
        dropped, holders, broken = self._objects
        self._objects = []
        while self._shortened:
            cuts.shorten(*self._shortened.pop())
        for holder in holders if self._removed else ():
            _forget(holder, self._removed)
        for obj in broken:
            for part in (obj, *(obj.__closure__ or () if type(obj) is FunctionType else ())):
                with contextlib.suppress(RuntimeError):
                    self._cut_array(part)
                    cuts.cut(part)
        unwanted = tuple(obj for obj in dropped if not self._empty(obj))
        if unwanted:
            ids = set(map(id, unwanted))
            running = [frame for top in self._threads.values() for frame in frames.stack(top)]
            for referrer in (*gc.get_referrers(*unwanted), *holders, *running):
                if referrer is not unwanted and referrer is not None:
                    self._cut_array(referrer, gradient_only=True)
                    _forget(referrer, ids)
        if self._call:
            module, _, function = self._call.rpartition(".")
            getattr(sys.modules[module], function)()

    def _cut_array(self, obj: object, gradient_only: bool = False) -> bool:
        return any(reader.cut(obj, gradient_only) for reader in self._readers)

    def _empty(self, obj: Any) -> bool:
        """Empties a container, and says whether `obj` was one. A tensor is detached, since C++ may hold it too."""
        if type(obj) is CACHE_TYPE:
            obj.cache_clear()
            return True
        is_container = issubclass(type(obj), cuts.CONTAINERS)
        with contextlib.suppress(RuntimeError):
            if is_container or self._cut_array(obj):
                cuts.cut(obj)
        return is_container


def _forget(referrer: Any, ids: set[int]) -> None:
    """Put None wherever `referrer` has one of the objects."""
    cls = type(referrer)
    if issubclass(cls, dict):
        for key in [key for key, value in dict.items(referrer) if id(value) in ids and type(key) in (str, int)]:
            dict.__setitem__(referrer, key, None)
    elif issubclass(cls, list):
        list.__setitem__(referrer, slice(None), [None if id(item) in ids else item for item in list.__iter__(referrer)])
    elif issubclass(cls, collections.deque):
        for index in [index for index, item in enumerate(collections.deque.__iter__(referrer)) if id(item) in ids]:
            collections.deque.__setitem__(referrer, index, None)
    elif issubclass(cls, tuple):
        interpreter.forget(id(referrer) + tuple.__basicsize__, tuple.__len__(referrer), ids)
    elif cls is CellType:
        referrer.cell_contents = None
    elif cls in (FrameType, GeneratorType) and (frame := referrer if cls is FrameType else referrer.gi_frame):
        frames.forget(frame, ids)
    if passive.has_attributes(cls):
        _forget(passive.instance_dict(referrer), ids)
    for slot in cuts.slots(cls):
        with contextlib.suppress(AttributeError):
            if id(slot.__get__(referrer)) in ids:
                slot.__set__(referrer, None)
