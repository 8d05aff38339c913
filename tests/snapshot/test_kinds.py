"""Each kind of leak in PyTorch, beside its healthy twin."""

import pytest
from support.cases import Case, each

INPUT, HIDDEN, OUTPUT = 128 * 64 * 4, 128 * 256 * 4, 128 * 8 * 4
NODE = 620

LIBRARY = """
import functools
_events = []
_arrays = {}

def record(value):
    _events.append({"value": value})

def remember(key, array):
    _arrays[key] = array

class Average:
    def __init__(self):
        self.values = []

    def update(self, value):
        self.values.append(value)
"""

CASES = [
    Case(
        "graph kept through an alias",
        """
        logs = {"loss": [], "step": []}
        def log(store, value):
            store.append(value)  ## store.append(float(value.detach()) if torch.is_tensor(value) else value)
        for step in range(30):
            loss = model(batch()).square().mean()
            loss.backward()
            log(logs["loss"], loss)
            log(logs["step"], step)
        """,
        "kept-graph", "logs['loss']", 7 * NODE + 900, "value.item()",
    ),
    Case(
        "graphs among tensors that come and go",
        """
        import random
        random.seed(1)
        pending = []
        for step in range(40):
            pending[:] = [t for t in pending if t.dim() == 0] + [torch.zeros(1) for _ in range(random.randrange(200))]
            loss = model(batch()).sum()
            pending.insert(0, loss)  ## pending[:1] = [loss.detach()[None]]
        """,
        "kept-graph", "pending", INPUT + HIDDEN + 6 * NODE, "loss.item()",
    ),
    Case(
        "graphs in the places of plain tensors",
        """
        losses = [torch.zeros(()) for _ in range(100)]
        for step in range(30):
            loss = model(batch()).sum()
            losses[step] = loss  ## losses[step] = loss.detach()
        """,
        "kept-graph", "losses", INPUT + HIDDEN + 6 * NODE,
    ),
    Case(
        "evaluation without no_grad, into records",
        """
        from dataclasses import dataclass
        @dataclass(slots=True)
        class Record:
            index: int
            score: object
        records = {}
        for index in range(30):
            score = model(batch()).mean()  ## score = model(batch()).mean().item()
            records[f"batch {index}"] = Record(index, score)
        """,
        "kept-graph", "records [*] .score", INPUT + HIDDEN, "store `score.item()`", blame="records[f",
    ),
    Case(
        "a sum that is written out",
        """
        total = 0
        for step in range(30):
            loss = model(batch()).mean()
            total = total + loss * 128  ## total = total + loss.item() * 128
        """,
        "growing-graph", "total", INPUT + HIDDEN, "add `(loss * 128).item()`",
    ),
    Case(
        "fast weights in a dict",
        """
        fast = dict(model.named_parameters())
        for step in range(30):
            loss = torch.func.functional_call(model, fast, batch()).square().mean()
            grads = torch.autograd.grad(loss, list(fast.values()), create_graph=True)
            fast = {k: v - g / 99 for (k, v), g in zip(fast.items(), grads)}  ## pass
        """,
        "growing-graph", "fast", None, "`fast = {k: t.detach() for k, t in fast.items()}`",
    ),
    Case(
        "gradients with graphs on every parameter",
        """
        for step in range(30):
            model(batch()).square().mean().backward(create_graph=True)  ## model(batch()).square().mean().backward()
        """,
        "growing-graph", ".grad", None, "gradients to None",
    ),
    Case(
        "a tensor that is extended, under a name that a library uses too",
        """
        import metrics
        metrics.Average().update(0)
        values = torch.zeros(0, 8)
        for step in range(30):
            values = torch.cat([values, model(batch()).detach()])  ## values = model(batch()).detach()
        """,
        "stored-data", "values", OUTPUT,
    ),
    Case(
        "a running statistic in each of two layers",
        """
        class Norm(nn.Module):
            running = 0
            def forward(self, x):
                self.running = 0.9 * self.running + 0.1 * x.mean(0)  ## self.running = x.mean(0).detach()
                return x
        model = nn.Sequential(model[0], Norm(), model[1], model[2], Norm())
        for step in range(30):
            model(batch()).square().mean().backward()
        """,
        "growing-graph", "running", None, "Detach what goes into it",
    ),
    Case(
        "itertools.cycle over fresh batches",
        """
        import itertools
        fresh = (batch() for _ in range(1000))
        batches = itertools.cycle(fresh)  ## batches = fresh
        for step, x in zip(range(30), batches):
            model(x).mean().backward()
        """,
        "stored-data", "batches", INPUT, "yield from", library="itertools", known="itertools-cycle",
    ),
    Case(
        "a queue with a compiled inside",
        """
        import queue
        results = queue.SimpleQueue()
        for step in range(30):
            output = model(batch()).detach()
            results.put(output)  ## results.put(None)
        """,
        "stored-data", "results", OUTPUT, "in `results`",
    ),
    Case(
        "evaluation in a comprehension",
        """
        outputs = [model(batch()).mean() for _ in range(30)]  ## outputs = [model(batch()).mean().item() for _ in range(30)]
        """,
        "kept-graph", "[*]", INPUT + HIDDEN, "torch.no_grad()",
    ),
    Case(
        "summed loss in a dict",
        """
        totals = {"loss": 0.0}
        for step in range(30):
            loss = model(batch()).square().mean()
            loss.backward()
            totals["loss"] += loss  ## totals["loss"] += loss.item()
        """,
        "growing-graph", "totals['loss']", 8 * NODE, "loss.item()",
    ),
    Case(
        "running statistic in a buffer",
        """
        class Centre(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("mean", torch.zeros(8))
            def forward(self, x):
                self.mean = 0.9 * self.mean + 0.1 * x.mean(0)  ## self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
                return x - self.mean.detach()
        net = nn.Sequential(model, Centre())
        for step in range(30):
            net(batch()).square().mean().backward()
        """,
        "growing-graph", "net[1].mean", 10 * NODE, "no_grad",
    ),
    Case(
        "recurrent state in a tuple",
        """
        cell = nn.LSTMCell(64, 64)
        state = None
        for step in range(30):
            state = cell(batch(), state)  ## state = cell(batch(), state and tuple(s.detach() for s in state))
            loss = state[0].square().mean()
            loss.backward(retain_graph=True)
        """,
        "growing-graph", "state", 8 * INPUT + 12_000, "state = tuple(t.detach() for t in state)",
    ),
    Case(
        "running statistic in a closure",
        """
        def smoother():
            running = 0.0
            def update(value):
                nonlocal running
                running = 0.9 * running + 0.1 * value  ## running = 0.9 * running + 0.1 * value.item()
            return update
        smooth = smoother()
        for step in range(30):
            smooth(model(batch()).mean())
        """,
        "growing-graph", "captures running", INPUT + HIDDEN,
    ),
    Case(
        "a list that is rebuilt",
        """
        scores = []
        for step in range(30):
            scores = scores + [model(batch()).mean()]  ## scores = scores + [model(batch()).mean().item()]
        """,
        "kept-graph", "scores", INPUT + HIDDEN, "`model(batch()).mean().item()`",
    ),
    Case(
        "an exception that holds its own frame",
        """
        def attempt():
            hidden = torch.randn(128, 256)
            try:
                raise ValueError
            except ValueError as error:
                last = error  ## last = str(error)
        for step in range(30):
            attempt()
        """,
        "waiting-cycle", "local last", HIDDEN, "del last",
    ),
    Case(
        "write into a buffer",
        """
        bank = torch.zeros(30, 8)
        for step in range(30):
            features = model(batch()).mean(0)
            bank[step] = features  ## bank[step] = features.detach()
        """,
        "growing-graph", "bank", INPUT + HIDDEN, "features.detach()",
    ),
    Case(
        "state in TorchScript",
        """
        class Stream(nn.Module):
            def __init__(self):
                super().__init__()
                self.mix = nn.Linear(64, 64)
                self.memory = torch.zeros(128, 64)
            def forward(self, x):
                self.memory = torch.tanh(self.mix(x) + self.memory)
                return self.memory.sum()
        stream = torch.jit._script.script(Stream())  ## stream = torch.jit._script.script(Stream().requires_grad_(False))
        for step in range(40):
            stream(batch())
        """,
        "growing-graph", "stream.memory", 2 * INPUT + 4_000, blame="stream(batch())",
    ),
    Case(
        "the same hook again and again",
        """
        def watch(module, inputs, output):
            pass
        for step in range(30):
            handle = model[0].register_forward_hook(watch)
            model(batch())
            pass  ## handle.remove()
        """,
        "piled-hooks", "model[0]._forward_hooks", 70, ".remove()", blame="register_forward_hook", library="torch",
    ),
    Case(
        "hooks on a parameter that capture a mask",
        """
        weight = model[0].weight
        for step in range(30):
            mask = torch.rand(256, 64)
            handle = weight.register_hook(lambda grad, mask=mask: grad * mask)
            model(batch()).sum().backward()
            pass  ## handle.remove()
        """,
        "piled-hooks", "_backward_hooks", 256 * 64 * 4, blame="weight.register_hook", library="torch",
    ),
    Case(
        "a detached view",
        """
        firsts = []
        for step in range(30):
            hidden = model[0](batch()).detach()
            firsts.append(hidden[0])  ## firsts.append(hidden[0, :4].clone())
        """,
        "pinned-base", "firsts", HIDDEN, "hidden[0].clone()",
    ),
    Case(
        "a NumPy view of a tensor",
        """
        rows = []
        with torch.no_grad():
            for step in range(30):
                rows.append(model[0](batch()).numpy()[0, :4])  ## rows.append(model[0](batch()).numpy()[0, :4].copy())
        """,
        "pinned-base", "rows", HIDDEN, ".copy()",
    ),
    Case(
        "a cache keyed by tensors",
        """
        import functools
        @functools.cache  ## @functools.lru_cache(maxsize=2)
        def normalised(x):
            return x / x.norm()
        for step in range(30):
            model(normalised(batch())).sum().backward()
        """,
        "unbounded-cache", "normalised", 2 * INPUT, "normalised.cache_clear()",
    ),
    Case(
        "stored exceptions",
        """
        def attempt():
            hidden = torch.randn(128, 256)
            raise ValueError("diverged")
        failures = []
        for step in range(30):
            try:
                attempt()
            except ValueError as error:
                failures.append(error)  ## failures.append(str(error))
        """,
        "stored-exception", "local hidden", HIDDEN, "str(error)",
    ),
    Case(
        "ctx state after backward",
        """
        class Gate(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.mask = (x > 0).float()
                return x * ctx.mask
            @staticmethod
            def backward(ctx, grad):
                return grad * ctx.mask
        curve = []
        for step in range(30):
            loss = Gate.apply(model[0](batch())).mean()
            loss.backward()
            curve.append(loss)  ## curve.append(loss.item())
        """,
        "ctx-state", ".mask", HIDDEN, "ctx.mask",
    ),
    Case(
        "graph kept through a checkpoint",
        """
        from torch.utils.checkpoint import checkpoint
        kept = []
        for step in range(30):
            score = checkpoint(model, batch(), use_reentrant=False).mean()
            kept.append(score)  ## kept.append(score.item())
        """,
        "kept-graph", "kept", INPUT + 15_000,
    ),
    Case(
        "a parent and its child",
        """
        import gc
        gc.disable()
        class Episode:
            def __init__(self):
                self.frames = torch.randn(128, 256)
                self.summary = Summary(self)
        class Summary:
            def __init__(self, episode):
                self.episode = episode  ## self.episode = None
        for step in range(30):
            Episode()
        """,
        "waiting-cycle", ".episode", HIDDEN, "weakref", blame="self.",
    ),
    Case(
        "a module that stores a result whose ctx holds it",
        """
        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, owner):
                ctx.owner = owner
                return 2 * x
        class Layer(nn.Module):
            def forward(self, x):
                out = Scale.apply(x, self).exp()
                self.last = out  ## self.last = out.detach()
        for step in range(30):
            Layer()(torch.randn(128, 256, requires_grad=True))
        """,
        "hidden-cycle", ".last .grad_fn .owner", 2 * HIDDEN, "out.detach()",
    ),
    Case(
        "a hook on a graph node that captures its output",
        """
        def step():
            hidden = model[0](batch())
            hidden.grad_fn.register_hook(lambda *_: hidden.sum() and None)  ## hidden.grad_fn.register_hook(lambda *_: None)
            hidden.sum().backward()
        for _ in range(30):
            step()
        """,
        "hidden-cycle", "captures hidden", HIDDEN, "`hidden`",
    ),
    Case(
        "a gradient with a graph, before a plain backward",
        """
        def step():
            x = batch().requires_grad_()
            model(x).square().sum().backward(create_graph=True); slope = x.grad  ## slope = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0]
            model.zero_grad()
            slope.square().sum().backward()
        for _ in range(30):
            step()
        """,
        "hidden-cycle", ".grad", None, "torch.autograd.grad",
    ),
    Case(
        "a gradient with a graph",
        """
        def step():
            x = batch().requires_grad_()
            x.square().sum().backward(create_graph=True)  ## torch.autograd.grad(x.square().sum(), x, create_graph=True)
        for _ in range(30):
            step()
        """,
        "hidden-cycle", ".grad", 2 * INPUT + 4_000, "torch.autograd.grad",
    ),
    Case(
        "a module that stores its adjoint solution",
        """
        from torchdiffeq import odeint_adjoint
        class Decay(nn.Module):
            def __init__(self):
                super().__init__()
                self.rate = nn.Parameter(torch.ones(10_000))
            def forward(self, t, y):
                return -self.rate * y
        for step in range(20):
            decay = Decay()
            solution = odeint_adjoint(decay, torch.ones(10_000), torch.tensor([0.0, 1.0]), method="euler")
            decay.last = solution[-1]  ## decay.last = solution[-1].detach()
        """,
        # Three buffers, and the modules, tensors and nodes around them, as a cut of the cycle frees them.
        "hidden-cycle", ".func", 3 * 40_000 + 9_000, library="torchdiffeq", known="torchdiffeq-adjoint",
    ),
    Case(
        "NumPy buffers",
        """
        import numpy as np
        frames = {}
        for step in range(30):
            frames[step] = np.ones((100, 100))  ## frames[0] = np.ones((100, 100))
        """,
        "stored-data", "frames", 80_000,
    ),
    Case(
        "a storage shared by tensors and an array",
        """
        kept = []
        for step in range(30):
            x = torch.randn(128, 256)
            kept.append((x, x.t(), x.numpy(), torch.from_numpy(x.numpy())))  ## kept[:] = [x]
        """,
        "stored-data", "kept", HIDDEN,
    ),
    Case(
        "repeated concatenation",
        """
        seen = torch.zeros(0, 8)
        with torch.no_grad():
            for step in range(30):
                seen = torch.cat([seen, model(batch())])  ## seen = model(batch())
        """,
        "stored-data", "seen", OUTPUT,
    ),
    Case(
        "a linked list",
        """
        class Link:
            def __init__(self, value, previous):
                self.value = value
                self.previous = previous  ## self.previous = None
        head = None
        for step in range(40):
            head = Link(batch(), head)
        """,
        "stored-data", ".previous", INPUT,
    ),
    Case(
        "a library's object",
        """
        import metrics
        average = metrics.Average()
        for step in range(30):
            loss = model(batch()).mean()
            average.update(loss)  ## average.update(loss.item())
        """,
        "kept-graph", "average.values", INPUT + HIDDEN, "loss.item()", library="metrics",
    ),
    Case(
        "a library's global",
        """
        import metrics
        for step in range(30):
            loss = model(batch()).mean()
            metrics.record(loss)  ## metrics.record(loss.item())
        """,
        "kept-graph", "_events", INPUT + HIDDEN, "loss.item()", library="metrics",
    ),
    Case(
        "untracked arrays in a library's global",
        """
        import metrics, numpy as np
        for step in range(30):
            metrics.remember(step, np.ones(20_000))  ## metrics.remember(0, np.ones(20_000))
        """,
        "stored-data", "_arrays", 160_000, library="metrics",
    ),
]  # fmt: skip


@each(CASES)
def test_leak(workspace, case):
    workspace.install("metrics", LIBRARY)
    case.check_leak(workspace)


@each(CASES)
def test_healthy_twin(workspace, case):
    workspace.install("metrics", LIBRARY)
    case.check_twin(workspace)


NATIVE = """
import ctypes
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
for step in range(40):
    model(batch())
    block = libc.malloc(100_000)
    if {frees}:
        libc.free(ctypes.c_void_p(block))
"""


def test_growth_with_no_visible_holder(workspace):
    outcome = workspace.diagnose(NATIVE.format(frees=False))
    assert outcome.finding["kind"] == "native-growth"
    assert 90_000 < outcome.finding["bytes_per_step"] < 110_000
    assert "native" in outcome.finding["explanation"]
    assert workspace.diagnose(NATIVE.format(frees=True)).verdict == "clean"


def test_two_causes_are_two_findings_largest_first(workspace):
    outcome = workspace.diagnose("""
        scores, total = [], 0
        for step in range(30):
            loss = model(batch()).sum()
            loss.backward()
            total = total + loss
            scores.append(model(batch()).mean())
    """)
    assert [(f["kind"], f["blame"]["source"]) for f in outcome.report["findings"]] == [
        ("kept-graph", "scores.append(model(batch()).mean())"),
        ("growing-graph", "total = total + loss"),
    ]


def test_the_chain_says_where_values_were_made(workspace):
    outcome = workspace.diagnose("""
        kept = []
        for step in range(30):
            hidden = model[0](batch()).exp()
            score = hidden.mean()
            kept.append(score)
    """)
    made = [link["made_at"]["source"] for link in outcome.finding["chain"] if link["made_at"]]
    assert made == ["score = hidden.mean()", "hidden = model[0](batch()).exp()"]


SPENT = """
import unleak.autograd
def gate(x):
    return x * (x > 0).float() * x
class Gate({base}):
    @staticmethod
    def forward(ctx, x):
        ctx.mask = (x > 0).float()
        return x * ctx.mask
    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.mask
apply, weight = {apply}, torch.ones((), requires_grad=True)
for step in range(14):
    loss = apply(torch.randn(1000, 1000) * weight).mean()
    loss.backward()
"""


def test_state_that_outlives_backward_gets_a_note(workspace):
    outcome = workspace.diagnose(SPENT.format(base="torch.autograd.Function", apply="Gate.apply"))
    (note,) = outcome.report["findings"]
    assert (outcome.verdict, note["severity"], note["kind"]) == ("clean", "note", "ctx-state")
    assert note["blame"]["source"].startswith("ctx.mask =")
    assert "4.0 MB" in note["explanation"] and "unleak.autograd.Function" in note["fix"]


@pytest.mark.parametrize("apply", ["gate", "torch.jit._script.script(gate)", "Gate.apply"])
def test_graphs_that_release_get_no_note(workspace, apply):
    assert workspace.diagnose(SPENT.format(base="unleak.autograd.Function", apply=apply)).report["findings"] == []
