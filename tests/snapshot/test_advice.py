"""The blamed line and the quoted fix where the program does not store a tensor by its own name."""

import pytest
from conftest import TORCH

TRAINING = """
def train():
    loss = model(batch()).square().mean()
    spread = model(batch()).std()
    loss.backward()
    return {}
"""
# The program, a part of the line to blame, and the expression that is to give way to the one in the fix.
PROGRAMS = {
    "a dict of tensors and numbers": (
        TRAINING.format("{'loss': loss, 'spread': spread, 'size': 128}")
        + "history = []\nfor step in range(20):\n    figures = train()\n    history.append(figures)",
        "history.append(figures)",
        "figures",
    ),
    "a tuple that a call returns": (
        TRAINING.format("loss, spread") + "history = []\nfor step in range(20):\n    history.append(train())",
        "history.append(train())",
        "train()",
    ),
    "a dict that is added to totals": (
        TRAINING.format("{'loss': loss, 'spread': spread}")
        + "import collections\ntotals = collections.Counter()\n"
        + "for step in range(20):\n    figures = train()\n    totals.update(figures)",
        "totals.update(figures)",
        "figures",
    ),
    "the items of a tensor": (
        "scores = []\nfor step in range(20):\n    means = model(batch()).mean(0)\n    scores.extend(means)",
        "scores.extend(means)",
        "means",
    ),
    "a dict that is merged in": (
        TRAINING.format("spread")
        + "def log(step):\n    new = {step: train()}\n    logs.update(new)\n"
        + "logs = {}\nfor step in range(20):\n    log(step)",
        "logs.update(new)",
        "new",
    ),
    "a dict that is made anew with one more": (
        TRAINING.format("spread") + "logs = {}\nfor step in range(20):\n    logs = {**logs, step: train()}",
        "logs = {**logs, step: train()}",
        "train()",
    ),
    "totals that are made anew": (
        TRAINING.format("{'loss': loss, 'spread': spread}")
        + "sums = {'loss': 0, 'spread': 0}\nfor step in range(20):\n    new = train()\n"
        + "    sums = {k: sums[k] + new[k] for k in sums}",
        "sums = {k: sums[k] + new[k] for k in sums}",
        "new[k]",
    ),
    "a comprehension": (
        TRAINING.format("spread") + "spreads = {step: train() for step in range(20)}",
        "spreads = {step: train() for step in range(20)}",
        "train()",
    ),
    "a sum over a generator": (
        TRAINING.format("spread") + "total = sum(train() for step in range(20))",
        "total = sum(train() for step in range(20))",
        "train()",
    ),
    "what a mapped function returns": (
        TRAINING.format("spread").replace("train()", "train(step)") + "spreads = list(map(train, range(30)))",
        "return spread",
        "spread",
    ),
    "what a generator yields": (
        """
def train():
    for step in range(20):
        spread = model(batch()).std()
        model(batch()).sum().backward()
        yield spread
spreads = list(train())
""",
        "yield spread",
        "spread",
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_quoted_fix_cures_the_blamed_line(workspace, name):
    source, line, expression = PROGRAMS[name]
    outcome = workspace.diagnose(source)
    assert (outcome.verdict, outcome.finding["blame"]["source"]) == ("leak", line), outcome.stderr
    quoted = outcome.finding["fix"].split("`")[-2]
    cured = workspace.diagnose(source.replace(line, line.replace(expression, quoted)))
    assert cured.verdict == "clean", outcome.stderr + cured.stderr


@pytest.mark.parametrize("name", ["a dict of tensors and numbers", "a sum over a generator", "what a generator yields"])
def test_unleak_fix_writes_it(workspace, name):
    source, line, _ = PROGRAMS[name]
    outcome = workspace.unleak("fix", workspace.write(source, prelude=TORCH))
    removed = [text[1:].strip() for text in outcome.stdout.splitlines() if text.startswith("-") and text[:3] != "---"]
    assert (outcome.status, removed) == (0, [line]), outcome.stderr


def test_a_comprehension_without_a_name_is_shown_as_it_is_written(workspace):
    outcome = workspace.diagnose("torch.stack([model(batch()).mean() for n in range(20)])")
    assert outcome.finding["chain"][0]["via"] == "[... for n in range(20)]", outcome.stderr


def test_a_record_is_not_taken_for_the_tensor_in_it(workspace):
    source = """
        import dataclasses
        @dataclasses.dataclass
        class Total:
            loss: float
            def __add__(self, other):
                return Total(self.loss + other.loss)
        total = Total(0)
        for step in range(20):
            total += Total(model(batch()).mean(){})
    """
    leaky, healthy = (workspace.diagnose(source.format(cure)) for cure in ("", ".item()"))
    assert (leaky.verdict, healthy.verdict) == ("leak", "clean"), leaky.stderr + healthy.stderr
    assert leaky.finding["fix"].endswith("add a plain number (`.item()`)."), leaky.stderr


def test_a_state_that_only_compiled_code_holds_is_not_assigned_to(workspace):
    source = """
        import functools
        cell = nn.GRUCell(64, 64)
        def advance(state, step):
            return cell(batch(), state){}
        functools.reduce(advance, range(30), batch())
    """
    leaky, healthy = (workspace.diagnose(source.format(cure)) for cure in ("", ".detach()"))
    assert (leaky.verdict, healthy.verdict) == ("leak", "clean"), leaky.stderr + healthy.stderr
    assert "<" not in leaky.finding["fix"] + leaky.finding["explanation"] and ".detach()" in leaky.finding["fix"]
    assert "f_back" not in leaky.stderr, "the chain runs through unleak's own frames"


@pytest.mark.parametrize(
    ("source", "cure", "line", "fix"),
    [
        (
            """
            def mask(layer):
                inner, kept = layer.forward, batch()
                layer.forward = lambda x: inner(x) * kept.mean()
                return inner
            for step in range(30):
                original = mask(model)
                model(batch())
                {}
            """,
            "model.forward = original",
            "layer.forward = lambda",
            "wrap the original function only once",
        ),
        (
            """
            points = nn.Parameter(batch())
            optimizer = torch.optim.Adam([points])
            for step in range(30):
                old, points = points, nn.Parameter(points.detach().flip(0))
                optimizer.param_groups[0]["params"] = [points]
                points.sum().backward()
                optimizer.step()
                {}
            """,
            "optimizer.state.pop(old, None)",
            "optimizer.step()",
            "`optimizer.state.pop(old)`",
        ),
        (
            """
            from torch.nn.utils import parametrize
            class Shift(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.offset = batch()
                def forward(self, weight):
                    return weight + self.offset.mean()
            for step in range(20):
                parametrize.register_parametrization(model[0], "bias", Shift())
                model[0](batch())
                {}
            """,
            "parametrize.remove_parametrizations(model[0], 'bias')",
            "register_parametrization",
            "parametrizations.bias",
        ),
    ],
    ids=["wrappers around wrappers", "an optimizer's old parameters", "an object that is made as an argument"],
)
def test_plain_data_in_a_holder_that_is_no_log(workspace, source, cure, line, fix):
    growing, healthy = (workspace.diagnose(source.format(last)) for last in ("", cure))
    assert (growing.verdict, healthy.verdict) == ("growth", "clean"), growing.stderr + healthy.stderr
    assert line in growing.finding["blame"]["source"] and fix in growing.finding["fix"], growing.stderr
