"""Reads a report that `--json` saved. The annotations in `findings` are the schema."""

import json
import re
from typing import Any

from unleak.findings import FORMAT, Report, Severity
from unleak.plain_data import InvalidData, from_plain

_LARGEST_FILE = 16_000_000  # far above any report, and it keeps a checkpoint named by mistake out of memory
_OPENING = '{"format":'
_FOREIGN = "it is not an unleak report"


def load(path: str, with_peak: type = Report) -> Any:
    """`with_peak` is the class for a report that has a peak in place of a verdict."""
    try:
        with open(path, "rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise InvalidData(error.strerror) from None
    if len(content) > _LARGEST_FILE:
        raise InvalidData(f"{_FOREIGN} (far too large)")
    document = _checked(_parse(content))
    if "peak" not in document or with_peak is Report:
        return from_plain(document, Report)
    if type(findings := document.get("findings")) is list:
        document["findings"] = list(map(_from_peak, findings))
    return from_plain(document, with_peak)


def _from_peak(finding: object) -> object:
    """In format 1, a finding of `unleak peak` has no severity, and calls its dead bytes `bytes`."""
    if not isinstance(finding, dict):
        return finding  # `from_plain` reports it
    return finding | {"severity": Severity.NOTE.value, "dead_bytes": finding.get("bytes")}


def _parse(content: bytes) -> object:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        if isinstance(error, UnicodeDecodeError) and error.end < len(content) and b'"format"' in content[:100]:
            raise InvalidData("it is in another encoding. Save it as UTF-8") from None
        start = re.sub(r"\s", "", content[:100].decode("utf-8-sig", "replace"))[: len(_OPENING)]
        if not start:
            raise InvalidData("it is empty") from None
        if not _OPENING.startswith(start):
            raise InvalidData(f"{_FOREIGN} (not JSON)") from None
        where = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise InvalidData(f"it is truncated or damaged{where}") from None


def _checked(document: object) -> dict[str, Any]:
    if not isinstance(document, dict) or type(number := document.get("format")) is not int or number < 1:
        raise InvalidData(f"{_FOREIGN} (no format number)")
    if number > FORMAT:
        raise InvalidData(f"it has format {number}, and this unleak reads format {FORMAT}. Upgrade unleak")
    if "verdict" not in document and "peak" not in document:
        raise InvalidData(f"{_FOREIGN} (no verdict)")
    return document
