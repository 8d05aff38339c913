"""Wrong usage, exit statuses, and installing."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.packages import needs

ROOT = Path(__file__).parents[2]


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


@pytest.mark.parametrize(("body", "status"), [("kept.append(batch())", 3), ("model(batch())", 0)])
def test_strict_fails_on_growth(workspace, body, status):
    assert workspace.diagnose(f"kept = []\nfor step in range(15):\n    {body}", "--strict").status == status


def test_strict_fails_on_inconclusive(workspace):
    assert workspace.diagnose("pass", "--strict", prelude="").status == 3


def test_a_full_disk_still_gives_the_report_on_the_terminal(workspace):
    outcome = workspace.unleak("run", "--json", "/dev/full", workspace.write("pass"))
    assert outcome.status == 2
    assert "inconclusive" in outcome.stderr and "No space left" in outcome.stderr


@pytest.mark.parametrize("form", ["wheel", "sdist", pytest.param("git", marks=needs("git"))])
def test_each_form_of_the_package_finds_a_leak_outside_the_checkout(workspace, form):
    target, project = workspace.folder / "installed", workspace.folder / "project"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    if form == "git":
        for step in (["init"], ["add", "."], ["-c", "user.name=a", "-c", "user.email=a@b", "commit", "-m", "all"]):
            subprocess.run(["git", *step], cwd=project, check=True, capture_output=True)
        package = f"git+{project.as_uri()}"
    else:
        subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", form], cwd=project, check=True)
        [package] = (project / "dist").iterdir()
    install = ["install", "-q", "--no-deps", "--no-build-isolation", "--target", target, package]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    workspace.environment["PYTHONPATH"] = str(target)
    source = "import numpy, unleak\nprint(unleak.__file__)\nkept = []\nfor _ in range(30):\n    kept.append(numpy.ones(50_000)[:1])"
    outcome = workspace.finish(workspace.start(target / "bin" / "unleak", "run", workspace.write(source)))
    assert outcome.stdout.startswith(str(target)) and outcome.status == 3, outcome.stderr
    assert list(target.glob("unleak-*/licenses/LICENSE"))
    assert (target / "unleak" / "py.typed").exists()


def test_the_version(workspace):
    assert re.fullmatch(r"unleak \d+\.\d+\.\d+\n", workspace.unleak("--version").stdout)


@pytest.mark.parametrize("command", ["run", "fix", "attach", "native", "report"])
def test_help_ends_with_an_example(workspace, command):
    assert workspace.unleak(command, "--help").stdout.splitlines()[-1].startswith(f"Example: unleak {command} ")


@pytest.mark.parametrize(
    ("arguments", "meant"),
    [
        (["atach", "1"], "attach"),
        (["--verison"], "--version"),
        (["run", "--jsno=a", "b.py"], "--json"),
        (["fix", "--writ", "a.py"], "--write"),
    ],
)
def test_a_mistyped_word_gets_a_suggestion(workspace, arguments, meant):
    outcome = workspace.unleak(*arguments)
    assert outcome.status == 2 and outcome.stderr.endswith(f"Did you mean `{meant}`?\n")
