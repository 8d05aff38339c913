"""Converts annotated records to and from what `json` reads and writes. The annotations are the schema.

Reading builds only the annotated types, so unlike a pickle it is safe for a file that someone else has sent.
"""

import functools
import inspect
from collections.abc import Collection
from dataclasses import fields, is_dataclass
from enum import Enum
from types import UnionType
from typing import Any, Union, cast, get_args, get_origin, get_type_hints

_LARGEST_NUMBER = 2**64
_NAMES = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


class InvalidData(Exception):
    """The message is the cause, without the name of the file."""


def to_plain(value: Any) -> Any:
    """Fields that have their default are left out. A dict whose keys are not text becomes a list of pairs."""
    if isinstance(value, Enum):
        return _member_name(value)
    if _is_record(kind := cast(type, type(value))):
        given = ((name, getattr(value, name), default) for name, default in _defaults(kind).items())
        return {name: to_plain(item) for name, item, default in given if item != default}
    if isinstance(value, dict) and all(type(key) is str for key in value):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, Collection) and not isinstance(value, str):
        return [to_plain(item) for item in (value.items() if isinstance(value, dict) else value)]
    return value


def from_plain(value: Any, annotation: Any, where: str = "") -> Any:
    """`where` is the path to `value`, for the error message."""
    if type(value) is annotation and (annotation is str or abs(value) <= _LARGEST_NUMBER):
        return value  # as most are
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (UnionType, Union):  # always `X | None`
        return None if value is None else from_plain(value, arguments[0], where)
    if origin is dict:
        return _dict(value, arguments, where)
    if origin is not None:  # `Sequence` and the like become tuples
        items = _items(value, arguments if origin is tuple else (*arguments, ...), where)
        return items if inspect.isabstract(origin) else origin(items)
    if _is_record(annotation):
        return _record(value, annotation, where)
    if issubclass(annotation, Enum):
        return _member(value, annotation, where)
    _expect(value, int if annotation is float and type(value) is int else annotation, where)
    if annotation in (int, float) and not abs(value) <= _LARGEST_NUMBER:  # which catches NaN too
        raise _damaged(where, "is out of range")
    return value


def _is_record(kind: type) -> bool:
    return is_dataclass(kind) or hasattr(kind, "_fields")


@functools.cache
def _defaults(record: Any) -> dict[str, Any]:
    """For each field of a dataclass or named tuple: its default, or `Parameter.empty` if it is required."""
    defaults = {name: parameter.default for name, parameter in inspect.signature(record).parameters.items()}
    made = (field for field in (fields(record) if is_dataclass(record) else ()) if field.name in defaults)
    return defaults | {field.name: field.default_factory() for field in made if callable(field.default_factory)}


def _dict(value: Any, annotations: tuple[Any, ...], where: str) -> dict[Any, Any]:
    if annotations[0] is not str and value != {}:
        return dict(_items(value, (tuple[annotations], ...), where))  # type: ignore[valid-type]
    _expect(value, dict, where)
    return {key: from_plain(item, annotations[1], f"{where}.{key}") for key, item in value.items()}


def _items(value: Any, annotations: tuple[Any, ...], where: str) -> tuple[Any, ...]:
    _expect(value, list, where)
    if annotations[-1] is Ellipsis:
        annotations = annotations[:1] * len(value)
    if len(value) != len(annotations):
        raise _damaged(where, f"should have {len(annotations)} items")
    return tuple(from_plain(item, annotations[index], f"{where}[{index}]") for index, item in enumerate(value))


def _record(value: Any, record: Any, where: str) -> Any:
    _expect(value, dict, where)
    annotations, given = _annotations(record), {}
    for name, default in _defaults(record).items():
        inner = f"{where}.{name}" if where else name
        if name in value:
            given[name] = from_plain(value[name], annotations[name], inner)
        elif default is inspect.Parameter.empty:
            raise _damaged(inner, "is missing")
    return record(**given)


_annotations = functools.cache(get_type_hints)


def _member_name(member: Enum) -> str:
    return member.value if isinstance(member.value, str) else member.name


def _member(value: Any, members: type[Enum], where: str) -> Enum:
    _expect(value, str, where)
    for member in members:
        if _member_name(member) == value:
            return member
    raise InvalidData(f"{where} is {value[:40]!r}, which only a newer unleak could know")


def _expect(value: object, expected: type, where: str) -> None:
    if type(value) is not expected:  # not isinstance, for which True is an int
        raise _damaged(where, f"should be {_NAMES[expected]}")


def _damaged(where: str, fault: str) -> InvalidData:
    return InvalidData(f"it is damaged: {where} {fault}")
