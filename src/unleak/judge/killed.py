"""Gives a process that was killed a cause, from the last evidence. No error says what it had asked for."""

from dataclasses import replace

from unleak.findings import ErrorCause, OutOfMemory, Report, Severity
from unleak.heap.shape import HOST
from unleak.judge.events import LastSeen
from unleak.judge.exhaustion import cause_in_words, growth_found, growth_in_levels
from unleak.judge.total import largest_part
from unleak.sizes import size
from unleak.thresholds.growth import LARGE_GAIN
from unleak.thresholds.judging import CARD_SHARE

_SMALLER_STEP = "Use a smaller batch there, or work in chunks. `unleak peak` shows what a step needs."
_MORE_ROOM = "Look at what else ran on the machine or in the container, or ask for more memory."


def with_kill(report: Report, seen: LastSeen) -> Report:
    """Unchanged if the process's memory explains nothing, and the kernel has not said that it ran out."""
    growth = growth_found(HOST, report.findings) or +growth_in_levels(HOST, report.watched)
    grown, least = growth.total(), max(LARGE_GAIN, CARD_SHARE * seen.resident)
    steady_part = grown * seen.rise_seconds / seen.seconds if grown and seen.seconds else 0
    jump = seen.resident - seen.before_rise - steady_part
    error = OutOfMemory(HOST, resident=seen.resident, location=seen.line)
    last = f" It had {size(seen.resident)} resident."
    if grown >= max(least, jump):
        ((cause, _),) = growth.most_common(1)
        is_found = any(finding.severity is not Severity.NOTE for finding in report.findings)
        why, fix = cause_in_words(error, cause, size(grown), True, is_found)
        error = replace(error, cause=cause, explanation=why + largest_part(report.accounts) + last, fix=fix)
    elif jump >= least:
        why = (
            f"The cause is a jump: resident memory rose from {size(seen.before_rise)} to {size(seen.resident)} in the "
            f"last {max(seen.rise_seconds, 0.1):,.1f} s."
        )
        before = f" Steady growth had added {size(grown)}." if grown >= least else ""
        error = replace(error, cause=ErrorCause.LARGE_STEP, explanation=why + before, fix=_SMALLER_STEP)
    elif seen.is_by_kernel:
        why = f"Its own memory was not rising, so another process took the rest, or the limit is too low.{last}"
        error = replace(error, cause=ErrorCause.OTHER_PROCESS, explanation=why, fix=_MORE_ROOM, location=None)
    else:
        return report
    return replace(report, out_of_memory=error, steps_left=None, seconds_left=None)
