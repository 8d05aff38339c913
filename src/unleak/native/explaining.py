"""Adds to the finding of each native leak what the scan shows: its chain, and the Python lines that led to it."""

import functools
from dataclasses import replace
from typing import NamedTuple

from unleak.findings import Finding
from unleak.native import advice
from unleak.native.advice import AtExit
from unleak.native.holders import Fate, GrowingStacks
from unleak.native.python_lines import PythonLine
from unleak.native.scan import FoundChain, MemoryScan
from unleak.native.stacks import BlamedStack, Stacks
from unleak.process.copies import describe_failure

_MOST_NATIVE_FRAMES, _MOST_LIBRARY_LINES = 5, 4
_HIDDEN_POINTERS = "A holder could not be named, because its pointers are tagged, packed or outside the copied memory."


class NativeLeak(NamedTuple):
    finding: Finding
    blamed: BlamedStack
    growing: GrowingStacks
    at_exit: AtExit
    other_sites: str  # the sentence that ends its explanation


def explain(
    leaks: list[NativeLeak], scan: MemoryScan, last_millisecond: int, stacks: Stacks
) -> tuple[list[Finding | None], list[str]]:
    """None for one that has become part of another. Also the report's limits."""
    blamed = functools.cache(stacks.blamed)
    try:
        chains = scan.chains([leak.growing for leak in leaks], last_millisecond, blamed)
        callers = scan.python_lines([leak.blamed.calls[0] for leak in leaks], last_millisecond, blamed)
    except Exception as error:  # the run may have taken hours, and its report stands without a holder
        return [leak.finding for leak in leaks], [f"The search for holders failed: {describe_failure(error)}."]
    findings, limits = [], list(scan.limits)
    for index, (leak, lines) in enumerate(zip(leaks, callers, strict=True)):
        chain = chains.get(index)
        if (
            chain and chain.holding.fate in (Fate.CYCLE, Fate.LOST) and leak.at_exit is AtExit.FREED
        ):  # so it was not lost
            chain = None
            limits.append(_HIDDEN_POINTERS)
        finding = _with_chain(leak, chain) if chain else leak.finding
        findings.append(_with_python_lines(finding, leak.blamed, lines, bool(chain)) if lines else finding)
    return _merged(findings), list(dict.fromkeys(limits))


def _merged(findings: list[Finding]) -> list[Finding | None]:
    """Two functions may make the members of one cycle, or a container and its items."""
    merged: list[Finding | None] = []
    for finding in findings:
        for index, first in enumerate(merged):
            if first and first.severity is finding.severity and _have_one_cause(first, finding):
                merged[index] = replace(
                    first,
                    bytes_per_second=first.bytes_per_second + finding.bytes_per_second,
                    allocations_per_second=first.allocations_per_second + finding.allocations_per_second,
                )
                merged.append(None)
                break
        else:
            merged.append(finding)
    return merged


def _have_one_cause(one: Finding, other: Finding) -> bool:
    """Cycles that share a member, or chains that part only at the last block of one."""
    if not (one.chain and other.chain) or one.cycle != other.cycle:
        return False
    sites = [[(link.object.rpartition("made in ")[2], link.made_at) for link in f.chain[1:]] for f in (one, other)]
    if one.cycle:
        return not set(sites[0]).isdisjoint(sites[1])
    shorter, longer = sorted(sites, key=len)
    shared = max(1, len(shorter) - 1)
    return one.chain[0] == other.chain[0] and longer[:shared] == shorter[:shared]


def _with_chain(leak: NativeLeak, chain: FoundChain) -> Finding:
    explanation, fix, _ = advice.for_chain(leak.blamed, chain, is_one_buffer=not leak.growing.allocations)
    is_cycle = chain.holding.fate is Fate.CYCLE
    return replace(leak.finding, explanation=explanation + leak.other_sites, fix=fix, chain=chain.links, cycle=is_cycle)


def _with_python_lines(
    finding: Finding, blamed: BlamedStack, lines: tuple[PythonLine, ...], has_chain: bool
) -> Finding:
    """The blame stays with the extension only if its source is at hand."""
    python = tuple(line.frame() for line in (*lines[:-1][:_MOST_LIBRARY_LINES], lines[-1]))
    native = () if blamed.is_foreign_call else finding.stack[:_MOST_NATIVE_FRAMES]
    finding = replace(finding, stack=native + python)
    if finding.blame and finding.blame.source and native:
        return finding
    if blamed.is_foreign_call and not has_chain:
        return replace(finding, blame=python[-1].location, fix=advice.FOR_FOREIGN_BUFFER)
    callee = f"`{native[0].function}`" if native and native[0].function else "native code"
    callee = "a C function, through ctypes or cffi" if blamed.is_foreign_call else callee
    return replace(finding, blame=python[-1].location, explanation=f"leads to {callee}, which {finding.explanation}")
