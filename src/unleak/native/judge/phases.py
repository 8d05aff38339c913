"""Finds the program's work: the part of the run after start-up, and before it frees everything at exit."""

import itertools
import statistics

from unleak.native.events import Activity, IntervalTotals
from unleak.thresholds import native as thresholds
from unleak.thresholds import series


def working_intervals(activity: Activity) -> list[int]:
    """The indices of the intervals to judge, in order."""
    intervals = activity.intervals[: _end(activity)]
    most_new = min(thresholds.NEW_ADDRESSES_PER_SECOND * activity.interval_ms / 1000, thresholds.MOST_NEW_ADDRESSES)
    is_importing = [interval.imported_blocks > thresholds.IMPORT_ALLOCATIONS for interval in intervals]
    runs = itertools.groupby(range(len(intervals)), lambda i: intervals[i].new_addresses > most_new or is_importing[i])
    stretches = [list(indices) for is_starting, indices in runs if not is_starting]

    def is_pause_in_import(stretch: list[int]) -> bool:
        """Loading a large shared library allocates little, but is still start-up."""
        importing = sum(intervals[index].importing_stacks for index in stretch)
        changed = sum(intervals[index].changed_stacks for index in stretch)
        return any(is_importing[stretch[-1] :]) and importing >= thresholds.IMPORT_PAUSE_SHARE * changed

    stretches = [stretch for stretch in stretches if not is_pause_in_import(stretch)]
    if not stretches:
        return []
    least = thresholds.START_UP_PAUSE_SHARE * max(map(len, stretches))
    stretches = list(itertools.dropwhile(lambda stretch: len(stretch) < least, stretches))
    indices = [index for stretch in stretches for index in stretch if not intervals[index].is_stalled]
    return indices and indices[: _before_exit([intervals[index] for index in indices])]


def _end(activity: Activity) -> int:
    """The interval in which Python starts its long clean-up. In other programs the last one, which is incomplete."""
    last = len(activity.intervals) - 1
    if activity.python_exit is None:
        return last
    # Python first waits for the other threads, which may do all the work.
    later = activity.intervals[activity.python_exit + 1 :]
    waiting = list(itertools.takewhile(lambda interval: not _is_clean_up(interval), later))
    busy_seconds = sum(interval.allocations > 0 for interval in waiting) * activity.interval_ms / 1000
    return min(activity.python_exit + (len(waiting) if busy_seconds >= thresholds.FEWEST_SECONDS else 0), last)


def _is_clean_up(interval: IntervalTotals) -> bool:
    return interval.frees > thresholds.EXIT_FREES * interval.allocations


def _before_exit(intervals: list[IntervalTotals]) -> int:
    """How many intervals come before the final clean-up. A pause that is long enough to show flat memory is work."""
    idle = thresholds.EXIT_IDLE_SHARE * statistics.median(interval.allocations for interval in intervals)
    count = len(intervals)
    for index, interval in reversed(list(enumerate(intervals))):
        if _is_clean_up(interval):
            count = index
        elif interval.allocations > idle or count - index > series.LEVEL_SHARE * len(intervals):
            break
    return count if count >= (1 - thresholds.LONGEST_EXIT_SHARE) * len(intervals) else len(intervals)
