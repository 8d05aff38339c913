"""Makes a cut. This wrecks the process, so it is for a throw-away copy only."""

import contextlib
import ctypes
import gc
import sys
from types import CellType, FrameType, FunctionType, GeneratorType
from typing import Any

from unleak import frameworks
from unleak.collector import cuts
from unleak.diagnosis.proof import Cut
from unleak.heap import frames, passive
from unleak.heap.python_shapes import CACHE_TYPE
from unleak.watcher.fork import python_function

_release = python_function("Py_DecRef", None, ctypes.c_void_p)
_retain = python_function("Py_IncRef", None, ctypes.c_void_p)


class Cutter:
    """It holds the objects of its cut until its turn, so that an earlier cut cannot leave their ids dangling."""

    def __init__(self, cut: Cut, threads: dict[int, FrameType]) -> None:
        self._clears_caches = cut.clears_caches
        self._threads = threads
        self._objects = [list(map(passive.at, ids)) for ids in (cut.dropped, cut.holders, cut.broken)]

    def cut(self) -> None:
        dropped, holders, broken = self._objects
        self._objects = []
        torch = sys.modules.get("torch")
        for obj in broken:
            for part in (obj, *(obj.__closure__ or () if type(obj) is FunctionType else ())):
                with contextlib.suppress(RuntimeError):
                    cuts.cut(part, torch)
        unwanted = tuple(obj for obj in dropped if not _empty(obj, torch))
        if unwanted:
            ids = set(map(id, unwanted))
            running = [frame for top in self._threads.values() for frame in frames.stack(top)]
            for referrer in (*gc.get_referrers(*unwanted), *holders, *running):
                if referrer is not unwanted:
                    _forget(referrer, ids, torch)
        if self._clears_caches:
            frameworks.clear_caches()


def _empty(obj: Any, torch: Any) -> bool:
    """Whether it was a container. A tensor loses its graph, since C++ may hold it too."""
    if type(obj) is CACHE_TYPE:
        obj.cache_clear()
        return True
    is_container = issubclass(type(obj), cuts.CONTAINERS)
    if is_container or cuts.is_tensor(obj, torch):
        with contextlib.suppress(RuntimeError):
            cuts.cut(obj, torch)
    return is_container


def _forget(referrer: Any, ids: set[int], torch: Any) -> None:
    """Put None wherever `referrer` has one of the objects."""
    cls = type(referrer)
    if issubclass(cls, dict):
        for key in [key for key, value in dict.items(referrer) if id(value) in ids and type(key) in (str, int)]:
            dict.__setitem__(referrer, key, None)
    elif issubclass(cls, list):
        list.__setitem__(referrer, slice(None), [None if id(item) in ids else item for item in list.__iter__(referrer)])
    elif issubclass(cls, tuple):
        _overwrite(id(referrer) + tuple.__basicsize__, tuple.__len__(referrer), ids)
    elif cls is CellType:
        referrer.cell_contents = None
    elif cls in (FrameType, GeneratorType) and (frame := referrer if cls is FrameType else referrer.gi_frame):
        _overwrite(*frames.slots(frame), ids)
    elif cuts.is_tensor(referrer, torch):
        torch._C.TensorBase.grad.__set__(referrer, None)
    if passive.has_attributes(cls):
        _forget(passive.instance_dict(referrer), ids, torch)
    for slot in cuts.slots(cls):
        with contextlib.suppress(AttributeError):
            if id(slot.__get__(referrer)) in ids:
                slot.__set__(referrer, None)


def _overwrite(address: int, count: int, ids: set[int]) -> None:
    words = (ctypes.c_size_t * count).from_address(address)
    for index, word in enumerate(words):
        if word in ids:
            _retain(id(None))
            words[index] = id(None)
            _release(word)
