"""`unleak.watch`, `unleak.check` and `unleak.assert_no_leak`."""

import json
import signal
import sys

import pytest
from conftest import HAS_MONITORING, TORCH, WAIT_FOR_SNAPSHOTS

PRELUDE = TORCH + "import unleak\n"
LOOP = """
    def evaluate():
        losses = []
        for step in unleak.watch(range(40)):
            loss = model(batch()).pow(2).mean()
            losses.append({stored})
            {last}
    evaluate()
"""
STEP = """
    losses = []
    def step():
        loss = model(batch()).pow(2).mean()
        losses.append({stored})
"""


def run(workspace, source, *options, prelude=PRELUDE):
    return workspace.python(*options, workspace.write(source, prelude=prelude))


def test_watch_reports_a_leak_when_the_loop_ends(workspace):
    outcome = run(workspace, LOOP.format(stored="loss", last=""))
    assert outcome.status == 0 and outcome.stdout == ""
    assert "LEAK, 174" in outcome.stderr and "losses.append(loss)" in outcome.stderr
    assert "torch.no_grad()" in outcome.stderr and "local of evaluate()" in outcome.stderr


def test_watch_calls_the_healthy_twin_clean(workspace):
    """Over 40 steps the meter's noise can pass 1 kB a step, and a clean report then has other words."""
    outcome = run(workspace, LOOP.format(stored="loss.item()", last="").replace("range(40)", "range(200)"))
    assert "unleak: clean. Growth is under" in outcome.stderr and "per step over 200 steps" in outcome.stderr


@pytest.mark.parametrize(
    ("ending", "status"),
    [("break", 0), ("1 / 0", 1), ("raise KeyboardInterrupt", -signal.SIGINT), ("os.kill(os.getpid(), 9)", -9)],
)
def test_watch_reports_however_the_loop_ends(workspace, ending, status):
    last = f"if step == 30: import os; wait_for_snapshots(); {ending}"
    outcome = run(workspace, WAIT_FOR_SNAPSHOTS + "if 1:" + LOOP.format(stored="loss", last=last))
    assert outcome.status == status
    assert outcome.stderr.count("losses.append(loss)") == 1, outcome.stderr


def test_watch_changes_nothing_and_keeps_nothing(workspace):
    outcome = run(
        workspace,
        """
        import gc, sys, threading, weakref, psutil
        gc.disable()
        class Batches:
            def __len__(self): return 15
            def __iter__(self): return (torch.randn(3) for _ in range(15))
        watched = unleak.watch(Batches())
        assert len(watched) == 15
        for epoch in range(2):
            for x in watched:
                reference = weakref.ref(x)
                del x
                assert reference() is None
            assert watched.report.verdict == "clean" and watched.report.loop.steps == 15
        assert sys.gettrace() is None and threading.active_count() == 1 and not psutil.Process().children()
        after = torch.rand(())
        torch.manual_seed(0); nn.Linear(64, 256), nn.Linear(256, 8), list(Batches()), list(Batches())
        assert after == torch.rand(())
        """,
    )
    assert outcome.status == 0, outcome.stderr


def test_watch_sees_a_leak_that_starts_late_in_a_loader_with_workers(workspace):
    outcome = run(
        workspace,
        """
        import time
        losses = []
        loader = torch.utils.data.DataLoader(range(500), num_workers=1, multiprocessing_context="fork")
        for step, x in enumerate(unleak.watch(loader)):
            loss = model(batch()).sum()
            time.sleep(0.004)
            if step > 300:
                losses.append(loss)
        """,
    )
    assert "unleak: LEAK, 1" in outcome.stderr and "losses.append(loss)" in outcome.stderr


def test_a_short_watch_is_inconclusive(workspace):
    outcome = run(workspace, "list(unleak.watch(range(3)))\n", prelude="import unleak\n")
    assert "inconclusive. Too few steps: the longest loop ran 3" in outcome.stderr


def test_a_watch_that_cannot_start_lets_the_loop_run(workspace):
    outcome = run(
        workspace, "sys.executable = None\nprint(sum(unleak.watch(range(20))))", prelude="import sys, unleak\n"
    )
    assert (outcome.status, outcome.stdout) == (0, "190\n") and "inconclusive. unleak could not start" in outcome.stderr


def test_watch_leaves_another_tracer_alone_and_still_names_the_holder(workspace):
    source = "import sys; mine = lambda *_: None; sys.settrace(mine)\nif 1:" + LOOP.format(stored="loss", last="")
    outcome = run(workspace, source + "assert sys.gettrace() is mine\n")
    assert outcome.status == 0 and "LEAK" in outcome.stderr and "local of evaluate()" in outcome.stderr
    assert ("coverage tool" not in outcome.stderr) == ("Backward never runs" in outcome.stderr) == HAS_MONITORING


def test_watch_leaves_the_report_to_unleak_run(workspace):
    outcome = workspace.diagnose(LOOP.format(stored="loss", last=""), prelude=PRELUDE)
    assert outcome.verdict == "leak" and outcome.stderr.count("losses.append(loss)") == 1


@pytest.mark.parametrize(("stored", "verdict"), [("loss", "leak"), ("batch()", "growth"), ("loss.item()", "clean")])
def test_check_returns_the_report(workspace, stored, verdict):
    outcome = run(
        workspace, STEP.format(stored=stored) + "    print(unleak.check(step, steps=20).to_json(), len(losses))"
    )
    text, _, calls = outcome.stdout.rpartition("\n ")
    report = json.loads(text)
    assert (report["verdict"], report["loop"]["steps"], int(calls), outcome.stderr) == (verdict, 20, 21, "")
    assert [f["blame"]["source"] for f in report["findings"]] == [f"losses.append({stored})"][: verdict != "clean"]


def test_check_reaches_a_holder_that_only_the_step_holds(workspace):
    outcome = run(
        workspace,
        """
        class Trainer:
            total = 0
            def step(self):
                loss = model(batch()).sum()
                loss.backward()
                self.total += loss
        print(unleak.check(Trainer().step))
        """,
    )
    assert "adds a value that has a graph to `self.total`" in outcome.stdout


def test_an_error_in_the_step_reaches_the_caller_after_the_report(workspace):
    source = STEP.format(stored="loss") + "        if len(losses) == 30: torch.empty(1 << 46)\n    unleak.check(step)"
    outcome = run(workspace, source)
    report, _, error = outcome.stderr.partition("Traceback")
    assert (
        "LEAK" in report and "What held the most memory when it ran out" in report and "can't allocate memory" in error
    )


def test_the_assertion_has_a_tolerance_and_honours_fingerprints(workspace):
    source = (
        STEP.format(stored="loss") + "    import sys; unleak.assert_no_leak(step, tolerance=int(sys.argv[1]), steps=12)"
    )
    program = workspace.write(source, prelude=PRELUDE)
    assert workspace.python(program, "190000").status == 0
    failed = workspace.python(program, "150000")
    assert "AssertionError: memory grows by 174" in failed.stderr and "losses.append(loss)" in failed.stderr
    settings = failed.stderr[failed.stderr.index("[tool.unleak]") :]
    (workspace.folder / "pyproject.toml").write_text(settings, encoding="utf-8-sig", newline="\r\n")
    workspace.write(source, prelude=PRELUDE + "\n\n# The line has moved.\n")
    assert workspace.python(program, "0").status == 0
    workspace.write(STEP.format(stored="loss") + "    for _ in range(20): step()", prelude=PRELUDE)
    accepted = workspace.run(program)
    assert (accepted.status, accepted.verdict) == (0, "clean") and "accepts this" in accepted.stderr


@pytest.mark.parametrize("settings", ['[tool.unleak]\nignore = "a"', "[tool.unleak]\nignored = []", "[tool.unleak"])
def test_bad_settings_are_refused_before_the_program_starts(workspace, settings):
    workspace.write(settings, "pyproject.toml")
    outcome = workspace.run(workspace.write("print('started')"))
    assert (outcome.status, outcome.stdout) == (2, "") and "pyproject.toml" in outcome.stderr
    assert len(outcome.stderr.splitlines()) == 1


def test_bad_arguments_are_refused_before_the_step_runs():
    import unleak

    with pytest.raises(TypeError, match=r"not `step\(\)`"):
        unleak.check(None)
    with pytest.raises(ValueError, match="12 or more"):
        unleak.check(sys.exit, steps=5)
    with pytest.raises(ValueError, match="bytes per step"):
        unleak.assert_no_leak(sys.exit, tolerance="1 MB")
