"""Reads a report that `--json` saved. The annotations in `findings` are the schema."""

import functools
import json
import re
from dataclasses import MISSING, fields, is_dataclass
from enum import StrEnum
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from unleak.findings import FORMAT, Report, Severity

_LARGEST_FILE = 16_000_000  # far above any report, and it keeps a checkpoint named by mistake out of memory
_LARGEST_NUMBER = 2**64
_OPENING = '{"format":'
_FOREIGN = "it is not an unleak report"
_NAMES = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


class UnreadableReport(Exception):
    """The message is the cause, without the name of the file."""


def load(path: str, with_peak: type = Report) -> Any:
    """`with_peak` is the class for a report that has a peak in place of a verdict."""
    try:
        with open(path, "rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise UnreadableReport(error.strerror) from None
    if len(content) > _LARGEST_FILE:
        raise UnreadableReport(f"{_FOREIGN} (far too large)")
    document = _checked(_parse(content))
    if "peak" not in document or with_peak is Report:
        return convert(document, Report, "")
    if type(findings := document.get("findings")) is list:
        document["findings"] = list(map(_from_peak, findings))
    return convert(document, with_peak, "")


def _from_peak(finding: object) -> object:
    """In format 1, a finding of `unleak peak` has no severity, and calls its dead bytes `bytes`."""
    if not isinstance(finding, dict):
        return finding  # `convert` reports it
    return finding | {"severity": Severity.NOTE.value, "dead_bytes": finding.get("bytes")}


def _parse(content: bytes) -> object:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        if isinstance(error, UnicodeDecodeError) and error.end < len(content) and b'"format"' in content[:100]:
            raise UnreadableReport("it is in another encoding. Save it as UTF-8") from None
        start = re.sub(r"\s", "", content[:100].decode("utf-8-sig", "replace"))[: len(_OPENING)]
        if not start:
            raise UnreadableReport("it is empty") from None
        if not _OPENING.startswith(start):
            raise UnreadableReport(f"{_FOREIGN} (not JSON)") from None
        where = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise UnreadableReport(f"it is truncated or damaged{where}") from None


def _checked(document: object) -> dict[str, Any]:
    if not isinstance(document, dict) or type(number := document.get("format")) is not int or number < 1:
        raise UnreadableReport(f"{_FOREIGN} (no format number)")
    if number > FORMAT:
        raise UnreadableReport(f"it has format {number}, and this unleak reads format {FORMAT}. Upgrade unleak")
    if "verdict" not in document and "peak" not in document:
        raise UnreadableReport(f"{_FOREIGN} (no verdict)")
    return document


def convert(value: Any, annotation: Any, where: str) -> Any:
    if type(value) is annotation and (annotation is str or abs(value) <= _LARGEST_NUMBER):
        return value  # as most are
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is UnionType:  # always `X | None`
        return None if value is None else convert(value, arguments[0], where)
    if origin is tuple:
        return _tuple(value, arguments, where)
    if origin is dict:
        _expect(value, dict, where)
        return {key: convert(item, arguments[1], f"{where}.{key}") for key, item in value.items()}
    if is_dataclass(annotation):
        return _record(value, annotation, where)
    if issubclass(annotation, StrEnum):
        return _member(value, annotation, where)
    _expect(value, int if annotation is float and type(value) is int else annotation, where)
    if annotation in (int, float) and not abs(value) <= _LARGEST_NUMBER:  # which catches NaN too
        raise _damaged(where, "is out of range")
    return value


def _tuple(value: Any, annotations: tuple[Any, ...], where: str) -> tuple[Any, ...]:
    _expect(value, list, where)
    if annotations[-1] is Ellipsis:
        annotations = annotations[:1] * len(value)
    if len(value) != len(annotations):
        raise _damaged(where, f"should have {len(annotations)} items")
    return tuple(convert(item, annotations[index], f"{where}[{index}]") for index, item in enumerate(value))


def _record(value: Any, record: Any, where: str) -> Any:
    _expect(value, dict, where)
    annotations, given = _annotations(record), {}
    for field in fields(record):
        inner = f"{where}.{field.name}" if where else field.name
        if field.name in value:
            given[field.name] = convert(value[field.name], annotations[field.name], inner)
        elif field.default is MISSING and field.default_factory is MISSING:
            raise _damaged(inner, "is missing")
    return record(**given)


_annotations = functools.cache(get_type_hints)


def _member(value: Any, names: type[StrEnum], where: str) -> StrEnum:
    _expect(value, str, where)
    try:
        return names(value)
    except ValueError:
        raise UnreadableReport(f"{where} is {value[:40]!r}, which only a newer unleak could know") from None


def _expect(value: object, expected: type, where: str) -> None:
    if type(value) is not expected:  # not isinstance, for which True is an int
        raise _damaged(where, f"should be {_NAMES[expected]}")


def _damaged(where: str, fault: str) -> UnreadableReport:
    return UnreadableReport(f"it is damaged: {where} {fault}")
