"""Nested tuples, lists and dicts. No framework's pytrees will do, since any of them may be absent."""

import functools
from collections import OrderedDict, namedtuple
from collections.abc import Iterator, Sequence
from typing import Any

# None for a leaf, or else the container's class, its keys, and its members' layouts. It is hashable.
Layout = tuple[type, tuple[Any, ...], tuple[Any, ...]] | None
# For each leaf that is an array: its position among the leaves, and its index among the arrays.
Places = tuple[tuple[int, int], ...]


def flatten(tree: Any, leaves: list[Any]) -> Layout:
    cls: Any = type(tree)
    if cls is tuple or cls is list or (isinstance(tree, tuple) and hasattr(cls, "_fields")):
        return cls, (), tuple([flatten(member, leaves) for member in tree])
    if cls is dict or cls is OrderedDict:
        return cls, tuple(tree), tuple([flatten(member, leaves) for member in tree.values()])
    if isinstance(tree, tuple):
        return _plain_tuple(cls), (), tuple([flatten(member, leaves) for member in tree])
    if isinstance(fields := getattr(cls, "DRJIT_STRUCT", None), dict):
        return cls, tuple(fields), tuple([flatten(getattr(tree, name), leaves) for name in fields])
    leaves.append(tree)
    return None


def unflatten(layout: Layout, leaves: Iterator[Any]) -> Any:
    if layout is None:
        return next(leaves)
    cls, keys, layouts = layout
    members = [next(leaves) if member is None else unflatten(member, leaves) for member in layouts]
    if cls is tuple or cls is list:
        return cls(members)
    if issubclass(cls, tuple):
        return cls(*members)
    if issubclass(cls, dict):
        return cls(zip(keys, members, strict=True))
    struct = cls()
    for name, member in zip(keys, members, strict=True):
        setattr(struct, name, member)
    return struct


def fill(layout: Layout, leaves: Sequence[Any], places: Places, arrays: Sequence[Any]) -> Any:
    filled = list(leaves)
    for position, index in places:
        filled[position] = arrays[index]
    return unflatten(layout, iter(filled))


@functools.lru_cache(maxsize=256)
def _plain_tuple(cls: Any) -> type:
    """A named tuple made in C, such as the result of `torch.max`, becomes one that every framework can look into."""
    fields = getattr(cls, "__match_args__", ())
    return namedtuple(cls.__name__, fields, rename=True) if len(fields) == getattr(cls, "n_fields", None) else tuple
