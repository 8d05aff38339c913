"""The program that the tests of `unleak peak` vary, and how they run it."""

MIB = 1 << 20

# A batch of 256 gives 4 MiB of scores, and the parameters take a little more.
SETUP = """\
import torch
from torch import nn
torch.manual_seed(0)
torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(16, 256), nn.Tanh(), nn.Linear(256, 4096))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
inputs, labels = torch.randn(256, 16), torch.randint(4096, (256,))
def error(scores):
    return nn.functional.cross_entropy(scores, labels)
"""
PARAMETER_BYTES = 4 * (16 * 256 + 256 + 256 * 4096 + 4096)

KEPT_SCORES = """
for step in range(50):
    optimizer.zero_grad()
    scores = model(inputs)
    loss = error(scores)
    loss.backward()
    optimizer.step()
    print(step, loss.item())
"""


def measure(workspace, source, *options, prelude=SETUP, status=0):
    outcome = workspace.unleak("peak", "--json", "report.json", *options, workspace.write(source, prelude=prelude))
    assert outcome.status == status, outcome.stderr
    assert all(finding["saving"] <= finding["bytes"] for finding in outcome.report["findings"])
    if peak := outcome.report["peak"]:
        assert sum(peak["parts"].values()) == peak["bytes"]
    return outcome


def found(outcome):
    return [(finding["kind"], finding["blame"]["source"]) for finding in outcome.report["findings"]]
