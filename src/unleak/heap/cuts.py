"""How to make an object let go of what it refers to, without running any of its code."""

import collections
import contextlib
from collections.abc import Callable
from types import CellType, FunctionType, MemberDescriptorType
from typing import Any

from unleak.heap import passive

CONTAINERS: tuple[Any, ...] = (collections.OrderedDict, dict, list, set, collections.deque)
_HEAP_TYPE = 1 << 9


def cut(obj: Any) -> None:
    cls = type(obj)
    if cls is CellType:
        obj.cell_contents = None
    elif cls is FunctionType:
        obj.__defaults__ = obj.__kwdefaults__ = None
    elif container := next((base for base in CONTAINERS if issubclass(cls, base)), None):
        container.clear(obj)
    passive.attributes(obj).clear()
    for slot in slots(cls):
        with contextlib.suppress(AttributeError):
            slot.__delete__(obj)


def shorten(container: Any, length: int) -> None:
    """Drops the items after the first `length`. A tuple or a frozenset cannot have gained any."""
    for base in (base for base in CONTAINERS if issubclass(type(container), base)):
        drop = dict.popitem if issubclass(base, dict) else base.pop
        for _ in range(base.__len__(container) - length):
            drop(container)


def survives_cut(obj: Any) -> Callable[[object], bool]:
    """A test for the targets that `obj` will still refer to afterwards."""
    cls = type(obj)
    if cls is FunctionType:
        return lambda target: target is obj.__closure__
    is_plain_instance = all(base is object or passive.flags(base) & _HEAP_TYPE for base in passive.bases(cls))
    is_emptied = cls is CellType or issubclass(cls, CONTAINERS) or is_plain_instance
    return lambda target: not is_emptied


def slots(cls: type) -> list[Any]:
    own = [passive.class_namespace(base) for base in passive.bases(cls)]
    members = (member for found in own if "__slots__" in found for member in found.values())
    return [member for member in members if type(member) is MemberDescriptorType]
