"""Finding the loop, and telling steady growth from what only looks like it."""

import pytest
from conftest import TORCH

PER_STEP = 128 * (64 + 256) * 4

STEP = """
kept, one = [], torch.ones(64)
def step():
    kept.append(model(batch()).mean())
"""

# The loop is in generated code, where unleak looks for no steps.
AWAIT_WINDOW = """
import time
from unleak.agent import hooks
exec(compile("def await_window():\\n while hooks.of_this_thread().get() is None: time.sleep(0.005)", "<wait>", "exec"))
"""

LEAKY = {
    "a dozen steps": ("for _ in range(12):\n    step()", "for _ in range(12):"),
    "while": ("n = 0\nwhile n < 12:\n    step()\n    n += 1", "while n < 12:"),
    "while True": ("while True:\n    step()\n    if len(kept) == 14:\n        break", "while True:"),
    "continue": ("for n in range(20):\n    step()\n    if n % 2:\n        continue\n    pass", "for n in range(20):"),
    "epochs": ("for epoch in range(3):\n    for n in range(20):\n        step()", "for n in range(20):"),
    "a dozen steps in epochs": ("for epoch in range(3):\n    for n in range(4):\n        step()", "for n in range(4):"),
    "one epoch": ("for epoch in range(1):\n    for n in range(20):\n        step()", "for n in range(20):"),
    "inner work": (
        "for n in range(30):\n    for _ in range(9):\n        model(batch())\n    step()",
        "for n in range(30):",
    ),
    "a generator that owns the leak": (
        "def run():\n    own = []\n    for n in range(30):\n        own.append(model(batch()).mean())\n        yield n\n"
        "for done in run():\n    pass",
        "for done in run():",
    ),
    "a generator drained by C": (
        "def run():\n    for n in range(30):\n        step()\n        yield n\nlist(run())",
        "for n in range(30):",
    ),
    "a worker thread": (
        "import threading\ndef work():\n    for n in range(30):\n        step()\n"
        "worker = threading.Thread(target=work)\nworker.start()\nworker.join()",
        "for n in range(30):",
    ),
    "a coroutine": (
        "import asyncio\nasync def run():\n    for n in range(30):\n        step()\n        await asyncio.sleep(0)\n"
        "asyncio.run(run())",
        "for n in range(30):",
    ),
    "after loops that set things up": (
        "data = [torch.randn(100, 100) for _ in range(300)]\ntotal = 0\nfor i in range(500_000):\n    total += i\n"
        "import time\nfor n in range(60):\n    step()\n    time.sleep(0.002)",
        "for n in range(60):",
    ),
    "a reset in each epoch": (
        "for epoch in range(3):\n    kept.clear()\n    for n in range(60):\n        step()",
        "for n in range(60):",
    ),
    "a function that only `map` repeats": (
        "list(map(lambda n: step(), range(30)))",
        "list(map(lambda n: step(), range(30)))",
    ),
    "a pool's task": (
        "from concurrent.futures import ThreadPoolExecutor\nwith ThreadPoolExecutor(1) as pool:\n"
        "    tasks = [pool.submit(step) for _ in range(30)]",
        "def step():",
    ),
    "a late start": ("for n in range(60):\n    step() if n >= 40 else model(batch())", "for n in range(60):"),
    "a start long after the first window": (
        "for n in range(12_000):\n    step() if n >= 11_000 else model(one)",
        "for n in range(12_000):",
    ),
    "a late start in a worker thread": (
        "import threading\ndef work():\n    for n in range(12_000):\n        step() if n >= 11_000 else model(one)\n"
        "threading.Thread(target=work).start()",
        "for n in range(12_000):",
    ),
    "evaluation after training": (
        "for n in range(3000):\n    model(batch()).sum().backward()\nfor m in range(1000):\n    step()",
        "for m in range(1000):",
    ),
}

HEALTHY = {
    "one jump": "for n in range(60):\n    model(batch())\n    if n == 25:\n        table = torch.randn(1000, 1000)",
    "a list that is trimmed": "for n in range(60):\n    step()\n    del kept[:-35]",
    "a deque that is still filling": (
        "from collections import deque\nreplay = deque(maxlen=500)\nfor n in range(60):\n    replay.append(batch())"
    ),
    "a buffer that fills long after the first window": "for n in range(9000):\n    step()\n    del kept[:-1500]",
    "a buffer that fills in a heap that is slow to walk": (
        "ballast = [{str(i): [object()]} for i in range(150_000)]\n"
        "for n in range(15_000):\n    step()\n    del kept[:-1500]"
    ),
    "a sawtooth": "for n in range(60):\n    step()\n    if n % 25 == 24:\n        kept.clear()",
    "a backward in each epoch": (
        "for epoch in range(3):\n    kept.clear()\n    for n in range(60):\n        step()\n    sum(kept).backward()"
    ),
    "a dataset built before training": (
        "data = []\nfor _ in range(200):\n    data.append(torch.randn(128, 64))\n"
        "for x in data[:30]:\n    model(x).sum().backward()"
    ),
    "one hook on each layer": (
        "layers = [nn.Linear(4, 4) for _ in range(40)]\nfor layer in layers:\n"
        "    layer.register_forward_hook(lambda *_: None)\nfor n in range(20):\n    model(batch())"
    ),
    "a cache of a few keys": (
        "import random\nrandom.seed(1)\ncache = {}\nfor n in range(80):\n    cache.setdefault(random.randrange(12), batch())"
    ),
    "a ring of views into one array": (
        "store, ring = torch.zeros(40, 128, 64), [None] * 40\nfor n in range(200):\n"
        "    store[n % 40] = batch()\n    ring[n % 40] = store[n % 40]\n    model(ring[n % 40])"
    ),
    "a loop that does almost nothing": "x = torch.ones(2)\nfor n in range(100):\n    y = x * 2",
    "a tuple that is still being built": "sums = tuple(model(batch()).sum().item() for _ in range(30))",
    "logged numbers": "losses = []\nfor n in range(60):\n    losses.append(model(batch()).mean().item())",
}


@pytest.mark.parametrize("name", LEAKY)
def test_finds_the_loop(workspace, name):
    source, header = LEAKY[name]
    outcome = workspace.diagnose(STEP + source)
    assert outcome.verdict == "leak", outcome.stderr
    assert outcome.report["loop"]["location"]["source"] == header, outcome.stderr
    assert outcome.finding["bytes_per_step"] == pytest.approx(PER_STEP, rel=0.1), outcome.stderr
    assert ".append(model(batch()).mean())" in outcome.finding["blame"]["source"], outcome.stderr


@pytest.mark.parametrize("name", HEALTHY)
def test_is_clean(workspace, name):
    if name.startswith("a buffer that fills"):  # with some builds of PyTorch, so many turns fragment the heap to 1 GB
        workspace.environment["MALLOC_MMAP_THRESHOLD_"] = "131072"
    outcome = workspace.diagnose(STEP + HEALTHY[name])
    assert outcome.verdict == "clean", outcome.stderr


def test_a_leak_at_every_fifth_step(workspace):
    outcome = workspace.diagnose(STEP + "for n in range(70):\n    step() if n % 5 == 0 else model(batch())")
    assert outcome.finding["bytes_per_step"] == pytest.approx(PER_STEP / 5, rel=0.2)
    assert "+1 item every 5 steps" in outcome.stderr


def test_a_loop_inside_a_library_that_calls_no_user_code(workspace):
    workspace.install(
        "trainer",
        """
        class Trainer:
            def __init__(self):
                self.outputs = []

            def fit(self, model, batches):
                for x in batches:
                    self.outputs.append(model(x).mean())
        """,
    )
    outcome = workspace.diagnose("import trainer\nfitter = trainer.Trainer()\nfitter.fit(model, [batch()] * 30)")
    assert outcome.report["loop"]["location"]["source"] == "for x in batches:"
    assert outcome.finding["library"] == "trainer"
    assert outcome.finding["blame"]["source"].startswith("fitter.fit(")


@pytest.mark.parametrize(("stored", "verdict"), [("loss", "leak"), ("loss.item()", "clean")])
def test_lightning(workspace, stored, verdict):
    outcome = workspace.diagnose(f"""
        import pytorch_lightning as pl
        class Task(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.net, self.seen = model, []
            def training_step(self, x, index):
                loss = self.net(x).square().mean()
                self.log("loss", loss)
                self.seen.append({stored})
                return loss
            def validation_step(self, x, index):
                self.log("validation", self.net(x).mean())
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        loader = torch.utils.data.DataLoader(torch.randn(160, 64), batch_size=8)
        pl.Trainer(max_epochs=3, accelerator="cpu", logger=False).fit(Task(), loader, loader)
    """)
    assert outcome.verdict == verdict, outcome.stderr
    if verdict == "leak":
        assert outcome.finding["blame"]["source"] == "self.seen.append(loss)"
        assert outcome.finding["bytes_per_step"] == pytest.approx(5_000, rel=0.25)


def test_loop_flag_overrides_the_choice(workspace):
    source = STEP + "for epoch in range(14):\n    for n in range(15):\n        step()"
    line = (
        (workspace.folder / workspace.write(source, prelude="\n" * 7))
        .read_text()
        .splitlines()
        .index("for epoch in range(14):")
    )
    outcome = workspace.diagnose(source, "--loop", f"program.py:{line + 1}")
    assert outcome.report["loop"]["location"]["source"] == "for epoch in range(14):"
    assert outcome.finding["bytes_per_step"] == pytest.approx(15 * PER_STEP, rel=0.1)


@pytest.mark.parametrize(
    ("source", "prelude", "reason"),
    [
        ("torch.ones(3)", "import torch\n", "No loop"),
        ("for n in range(5):\n    torch.randn(500, 500)", "import torch\n", "Too few steps: the longest loop ran 5"),
        (
            "data = [torch.ones(9_000) for _ in range(50)]\nfor n in range(6):\n    model(batch())",
            TORCH,
            "`for n in range(6):` ran 6",
        ),
    ],
)
def test_inconclusive_says_why(workspace, source, prelude, reason):
    outcome = workspace.diagnose(source, prelude=prelude)
    assert (outcome.verdict, outcome.status) == ("inconclusive", 0)
    assert reason in outcome.report["reason"]


TRAINER = """
    def batches(count):
        for index in range(count):
            yield index
    def fit(step, count):
        source = batches(count)
        for update in range(count):
            for item in [next(source)]:
                step()
"""


def test_a_librarys_loop_counts_although_an_inner_one_does_its_work(workspace):
    workspace.install("trainer", TRAINER)
    outcome = workspace.diagnose(STEP + "import trainer\ntrainer.fit(step, 30)")
    assert outcome.report["loop"]["location"]["source"] == "for update in range(count):", outcome.stderr
    assert len(outcome.finding["history"]) < 12


@pytest.mark.parametrize("stored", ["score", "score.item()"])
def test_a_leak_around_a_long_inner_loop(workspace, stored):
    outcome = workspace.diagnose(
        f"""
        import random, time
        random.seed(0)
        results = []
        for prompt in range(16):
            with torch.no_grad():
                for token in range(25):
                    model(batch())
                    time.sleep(0.011 + 0 * sum(map(lambda x: x, range(3000))))
            score = model(torch.randn(random.choice([200, 2000]), 64)).mean()
            results.append(("text", {stored}))
        """
    )
    assert outcome.verdict == ("leak" if stored == "score" else "clean"), outcome.stderr
    if stored == "score":
        assert outcome.report["loop"]["location"]["source"] == "for prompt in range(16):", outcome.stderr
        assert outcome.finding["blame"]["source"].startswith("results.append") and outcome.finding["proof"], (
            outcome.stderr
        )
        assert "`score.item()`" in outcome.finding["fix"]


def test_a_ring_buffer_of_graphs_blames_the_store_and_knows_that_backward_began(workspace):
    outcome = workspace.diagnose(
        """
        import collections
        Transition = collections.namedtuple("Transition", "reward value")
        items, position = [], 0
        for n in range(60):
            value = model(batch())
            if len(items) < 1000: items.append(None)
            items[position] = Transition(1.0, value if n else None); position += 1
            if n > 15:
                model(batch()).sum().backward()
        """
    )
    assert outcome.finding["blame"]["source"].startswith("items[position] =") and ".value" in outcome.path
    assert outcome.finding["fix"] == "Store `value.detach()`.", outcome.stderr


def test_a_later_window_does_not_spoil_an_explanation(workspace):
    outcome = workspace.diagnose(
        "total, x = 0, torch.ones(64)\nfor n in range(6000):\n    loss = model(x).mean()\n    loss.backward()\n    total += loss"
    )
    assert outcome.finding["fix"] == "Add `loss.item()`.", outcome.stderr


@pytest.mark.parametrize(("statement", "verdict"), [("pass", "leak"), ("area.close()", "clean")])
def test_resident_memory_outside_malloc(workspace, statement, verdict):
    outcome = workspace.diagnose(
        f"""
        import mmap
        areas = []
        for n in range(60):
            model(batch())
            area = mmap.mmap(-1, 2_000_000, mmap.MAP_PRIVATE)
            area.write(bytes(2_000_000))
            areas.append(area)
            {statement}
        """
    )
    assert outcome.verdict == verdict, outcome.stderr


@pytest.mark.parametrize(("stored", "verdict"), [("loss", "leak"), ("loss.item()", "clean")])
def test_thousands_of_calls_in_a_step_do_not_hide_the_one_that_leaks(workspace, stored, verdict):
    outcome = workspace.diagnose(
        f"""
        def token(index):
            return index % 7
        def log(loss):
            history.append({stored})
        history, corpus = [], list(map(token, range(200_000)))
        for n in range(14):
            sorted(range(20_000), key=token)
            log(model(batch()).mean())
        """
    )
    assert outcome.verdict == verdict, outcome.stderr
    if verdict == "leak":
        assert outcome.finding["blame"]["source"] == "history.append(loss)"


def test_steps_between_windows_are_counted_by_the_graphs_that_they_record(workspace):
    outcome = workspace.diagnose(
        """
        import time
        from unleak.agent import hooks
        total = torch.zeros((), requires_grad=True)
        for n in range(100_000):
            total = total + 1
            while n == 90_000 and hooks.of_this_thread().get() is None:  # until the next window opens
                time.sleep(0.05)
        """
    )
    steps, held = outcome.finding["history"][-1]
    assert 89_000 < steps <= 100_000, outcome.stderr
    assert held / steps == pytest.approx(outcome.finding["bytes_per_step"], rel=0.1)


# The rows are too large for an idle loop, and too many to be counted, so the tracer is closed when the loader ends.
LOADERS = ["list(map(row, range(50_000)))", "[row(n) for n in range(50_000)]"]
LOADING = """
from unleak.agent.loop_agent import LoopAgent
def row(n):
    return {{'id': n, 'text': str(n).ljust(1_000)}}
{before}
data = {loader}
{after}
for n in range(16):
    step()
"""


@pytest.mark.parametrize("loader", LOADERS)
def test_a_short_loop_after_a_long_loader_is_found_once_the_background_thread_has_looked(workspace, loader):
    source = LOADING.format(before=AWAIT_WINDOW, loader=loader, after="await_window()")
    outcome = workspace.diagnose(STEP + source)
    assert outcome.verdict == "leak" and outcome.finding["blame"]["source"].startswith("kept.append"), outcome.stderr


@pytest.mark.parametrize("loader", LOADERS)
def test_a_short_loop_that_ends_before_the_background_thread_looks_is_owned_up_to(workspace, loader):
    close = "LoopAgent.at_work._recorders[0].close()"  # on a busy machine, the loader now and then leaves it open
    source = LOADING.format(before="LoopAgent.at_work._look_at = lambda *_: None", loader=loader, after=close)
    outcome = workspace.diagnose(STEP + source)
    assert outcome.verdict == "inconclusive", outcome.stderr


@pytest.mark.parametrize(("stored", "verdict"), [("loss", "leak"), ("loss.item()", "clean")])
def test_a_loader_whose_first_rows_are_large_does_not_hide_a_brief_loop(workspace, stored, verdict):
    outcome = workspace.diagnose(
        f"""
        def row(n):
            return bytes(2_000 + sum(range(3_000)) % 2) if n < 250 else n
        data, weight, kept = list(map(row, range(40_000))), torch.ones(4, requires_grad=True), []
        for n in range(30):
            loss = (weight + 1).exp().sum()
            kept.append({stored})
        """
    )
    assert outcome.verdict == verdict, outcome.stderr


# Forking is much quicker than judging, so these leave as many snapshots waiting as may.
SET_UP_LOOPS = "".join(f"table{n} = []\nfor row in range(14):\n    table{n}.append(bytes(900))\n" for n in range(16))


@pytest.mark.parametrize("pause", ["pass", "time.sleep(0.001)"])
@pytest.mark.parametrize(("stored", "verdict"), [("data", "growth"), ("len(data)", "clean")])
def test_a_growing_loop_gets_its_snapshots_although_those_of_earlier_loops_still_wait(
    workspace, stored, verdict, pause
):
    loop = f"""
        import time
        kept = []
        for step in range(24):
            data = bytes(200_000)
            kept.append({stored})
            {pause}
    """
    outcome = workspace.diagnose(loop, prelude=SET_UP_LOOPS)
    assert outcome.verdict == verdict, outcome.stderr


WITH_MALLOC = """import ctypes, torch
libc, weight = ctypes.CDLL(None), torch.ones(4, requires_grad=True)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
"""


@pytest.mark.parametrize(("last", "verdict"), [("pass", "leak"), ("libc.free(block)", "clean")])
def test_a_small_native_leak_gets_its_later_snapshots_although_those_of_earlier_loops_still_wait(
    workspace, last, verdict
):
    loop = f"""
        for step in range(100):
            weight.exp().sum()
            block = libc.malloc(20_000)
            {last}
    """
    outcome = workspace.diagnose(loop, prelude=WITH_MALLOC + SET_UP_LOOPS)
    assert outcome.verdict == verdict, outcome.stderr


@pytest.mark.parametrize(("last", "verdict"), [("pass", "inconclusive"), ("libc.free(block)", "clean")])
def test_growth_is_not_clean_if_its_snapshots_waited_for_a_place_in_vain(workspace, last, verdict):
    loop = f"""
        from unleak.agent import snapshots
        for step in range(100):
            weight.exp().sum()
            block = libc.malloc(20_000)
            {last}
            if step == 12:
                snapshots._MOST_WAITING = snapshots.budget.LONGEST_WAIT = 0
    """
    outcome = workspace.diagnose(loop, prelude=WITH_MALLOC)
    assert outcome.verdict == verdict, outcome.stderr
    assert verdict == "clean" or "grew after the last snapshot" in outcome.report["reason"]


def test_steps_are_counted_across_epochs_and_a_feeding_generator_is_no_loop_of_its_own(workspace):
    outcome = workspace.diagnose(
        """
        def batches(loader):
            iterator = iter(loader)
            while True:
                try:
                    yield next(iterator)
                except StopIteration as error:
                    errors[:] = [error]
                    return
        errors, loader = [], torch.utils.data.DataLoader(torch.randn(800, 64), batch_size=8)
        for epoch in range(4):
            for x in batches(loader):
                model(x).sum().backward()
        """
    )
    loops = [(w["loop"]["steps"], w["loop"]["is_estimated"]) for w in outcome.report["watched"]]
    assert (outcome.verdict, loops) == ("clean", [(400, False), (4, False)]), outcome.stderr


SWEEPS = {
    "a function with a loop of its own": """
        import itertools
        kept = {{}}
        def simulate(a, b):
            rows = [{{"t": t, "x": bytes(4_000)}} for t in range(150)]
            kept[a, b] = {}(rows)
            return len(rows)
        sum(itertools.starmap(simulate, itertools.product(range(6), range(6))))
    """,
    "a loop that follows a longer one": """
        import numpy as np
        rng, kept = np.random.default_rng(0), []
        for _ in range(400):
            x = rng.normal(size=50_000)
        for _ in range(300):
            kept.append({}(rng.normal(size=50_000).tobytes()))
    """,
}


@pytest.mark.parametrize("name", SWEEPS)
@pytest.mark.parametrize(("stored", "verdict"), [("", "growth"), ("len", "clean")])
def test_data_counts_in_a_later_loop_too(workspace, name, stored, verdict):
    outcome = workspace.diagnose(SWEEPS[name].format(stored), prelude="")
    assert outcome.verdict == verdict, outcome.stderr
    assert verdict == "clean" or "kept" in outcome.path


@pytest.mark.parametrize(("pause", "verdict"), [("0.45 * (step == 3)", "growth"), ("0.05", "clean")])
def test_one_pause_does_not_make_a_later_loop_the_main_one(workspace, pause, verdict):
    """The first loop sleeps for far longer than the time slice that any sleep may cost on a busy machine."""
    source = f"""
        import time
        kept = []
        for step in range(30):
            kept.append(bytearray(100_000))
            time.sleep(0.012)
        for step in range(30):
            time.sleep({pause} + 0.0002)
    """
    outcome = workspace.diagnose(source, prelude="")
    assert outcome.verdict == verdict, outcome.stderr


@pytest.mark.parametrize(("cure", "verdict"), [("", "inconclusive"), (".item()", "clean")])
def test_trials_that_are_written_line_by_line_are_compared_by_the_meter(workspace, cure, verdict):
    source = f"""
        scores = []
        def trial():
            for step in range(14):
                model(batch()).sum().backward()
            scores.append(model(torch.randn(1_000, 64)).mean(){cure})
    """
    outcome = workspace.diagnose(source.rstrip() + "\n        trial()" * 6)
    assert outcome.verdict == verdict, outcome.stderr
    assert verdict == "clean" or "each run leaves 1.3 MB" in outcome.report["reason"], outcome.stderr


RECURSIONS = {
    "a search": (
        "def search(depth):\n    kept.append(model(batch()).mean(){})\n"
        "    if depth:\n        search(depth - 1)\n        search(depth - 1)\nsearch(5)",
        PER_STEP,
    ),
    "in place of a loop": (
        "def train(left, total):\n    return train(left - 1, total + model(batch()).mean(){}) if left else 0\ntrain(40, 0)",
        PER_STEP,
    ),
    "that `map` repeats": (
        "def walk(depth):\n    return walk(depth - 1) if depth else kept.append(model(batch()).mean(){})\n"
        "list(map(walk, [15] * 30))",
        PER_STEP,
    ),
    "inside a loop": (
        "def walk(depth):\n    return walk(depth - 1) + walk(depth - 1) if depth else model(batch()).mean()\n"
        "for n in range(14):\n    kept.append(walk(4){})",
        16 * PER_STEP,
    ),
}


@pytest.mark.parametrize("name", RECURSIONS)
def test_a_recursion(workspace, name):
    source, rate = RECURSIONS[name]
    outcome = workspace.diagnose(STEP + source.format(""))
    assert outcome.verdict == "leak", outcome.stderr
    assert outcome.finding["bytes_per_step"] == pytest.approx(rate, rel=0.1), outcome.stderr
    twin = workspace.diagnose(STEP + source.format(".item()"))
    assert twin.verdict == "clean", twin.stderr


@pytest.mark.parametrize(
    "loop", ["[model(batch()).sum().item() for _ in range(20)]", "for _ in range(20): model(batch())"]
)
def test_a_loop_on_one_line_loses_no_step(workspace, loop):
    outcome = workspace.diagnose(f"for epoch in range(4):\n    {loop}")
    assert [watched["loop"]["steps"] for watched in outcome.report["watched"]] == [80, 4], outcome.stderr


@pytest.mark.parametrize(("item", "verdict"), [("waiting[n] * 2", "growth"), ("waiting.pop()", "clean")])
def test_data_that_only_moves_is_no_growth(workspace, item, verdict):
    source = f"""
        import os, time
        waiting, done = list(map(os.urandom, [500_000] * 40)), []
        for n in range(40):
            done.append({item})
            time.sleep(0.005)
    """
    outcome = workspace.diagnose(source, prelude="")
    assert outcome.verdict == verdict, outcome.stderr


SLOW_IMPORT = """
import sys, time
def load():
    me = sys._getframe()
    alone, deadline = sys.getrefcount(me), time.monotonic() + 1
    sys.setswitchinterval(1e-6)
    while sys.getrefcount(me) == alone and time.monotonic() < deadline:
        pass
    sys.setswitchinterval(1)
    del me
def nested(depth):
    nested(depth - 1) if depth else load()
nested(300)
"""


@pytest.mark.parametrize(("kept", "verdict"), [("kept.append(bytes(10**6))", "growth"), ("bytes(10**6)", "clean")])
def test_a_brief_loop_right_after_a_slow_import(workspace, kept, verdict):
    """Tracing resumes when the import's frame dies. This import ends as soon as another thread holds its frames."""
    workspace.install("slow_import", SLOW_IMPORT)
    outcome = workspace.diagnose(
        f"import slow_import\nkept = []\nfor n in range(30):\n    {kept}; sum(range(20_000))", prelude=""
    )
    assert (outcome.verdict, (outcome.report["loop"] or {}).get("steps")) == (verdict, 30), outcome.stderr
