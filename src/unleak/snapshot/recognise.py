"""Gives a finding the explanation and fix of the known library leak that it matches."""

import re
from dataclasses import replace
from types import CodeType

from unleak.findings import Finding, Kind, Link
from unleak.frameworks.known import KNOWN_LEAKS
from unleak.heap.sites import Reference
from unleak.heap.walk import Heap
from unleak.journal.lines import Line
from unleak.snapshot.blame import Blamer


def recognise(finding: Finding, heap: Heap, refs: list[Reference], blamer: Blamer, line: Line | None = None) -> Finding:
    """`refs` is the finding's reference path. For growth in native code, `line` is where memory in use rises."""
    opening = "cycle" if finding.cycle else "native" if finding.kind is Kind.NATIVE_GROWTH else "held"
    path = " ".join([opening, *(f"{heap.shape(ref.source).name} {ref.label}" for ref in refs)])
    for known in KNOWN_LEAKS:
        if not (known.affects_loaded_version() and re.search(known.path, path)):
            continue

        def is_the_call(code: CodeType, pattern: str = known.call) -> bool:
            return re.fullmatch(pattern, code.co_qualname) is not None

        caller = blamer.for_call(is_the_call) if known.call else None
        if known.call and caller is None:
            continue
        if known.holder and not (line and any(map(is_the_call, line.calls.values()))):
            continue
        if known.made_by and (maker := blamer.for_function(known.made_by)):
            finding = replace(finding, blame=maker.location)
        # Where the holder is out of sight or inside the library, the call is the only line that the user can change.
        is_in_library = opening == "native" or finding.blame is None
        return replace(
            finding,
            kind=known.kind or finding.kind,
            explanation=known.explanation,
            fix=known.fix,
            edits=known.edits + finding.edits,
            blame=caller.location if caller and is_in_library else finding.blame,
            chain=(Link("<native>", known.holder),) if known.holder else finding.chain,
            library=known.library,
            known_leak=known.name,
        )
    return finding
