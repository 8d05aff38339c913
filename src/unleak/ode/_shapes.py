"""What a callable is made of: the kinds of value that are followed, and the parts of each."""

import dataclasses
import functools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

MAPPINGS = frozenset({dict, OrderedDict, defaultdict})
_ATOMS = frozenset({type(None), bool, int, float, str, set})
_CONTAINERS = MAPPINGS | {list, deque, CellType}


class Shape(Enum):
    OBJECT = auto()  # reports its death to a weak reference
    CONTAINER = auto()  # can be edited, and does not
    IMMUTABLE = auto()
    TENSOR = auto()


def shape_of(value: Any, owned: bool) -> Shape | None:
    """None for a value that is kept as it is. `owned` says that it was reached through an object's attributes."""
    kind = type(value)  # isinstance would raise on a dead weakref.proxy
    if kind in _ATOMS:
        return None
    if kind in _CONTAINERS:
        return Shape.CONTAINER
    if issubclass(kind, Tensor):
        return None if value.requires_grad and issubclass(kind, nn.Parameter) else Shape.TENSOR
    if kind in (tuple, MethodType) or (issubclass(kind, tuple) and hasattr(kind, "_make") and not kind.__dictoffset__):
        return Shape.IMMUTABLE
    if kind is FunctionType:
        is_compiled = value.__globals__.get("__name__", "").startswith("torch._dynamo")  # closes over the compiler
        return None if is_compiled else Shape.OBJECT
    if kind is functools.partial:
        return Shape.OBJECT
    # Other attributes (loggers, optimisers, data loaders) lead to too much of the program to follow.
    if (issubclass(kind, nn.Module) or not owned or dataclasses.is_dataclass(kind)) and _is_plain_class(kind):
        return Shape.OBJECT
    return None


def parts_of(value: Any) -> list[Any]:
    """One entry for each reference that a value with a shape holds. An object's `__dict__` comes first."""
    kind = type(value)
    if kind in MAPPINGS:
        return list(value.values())
    if issubclass(kind, (list, tuple, deque)):
        return list(value)
    if issubclass(kind, Tensor):
        return []
    if kind is CellType:
        try:
            return [value.cell_contents]
        except ValueError:  # the variable has no value
            return []
    if kind is MethodType:
        return [value.__self__]
    if kind is FunctionType:
        return [vars(value), value.__defaults__, value.__kwdefaults__, *(value.__closure__ or ())]
    if kind is functools.partial:
        return [vars(value), value.func, value.args, value.keywords]
    return [vars(value)]


def owns_parts(value: Any, shape: Shape, owned: bool) -> bool:
    """The `owned` of a value's parts."""
    if type(value) in (FunctionType, MethodType, functools.partial):
        return False
    return owned or shape is Shape.OBJECT


def walk(roots: Iterable[tuple[Any, bool]], seen: dict[int, Any]) -> Iterator[tuple[Any, Shape, bool]]:
    """Every value with a shape under `roots`, which come with their `owned`. Each is also put in `seen`."""
    pending = list(roots)
    while pending:
        value, owned = pending.pop()
        if id(value) not in seen and (shape := shape_of(value, owned)):
            seen[id(value)] = value
            yield value, shape, owned
            owned = owns_parts(value, shape, owned)
            pending.extend([(part, owned) for part in parts_of(value) if not _is_bare(part)])


def _is_bare(value: Any) -> bool:
    kind = type(value)
    return kind in _ATOMS or (kind in MAPPINGS and not value)  # a module has a dozen empty hook tables


def _is_plain_class(kind: type[Any]) -> bool:
    """Whether an instance is nothing but its `__dict__`, and can be freed and rebuilt without side effects."""
    return (
        kind.__basicsize__ == nn.Module.__basicsize__
        and kind.__dictoffset__ != 0
        and kind.__weakrefoffset__ != 0
        and not any("__new__" in vars(base) for base in kind.__mro__[:-1])
        and not hasattr(kind, "__del__")
        and not issubclass(kind, torch.jit.ScriptModule)
    )
