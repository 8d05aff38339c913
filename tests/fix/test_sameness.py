"""What two runs of the unedited program can vouch for."""

import pytest

from unleak.fix.sameness import Expectation
from unleak.fix.trials import TrialRun


def run(outputs):
    """`outputs` has, for each rank and thread, those of each process."""
    results = {(*key, "output"): [dict(enumerate(own, 1)) for own in several] for key, several in outputs.items()}
    return TrialRun(None, 0, False, 1.0, "", "", results)


@pytest.mark.parametrize(
    ("outputs", "has_pool"),
    [
        (lambda a, b: {("", "main"): [[a, b]]}, False),
        (lambda a, b: {("0", "main"): [[a]], ("1", "main"): [[b]]}, False),
        (lambda a, b: {("", "main"): [[0.0, a], [0.5, b]]}, True),
        (lambda a, b: {("", "worker 0"): [[a]], ("", "worker 1"): [[b]]}, True),
    ],
    ids=["one process", "ranks", "processes", "threads"],
)
def test_a_seed_alone_is_not_the_advice_where_workers_share_the_tasks(outputs, has_pool):
    assert Expectation(run(outputs(1.0, 2.0)), run(outputs(1.0, 2.0))).doubt == ""
    doubt = Expectation(run(outputs(1.0, 2.0)), run(outputs(2.0, 1.0))).doubt
    assert "Seed its generators" in doubt and ("use one worker" in doubt) == has_pool
