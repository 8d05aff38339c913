"""A name for a finding that survives edits elsewhere in the file, and a move to another machine."""

import os
import zlib
from collections.abc import Collection
from dataclasses import replace

from unleak.findings import Finding, Kind, Severity

_BY_METER = (Kind.NATIVE_GROWTH, Kind.DRIVER_GROWTH, Kind.ALLOCATOR_CACHE)


def with_fingerprint(finding: Finding, accepted: Collection[str]) -> Finding:
    # A line that was found only from changes in allocated memory is not found in every run.
    is_by_meter = finding.kind in _BY_METER and not (finding.chain or finding.known_leak)
    if finding.blame and not is_by_meter:
        parts = [os.path.basename(finding.blame.file), "".join(finding.blame.source.split())]
    else:
        parts = [finding.kind.value, finding.library or "", *(link.via for link in finding.chain[:1])]
    return stamped(finding, parts, accepted)


def stamped(finding: Finding, parts: list[str], accepted: Collection[str]) -> Finding:
    """With the fingerprint that `parts` make. An accepted finding becomes a note."""
    finding = replace(finding, fingerprint=f"{zlib.crc32(ascii(parts).encode()):08x}")
    if finding.fingerprint not in accepted:
        return finding
    return replace(finding, severity=Severity.NOTE, explanation=f"{finding.explanation} pyproject.toml accepts this.")
