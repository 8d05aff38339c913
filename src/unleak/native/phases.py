"""Finds the part of a run in which the program does its work: after start-up, and before it frees all at exit."""

import bisect
import itertools
import math
import statistics
from collections.abc import Iterator

from unleak.native.recording import Interval, Recording
from unleak.thresholds import native as thresholds

_IMPORT, _EXIT = "PyImport_ImportModuleLevelObject", "Py_FinalizeEx"


def working_intervals(recording: Recording) -> list[int]:
    """Their indices, in order."""
    intervals = recording.intervals[: _python_exit(recording)]
    in_import = _in_import(recording)
    most = thresholds.NEW_ADDRESSES_PER_SECOND * recording.interval_ms // 1000
    most = max(thresholds.FEWEST_NEW_ADDRESSES, min(most, thresholds.MOST_NEW_ADDRESSES))
    known = [0, *(interval.known_addresses for interval in intervals)]
    is_new_code = [after - before > most for before, after in itertools.pairwise(known)]
    is_importing = _importing(intervals, in_import)
    runs = itertools.groupby(range(len(intervals)), lambda index: is_new_code[index] or is_importing[index])
    stretches = [list(indices) for is_starting, indices in runs if not is_starting]

    def is_pause(stretch: list[int]) -> bool:
        """Within an import, as when a large library is loaded."""
        stacks = [stack for index in stretch for stack in intervals[index].stacks]
        importing = sum(in_import[stack] for stack in stacks)
        return any(is_importing[stretch[-1] :]) and importing >= thresholds.IMPORT_PAUSE_SHARE * len(stacks)

    stretches = [stretch for stretch in stretches if not is_pause(stretch)]
    if not stretches:
        return []
    least = thresholds.START_UP_PAUSE_SHARE * max(map(len, stretches))
    stretches = list(itertools.dropwhile(lambda stretch: len(stretch) < least, stretches))
    indices = [index for stretch in stretches for index in stretch if index not in recording.stalled]
    return indices and indices[: _before_exit([intervals[index] for index in indices])]


def _python_exit(recording: Recording) -> int:
    """The interval in which Python starts its long clean-up. Without one, the last, which is incomplete."""
    intervals = recording.intervals
    address = next(_addresses_in(_EXIT, recording), math.inf)
    first = bisect.bisect(intervals, address, key=lambda interval: interval.known_addresses)
    # It first waits for other threads, which may do all the work.
    busy = itertools.takewhile(lambda i: 0 < i.allocations >= i.frees / thresholds.EXIT_FREES, intervals[first + 1 :])
    waiting = sum(1 for _ in busy)
    has_threads = waiting * recording.interval_ms / 1000 >= thresholds.THREAD_SECONDS
    return min(first + (waiting if has_threads else 0), len(intervals) - 1)


def _addresses_in(function: str, recording: Recording) -> Iterator[int]:
    name = recording.texts.index(function) if function in recording.texts else None
    return (index for index, numbers in enumerate(recording.addresses) if name in numbers[2::3])


def _importing(intervals: list[Interval], in_import: bytearray) -> list[bool]:
    """For each, whether Python's import made many allocations in it that lasted."""
    if 1 not in in_import:
        return [False] * len(intervals)
    return [
        sum(count for stack, count in zip(interval.stacks, interval.counts, strict=True) if in_import[stack])
        > thresholds.IMPORT_ALLOCATIONS
        for interval in intervals
    ]


def _in_import(recording: Recording) -> bytearray:
    """For each stack, whether it runs through Python's import."""
    flags = bytearray(1)
    if imports := set(_addresses_in(_IMPORT, recording)):
        for address, caller in zip(recording.stack_addresses[1:], recording.stack_callers[1:], strict=False):
            flags.append(flags[caller] or address in imports)
    return flags.ljust(len(recording.stack_addresses), b"\0")


def _before_exit(intervals: list[Interval]) -> int:
    """How many come before the last ones, which mostly free. A long pause is not part of those: it is a plateau."""
    idle = thresholds.EXIT_IDLE_SHARE * statistics.median(interval.allocations for interval in intervals)
    count = len(intervals)
    for index, interval in reversed(list(enumerate(intervals))):
        if interval.frees > thresholds.EXIT_FREES * interval.allocations:
            count = index
        elif interval.allocations > idle or count - index > thresholds.EXIT_PAUSE_SHARE * len(intervals):
            break
    return count if count >= (1 - thresholds.LONGEST_EXIT_SHARE) * len(intervals) else len(intervals)
