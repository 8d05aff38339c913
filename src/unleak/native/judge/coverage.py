"""Reasons why a recording without a leak still does not show that the program is clean."""

import itertools

from unleak.native.events import Activity, ChildUsage, ProgramRecording
from unleak.native.judge import trends
from unleak.native.judge.suspects import Work
from unleak.series import Answer
from unleak.thresholds import native as thresholds

IN_FRONT = "Put `unleak native --` directly in front of the program that does the work."
_CLOSED = (
    "That happens when a program closes heaptrack's file descriptor, or is setuid. Run it in the foreground, without "
    "special privileges."
)


def unrecorded(program: ProgramRecording) -> str:
    """Why the recording misses much of what the program did, or an empty string."""
    activity, name = program.history.activity, program.name
    covered = activity.milliseconds / 1000
    if program.write_error:
        return f"The recording could not be written: {program.write_error}. Set TMPDIR to a folder with free space."
    if program.successor:
        return f"{name} replaced itself with {program.successor}, which heaptrack does not record. {IN_FRONT}"
    child = child_name(program.children)
    if child and (_is_idle(activity) or _work_more(program.children)):
        return f"{name} left the work to {child}, and heaptrack does not record child processes. {IN_FRONT}"
    if program.was_interrupted:
        return f"unleak was interrupted after reading {covered:.1f} s of the recording. Run it again and let it finish."
    # heaptrack's clock starts later than the program. A gap too brief for any growth to count does not matter.
    if covered < (1 - thresholds.UNCERTAIN_SHARE) * program.seconds - thresholds.UNFLUSHED_SECONDS:
        status = program.interpreter_status
        cause = f"heaptrack_interpret failed with status {status}. Run it again." if status else _CLOSED
        return f"The recording covers only {covered:.1f} s of the program's {program.seconds:.1f} s. {cause}"
    return ""


def child_name(children: ChildUsage) -> str:
    """The name of a child process that matters: one that lived long enough to leak, or did most of the work."""
    matters = children.present_share > thresholds.CERTAIN_SHARE or _work_more(children)
    return (children.name or "a child process") if matters else ""


def _work_more(children: ChildUsage) -> bool:
    """Children that ran for less time than a verdict needs are only helpers."""
    least = max(thresholds.CHILD_CPU_FACTOR * children.parent_cpu_seconds, thresholds.FEWEST_SECONDS)
    return children.cpu_seconds > least


def _is_idle(activity: Activity) -> bool:
    latest = activity.intervals[trends.late_part(0, len(activity.intervals)) :]
    return sum(interval.allocations for interval in latest) < thresholds.IDLE_ALLOCATIONS * len(latest)


def too_short(activity: Activity, work: Work) -> str:
    if not work.is_too_short:
        return ""
    return (
        f"The run was too short to judge: only {work.seconds:.2f} s of its {activity.milliseconds / 1000:.2f} s came "
        "after start-up and before exit. Let the program work for at least a few seconds."
    )


def outside_malloc(activity: Activity, work: Work) -> str:
    """Describes growth of resident memory that the recorded allocations do not explain."""
    if not work.intervals:
        return ""
    intervals = activity.intervals
    allocated = itertools.accumulate((interval.gained_bytes for interval in intervals), initial=0)
    # An allocator keeps the pages of what has been freed, so resident memory follows the peak.
    peaks = list(itertools.accumulate(allocated, max))[1:]
    explained = [peaks[i] + thresholds.STACK_BYTES * interval.known_stacks for i, interval in enumerate(intervals)]
    trend = trends.measure([max(0, intervals[index].resident_bytes - explained[index]) for index in work.intervals])
    if trend.answer is Answer.FLAT or not work.has_lasted(trend) or trend.gain < thresholds.LEAST_OUTSIDE_MALLOC:
        return ""
    return (
        f"Resident memory grew by {trend.rate / work.tick / 1e6:.1f} MB per second, but not through `malloc`, "
        "which is all that heaptrack sees. If the program has its own allocator, such as jemalloc, build it with "
        "the system allocator. Otherwise look at what it maps with `mmap`."
    )
