"""Compares the traces that JAX has cached for one function, to tell what makes it compile again."""

import contextlib
import itertools
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterator
from enum import Enum, auto
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from unleak.heap import passive
from unleak.heap.graph import Search

_BY_VALUE = frozenset(map(id, (int, float, complex, str, bytes, bool, type(None))))


class Change(Enum):
    FUNCTION = auto()
    STATIC_ARGUMENT = auto()
    STATIC_FIELD = auto()  # of a pytree
    STRUCTURE = auto()
    SHAPE = auto()


class Cause(NamedTuple):
    change: Change
    name: str  # of the argument
    example: object = None


def find_cause(function: str) -> Cause | None:
    """What differs between most of the traces."""
    with contextlib.suppress(AttributeError, KeyError, IndexError, TypeError):  # these are JAX's private records
        keys = sys.modules["jax._src.pjit"]._infer_params_cached.cache_keys()
        traces = [(key[0](), *key[2][:3]) for key in keys if passive.function_name(key[0]()) == function]
        seen: dict[tuple[Change, str], dict[Hashable, object]] = defaultdict(dict)
        for change, name, value in itertools.chain.from_iterable(itertools.starmap(_parts, traces)):
            seen[change, name][_identity(value)] = value
        for (change, name), values in sorted(seen.items(), key=lambda pair: (-len(pair[1]), pair[0][0].value))[:1]:
            if len(values) > 2:
                return Cause(change, name, next(iter(values.values())))
    return None


def _parts(function: FunctionType, info: Any, signature: Any, avals: tuple[Any, ...]) -> Iterator[Cause]:
    """All that is in the key of one trace."""
    yield Cause(Change.FUNCTION, "", function)
    code = passive.attributes(function).get("__wrapped__", function).__code__
    statics, trees = signature.static_args, signature.dynamic_arg_treedefs
    count = len(statics) + len(trees) - len(signature.static_arg_names) - len(signature.dynamic_arg_names)
    names = [code.co_varnames[index] if index < code.co_argcount else f"args[{index}]" for index in range(count)]
    fixed = {index % count for index in info.static_argnums if -count <= index < count}
    static_names = [names[index] for index in sorted(fixed)] + signature.static_arg_names
    yield from (Cause(Change.STATIC_ARGUMENT, *pair) for pair in zip(static_names, statics, strict=False))
    leaves = iter(avals)
    dynamic_names = [name for index, name in enumerate(names) if index not in fixed] + signature.dynamic_arg_names
    for name, tree in zip(dynamic_names, trees, strict=False):
        yield Cause(Change.SHAPE, name, tuple(aval.shape for aval in itertools.islice(leaves, tree.num_leaves)))
        yield Cause(Change.STRUCTURE, name, tree.num_nodes)
        yield from _static_fields(name, tree)


def _static_fields(name: str, tree: Any) -> Iterator[Cause]:
    fields = defaultdict(list)
    for node in Search([tree], lambda node: node.children()):
        cls, data = node.node_data() or (None, None)
        if cls is None or data is None:
            continue
        static = _static_field_names(cls)
        owner = name if node is tree else f"{name}…"
        if type(data) is tuple and len(data) == len(static):
            for field, value in zip(static, data, strict=True):
                fields[Change.STATIC_FIELD, f"{owner}.{field}"].append(value)
        else:
            fields[Change.STRUCTURE if cls is dict else Change.STATIC_FIELD, name].append(data)
    for (change, field), values in fields.items():
        yield Cause(change, field, values[0] if len(values) == 1 else tuple(values))


def _static_field_names(cls: type) -> list[str]:
    """As JAX and flax mark them."""
    fields = passive.class_namespace(cls).get("__dataclass_fields__", {})
    return [name for name, f in fields.items() if f.metadata.get("static") or f.metadata.get("pytree_node") is False]


def _identity(value: Any) -> Hashable:
    """Equal for equal values, as far as can be told without running their `__eq__`."""
    cls = type(value)
    if id(cls) in _BY_VALUE:
        return (value,)
    if cls is MethodType:
        return id(value.__func__), id(value.__self__)
    if cls is list:
        return tuple(map(_identity, value))
    if issubclass(cls, tuple):
        return tuple(map(_identity, tuple.__iter__(value)))
    return id(value)
