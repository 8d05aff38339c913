"""Whatever goes wrong, the program's result is the same, no process stays behind, and the report owns up."""

import uuid

import psutil
import pytest
from conftest import TORCH

LOOP = """
kept = []
for step in range(30):
    loss = model(batch()).mean()
    kept.append({stored})
print(float(loss.detach()))
"""
LEAK = LOOP.format(stored="loss")
TOUCHY = """
class Touchy:
    def __init__(self, loss):
        self.loss = loss
    def refuse(self, *_):
        raise RuntimeError("do not touch")
    __getattr__ = __len__ = __eq__ = __del__ = __repr__ = refuse
"""
UNUSUAL = """
import warnings; warnings.simplefilter("ignore")
class Sub(torch.Tensor): pass
def unusual():
    parts = [torch.ones(3), torch.ones(5)]
    nested = [torch.nested.nested_tensor(parts, layout=layout) for layout in (torch.jagged, torch.strided)]
    return torch.eye(9).to_sparse(), torch.eye(9).to_sparse_csr(), torch.zeros(10**9, device="meta"), nested, batch()[0].clone().as_subclass(Sub)
"""
BREAK = "import sys\nif fork := sys.modules.get('unleak.process.fork'):\n    import time, unleak.snapshot.main as snapshot\n    {}\n"

# What the program does first, what it stores, and then the verdict and the words that must be among the limits.
FAULTS = {
    "gc.freeze": ("import gc; gc.freeze()\nmodel.register_forward_hook(lambda *_: gc.freeze())", "loss", "leak", ""),
    "gc.disable": ("import gc; gc.disable()", "loss", "leak", ""),
    "SIGALRM": (
        "import signal; signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(signal.ITIMER_REAL, 1e-3, 1e-3)\nimport atexit; atexit.register(signal.setitimer, signal.ITIMER_REAL, 0)",
        "loss",
        "leak",
        "",
    ),
    "os.wait": (
        "import os\ndef child():\n    pid = os.fork() or os._exit(4)\n    assert os.wait() == (pid, 4 << 8)",
        "(loss, child())",
        "leak",
        "",
    ),
    "methods that raise": (TOUCHY, "Touchy(loss)", "leak", ""),
    "unusual tensors": (UNUSUAL, "(loss, unusual())", "leak", ""),
    "a fork that fails": (BREAK.format("fork.prepare = lambda: None"), "loss", "leak", "could not be forked"),
    "a copy that hangs": (
        BREAK.format("fork.isolate = lambda keep: time.sleep(999)"),
        "loss",
        "inconclusive",
        "hung or died",
    ),
    "a copy that crashes": (
        BREAK.format("snapshot.Snapshot = lambda *_: __import__('ctypes').string_at(0)"),
        "loss",
        "inconclusive",
        "hung or died",
    ),
    "a proof that hangs": (
        BREAK.format("sys.modules['unleak.proof.trials'].sandbox.enter = lambda: time.sleep(999)"),
        "loss",
        "leak",
        "No proof",
    ),
    "a heap past the limit": (
        BREAK.format("snapshot._MOST_BLOCKS = 1000"),
        "loss",
        "growth",
        "measured total memory only",
    ),
    "a healthy heap past the limit": (
        BREAK.format("snapshot._MOST_BLOCKS = 1000"),
        "1",
        "clean",
        "measured total memory only",
    ),
}


@pytest.fixture
def workspace(workspace):
    mark = workspace.environment["TEST_MARK"] = uuid.uuid4().hex
    yield workspace
    assert [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("TEST_MARK") == mark] == []


@pytest.mark.parametrize("name", FAULTS)
def test_fault(workspace, name):
    setup, stored, verdict, limit = FAULTS[name]
    program = workspace.write(setup + LOOP.format(stored=stored), prelude=TORCH)
    plain, watched = workspace.python(program), workspace.run(program)
    assert (plain.status, plain.stdout) == (0, watched.stdout), plain.stderr
    assert (watched.verdict, watched.status) == (verdict, 3 * (verdict == "leak")), watched.stderr
    limits = " ".join(watched.report["limits"])
    assert limit in limits and bool(limit) == bool(limits), watched.stderr
    if verdict == "leak":
        finding = watched.report["findings"][0]
        assert "kept.append" in finding["blame"]["source"] and bool(finding["proof"]) != bool(limit), watched.stderr
