"""Holders inside frameworks and libraries. Each healthy twin is the program with the advice applied."""

import pytest
from conftest import TORCH
from support.cases import Case, each

BLOCK = HIDDEN = 256 * 128 * 4

CASES = [
    Case(
        "autocast around the whole loop",
        """
        with torch.autocast("cpu"):  ## with torch.autocast("cpu", cache_enabled=False):
            for step in range(30):
                x = torch.randn(1024, 64, requires_grad=True)
                torch.autograd.grad(model(x).sum(), x)
        """,
        "unbounded-cache", "<native>", 1024 * 64 * 6, "cache_enabled=False", library="torch",
        known="torch-autocast-cache",
    ),
    Case(
        "save_on_cpu without backward",
        """
        deep = nn.Sequential(model[0], nn.Tanh(), nn.Linear(256, 256), nn.Tanh())
        for step in range(30):
            with torch.autograd.graph.save_on_cpu():  ## with torch.autograd.graph.save_on_cpu(), torch.no_grad():
                deep(batch())
        """,
        "hidden-cycle", "saved result", 2 * HIDDEN + 128 * 64 * 4, "torch.no_grad()", "deep(batch())", library="torch",
        known="torch-save-on-cpu",
    ),
    Case(
        "a gradient whose graph has saved its tensor in a Function",
        """
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x * x
            @staticmethod
            def backward(ctx, grad):
                return 2 * grad * ctx.saved_tensors[0].detach()
        for step in range(30):
            x = torch.randn(256, 128, requires_grad=True)
            y = Square.apply(x).pow(2).sum()
            y.backward(create_graph=True)  ## torch.autograd.grad(y, x, create_graph=True)
        """,
        "hidden-cycle", ".grad", None, "torch.autograd.grad",
    ),
    Case(
        "a view with a graph",
        """
        lasts = []
        for step in range(30):
            out = model[0](batch()[:64])
            out.sum().backward()
            lasts.append(out[:, -1])  ## lasts.append(out[:, -1].detach().clone())
        """,
        "kept-graph", "lasts", None, "`out[:, -1].detach().clone()`",
    ),
    Case(
        "a metric that is never reset",
        """
        import torchmetrics
        scores = torchmetrics.CatMetric()
        for step in range(30):
            scores.update(torch.rand(256 * 128))
            scores.compute()  ## scores.reset()
        """,
        "stored-data", "scores", BLOCK, "`scores.reset()`", "scores.update", library="torchmetrics",
    ),
    Case(
        "an accelerator that prepares a model for each trial",
        """
        import accelerate
        accelerator = accelerate.Accelerator(cpu=True)
        for trial in range(24):
            net = accelerator.prepare(nn.Linear(128, 256, bias=False))
            net(torch.ones(128))  ## accelerator.free_memory()
        """,
        "stored-data", "accelerator._models", BLOCK, "`accelerator.free_memory()`", "prepare", library="accelerate",
    ),
]  # fmt: skip


@each(CASES)
def test_leak(workspace, case):
    case.check_leak(workspace)


@each(CASES)
def test_healthy_twin(workspace, case):
    case.check_twin(workspace)


FIGURES = """
import gc, matplotlib
matplotlib.use("Agg")
import matplotlib.pyplot as plt
for step in range(18):
    figure = plt.figure(figsize=(6, 5))
    figure.canvas.draw()
    {}
"""


def test_what_a_cut_frees_beyond_the_walk_belongs_to_the_holder(workspace):
    outcome = workspace.diagnose(FIGURES.format("pass"), prelude="")
    (finding,) = outcome.report["findings"]
    assert "Gcf.figs" in outcome.path and "plt.close()" in finding["fix"], outcome.stderr
    assert finding["bytes_per_step"] == pytest.approx(600 * 500 * 4, rel=0.35), outcome.stderr
    assert workspace.diagnose(FIGURES.format("plt.close(); gc.collect()"), prelude="").verdict == "clean"


TRACE = """
import warnings
warnings.simplefilter("ignore")
deep = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8)))
traced = torch.jit.trace(deep, batch(), check_trace=False)
for step in range(30):
    deep(batch()).sum().backward()
    {}
"""


def test_tracing_at_every_step(workspace):
    line = "traced = torch.jit.trace(deep, batch(), check_trace=False)"
    finding = workspace.diagnose(TRACE.format(line)).finding
    assert (finding["known_leak"], finding["blame"]["line"]) == ("torch-jit-trace", TORCH.count("\n") + 7)
    assert workspace.diagnose(TRACE.format("traced.state_dict()")).verdict == "clean"


COMPILE = """
torch._dynamo.config.recompile_limit = 10_000
@torch.compile(backend="eager")
def score(x, mode):
    return (x * len(mode)).sum() if mode != "off" else x
for step in range(24):
    score(batch(), {})
"""


def test_torch_compile_is_told_which_argument_changes(workspace):
    finding = workspace.diagnose(COMPILE.format("f'step {step}'")).finding
    assert finding["kind"] == "recompilation" and "for each new `mode`" in finding["explanation"]
    assert workspace.diagnose(COMPILE.format("'on'")).verdict == "clean"


TABLES = """
    import ctypes
    libc, tables = ctypes.CDLL(None), {}
    def load():
        tables.update({number: [bytes(200_000)] for number in range(12)})
"""


def test_what_a_library_has_loaded_once_is_not_blamed_for_native_growth(workspace):
    workspace.install("tables", TABLES)
    source = "import tables\nfor step in range(30):\n    step == 3 and tables.load()\n    model(batch())\n    {}"
    outcome = workspace.diagnose(source.format("tables.libc.malloc(100_000)"))
    assert (outcome.verdict, outcome.finding["kind"], outcome.path) == ("leak", "native-growth", ""), outcome.stderr
    assert workspace.diagnose(source.format("pass")).verdict == "clean"


def test_what_one_library_keeps_does_not_decide_the_kind_of_anothers_growth(workspace):
    workspace.install("results", "rows = [None]\ndef add(row):\n    rows.append(row)")
    events = "import sys\nlog = [None]\ndef note(step):\n    log.append((lambda: (sys._getframe(), [step]))() if step == 6 else ([step],))"
    workspace.install("events", events)
    source = """
        import events, results
        for step in range(30):
            results.add(model[0](batch()).detach())
            events.note(step)
    """
    outcome = workspace.diagnose(source)
    assert (outcome.verdict, outcome.finding["library"]) == ("growth", "results"), outcome.stderr
