"""The objects that bundle a few values: tuples, dicts, dataclasses and the like, in the heap and in the syntax."""

import ast
from types import FunctionType
from typing import Any

from unleak.heap import passive
from unleak.heap.shape import Role
from unleak.heap.walk import Heap
from unleak.snapshot.statements import Statement, last_name, member

_MOST_MEMBERS = 256
_DISPLAYS: dict[type, type] = {ast.Tuple: tuple, ast.List: list, ast.Dict: dict}


def members(heap: Heap, record: Any) -> dict[str, object]:
    """By how the program writes each: `[0]`, `['key']` or `.name`. Nothing, for what is no record."""
    cls, shape = type(record), heap.shape(record)
    if shape.role not in (Role.PLAIN, Role.CONTAINER) or shape.length(record) > _MOST_MEMBERS:
        return {}
    if issubclass(cls, dict):
        entries = enumerate(list(dict.items(record)))
        return {f"[{key!r}]" if type(key) is str else f"[*{index}]": value for index, (key, value) in entries}
    if issubclass(cls, tuple | list):
        items = list((tuple if issubclass(cls, tuple) else list).__iter__(record))
        names = [f".{name}" for name in parameters(cls)] if is_named_tuple(cls) else []
        return dict(zip(names or (f"[{index}]" for index in range(len(items))), items, strict=False))
    attributes = {f".{name}": value for name, value in list(passive.attributes(record).items()) if type(name) is str}
    return attributes or {label: value for label, value in heap.edges(record) if label.startswith(".")}


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and _inherited(cls, "_replace") is not None


def dataclass_fields(cls: type) -> set[str]:
    fields = _inherited(cls, "__dataclass_fields__")
    return set(fields) if type(fields) is dict else set()


def parameters(cls: type) -> tuple[str, ...]:
    """Those of its constructor that can be given by position."""
    constructor = _inherited(cls, "__new__" if issubclass(cls, tuple) else "__init__")
    function = constructor.__func__ if type(constructor) is staticmethod else constructor
    return function.__code__.co_varnames[1 : function.__code__.co_argcount] if type(function) is FunctionType else ()


def written_member(expression: ast.expr, cls: type, via: str) -> ast.expr | None:
    """The part of `expression` that ends up at `via`, if it writes out a record of this class."""
    if isinstance(expression, ast.Call):
        if last_name(expression.func) != passive.class_name(cls):
            return None
        named = [ast.keyword(name, value) for name, value in zip(parameters(cls), expression.args, strict=False)]
        expression = ast.Call(expression.func, [], [*named, *expression.keywords])
    elif _DISPLAYS.get(type(expression)) is not cls:
        return None
    is_unpacked = any(isinstance(part, ast.Starred) for part in ast.iter_child_nodes(expression))
    found = None if is_unpacked else member(expression, via)
    return None if isinstance(found, ast.Starred) else found


def unpacked(expression: ast.expr, cls: type) -> tuple[ast.expr, type] | None:
    """`args` and `tuple` for `Record(*args)`, and the like for keywords."""
    match expression:
        case ast.Call(func=function) if last_name(function) != passive.class_name(cls):
            return None
        case ast.Call(args=[ast.Starred(value=value)], keywords=[]):
            return value, tuple
        case ast.Call(args=[], keywords=[ast.keyword(arg=None, value=value)]):
            return value, dict
    return None


def entries(statement: Statement, cls: type, via: str) -> list[ast.expr]:
    """The values that the statement may put at `via` of a record of this class."""
    found: list[ast.expr | None] = []
    for part in statement.parts:
        if isinstance(part, ast.Assign):
            found += [part.value for target in part.targets if _via(target) == via]
        elif isinstance(part, ast.Dict):  # whatever takes it, such as `update`, may make anything of its keys
            found.append(member(part, f"[{via[1:]!r}]" if via.startswith(".") else via))
        elif isinstance(part, ast.Call) and last_name(part.func) == "update":
            found.append(member(part, via))
        elif isinstance(part, ast.expr):
            found.append(written_member(part, cls, via))
    return [value for value in found if value is not None]


def _via(target: ast.expr) -> str:
    match target:
        case ast.Attribute(attr=name):
            return f".{name}"
        case ast.Subscript(slice=ast.Constant(value=key)):
            return f"[{key!r}]"
    return ""


def _inherited(cls: type, name: str) -> Any:
    return next((found[name] for found in map(passive.class_namespace, passive.bases(cls)) if name in found), None)
