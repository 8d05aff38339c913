"""For a free-threaded build, which `tests/versions.sh free-threaded` fetches: each way in says that it cannot look."""

import pytest

SENTENCE = "This is a free-threaded build of Python"


def test_run_refuses_before_the_program_starts(workspace):
    outcome = workspace.run(workspace.write("print('ran')"))
    assert (outcome.status, outcome.stdout, outcome.stderr.count("\n")) == (2, "", 1) and SENTENCE in outcome.stderr


def test_a_watched_loop_runs_and_is_inconclusive(workspace):
    outcome = workspace.python("-c", "import unleak; print(sum(unleak.watch(range(20))))")
    assert (outcome.status, outcome.stdout) == (0, "190\n") and f"inconclusive. {SENTENCE}" in outcome.stderr


@pytest.mark.parametrize("call", ["top()", "why([])", "assert_no_leak(int)"])
def test_a_question_raises(workspace, call):
    outcome = workspace.python("-c", f"import unleak; unleak.{call}")
    assert outcome.status == 1 and SENTENCE in outcome.stderr


def test_collect_leaves_everything(workspace):
    outcome = workspace.python("-c", "import unleak; print(*unleak.collect().left)")
    assert outcome.status == 0 and "free-threaded" in outcome.stdout
