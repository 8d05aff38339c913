"""Wrong usage, exit statuses, and installing."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "COMMAND"),
        (["run"], "name the program"),
        (["run", "missing.py"], "cannot run missing.py: no such file"),
        (["run", "."], "no __main__.py"),
        (["run", "-m", "no_such_module"], "no such module"),
        (["run", "-m", "json.no_such_module"], "no such module"),
        (["run", "--jsn", "program.py"], "--jsn"),
        (["run", "--json", "missing/report.json", "program.py"], "cannot write the report to missing/report.json"),
        (["run", "--json", ".", "program.py"], "cannot write the report"),
        (["run", "--json", "program.py", "program.py"], "would overwrite program.py"),
        (["run", "--loop", "program.py", "program.py"], "FILE:LINE"),
        (["run", "--loop", "program.py:1", "program.py"], "no loop at that line"),
    ],
)
def test_wrong_usage_is_one_line_before_the_program_starts(workspace, arguments, message):
    workspace.write("print('started')")
    outcome = workspace.unleak(*arguments)
    assert (outcome.status, outcome.stdout, outcome.stderr.count("\n")) == (2, "", 1)
    assert message in outcome.stderr


@pytest.mark.parametrize(("body", "status"), [("kept.append(batch())", 3), ("batch()", 0)])
def test_strict_fails_on_growth(workspace, body, status):
    assert workspace.diagnose(f"kept = []\nfor step in range(15):\n    {body}", "--strict").status == status


def test_strict_fails_on_inconclusive(workspace):
    assert workspace.diagnose("pass", "--strict", prelude="").status == 3


def test_a_full_disk_still_gives_the_report_on_the_terminal(workspace):
    outcome = workspace.unleak("run", "--json", "/dev/full", workspace.write("pass"))
    assert outcome.status == 2
    assert "inconclusive" in outcome.stderr and "No space left" in outcome.stderr


def test_the_built_wheel_runs_outside_the_checkout(workspace):
    target = workspace.folder / "installed"
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        target,
        ROOT,
    ]
    subprocess.run(install, check=True)
    workspace.environment["PYTHONPATH"] = str(target)
    program = workspace.write("import unleak\nprint(unleak.__file__)")
    outcome = workspace.finish(workspace.start(target / "bin" / "unleak", "run", program))
    assert outcome.stdout.startswith(str(target))
    assert "never imported a framework" in outcome.stderr
    assert (target / "unleak" / "py.typed").exists()
