"""The shipped examples do what they say."""

from pathlib import Path

import pytest
from conftest import needs_llvm

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_the_readme_opens_with_the_demos_real_report(workspace):
    workspace.write((EXAMPLES / "validation.py").read_text(), "examples/validation.py")
    report = workspace.run("examples/validation.py").stderr
    findings = report[report.index("\n\n  examples/validation.py") : report.index("\n  Host memory")]
    assert findings in (EXAMPLES.parent / "README.md").read_text()


def test_the_page_on_the_peak_opens_with_a_real_report(workspace):
    program = workspace.write((EXAMPLES / "language_model.py").read_text(), "examples/language_model.py")
    report = workspace.unleak("peak", program).stderr
    assert "PEAK" in report and report.strip() in (EXAMPLES.parent / "docs/peak.md").read_text()


@pytest.mark.parametrize("name", [pytest.param("render_with_torch_loss", marks=needs_llvm), "simulation_in_a_model"])
def test_it_optimises_and_does_not_leak(workspace, name):
    outcome = workspace.run(EXAMPLES / f"{name}.py")
    start, end = (float(line.split()[-1]) for line in outcome.stdout.splitlines()[-2:])
    assert end < start / 5
    assert outcome.verdict == "clean", outcome.stderr
