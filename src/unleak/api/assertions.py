"""Turns a report into the verdict of a test."""

from collections.abc import Callable, Collection
from numbers import Real

from unleak.api.results import ShownReport
from unleak.api.steps import STEPS, check
from unleak.findings import Severity, Verdict
from unleak.sizes import size


def assert_no_leak(step: Callable[[], object], *, tolerance: float = 0, steps: int = STEPS) -> None:
    """Fail with the report if calls of `step` keep more than `tolerance` bytes each."""
    __tracebackhide__ = True  # for pytest
    refuse_bad_tolerance(tolerance)
    if message := complaint(check(step, steps=steps), tolerance):
        raise AssertionError(message)


def refuse_bad_tolerance(tolerance: object) -> None:
    if not isinstance(tolerance, Real) or not float(tolerance) >= 0:
        raise ValueError("tolerance must be a number of bytes per step, 0 or more")


def complaint(report: ShownReport, tolerance: float, excused: Collection[str] = ()) -> str:
    """Nothing if the test passes. Plain data that the `excused` libraries store does not count."""
    if report.verdict is Verdict.INCONCLUSIVE:
        return f"it is not known whether this leaks\n{report}"
    stored = [f for f in report.findings if f.severity is Severity.GROWTH and f.library not in excused]
    growing = [f for f in report.findings if f.severity is Severity.LEAK] + stored
    rate = sum(finding.bytes_per_step for finding in growing)
    if rate <= tolerance:
        return ""
    beyond = f", and the tolerance is {size(round(tolerance))}" if tolerance else ""
    fingerprints = ", ".join(f'"{finding.fingerprint}"' for finding in growing)
    return (
        f"memory grows by {size(rate)} per step{beyond}\n\n{report}\n\n"
        f"To accept this, put it into pyproject.toml:\n\n[tool.unleak]\nignore = [{fingerprints}]"
    )
