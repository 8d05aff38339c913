"""Each kind of dead memory, with its edit, and a twin in which the same memory is needed."""

import json

import pytest
from conftest import Workspace
from support.peaks import KEPT_SCORES, MIB, SETUP, found, measure

from unleak.fix.files import Originals
from unleak.fix.lowering import with_changes
from unleak.peak.results import PeakReport
from unleak.report import saved

# Each kind has its own tensors, and all are dead at the same peak, so that no finding hides another.
WASTEFUL = """
class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        factor = values.sigmoid()
        ctx.factor = factor
        return values * factor
    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor
try:
    torch.empty(1 << 60, dtype=torch.uint8)
except RuntimeError:
    pass
side, scaled, penalty = torch.ones(1 << 19, requires_grad=True), torch.zeros(()), torch.zeros(())
for step in range(50):
    offset = torch.randn(512, 4096)[0]
    check = error(model(inputs).tanh())
    scores = model(inputs) + offset
    loss = error(scores)
    loss = loss + torch.ones(1 << 23).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item(), check.item(), offset.sum().item(), scaled.item(), penalty.item())
    scaled, penalty = Scaled.apply(side).sum(), side.exp().sum()
    scaled.backward()
    penalty.backward(retain_graph=True)
"""
BLAMED = {
    "dead-variable": "loss = error(scores)",
    "old-gradients": "optimizer.zero_grad()",
    "unused-graph": "check = error(model(inputs).tanh())",
    "retained-graph": "penalty.backward(retain_graph=True)",
    "ctx-state": "ctx.factor = factor",
    "pinned-base": "offset = torch.randn(512, 4096)[0]",
}
# For each kind, the replacements after which the program needs that memory, or frees it in time.
TWINS = {
    "dead-variable": {"    optimizer.step()": "    if step == 40:\n        print(scores.max())\n    optimizer.step()"},
    "old-gradients": {
        "    optimizer.zero_grad()": "    print(model[2].weight.grad is None)\n    optimizer.zero_grad()"
    },
    "unused-graph": {"    loss.backward()": "    if step > 40:\n        loss = loss + check\n    loss.backward()"},
    "retained-graph": {"    optimizer.step()": "    optimizer.step()\n    if step:\n        penalty.backward()"},
    "ctx-state": {"ctx.factor = factor": "ctx.save_for_backward(factor)", "* ctx.factor": "* ctx.saved_tensors[0]"},
    "pinned-base": {"4096)[0]": "4096)[:400]", "+ offset\n": "+ offset[0]\n"},
}
PROFILED = """
import itertools, sys, torch
with torch.autograd.profiler.profile(profile_memory=True) as profile:
    exec(open(sys.argv[1]).read())
events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
print(max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]")))
"""


def profiled(workspace, source):
    """What four steps print without unleak, and their peak as PyTorch's profiler counts it."""
    steps = workspace.write(source.replace("range(50)", "range(4)"), "steps.txt")
    outcome = workspace.python(workspace.write(PROFILED, "profiled.py", "import torch.optim\n"), steps)
    assert outcome.status == 0, outcome.stderr
    *printed, peak = outcome.stdout.splitlines()
    return printed, int(peak)


@pytest.fixture(scope="module")
def wasteful(tmp_path_factory):
    """The outcome of `unleak peak`, its report as read from the JSON, and what the profiler shows."""
    workspace = Workspace(tmp_path_factory.mktemp("wasteful"))
    outcome = measure(workspace, WASTEFUL)
    (workspace.folder / "saved.json").write_text(json.dumps(outcome.report))
    report = saved.load(workspace.folder / "saved.json", with_peak=PeakReport)
    return outcome, report, *profiled(workspace, SETUP + WASTEFUL.lstrip())


def test_each_kind_is_found_at_its_line(wasteful):
    outcome, report, _, peak = wasteful
    assert sorted(found(outcome)) == sorted(BLAMED.items()), outcome.stderr
    assert report.peak.bytes == peak


def test_an_error_that_the_program_recovers_from_is_not_the_report(wasteful):
    _, report, *_ = wasteful
    assert (report.failure, report.peak.location.source) == ("", "loss = loss + torch.ones(1 << 23).mean()")


@pytest.mark.parametrize("kind", [*BLAMED, "all together"])
def test_the_edits_save_what_was_promised(workspace, wasteful, kind):
    _, report, printed, peak = wasteful
    findings = [each for each in report.findings if kind in (each.kind, "all together")]
    promised = findings[0].saving if kind in BLAMED else report.saving
    (edited,) = with_changes(findings, Originals(float("inf"))).values()
    printed_after, peak_after = profiled(workspace, edited.decode())
    assert promised > MIB and all(finding.chain for finding in findings)
    assert peak - peak_after == pytest.approx(promised, rel=0.1)
    assert printed_after == printed


def test_memory_that_is_needed_is_not_dead(workspace):
    source = WASTEFUL
    for old, new in (pair for replacements in TWINS.values() for pair in replacements.items()):
        assert source.count(old) == 1
        source = source.replace(old, new)
    outcome = measure(workspace, source)
    assert found(outcome) == [], outcome.stderr


def test_accumulated_gradients_are_not_old(workspace):
    source = """
    for step in range(50):
        loss = error(model(inputs))
        loss.backward()
        if step % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
    """
    assert found(measure(workspace, source)) == []


def test_fix_writes_a_verified_edit(workspace):
    program = workspace.write(KEPT_SCORES, prelude=SETUP)
    outcome = workspace.unleak("fix", "--peak", "--steps", "12", "--write", program)
    assert outcome.status == 0 and "+    del scores" in outcome.stdout, outcome.stderr
    assert "    loss = error(scores)\n    del scores\n" in (workspace.folder / program).read_text()


def test_fix_rejects_an_edit_that_changes_the_results(workspace):
    source = "import sys" + KEPT_SCORES + "    print('scores' in sys.modules['__main__'].__dict__)\n"
    program = workspace.write(source, prelude=SETUP)
    outcome = workspace.unleak("fix", "--peak", "--steps", "12", "--write", program)
    assert (outcome.status, outcome.stdout) == (3, ""), outcome.stderr
    assert "del scores" not in (workspace.folder / program).read_text()
