"""`--steps`, `--max-growth` and `unleak.step()`, and programs that give no other hold."""

import pytest

from unleak.cli.run import _excess
from unleak.findings import Location, Report, Verdict
from unleak.judge.nests import watched
from unleak.protocol import LoopState

ENDLESS = """
    import itertools
    kept = []
    data = [torch.randn(50, 50) for _ in range(100)]
    try:
        for step in itertools.count(1):
            kept.append(model(batch()).mean(){})
    finally:
        print(step)
"""


@pytest.mark.parametrize(("ending", "verdict", "status"), [("", "leak", 3), (".item()", "clean", 0)])
def test_steps_ends_an_endless_run_with_a_verdict(workspace, ending, verdict, status):
    outcome = workspace.diagnose(ENDLESS.format(ending), "--steps", "40")
    assert (outcome.verdict, outcome.status, outcome.stdout) == (verdict, status, "40\n"), outcome.stderr
    assert outcome.report["loop"]["steps"] == 40 and "--steps" in outcome.report["ending"]


@pytest.mark.parametrize(("size", "limit", "status"), [(600, "200", 3), (600, "1kB", 0), (9_000, "0.5KiB", 3)])
def test_max_growth_fails_on_any_growth_above_it(workspace, size, limit, status):
    source = f"kept = []\nfor step in range(60):\n    kept.append(bytes({size}))\n    model(batch())"
    outcome = workspace.diagnose(source, "--max-growth", limit)
    assert outcome.status == status and ("--max-growth allows" in outcome.report["ending"]) == bool(status)


@pytest.mark.parametrize(("limit", "fails"), [(500, True), (900, False)])
def test_max_growth_does_not_count_what_snapshots_leave_on_the_meter(limit, fails):
    snapshots = (2, 5, 8, 11, 20, 32, 46)
    history = tuple((step, 700 * step + 3_500 * sum(step > taken for taken in snapshots)) for step in range(1, 61))
    evidence = watched(LoopState(Location("train.py", 1), None, 60, 60, levels=history))
    assert evidence.bytes_per_step > 900
    assert bool(_excess(Report(Verdict.CLEAN, watched=(evidence,)), limit)) == fails


@pytest.mark.parametrize("option", [("--steps", "3"), ("--steps", "many"), ("--max-growth", "5 apples")])
def test_a_bad_value_is_refused(workspace, option):
    outcome = workspace.run(*option, workspace.write("print('ran')"))
    assert (outcome.status, outcome.stdout) == (2, "") and option[1] in outcome.stderr


MARKED = """
    import unleak
    kept = []
    def on_request(count):
        for part in range(count):
            kept.append(model(batch()).mean(){})
        unleak.step()
    for request in range(30):
        on_request(15)
    print(len(kept))
"""


@pytest.mark.parametrize(("ending", "verdict"), [("", "leak"), (".item()", "clean")])
def test_marked_steps_are_the_only_ones(workspace, ending, verdict):
    outcome = workspace.diagnose(MARKED.format(ending))
    loop = outcome.report["loop"]
    assert (outcome.verdict, loop["steps"], loop["location"]["source"]) == (verdict, 30, "unleak.step()"), (
        outcome.stderr
    )
    if verdict == "leak":
        assert outcome.finding["bytes_per_step"] == pytest.approx(15 * 128 * (64 + 256) * 4, rel=0.1)
        assert outcome.finding["blame"]["source"].startswith("kept.append")


def test_steps_counts_marked_steps(workspace):
    outcome = workspace.diagnose(MARKED.format(".item()"), "--steps", "20")
    assert (outcome.verdict, outcome.report["loop"]["steps"], outcome.stdout) == ("clean", 20, "")


def test_a_mark_outside_unleak_loads_nothing_and_does_nothing(workspace):
    source = "import sys, unleak\nunleak.step()\nprint(sorted(name for name in sys.modules if 'unleak.' in name))"
    outcome = workspace.python(workspace.write(source))
    assert (outcome.stdout, outcome.stderr) == ("['unleak.api', 'unleak.api.marks', 'unleak.shadowing']\n", "")


@pytest.mark.parametrize(("sink", "verdict"), [("list", "growth"), ("all", "clean")])
def test_work_without_any_step_is_measured_against_time(workspace, sink, verdict):
    outcome = workspace.diagnose(
        f"""
        import itertools, operator, time
        pauses, blocks = map(time.sleep, [0.05] * 100), map(bytearray, [b"x" * 1_000_000] * 100)
        {sink}(map(operator.itemgetter(1), zip(pauses, blocks)))
        """,
        prelude="",
    )
    assert outcome.verdict == verdict and outcome.report["seconds"] > 3, outcome.stderr
