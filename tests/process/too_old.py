"""For PyTorch 2.1 and pluggy 1.0, which `tests/versions.sh too-old` installs."""

import pluggy
import pytest
import torch

import unleak

REFUSAL = "unleak needs PyTorch 2.5 or later, and this is 2.1.2"


@pytest.mark.parametrize("question", [unleak.why, unleak.held, lambda _: unleak.top()])
def test_a_question_is_refused(question):
    with pytest.raises(RuntimeError, match=REFUSAL):
        question(torch.ones(3, requires_grad=True).exp())


def test_collect_and_check_say_why_they_do_nothing():
    assert unleak.collect().left == {REFUSAL: 0}
    assert unleak.check(lambda: torch.ones(3)).reason == f"{REFUSAL}."


def test_a_run_goes_on_unwatched(workspace):
    source = "import torch\nfor step in range(20):\n    torch.ones(3)\nprint('done')\n"
    outcome = workspace.run("--collect", workspace.write(source))
    assert (outcome.status, outcome.stdout, outcome.report["limits"]) == (0, "done\n", [f"{REFUSAL}."])
    assert "nothing to do" not in outcome.stderr


def test_the_marker_works_with_an_old_pluggy(workspace):
    source = """
        import pytest
        kept = []
        def test_plain():
            pass
        @pytest.mark.no_leak
        def test_leaky():
            kept.append(bytes(9_000))
    """
    outcome = workspace.python("-m", "pytest", workspace.write(source, "test_it.py"))
    assert pluggy.__version__ == "1.0.0" and "1 failed, 1 passed" in outcome.stdout and "9.0 kB" in outcome.stdout
