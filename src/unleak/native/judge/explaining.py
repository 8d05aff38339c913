"""Adds what an inspection showed to the finding of a native leak: its holder, and the Python lines that led to it."""

from dataclasses import replace

from unleak.findings import Finding, Frame
from unleak.native.events import BlamedStack, Fate, Inspection
from unleak.native.judge import advice
from unleak.native.judge.advice import AtExit

_MOST_NATIVE_FRAMES, _MOST_LIBRARY_LINES = 5, 4
_HIDDEN_POINTERS = (
    "unleak cannot say what holds the memory, because the pointers to it are tagged, compressed or in shared memory."
)


def checked(inspection: Inspection, at_exit: AtExit) -> Inspection:
    """Memory that the program freed at exit was not lost, so a search that found no holder has missed a pointer."""
    if inspection.chain and inspection.chain.fate in (Fate.CYCLE, Fate.LOST) and at_exit is AtExit.FREED:
        return replace(inspection, chain=None, limit=_HIDDEN_POINTERS)
    return inspection


def explained(finding: Finding, blamed: BlamedStack, inspection: Inspection) -> Finding:
    if chain := inspection.chain:
        finding = replace(finding, chain=chain.links, cycle=chain.fate is Fate.CYCLE)
    return _with_python_frames(finding, blamed, inspection.python_frames) if inspection.python_frames else finding


def _with_python_frames(finding: Finding, blamed: BlamedStack, frames: tuple[Frame, ...]) -> Finding:
    """Blame the user's Python line, unless the extension's own source is on this machine."""
    *library, users = frames
    native = () if blamed.is_foreign_call else finding.stack[:_MOST_NATIVE_FRAMES]
    finding = replace(finding, stack=(*native, *library[:_MOST_LIBRARY_LINES], users))
    if finding.blame and finding.blame.source and native:
        return finding
    if blamed.is_foreign_call and not finding.chain:
        return replace(finding, blame=users.location, fix=advice.FOR_FOREIGN_BUFFER)
    callee = f"`{native[0].function}`" if native and native[0].function else "native code"
    callee = "a C function, through ctypes or cffi" if blamed.is_foreign_call else callee
    return replace(finding, blame=users.location, explanation=f"leads to {callee}, which {finding.explanation}")


def merged(findings: list[Finding]) -> list[Finding]:
    """Join findings with one cause: two functions may allocate the members of a cycle, or a container and its items."""
    joined: list[Finding] = []
    for finding in findings:
        for index, first in enumerate(joined):
            if first.severity is finding.severity and _have_one_cause(first, finding):
                joined[index] = replace(
                    first,
                    bytes_per_second=first.bytes_per_second + finding.bytes_per_second,
                    allocations_per_second=first.allocations_per_second + finding.allocations_per_second,
                )
                break
        else:
            joined.append(finding)
    return joined


def _have_one_cause(one: Finding, other: Finding) -> bool:
    """True for cycles that share a member, and for chains that differ only from the last block of the shorter one."""
    if not (one.chain and other.chain) or one.cycle != other.cycle:
        return False
    sites = [[(link.object.rpartition("made in ")[2], link.made_at) for link in f.chain[1:]] for f in (one, other)]
    if one.cycle:
        return not set(sites[0]).isdisjoint(sites[1])
    shorter, longer = sorted(sites, key=len)
    shared = max(1, len(shorter) - 1)
    return one.chain[0] == other.chain[0] and longer[:shared] == shorter[:shared]
