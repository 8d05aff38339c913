"""Turns a report into a passed or failed test."""

from collections.abc import Callable, Collection
from numbers import Real

from unleak.api.results import ShownReport
from unleak.api.steps import STEPS, check
from unleak.findings import Severity, Verdict
from unleak.sizes import size


def assert_no_leak(step: Callable[[], object], *, tolerance: float = 0, steps: int = STEPS) -> None:
    """Call `step` repeatedly, and raise `AssertionError` with the report if memory grows.

    `step` takes no arguments. It is called once as a warm-up, and then `steps` times. The check fails if all findings
    together keep more than `tolerance` bytes per call, or if the result is inconclusive.
    """
    __tracebackhide__ = True  # for pytest
    refuse_bad_tolerance(tolerance)
    if message := complaint(check(step, steps=steps), tolerance):
        raise AssertionError(message)


def refuse_bad_tolerance(tolerance: object) -> None:
    if not isinstance(tolerance, Real) or not float(tolerance) >= 0:
        raise ValueError("tolerance must be a number of bytes per step, 0 or more")


def complaint(report: ShownReport, tolerance: float, excused: Collection[str] = ()) -> str:
    """The failure message, or "" if the test passes. Plain data that the `excused` libraries store is ignored."""
    if report.verdict is Verdict.INCONCLUSIVE:
        return f"unleak could not tell whether this leaks\n{report}"
    stored = [f for f in report.findings if f.severity is Severity.GROWTH and f.library not in excused]
    growing = [f for f in report.findings if f.severity is Severity.LEAK] + stored
    rate = sum(finding.bytes_per_step for finding in growing)
    if rate <= tolerance:
        return ""
    beyond = f", above the tolerance of {size(round(tolerance))}" if tolerance else ""
    fingerprints = ", ".join(f'"{finding.fingerprint}"' for finding in growing)
    return (
        f"memory grows by {size(rate)} per step{beyond}\n\n{report}\n\n"
        f"If that is intended, add this to pyproject.toml:\n\n[tool.unleak]\nignore = [{fingerprints}]"
    )
