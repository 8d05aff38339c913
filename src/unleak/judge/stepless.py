"""A program in which no steps were found is judged by its resident memory against time."""

from collections.abc import Sequence

from unleak.findings import Finding, Kind, Report, Severity
from unleak.protocol import NATIVE_COMMAND
from unleak.series import Answer, Point, estimate
from unleak.thresholds import children, judging

_EXPLANATION = "The process's memory grows steadily, but Python runs no loop in it, so the cause is unknown."
_FIX = f"Call `unleak.step()` wherever a step ends. If all the work is in compiled code, run `{NATIVE_COMMAND}`."


def judge_against_time(readings: Sequence[Point], free_memory: int) -> Report | None:
    """`readings` begin after its last import. None if they decide nothing."""
    seconds = readings[-1].step - readings[0].step if readings else 0.0
    if seconds < judging.LEAST_SECONDS:
        return None
    running = readings[: int((1 - children.ENDING_SHARE) * len(readings))]  # it frees everything as it ends
    trend = estimate(running, noise=children.LEAST_GAIN)
    if trend.answer is not Answer.GROWS:
        return Report(seconds=seconds) if trend.answer is Answer.FLAT else None
    start = readings[0]
    timeline = tuple((int(1000 * (time - start.step)), int(held - start.value)) for time, held, _ in running)
    rate = round(trend.rate)
    finding = Finding(Severity.GROWTH, Kind.NATIVE_GROWTH, _EXPLANATION, _FIX, bytes_per_second=rate, timeline=timeline)
    return Report(findings=(finding,), seconds=seconds, seconds_left=int(free_memory / trend.rate))
