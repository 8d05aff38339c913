"""Each kind of dead memory, with its edit, and a twin in which the same memory is needed."""

import json

import pytest
from support.peaks import KEPT_SCORES, MIB, SETUP, found, measure

from unleak.fix.files import Originals
from unleak.fix.lowering import with_changes
from unleak.peak.results import PeakReport
from unleak.report import saved

SCALED = """
class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores):
        factor = scores.sigmoid()
        {store}
        return scores * factor
    @staticmethod
    def backward(ctx, gradient):
        return gradient * {read}
for step in range(50):
    optimizer.zero_grad()
    loss = error(Scaled.apply(model(inputs)))
    loss.backward()
    optimizer.step()
    print(step, torch.ones(1 << 23).mean().item(), loss.item())
"""

# The kind, the blamed line, the program, and what turns it into its twin.
CASES = [
    (
        "dead-variable",
        "loss = error(scores)",
        KEPT_SCORES,
        ("    optimizer.step()\n", "    if step == 40:\n        print(scores.max())\n    optimizer.step()\n"),
    ),
    (
        "old-gradients",
        "optimizer.zero_grad()",
        """
for step in range(50):
    loss = error(model(inputs).tanh().exp().sin().cos()) + torch.ones(1 << 23).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
""",
        ("    optimizer.zero_grad()\n", "    print(model[2].weight.grad is None)\n    optimizer.zero_grad()\n"),
    ),
    (
        "unused-graph",
        "check = error(model(inputs).tanh().exp().tanh().exp().tanh().exp())",
        """
for step in range(50):
    optimizer.zero_grad()
    check = error(model(inputs).tanh().exp().tanh().exp().tanh().exp())
    loss = error(model(inputs))
    loss.backward()
    optimizer.step()
    print(step, loss.item(), check.item())
""",
        ("    loss.backward()\n", "    if step > 40:\n        loss = loss + check\n    loss.backward()\n"),
    ),
    (
        "retained-graph",
        "loss.backward(retain_graph=True)",
        """
for step in range(50):
    optimizer.zero_grad()
    loss = error(model(inputs).tanh().exp().tanh().exp())
    loss.backward(retain_graph=True)
    optimizer.step()
    print(step, loss.item())
""",
        ("    optimizer.step()\n", "    loss.backward()\n    optimizer.step()\n"),
    ),
    (
        "ctx-state",
        "ctx.factor = factor",
        SCALED.format(store="ctx.factor = factor", read="ctx.factor"),
        ("ctx.factor = factor", "ctx.save_for_backward(factor)", "ctx.factor\n", "ctx.saved_tensors[0]\n"),
    ),
    (
        "pinned-base",
        "offset = torch.randn(512, 4096)[0]",
        """
for step in range(50):
    optimizer.zero_grad()
    offset = torch.randn(512, 4096)[0]
    loss = error(model(inputs) + offset)
    loss.backward()
    optimizer.step()
    print(step, loss.item(), offset.sum().item())
""",
        ("[0]\n", "[:400]\n", "+ offset)", "+ offset[0])"),
    ),
]
KINDS = [case[0] for case in CASES]


@pytest.mark.parametrize(("kind", "line", "source", "_"), CASES, ids=KINDS)
def test_each_kind_is_found_and_its_edits_give_what_was_promised(workspace, kind, line, source, _):
    before = measure(workspace, source)
    assert (kind, line) in found(before), before.stderr
    (workspace.folder / "saved.json").write_text(json.dumps(before.report))
    report = saved.load(workspace.folder / "saved.json", with_peak=PeakReport)
    finding = next(each for each in report.findings if each.kind == kind)
    (edited,) = with_changes([finding], Originals(float("inf"))).values()
    after = measure(workspace, edited.decode(), prelude="")
    assert finding.saving > MIB and finding.chain
    assert report.peak.bytes - after.report["peak"]["bytes"] == pytest.approx(finding.saving, rel=0.1)
    assert after.stdout == before.stdout


@pytest.mark.parametrize(("kind", "_", "source", "swaps"), CASES, ids=KINDS)
def test_memory_that_is_needed_is_not_dead(workspace, kind, _, source, swaps):
    for old, new in zip(swaps[::2], swaps[1::2], strict=True):
        assert old in source
        source = source.replace(old, new)
    outcome = measure(workspace, source)
    assert kind not in [each for each, _ in found(outcome)], outcome.stderr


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
