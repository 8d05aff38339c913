"""Gives an out-of-memory error its cause, with the figures that show it.

The shortfall is what the failed allocation lacked. Growth that exceeds it is the cause, since the program would have
got past this point without it. Otherwise the cause is whatever took a large share of the card without being used by
the program's arrays, if the allocation would have fitted there. If nothing did, the step needs more than there is.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from unleak.device_memory import Measure
from unleak.findings import ErrorCause, Finding, Kind, OutOfMemory, Report, Severity, WatchedLoop
from unleak.heap.shape import HOST
from unleak.judge.fingerprints import with_fingerprint
from unleak.series import Answer, Point, estimate
from unleak.sizes import size
from unleak.snapshot.device_growth import fragmentation
from unleak.thresholds.judging import CARD_SHARE, MAJOR_GAIN

_BY_KIND = {
    Kind.FRAGMENTATION: ErrorCause.FRAGMENTATION,
    Kind.DRIVER_GROWTH: ErrorCause.OUTSIDE_ALLOCATOR,
    Kind.SHARED_SEGMENTS: ErrorCause.OUTSIDE_ALLOCATOR,
}
_GROWTH_NAMES = {
    ErrorCause.LEAK: "a leak",
    ErrorCause.FRAGMENTATION: "fragmentation",
    ErrorCause.OUTSIDE_ALLOCATOR: "memory outside the allocator",
}


def with_cause(report: Report, error: OutOfMemory) -> Report:
    """`report` is that of the process which has run out. Fragmentation is a finding even if it did not grow."""
    error = explained(error, report.findings, report.watched)
    findings = report.findings
    if error.cause is ErrorCause.FRAGMENTATION:
        grown = [finding for finding in findings if finding.kind is Kind.FRAGMENTATION]
        found = grown[0] if grown else with_fingerprint(fragmentation(error.device, error.pinned_by), ())
        findings = (replace(found, severity=Severity.LEAK), *(finding for finding in findings if finding not in grown))
    return replace(report, findings=findings, out_of_memory=error, steps_left=None, seconds_left=None)


def explained(error: OutOfMemory, findings: Sequence[Finding], loops: Sequence[WatchedLoop]) -> OutOfMemory:
    shortfall = _shortfall(error)
    if error.requested is None:  # any growth would cover that, so it has to be large by itself
        shortfall = int(CARD_SHARE * (error.capacity or max((n for loop in loops for _, n in loop.history), default=0)))
    growth = growth_found(error.device, findings) or growth_in_levels(error.device, loops)
    grown = Counter({cause: nbytes for cause, nbytes in growth.items() if nbytes >= max(shortfall, MAJOR_GAIN)})
    least = max(shortfall, CARD_SHARE * (error.allowed or error.capacity or 0), 1)
    taken = Counter({cause: nbytes for cause, nbytes in _taken(error).items() if nbytes >= least})
    cause, nbytes = next(iter(grown.most_common() or taken.most_common()), (ErrorCause.LARGE_STEP, 0))
    is_found = any(finding.severity is not Severity.NOTE and finding.devices.get(error.device) for finding in findings)
    why, fix = cause_in_words(error, cause, size(nbytes), bool(grown), is_found)
    pinned_by = error.pinned_by if cause is ErrorCause.FRAGMENTATION else ()
    explanation = " ".join(filter(None, (why, _figures(error))))
    return replace(error, cause=cause, explanation=explanation, fix=fix, pinned_by=pinned_by)


def _shortfall(error: OutOfMemory) -> int:
    """Where the room is not known, as on the host, there is taken to be none."""
    rooms = [error.free] if error.free is not None else []
    rooms += [error.allowed - _in_allocator(error)] if _is_capped(error) and error.allowed is not None else []
    return max((error.requested or 0) - min(rooms, default=0), 0)


def _is_capped(error: OutOfMemory) -> bool:
    """Whether the process's own share of the card is what refused the allocation."""
    return error.allowed is not None and _in_allocator(error) + (error.requested or 0) > error.allowed


def growth_found(device: str, findings: Sequence[Finding]) -> Counter[ErrorCause]:
    grown = Counter[ErrorCause]()
    for finding in findings:
        if finding.severity is not Severity.NOTE and finding.history and finding.loop:
            steps = max(finding.loop.steps - finding.history[0][0], 1)
            grown[_BY_KIND.get(finding.kind, ErrorCause.LEAK)] += finding.devices.get(device, 0) * steps
    return +grown


def growth_in_levels(device: str, loops: Sequence[WatchedLoop]) -> Counter[ErrorCause]:
    """For growth that was too quick for a finding."""
    grown = Counter[ErrorCause]()
    for loop in loops:
        series = {each.measure: dict(each.history) for each in loop.devices if each.device == device}
        allocated, reserved = series.get(Measure.ALLOCATED, {}), series.get(Measure.RESERVED, {})
        driver = series.get(Measure.DRIVER, {})
        outside = {step: driver[step] - reserved[step] for step in driver if step in reserved}
        in_use = max(_gain(dict(loop.history)), _gain(dict(loop.charged))) if device == HOST else _gain(allocated)
        grown |= Counter({ErrorCause.LEAK: in_use, ErrorCause.OUTSIDE_ALLOCATOR: _gain(outside)})
    return grown


def _gain(levels: dict[int, int]) -> int:
    """Of a series that grows, or that is too short to tell but has risen at every step."""
    points = [Point(*reading) for reading in levels.items()]
    if (trend := estimate(points)).answer is Answer.GROWS:
        return int(trend.gain)
    rises = [after.value - before.value for before, after in itertools.pairwise(points)]
    del rises[-1:]  # the error has cut the last step short
    return int(max(min(rises), 0) * len(rises)) if len(rises) > 1 else 0  # one rise is warm-up


def _taken(error: OutOfMemory) -> dict[ErrorCause, int]:
    """What was on the card and of no use to the program's arrays."""
    taken = {}
    if error.reserved is not None and error.allocated is not None:
        taken[ErrorCause.FRAGMENTATION] = error.reserved - error.allocated
    if error.capacity is not None and error.free is not None and not _is_capped(error):
        in_use = error.capacity - error.free
        own = in_use if error.driver is None else error.driver
        taken |= {ErrorCause.OUTSIDE_ALLOCATOR: own - _in_allocator(error), ErrorCause.OTHER_PROCESS: in_use - own}
    return taken


def _in_allocator(error: OutOfMemory) -> int:
    return error.reserved or error.allocated or 0


def cause_in_words(
    error: OutOfMemory, cause: ErrorCause, amount: str, has_grown: bool, is_found: bool
) -> tuple[str, str]:
    """Why memory ran out, and what to do. The second is empty where a finding says that."""
    if cause is ErrorCause.LEAK or (has_grown and error.device == HOST):
        fits = ", without which the allocation would have fitted" * (error.requested is not None)
        why = f"The cause is {_GROWTH_NAMES[cause]}: the loop had added {amount}{fits}."
        return why, "" if is_found else "Run it with a smaller batch, so that it lasts for unleak to name the line."
    if cause is ErrorCause.FRAGMENTATION:
        pieces = size(error.reserved - error.allocated) if error.reserved and error.allocated else amount
        why = f"The cause is fragmentation: {pieces} was free, but only in pieces between blocks in use."
        return why, fragmentation(error.device, ()).fix
    if cause is ErrorCause.OUTSIDE_ALLOCATOR:
        whose = "other libraries" if error.driver is not None else "other libraries or processes"
        verb = "had gained" if has_grown else "had"
        why = f"The cause is memory outside the framework's allocator: {whose} {verb} {amount}."
        fix = "Find what else allocates on the GPU, such as CuPy, NCCL or a second framework, and limit it."
        return why, "" if has_grown and is_found else fix
    if cause is ErrorCause.OTHER_PROCESS:
        why = f"The cause is another process: others had {amount} of the card."
        return why, "`nvidia-smi` lists them. Stop them, or choose a free card with `CUDA_VISIBLE_DEVICES`."
    why = "The cause is a step that is too large: no steady growth and no waste explain it."
    return why, "Use a smaller batch. `unleak peak` shows what a step needs, and what could be freed earlier."


def _figures(error: OutOfMemory) -> str:
    def sizes(*parts: tuple[int | None, str]) -> str:
        return ", ".join(text.format(size(nbytes)) for nbytes, text in parts if nbytes is not None)

    sentences = (
        sizes((error.requested, "The program asked for {}")),
        sizes(
            (error.capacity, "The card has {}"),
            (error.free, "with {} free"),
            (error.allowed, "and the program may use {}"),
        ),
        sizes(
            (error.allocated, "{} was allocated"),
            (error.reserved, "{} was reserved"),
            (error.driver, "the driver counted {}"),
        ),
    )
    return " ".join(f"{sentence}." for sentence in sentences if sentence)
