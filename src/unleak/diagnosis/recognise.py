"""Puts a known library leak's own words on a finding that matches it."""

import re
from dataclasses import replace
from types import CodeType

from unleak.diagnosis.blame import Blamer
from unleak.findings import Finding, Kind
from unleak.frameworks.known import KNOWN_LEAKS
from unleak.heap.walk import Heap, Step


def recognise(finding: Finding, heap: Heap, steps: list[Step], blamer: Blamer) -> Finding:
    opening = "cycle" if finding.cycle else "native" if finding.kind is Kind.NATIVE_GROWTH else "held"
    path = " ".join([opening, *(f"{heap.shape(step.source).name} {step.label}" for step in steps)])
    for known in KNOWN_LEAKS:
        if not (known.affects_loaded_version() and re.search(known.path, path)):
            continue

        def is_the_call(code: CodeType, pattern: str = known.call) -> bool:
            return re.fullmatch(pattern, code.co_qualname) is not None

        caller = blamer.for_call(is_the_call) if known.call else None
        if known.call and caller is None:
            continue
        # Where the holder is out of sight or inside the library, the call is the only line that the user can change.
        is_in_library = opening == "native" or finding.blame is None
        return replace(
            finding,
            kind=known.kind or finding.kind,
            explanation=known.explanation,
            fix=known.fix,
            blame=caller.location if caller and is_in_library else finding.blame,
            library=known.library,
            known_leak=known.name,
        )
    return finding
