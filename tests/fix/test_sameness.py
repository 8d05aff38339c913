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
    assert "Seed its random generators" in doubt and ("use one worker" in doubt) == has_pool


def printing(stdout):
    return TrialRun(None, 0, False, 1.0, stdout, "", {})


def test_a_time_that_is_printed_is_left_out_of_the_comparison():
    expectation = Expectation(printing("0.31 s\n1560.0\ntook 17.2\n"), printing("0.29 s\n1560.0\ntook 18.4\n"))
    assert expectation.doubt == "" and "what varies" in expectation.evidence[1]
    assert expectation.difference(printing("0.35 s\n1560.0\ntook 16.0\n")) == ""
    assert expectation.difference(printing("0.35 s\n1561.0\ntook 16.0\n")) == "line 2 of stdout changed"


def test_a_program_that_shows_no_result_is_not_vouched_for():
    assert "prints too few results" in Expectation(printing("done\n"), printing("done\n")).doubt
