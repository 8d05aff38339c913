"""How to make an object let go of what it refers to, without running any of its code."""

import collections
import contextlib
from collections.abc import Callable
from types import CellType, FunctionType, MemberDescriptorType
from typing import Any

from unleak.heap import passive

CONTAINERS: tuple[Any, ...] = (collections.OrderedDict, dict, list, set, collections.deque)
_HEAP_TYPE = 1 << 9


def is_tensor(obj: object, torch: Any) -> bool:
    return torch is not None and issubclass(type(obj), torch._C.TensorBase)


def cut(obj: Any, torch: Any) -> None:
    cls = type(obj)
    if is_tensor(obj, torch):
        _cut_tensor(obj, torch._C.TensorBase)
    elif cls is CellType:
        obj.cell_contents = None
    elif cls is FunctionType:
        obj.__defaults__ = obj.__kwdefaults__ = None
    elif container := next((base for base in CONTAINERS if issubclass(cls, base)), None):
        container.clear(obj)
    passive.attributes(obj).clear()
    for slot in slots(cls):
        with contextlib.suppress(AttributeError):
            slot.__delete__(obj)


def survives_cut(obj: Any, is_node: Callable[[object], bool], torch: Any) -> Callable[[object], bool]:
    """A test for the targets that `obj` will still refer to afterwards."""
    cls = type(obj)
    if is_node(obj):  # the attributes of a ctx are in a dict, which is cut in its own right
        return lambda target: True
    if issubclass(cls, torch._C.TensorBase):
        base = torch._C.TensorBase._base.__get__(obj)
        return lambda target: base is not None and (target is base or is_node(target))
    if cls is FunctionType:
        return lambda target: target is obj.__closure__
    is_plain_instance = all(base is object or passive.flags(base) & _HEAP_TYPE for base in passive.bases(cls))
    is_emptied = cls is CellType or issubclass(cls, CONTAINERS) or is_plain_instance
    return lambda target: not is_emptied


def _cut_tensor(tensor: Any, base: Any) -> None:
    base.grad.__set__(tensor, None)
    if base._base.__get__(tensor) is None and not base.is_leaf.__get__(tensor):
        base.detach_(tensor)


def slots(cls: type) -> list[Any]:
    own = [passive.class_namespace(base) for base in passive.bases(cls)]
    members = (member for found in own if "__slots__" in found for member in found.values())
    return [member for member in members if type(member) is MemberDescriptorType]
