"""Programs put together at random from a shape of loop, a holder and a kind of leak, each with its healthy twin.

Every part turns up within the seeds that are run. Set UNLEAK_SEEDS for more of their combinations.
"""

import os
import random
import textwrap

import pytest

LOOPS = [
    "for n in range({steps}):\n    step()",
    "n = 0\nwhile n < {steps}:\n    n += 1\n    step()",
    "def main():\n    for epoch in range(3):\n        for n in range({steps}):\n            step()\nmain()",
    "def run():\n    for n in range({steps}):\n        yield step()\nfor _ in run():\n    pass",
    "import threading\ndef work():\n    for n in range({steps}):\n        step()\nthreading.Thread(target=work).start()",
    "results = [step() for n in range({steps})]",
]
# How it is set up, and the line that stores.
HOLDERS = [
    ("{name} = []", "{name}.append({value})"),
    ("{name} = {{}}", "{name}[len({name})] = {value}"),
    ("import collections\n{name} = collections.defaultdict(list)", "{name}['train'].append(({value}, 1))"),
    ("class Log:\n    def __init__(self):\n        self.{name} = []\nlog = Log()", "log.{name} += [{value}]"),
    ("class Log:\n    {name} = []", "Log.{name}.append({{'value': {value}}})"),
    ("import collections\nmodel.{name} = collections.deque()", "model.{name}.appendleft({value})"),
    (
        "def make():\n    {name} = []\n    return lambda: {name}\nget = make()",
        "{name} = get()\n{name}.extend([{value}])",
    ),
]
FAIL = "try:\n    fail()\nexcept ValueError as error:\n    caught = error\n"
FAILING = "def fail():\n    hidden = model[0](batch()).detach()\n    raise ValueError\n"
# The kind, what the step computes, what the leaky and the healthy program store, and the bytes kept per step.
KINDS = [
    ("kept-graph", "loss = model(batch()).mean()", "loss", "loss.item()", 128 * (64 + 256) * 4),
    ("kept-graph", "loss = model(batch()).mean()\nloss.backward()", "loss", "float(loss.detach())", None),
    ("pinned-base", "hidden = model[0](batch()).detach()", "hidden[0, 0]", "hidden[0, 0].item()", 128 * 256 * 4),
    ("stored-data", "image = batch()", "image", "image.std().item()", 128 * 64 * 4),
    ("stored-exception", FAIL, "caught", "str(caught)", 128 * 256 * 4),
]
SEEDS = range(int(os.environ.get("UNLEAK_SEEDS", max(len(LOOPS), len(HOLDERS), len(KINDS)))))


def generate(seed, is_leaky):
    """The source, the line to blame, the holder's name, the kind and the rate."""
    rng, lap = random.Random(seed), seed // len(HOLDERS)
    loop = LOOPS[(seed + 2 * lap) % len(LOOPS)].format(steps=rng.randrange(12, 70))
    kind, compute, leaky, healthy, rate = KINDS[seed % len(KINDS)]
    name = "".join(rng.choices("abcdefgh", k=6))
    setup, store = (
        part.format(name=name, value=leaky if is_leaky else healthy) for part in HOLDERS[seed % len(HOLDERS)]
    )
    body = textwrap.indent(f"{compute}\n{store}" + ("\ndel caught" if compute is FAIL else ""), "    ")
    return f"{FAILING}{setup}\ndef step():\n{body}\n{loop}\n", store.splitlines()[-1], name, kind, rate


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_leak_is_diagnosed_and_proved(workspace, seed):
    source, line, name, kind, rate = generate(seed, is_leaky=True)
    outcome = workspace.diagnose(source)
    finding, context = outcome.finding, source + outcome.stderr
    assert (finding["kind"], finding["blame"]["source"]) == (kind, line), context
    assert name in outcome.path, context
    assert rate is None or finding["bytes_per_step"] == pytest.approx(rate, rel=0.1), context
    assert finding["proved_bytes"] >= 0.7 * finding["bytes_per_step"] * finding["proved_step"], context


@pytest.mark.parametrize("seed", SEEDS)
def test_its_twin_is_clean(workspace, seed):
    source = generate(seed, is_leaky=False)[0]
    outcome = workspace.diagnose(source)
    assert outcome.verdict == "clean", source + outcome.stderr
