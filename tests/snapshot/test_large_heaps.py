"""Leaks into containers whose items the walk skips, each beside its healthy twin."""

import sys

import pytest
from conftest import TORCH
from support.cases import Case, each

from unleak.heap.skips import LARGE

HIDDEN, OUTPUT, NODE = 128 * 256 * 4, 128 * 8 * 4, 620
GRAPH = 128 * 64 * 4 + HIDDEN + OUTPUT + 4 * NODE

DATA = f"""{TORCH}\
import collections, random
import numpy as np
random.seed(0)
SIZE = {LARGE + 500}
def row(index):
    return {{"index": index, "text": "x" * (index % 90), "span": (index, index + 1)}}
def images_of(size):
    return list(map(dict, zip(zip(["pixels"] * SIZE, map(np.zeros, [size] * SIZE)))))
class Example:
    def __init__(self, index):
        self.tokens = [index]
"""
ROWS = "data = list(map(row, range(SIZE)))\n"


def case(name, source, kind, holder, rate):
    return Case(name, source, kind, holder, rate, prelude=DATA + ROWS * ("data" in name + source))


CASES = [
    case(
        "beside the data",
        """
        outputs = []
        for step in range(30):
            outputs.append(model(batch()))  ## model(batch())
        """,
        "kept-graph",
        "outputs",
        GRAPH,
    ),
    case(
        "cycles beside very much data",
        """
        more = list(map(row, range(5 * SIZE)))
        for step in range(30):
            record = {"output": model(batch())}
            record["me"] = record  ## record["me"] = None
        """,
        "waiting-cycle",
        "",
        GRAPH,
    ),
    case(
        "appended to a list",
        """
        for step in range(30):
            data.append({"index": step, "output": model(batch())})  ## model(batch())
        """,
        "kept-graph",
        "data",
        GRAPH,
    ),
    case(
        "added to a vocabulary",
        """
        vocabulary = dict(zip(map(str, range(SIZE)), range(SIZE)))
        for step in range(30):
            vector = model(batch()).detach().numpy().copy()
            vocabulary[f"word{step}"] = vector  ## vocabulary["word"] = vector
        """,
        "stored-data",
        "vocabulary",
        OUTPUT,
    ),
    case(
        "put at the front",
        """
        queue = collections.deque(map(row, range(SIZE)))
        for step in range(30):
            queue.appendleft(model(batch()))  ## queue.rotate(), model(batch())
        """,
        "kept-graph",
        "queue",
        GRAPH,
    ),
    case(
        "a graph cached on each item, in the shortest loop",
        """
        for step in range(12):
            item = data[step * 499]
            item["output"] = model(batch())  ## item["output"] = model(batch()).sum().item()
        """,
        "kept-graph",
        "data",
        GRAPH,
    ),
    case(
        "a small graph cached on each item",
        """
        weight = torch.ones(4, requires_grad=True)
        for step in range(30):
            loss = (weight + 1).exp().sum()
            data[step * 499]["loss"] = loss  ## data[step * 499]["loss"] = loss.item()
        """,
        "kept-graph",
        "data",
        None,
    ),
    case(
        "a tensor set on each instance",
        """
        examples = list(map(Example, range(SIZE)))
        for step in range(30):
            example, features = random.choice(examples), model[0](batch()).detach()
            example.features = features  ## example.features = len(features)
        """,
        "stored-data",
        "examples",
        HIDDEN,
    ),
    case(
        "one old item gains graphs",
        """
        examples = list(map(Example, range(SIZE)))
        for step in range(30):
            examples[1234].tokens.append(model(batch()))  ## examples[1234].tokens[0] = model(batch())
        """,
        "kept-graph",
        "examples",
        GRAPH,
    ),
    case(
        "empty places are filled",
        """
        cache = [None] * SIZE
        for step in range(30):
            cache[step * 499] = model(batch())  ## cache[0] = model(batch())
        """,
        "kept-graph",
        "cache",
        GRAPH,
    ),
    case(
        "each item gains an object with a cycle",
        """
        class Result:
            def __init__(self, output):
                self.output, self.me = output, self
        cache = [None] * SIZE
        for step in range(30):
            cache[step * 499] = Result(model(batch()))  ## cache[0] = model(batch())
        """,
        "kept-graph",
        "cache",
        GRAPH,
    ),
    case(
        "an array, which the collector does not list, cached on each item",
        """
        for step in range(30):
            features = model[0](batch()).detach().numpy().copy()
            data[step * 499]["features"] = features  ## data[0]["features"] = features
        """,
        "stored-data",
        "data",
        HIDDEN,
    ),
    case(
        "an array cached beside each item's own",
        """
        images = images_of(20)
        for step in range(30):
            item, features = images[step * 499], model[0](batch()).detach().numpy().copy()
            item["features"] = features  ## images[0]["features"] = features
        """,
        "stored-data",
        "images",
        HIDDEN,
    ),
    case(
        "a list in each of many shards",
        """
        shards = list(map(list, zip(*[map(row, range(SIZE))] * 100)))
        for step in range(30):
            shards[step].append(model(batch()))  ## shards[0][0] = model(batch())
        """,
        "kept-graph",
        "shards",
        GRAPH,
    ),
]

TENSORS = "tensors = list(map(torch.ones, [1_500] * SIZE))\n"
MANY_ROWS = "data = list(map(row, range(2 * SIZE)))\n"  # too many to sort as orphans, if they look young
# Each would look like growth to a walk that only skipped.
LEVEL = {
    "a full ring is overwritten": (TENSORS, "tensors[step] = torch.ones(1_500)"),
    "a full ring is overwritten while the meters drift": (
        TENSORS + "import ctypes\nmalloc = ctypes.CDLL(None).malloc\n",
        "tensors[step], _ = torch.ones(1_500), malloc(1_200)",
    ),
    "a full queue moves on": (
        TENSORS + "tensors = collections.deque(tensors, maxlen=SIZE)\n",
        "tensors.append(torch.ones(1_500))",
    ),
    "old items are referred to again": (TENSORS + "seen = []\n", "seen.append(tensors[step])"),
    "the data is shuffled": (MANY_ROWS, "random.shuffle(data)"),
    "the data is copied in another order": (MANY_ROWS, "data = data[100:] + data[:100]"),
    "each collection reorders the data": (MANY_ROWS + "import gc\ndata = data[::-1]\n", "gc.collect()"),
    "a large list is made at each step": ("", "rows = list(map(row, range(2 * SIZE)))"),
    "an old dict comes to be tracked": (
        "images = images_of(1_000)\n",
        "images[step]['seen'] = []",
    ),
}


@each(CASES)
def test_leak(workspace, case):
    case.check_leak(workspace)


@each(CASES)
def test_twin(workspace, case):
    case.check_twin(workspace)


def test_a_loop_that_loads_very_many_items_gets_their_rate_from_a_sample(workspace):
    program = """
        rows = []
        for step in range(30):
            rows.extend(map(bytearray, [200] * 10_000))
    """
    finding = workspace.diagnose(program, prelude="").finding
    assert (finding["kind"], finding["blame"]["line"]) == ("stored-data", 3)
    assert finding["bytes_per_step"] == pytest.approx(10_000 * (sys.getsizeof(bytearray(200)) + 8), rel=0.1)


def test_a_sampled_buffer_that_has_filled_does_not_grow(workspace):
    program = """
        import collections, random
        random.seed(0)
        rows = collections.deque(maxlen=50_000)
        for step in range(150):
            rows.extend(map(bytearray, random.choices(range(400), k=10_000)))
    """
    outcome = workspace.diagnose(program, prelude="")
    assert outcome.verdict == "clean", outcome.stderr


@pytest.mark.parametrize("steps", [12, 40])
@pytest.mark.parametrize(("setup", "step"), LEVEL.values(), ids=LEVEL)
def test_skipping_makes_no_growth(workspace, setup, step, steps):
    outcome = workspace.diagnose(f"{setup}for step in range({steps}):\n    model(batch())\n    {step}\n", prelude=DATA)
    assert outcome.verdict == "clean", outcome.stderr
