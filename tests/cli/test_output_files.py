"""A report replaces only a report."""

import json
import shutil
from pathlib import Path

import pytest
from conftest import UNLEAK

SAVED = Path(__file__).parents[1] / "report" / "saved" / "format-1.json"
VIEWS = "import numpy\nkept = []\nfor step in range(30):\n    kept.append(numpy.ones(50_000)[:2])\nprint(sum(kept))"


@pytest.mark.parametrize(
    "arguments",
    [
        "run --json train.py cfg.yaml",
        "run --html train.py -m train",
        "report --html a.json b.json",
        "peak --json metrics.json train.py",
        "run --html notes.html train.py",
        "fix --patch mine.diff train.py",
        "fix --patch a.json train.py",
    ],
)
def test_a_file_that_is_no_such_report_is_refused_before_the_job_starts(user, arguments):
    texts = {
        "train.py": "print('ran')",
        "cfg.yaml": "lr: 0.1",
        "metrics.json": '{"format": 1, "verdict": "good"}',
        "notes.html": '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n<title>On unleak</title>',
        "mine.diff": "--- a/train.py\n+++ b/train.py\n@@ -1 +1 @@\n-a\n+b\n",
    }
    for name, text in (texts | dict.fromkeys(("a.json", "b.json"), SAVED.read_text())).items():
        user.workspace.write(text, name)
    outcome = user.isolated(*arguments.split())
    assert (outcome.status, outcome.stdout) == (2, "") and f"would overwrite {arguments.split()[2]}" in outcome.stderr


def test_an_empty_file_and_an_earlier_report_are_replaced(workspace):
    shutil.copy(SAVED, workspace.folder / "old.json")
    workspace.write("", "old.html"), workspace.write("", "old.diff"), workspace.write(VIEWS)
    for command, status in (("peak", 0), ("run", 3), ("peak", 0)):
        assert workspace.unleak(command, "--json", "old.json", "--html", "old.html", "program.py").status == status
        assert ("peak" in json.loads((workspace.folder / "old.json").read_text())) == (command == "peak")
        assert ("PEAK" in (workspace.folder / "old.html").read_text()) == (command == "peak")
    for _ in range(2):
        outcome = workspace.unleak("fix", "--patch", "old.diff", "program.py")
        assert outcome.status == 0 and (workspace.folder / "old.diff").read_text() == outcome.stdout != ""


def test_a_file_that_the_job_writes_at_the_reports_path_stays(workspace):
    outcome = workspace.unleak("run", "--json", "out.json", workspace.write("open('out.json', 'w').write('results')"))
    assert outcome.status == 2 and "out.unleak-1.json" in outcome.stderr
    assert (workspace.folder / "out.json").read_text() == "results"
    assert json.loads((workspace.folder / "out.unleak-1.json").read_text())["verdict"] == "inconclusive"


def test_a_report_on_stdout_does_not_empty_the_log_that_takes_it(workspace):
    with open(workspace.folder / workspace.write("earlier\n", "log"), "a") as log:
        command = *UNLEAK, "run", "--json", "/dev/stdout", workspace.write("print('now')")
        assert workspace.finish(workspace.start(*command, stdout=log)).status == 0
    assert (workspace.folder / "log").read_text().startswith('earlier\nnow\n{\n "format": 1')
