"""`@pytest.mark.no_leak`. The rest of unleak is imported only for a test that has the marker."""

from collections.abc import Generator

import pytest

_SIGNATURE = "no_leak(*, tolerance=0, steps=50)"
_RUNNER = ("_pytest", "pluggy")  # they keep every log record and warning until the test ends


def pytest_configure(config: pytest.Config) -> None:
    summary = "repeat the test, and fail if it keeps more than `tolerance` bytes each time."
    config.addinivalue_line("markers", f"{_SIGNATURE}: {summary}")


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """The ordinary run of the test is the warm-up."""
    marker = item.get_closest_marker("no_leak")
    if marker is None:
        return (yield)
    from unleak import accepted
    from unleak.api import assertions, steps
    from unleak.heap.roots import Anchor, Root

    tolerance, count = marker.kwargs.get("tolerance", 0), marker.kwargs.get("steps", steps.STEPS)
    problem = ""
    try:
        if marker.args or marker.kwargs.keys() - {"tolerance", "steps"}:
            raise ValueError(f"the marker is written {_SIGNATURE}")
        assertions.refuse_bad_tolerance(tolerance)
        steps.refuse_bad_arguments(item.runtest, count)
        fingerprints = accepted.fingerprints(item.path.parent)
    except ValueError as error:
        problem = f"no_leak: {error}"
    if not problem:
        yield
        fixtures = [*getattr(item, "funcargs", {}).items(), ("self", getattr(item, "instance", None))]
        own = [(name, value) for name, value in fixtures if type(value).__module__.partition(".")[0] not in _RUNNER]
        subjects = [Root(Anchor.LOCAL, getattr(item, "originalname", item.name), own)]
        report = steps.repeat(
            item.runtest, count, (str(item.path), (item.location[1] or 0) + 1), subjects, fingerprints
        )
        problem = assertions.complaint(report, tolerance, excused=_RUNNER)
    if problem:
        pytest.fail(problem, pytrace=False)
