"""State that takes its history into the next step, where nothing that goes into it can be detached instead."""

import pytest
from conftest import TORCH

DESCENT = """
x = batch().requires_grad_()
for step in range(150):
    (grad,) = torch.autograd.grad(model(x).square().mean(), x)
    {}
"""
LISTED = """
data, weights = batch(), [torch.randn(64, 8, requires_grad=True), torch.randn(8, 1, requires_grad=True)]
for step in range(150):
    grads = torch.autograd.grad(((data @ weights[0]).tanh() @ weights[1]).square().mean(), weights)
    weights = [w - 0.01 * g for w, g in zip(weights, grads)]
"""
IN_MODULE = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.state = nn.GRUCell(64, 64), None
    def forward(self, x):
        self.state = self.cell(x, self.state)
        return model(self.state)
net, optimizer = Net(), torch.optim.SGD(model.parameters(), 0.01)
for step in range(40):
    optimizer.zero_grad()
    loss = net(batch()).square().mean()
    loss.backward(retain_graph=True)
    optimizer.step()
"""
CELL = """
cell, optimizer = nn.LSTMCell(64, 64), torch.optim.SGD(model.parameters(), 0.01)
h, c, total = batch(), batch(), 0
for step in range(30):
    h, c = cell(batch(), (h, c))
    loss = model(h).square().mean()
    optimizer.zero_grad()
    loss.backward(retain_graph=True)
    optimizer.step()
"""
# The program, and the statements that cure it.
PROGRAMS = {
    "a descent by hand": (DESCENT.format("x = x - 0.1 * grad"), "x = x.detach().requires_grad_()"),
    "a projected one": (DESCENT.format("x = (x + grad.sign()).clamp(-1, 1)"), "x = x.detach().requires_grad_()"),
    "a list of weights": (LISTED, "weights = [t.detach().requires_grad_() for t in weights]"),
    "a walk without backward": (
        "place = model(batch())\nfor step in range(150):\n    place = place + torch.randn(8)\n",
        "place = place.detach()",
    ),
    "a module's state that starts as None": (IN_MODULE, "net.state = net.state.detach()"),
    "two states": (CELL, "h = h.detach(); c = c.detach()"),
    "two states and a total": (CELL + "    total += loss\n", "h = h.detach(); c = c.detach(); total = total.detach()"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_quoted_statements_cure_it(workspace, name):
    source, cure = PROGRAMS[name]
    leaky, healthy = workspace.diagnose(source), workspace.diagnose(f"{source}    {cure}\n")
    assert (leaky.verdict, healthy.verdict) == ("leak", "clean"), leaky.stderr + healthy.stderr
    assert {code for code in leaky.finding["fix"].split("`")[1::2] if " = " in code} == set(cure.split("; "))


@pytest.mark.parametrize(
    "name", ["a descent by hand", "a module's state that starts as None", "two states and a total"]
)
def test_unleak_fix_writes_it(workspace, name):
    source, cure = PROGRAMS[name]
    outcome = workspace.unleak("fix", workspace.write(source, prelude=TORCH))
    added = [text[1:].strip() for text in outcome.stdout.splitlines() if text.startswith("+") and text[:3] != "+++"]
    assert (outcome.status, sorted(added)) == (0, sorted(cure.replace("net.", "self.").split("; "))), outcome.stderr


@pytest.mark.parametrize(
    ("update", "fix"),
    [("total - loss", "Add `loss.item()`."), ("total + loss + 1", "Store `(total + loss + 1).item()`.")],
)
def test_a_sum_is_cured_by_what_goes_into_it(workspace, update, fix):
    source = (
        f"total = 0\nfor step in range(20):\n    loss = model(batch()).std()\n    loss.backward()\n    total = {update}"
    )
    assert workspace.diagnose(source).finding["fix"] == fix


def test_every_layer_is_named_and_their_method_gets_one_statement(workspace):
    source = IN_MODULE.replace("model(self.state)", "self.state")
    source = source.replace("Net(), torch", "nn.Sequential(*(Net() for _ in range(5)), model), torch")
    fix = workspace.diagnose(source).finding["fix"]
    assert all(f"`net[{layer}].state" in fix for layer in range(5)), fix
    outcome = workspace.unleak("fix", "program.py")
    assert (outcome.status, outcome.stdout.count(".detach()")) == (0, 1), outcome.stderr
