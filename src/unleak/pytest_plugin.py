"""`@pytest.mark.no_leak`. The rest of unleak is imported only for a test that has the marker."""

from collections.abc import Mapping, Sequence
from typing import Any

import pytest

_SIGNATURE = "no_leak(*, tolerance=0, steps=50)"
_RUNNER = ("_pytest", "pluggy")  # these keep every log record and warning until the test ends


def pytest_configure(config: "pytest.Config") -> None:
    summary = "repeat the test `steps` times, and fail if memory grows by more than `tolerance` bytes each time."
    config.addinivalue_line("markers", f"{_SIGNATURE}: {summary}")


@pytest.hookimpl(trylast=True)  # not a hook wrapper, because old versions of pluggy declare those differently
def pytest_runtest_call(item: pytest.Item) -> None:
    """Repeat a marked test. pytest has just run it once, which serves as the warm-up."""
    if (marker := item.get_closest_marker("no_leak")) and (problem := _problem(item, marker.args, marker.kwargs)):
        pytest.fail(problem, pytrace=False)


def _problem(item: pytest.Item, arguments: Sequence[object], options: Mapping[str, Any]) -> str:
    from unleak.shadowing import standard_modules

    with standard_modules():
        from unleak import accepted
        from unleak.api import assertions, steps
        from unleak.heap.roots import Anchor, Root

    tolerance, count = options.get("tolerance", 0), options.get("steps", steps.STEPS)
    try:
        if arguments or options.keys() - {"tolerance", "steps"}:
            raise ValueError(f"the marker takes only these keyword arguments: {_SIGNATURE}")
        assertions.refuse_bad_tolerance(tolerance)
        steps.refuse_bad_arguments(item.runtest, count)
        fingerprints = accepted.fingerprints(item.path.parent)
    except ValueError as error:
        return f"no_leak: {error}"
    fixtures = [*getattr(item, "funcargs", {}).items(), ("self", getattr(item, "instance", None))]
    own = [(name, value) for name, value in fixtures if type(value).__module__.partition(".")[0] not in _RUNNER]
    subjects = [Root(Anchor.LOCAL, getattr(item, "originalname", item.name), own)]

    def run_again() -> None:
        # An `IsolatedAsyncioTestCase` expects to run once, and would refuse to make a second event loop.
        if hasattr(instance := getattr(item, "instance", None), "_asyncioRunner"):
            vars(instance)["_asyncioRunner"] = None
        item.runtest()

    report = steps.repeat(run_again, count, (str(item.path), (item.location[1] or 0) + 1), subjects, fingerprints)
    return assertions.complaint(report, tolerance, excused=_RUNNER)
