"""Memory that grows because the program needs it, each beside a program in which the same growth is for nothing."""

import pytest
from support.cases import variant

RNN = "cell = nn.GRUCell(64, 128)\nhidden = torch.zeros(128, 128)\n"

# The line of the form `LEAKY  ## HEALTHY`, the verdict for the first, and words of the healthy one's note.
PAIRS = {
    "one long sequence": (
        RNN + "for t in range(80):\n    hidden = cell(batch(), hidden)\nhidden.sum()  ## hidden.sum().backward()",
        "leak",
        "a later backward uses",
    ),
    "a sequence in each step": (
        RNN + "for step in range(5):\n    hidden, outputs = hidden.detach(), []\n    for t in range(40):\n"
        "        hidden = cell(batch(), hidden)\n        outputs.append(hidden)\n"
        "    model(batch()).sum().backward()  ## torch.stack(outputs).sum().backward()",
        "leak",
        "a later backward uses",
    ),
    "rows of a Jacobian": (
        "x = torch.randn(512, 64, requires_grad=True)\ny = model(x).flatten().square()\n"
        "rows = [torch.autograd.grad(y[i], x, create_graph=True)[0] for i in range(40)]\n"
        "torch.stack(rows).sum().item()  ## torch.stack(rows).square().sum().backward()",
        "leak",
        "a later backward uses",
    ),
    "an inner optimisation for each task": (
        "total, start = 0, torch.randn(64, 256, requires_grad=True)\nfor task in range(3):\n    weight = start\n"
        "    for inner in range(15):\n        loss = (batch() @ weight).tanh().mean()\n"
        "        weight = weight - torch.autograd.grad(loss, weight, create_graph=True)[0]\n"
        "    total = total + weight.sum()\ntotal.item()  ## total.backward()",
        "leak",
        "a later backward uses",
    ),
    "longer sequences with a fresh graph": (
        RNN + "for step in range(12):\n    hidden = hidden * 1  ## hidden = hidden.detach()\n"
        "    for t in range(2 + step):\n        hidden = cell(batch(), hidden)\n"
        "    hidden.sum().backward(retain_graph=True)",
        "leak",
        "",
    ),
    "larger batches": (
        "seen = torch.zeros(0, 64)\nfor step in range(60):\n"
        "    seen = torch.cat([seen, batch()])  ## seen = torch.randn(128 * (step + 1), 64)\n"
        "    model(batch()).sum().backward()",
        "growth",
        "",
    ),
    "a cache of keys that attention reads": (
        "keys = torch.zeros(0, 64)\nwith torch.no_grad():\n    for token in range(60):\n"
        "        keys = torch.cat([keys, batch()])\n        scores = batch().sum(0)  ## scores = keys @ batch()[0]",
        "growth",
        "",
    ),
    "a list that is trimmed to a capacity": (
        "class Replay:\n    def __init__(self, capacity):\n        self.items, self.capacity = [], capacity\n"
        "    def add(self, item):\n        self.items.append(item)\n"
        "        if len(self.items) < 0:  ## if len(self.items) > self.capacity:\n            self.items.pop(0)\n"
        "replay = Replay(5_000)\nfor step in range(60):\n    replay.add(batch())\n    model(batch())",
        "growth",
        "stops growing at 5,000 items",
    ),
    "a ring that appends until it is full": (
        "import argparse\nargs, ring = argparse.Namespace(size=900), []\nfor step in range(60):\n"
        "    if len(ring) > -1:  ## if len(ring) < args.size:\n        ring.append(batch())\n    model(batch())",
        "growth",
        "stops growing at 900 items",
    ),
    "a heap of the best": (
        "import heapq\nbest = []\nfor step in range(60):\n    item = model(batch()).mean().item(), step, batch()\n"
        "    if len(best) > -1:  ## if len(best) < 500:\n        heapq.heappush(best, item)",
        "growth",
        "stops growing at 500 items",
    ),
    "a heap that drops its worst": (
        "from heapq import heappop, heappush\nbest = []\nfor step in range(60):\n"
        "    heappush(best, (model(batch()).mean().item(), step, batch()))\n"
        "    if len(best) < 0:  ## if len(best) > 400:\n        heappop(best)",
        "growth",
        "stops growing at 400 items",
    ),
    "results of `map` that their own line frees": (
        "def score(x):\n    return model(x).mean()\nbatches = [batch()] * 50\n"
        "torch.stack(list(map(score, batches))).mean().item()  ## torch.stack(list(map(score, batches))).sum().backward()",
        "leak",
        "",
    ),
    "results of `map` that a helper takes": (
        "def score(x):\n    return model(x).mean()\ndef use(scores):\n"
        "    print(sum(scores).item())  ## sum(scores).backward()\n"
        "use([score(batch())])\nuse(list(map(score, [batch()] * 50)))",
        "leak",
        "",
    ),
    "a recursion over a tree": (
        "def total(depth):\n    return total(depth - 1) + total(depth - 1) if depth else model(batch()).mean()\n"
        "total(6).item()  ## total(6).backward()",
        "leak",
        "",
    ),
    "predictions after training": (
        "for step in range(300):\n    model(batch()).sum().backward()\noutputs = []\nwith torch.no_grad():\n"
        "    for step in range(30):\n        x = torch.randn(2_000, 64)\n"
        "        outputs.append((x, model(x)))  ## outputs.append(model(x).mean().item())",
        "growth",
        "",
    ),
    "a slice of the latest": (
        "WINDOW, recent = 700, []\nfor step in range(60):\n    recent.append(batch())\n"
        "    model(batch())  ## model(batch()); del recent[:-WINDOW]",
        "growth",
        "stops growing at 700 items",
    ),
    "places that are made in advance": (
        "ring = []  ## ring = [None] * 800\nfor step in range(60):\n"
        "    ring[step : step + 1] = [batch()]\n    model(batch())",
        "growth",
        "stops growing at 800 items",
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_growth_for_nothing_is_found(workspace, name):
    source, verdict, _ = PAIRS[name]
    workspace.environment["MALLOC_MMAP_THRESHOLD_"] = "131072"  # in some runs, kept predictions also fragment the heap
    outcome = workspace.diagnose(variant(source, is_healthy=False))
    assert outcome.verdict == verdict, outcome.stderr


@pytest.mark.parametrize("name", PAIRS)
def test_what_is_needed_or_bounded_is_clean_and_never_announced(workspace, name):
    source, _, note = PAIRS[name]
    outcome = workspace.diagnose(variant(source, is_healthy=True))
    assert outcome.verdict == "clean" and "LEAK" not in outcome.stderr, outcome.stderr
    assert note in " ".join(finding["explanation"] for finding in outcome.report["findings"]), outcome.stderr


@pytest.mark.parametrize(("ending", "verdict"), [("pass", "leak"), ("plt.close(figure)", "clean")])
def test_figures(workspace, ending, verdict):
    outcome = workspace.diagnose(
        f"""
        import matplotlib
        matplotlib.use("agg")
        import matplotlib.pyplot as plt, numpy
        for step in range(14):
            figure, axes = plt.subplots()
            axes.imshow(numpy.ones((300, 300)))
            figure.savefig("figure.png")
            {ending}
        """,
        prelude="",
    )
    assert outcome.verdict == verdict, outcome.stderr


@pytest.mark.parametrize(("kept", "verdict"), [("out", "growth"), ("out.sequences.shape", "clean")])
def test_generate(workspace, kept, verdict):
    outcome = workspace.diagnose(
        f"""
        from transformers import LlamaConfig, LlamaForCausalLM
        sizes = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
        llama = LlamaForCausalLM(LlamaConfig(vocab_size=3000, eos_token_id=None, **sizes)).eval()
        answers = []
        for prompt in torch.randint(1, 3000, (5, 4, 6)):
            out = llama.generate(prompt, max_new_tokens=30, return_dict_in_generate=True, output_scores=True)
            answers.append({kept})
        """
    )
    assert outcome.verdict == verdict, outcome.stderr
    if verdict == "growth":
        assert outcome.finding["loop"]["steps"] == 5 and outcome.finding["blame"]["source"] == "answers.append(out)"
