"""Every reason why a Python process without findings cannot be called clean.

Each function returns the report with one doubt, which is empty if there is none. Where the loop that matters was not
judged, the report loses what other loops showed, since those only prepared for it.
"""

from dataclasses import replace

from unleak.findings import ErrorCause, Loop, Report, Severity, Verdict, WatchedLoop
from unleak.host_memory import CHARGED
from unleak.judge.assessment import Assessment
from unleak.judge.coverage import Coverage
from unleak.judge.events import Outcome
from unleak.judge.history import is_enough
from unleak.judge.nests import NestRecord, loop_of, watched
from unleak.judge.reruns import doubt_about_reruns
from unleak.judge.stepless import judge_against_time
from unleak.judge.total import doubt_about_total
from unleak.protocol import LoopState
from unleak.series import Point, estimate
from unleak.sizes import size
from unleak.thresholds.growth import LEAST_ALLOCATED_GAIN
from unleak.thresholds.judging import LARGE_BOUND, LEAST_DATA_RATE
from unleak.thresholds.pacing import FEWEST_STEPS
from unleak.thresholds.series import ENOUGH_RISES

_RUN_LONGER = "Let it run for longer."
_NAME_THE_LOOP = "name it: --loop FILE:LINE."


def about_snapshots(report: Report, assessment: Assessment) -> tuple[Report, str]:
    """For a process whose snapshots could be compared."""
    main, busiest = assessment.main_nest(), max(assessment.nests.values(), key=lambda nest: nest.importance)
    if busiest.moment.work and not main.moment.work and not any(f.severity is Severity.LEAK for f in report.findings):
        loop = busiest.loop(busiest.moment.pacer)
        return Report(loop=loop, limits=report.limits), _too_few_steps(f"`{loop.location.source}`", loop)
    least_rate = assessment.criteria.least_data_rate
    for nest, growth in assessment.suspects():
        if not (growth.key in nest.drafts or growth.is_temporary) and is_enough(growth.trend, least_rate):
            return report, "Memory grows, but the snapshot that should have explained it failed. Run it again."
    return report, _undecided(main) or doubt_about_reruns(assessment.nests.values(), least_rate)


def without_snapshots(coverage: Coverage, assessment: Assessment) -> tuple[Report, str]:
    """For a process in which no loop had enough snapshots. Its total memory may still settle the verdict."""
    status, state, outside = coverage.status, coverage.status.longest_loop, coverage.outside
    report = Report(loop=loop_of(state) if state else None)
    if status.out_of_memory:
        report = replace(report, watched=(watched(state),) if state and state.levels else ())
        return report, "Memory ran out before there were enough steps to compare."
    if coverage.failures or (coverage.limits() and not status.is_idle):
        return report, "The program's steps could not be analysed, for the reason below."
    readings = [reading for reading in outside.resident if status.imported_at <= reading.step <= status.ended_at]
    against_time = judge_against_time(readings, outside.free_memory)
    if against_time and (state is None or (status.is_idle and against_time.findings)):
        return against_time, ""
    if state is None:
        return report, f"No loop was found, so there are no steps to compare. If there is one, {_NAME_THE_LOOP}"
    if state.iterations < FEWEST_STEPS:
        return report, _too_few_steps("the longest loop", loop_of(state))
    if status.is_idle or _is_nearly_idle(state, coverage, assessment):
        return Report(loop=report.loop, watched=(watched(state),)), ""
    return report, f"Too few snapshots could be taken of the loop. {_RUN_LONGER}"


def about_unwatched_time(report: Report, coverage: Coverage, assessment: Assessment) -> tuple[Report, str]:
    """For any process. `report` has the verdict on the part of the run that was watched."""
    status = coverage.status
    # Every step of a loop that records graphs makes at least one node.
    has_missed_work = status.unseen_nodes >= FEWEST_STEPS and not assessment.has_seen_work
    if has_missed_work and not coverage.has_stopped_watching and report.verdict is not Verdict.LEAK:
        doubt = "The loop that uses the framework was over before unleak saw it. To have it watched from its start, "
        return Report(limits=report.limits), doubt + _NAME_THE_LOOP
    if report.verdict is not Verdict.CLEAN:
        return report, ""
    main = assessment.main_nest() if assessment.judged_nests() else None
    if report.out_of_memory and report.out_of_memory.cause is ErrorCause.LEAK:
        return report, "Memory grew until it ran out, but the snapshots do not show what holds it."
    if report.out_of_memory and report.out_of_memory.resident is not None:
        return report, "Nothing had grown steadily, but the process was killed."
    if coverage.has_stopped_watching:
        return report, "Nothing had grown when unleak stopped watching, but the rest of the run was not seen."
    has_grown = any(_has_grown(loop, report) for loop in report.watched)
    if has_grown and coverage.has_dropped_latest:
        return report, f"Memory grew, and the last snapshots were dropped to save memory or time. {_RUN_LONGER}"
    if has_grown and status.lacks_snapshots:
        return report, "Memory grew after the last snapshot, so unleak cannot say what holds it."
    if status.has_long_step:
        return Report(limits=report.limits), "A thread was busy, but finished too few steps to compare."
    return report, doubt_about_total(report, status, main)


def _has_grown(loop: WatchedLoop, report: Report) -> bool:
    """In a way that one more snapshot could have made a finding. A few more free blocks would not be one."""
    # unleak's own notes add up to some kilobytes for each of a few long steps.
    least_rate = max(LEAST_DATA_RATE, LEAST_ALLOCATED_GAIN / loop.loop.steps)
    is_near_snapshot = any(
        total - account.charged < LARGE_BOUND for _, total in loop.charged[-1:] for account in report.accounts[-1:]
    )
    is_settling = is_near_snapshot and estimate([Point(*reading) for reading in loop.history]).rate < least_rate
    return any(memory.bytes_per_step >= least_rate for memory in (loop.devices if is_settling else loop.memories))


def _too_few_steps(subject: str, loop: Loop) -> str:
    return f"Too few steps: {subject} ran {loop.steps}. Let it run for {FEWEST_STEPS} or more."


def _undecided(main: NestRecord) -> str:
    if not main.undecided:
        return ""
    path, key, trend = main.undecided[0]
    loop, subject = main.loop(key), f"`{path}`" if path else "Memory that no Python object holds"
    steps = max(loop.steps + int(trend.steps), ENOUGH_RISES + 1)
    return (
        f"{subject} gained {size(int(trend.gain))} in the last {int(trend.steps):,} steps of "
        f"`{loop.location.source}`, and it is too soon to tell whether that goes on. "
        f"Let it run for {steps:,} steps or more."
    )


def _is_nearly_idle(state: LoopState, coverage: Coverage, assessment: Assessment) -> bool:
    """A loop that allocates nothing gets no snapshots. Noise can start them just before it ends, too late."""
    bound = watched(replace(state, levels_apart=state.levels_apart | {CHARGED: ()})).widest_bound
    has_work = any(nest.moment.work for nest in assessment.nests.values())
    return bound is not None and bound < LEAST_DATA_RATE and coverage.snapshots[Outcome.JUDGED] > 0 and not has_work
