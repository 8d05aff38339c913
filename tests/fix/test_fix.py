"""`unleak fix` on whole programs."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from conftest import TORCH, UNLEAK, needs_llvm
from support.jobs import running, wait_until
from support.packages import require

from unleak.fix import files

VIEWS = """
import numpy as np
edges = []
for step in range(40):
    field = np.full(50_000, float(step))
    edges.append(field[:2])  # the boundary
print(sum(edge.sum() for edge in edges))
"""


def fix(workspace, source, *options, prelude=""):
    return workspace.unleak("fix", *options, workspace.write(source, prelude=prelude))


def added(outcome):
    return [
        line[1:].strip()
        for line in outcome.stdout.splitlines()
        if line.startswith("+") and line[:3] != "+++" and line[1:]
    ]


def said(outcome):
    return " ".join(outcome.stderr.split())


def test_without_write_it_gives_a_patch_and_changes_no_file(workspace):
    source = "import time\nprint(f'{time.perf_counter()} s')" + VIEWS  # a time that is printed is no obstacle
    outcome = fix(workspace, source, "--patch", "cure.diff")
    assert (outcome.status, added(outcome)) == (0, ["edges.append(field[:2].copy())  # the boundary"]), outcome.stderr
    assert "changes no file" in outcome.stderr.splitlines()[0] and "FIXED, from 400." in outcome.stderr
    assert sorted(os.listdir(workspace.folder)) == ["cure.diff", "program.py"]
    assert (workspace.folder / "program.py").read_text() == source
    subprocess.run([require("git"), "apply", "cure.diff"], cwd=workspace.folder, check=True)
    assert workspace.run("program.py").verdict == "clean"


def test_write_follows_a_link_to_an_imported_module_and_keeps_its_mode(workspace):
    target = workspace.folder / workspace.write(VIEWS, "r\xe9el/mod\xe8le 1.py")
    target.chmod(0o751)
    (workspace.folder / "model.py").symlink_to(target)
    outcome = fix(workspace, "import model", "--write")
    assert outcome.status == 0 and "field[:2].copy()" in target.read_text(), outcome.stderr
    assert (workspace.folder / "model.py").is_symlink() and target.stat().st_mode & 0o777 == 0o751
    assert os.listdir(target.parent) == [target.name]


def test_a_file_that_has_changed_is_refused_and_so_are_the_others(tmp_path):
    paths = [tmp_path / "a.py", tmp_path / "b.py"]
    for path, text in zip(paths, ("old", "the user's"), strict=True):
        path.write_text(text)
    with pytest.raises(files.NotWritten, match=r"b\.py has changed"):
        files.write(dict.fromkeys(map(str, paths), b"old"), dict.fromkeys(map(str, paths), b"new"))
    assert [path.read_text() for path in sorted(tmp_path.iterdir())] == ["old", "the user's"]


@pytest.mark.parametrize("options", [(), ("--in-place",)])
def test_ctrl_c_leaves_everything_as_it_was(workspace, options):
    source = VIEWS + "import subprocess\nif edges[0].base is None:\n    subprocess.run(['sleep', '200'])\n"
    process = workspace.start(*UNLEAK, "fix", "--write", *options, workspace.write(source))
    wait_until(lambda: running(process, "sleep"))
    (program,) = running(process, "sleep")
    process.send_signal(signal.SIGINT)
    assert workspace.finish(process).status == -signal.SIGINT
    assert not program.is_running() or program.status() == psutil.STATUS_ZOMBIE
    assert (workspace.folder / "program.py").read_text() == source.lstrip("\n")


@pytest.mark.parametrize(("stored", "verdict"), [("float(field[0])", "clean"), ("field", "GROWTH")])
def test_a_healthy_program_and_data_that_is_meant_are_left_alone(workspace, stored, verdict):
    outcome = fix(workspace, VIEWS.replace("field[:2]", stored).replace("edge.sum()", "np.sum(edge)"), "--write")
    assert (outcome.status, outcome.stdout) == (0, "") and f"unleak: {verdict}" in outcome.stderr


def test_a_named_loop_is_followed_when_the_edit_moves_it(workspace):
    source = """
    import functools
    @functools.cache
    def page(number):
        return bytes(100_000)
    for step in range(40):
        print(len(page(step)))
    """
    outcome = fix(
        workspace,
        source.replace("import functools", "from functools import cache").replace("functools.cache", "cache"),
        "--loop",
        "program.py:5",
    )
    assert (outcome.status, added(outcome)) == (0, ["import functools", "@functools.lru_cache(maxsize=8)"]), (
        outcome.stderr
    )


def test_an_unseeded_program_gets_an_unverified_edit_that_is_not_written(workspace):
    source = VIEWS.replace("np.full(50_000, float(step))", "np.random.rand(50_000)")
    outcome = fix(workspace, source, "--write", "--patch", "cure.diff")
    assert outcome.status == 3 and "UNVERIFIED" in outcome.stderr and "copy()" in outcome.stdout, outcome.stderr
    assert (
        os.listdir(workspace.folder) == ["program.py"] and "copy" not in (workspace.folder / "program.py").read_text()
    )


def test_a_detach_that_silently_stops_learning_is_rejected(workspace):
    source = """
    encoder = nn.Linear(64, 64)
    encoder.weight.grad = torch.zeros(64, 64)
    codes = {}
    for step in range(30):
        codes[step] = encoder(batch()).tanh()
        encoder.zero_grad(set_to_none=False)
        model(codes[step]).square().mean().backward(retain_graph=True)
        encoder.weight.data -= encoder.weight.grad
    """
    outcome = fix(workspace, source, "--write", prelude=TORCH)
    assert (outcome.status, outcome.stdout) == (3, "") and "NOT FIXED" in outcome.stderr, outcome.stderr
    assert "tanh().detach()`, but the losses changed" in said(outcome) and "To fix it yourself:" in outcome.stderr


def test_two_leaks_and_two_holders_give_one_patch(workspace):
    source = """
    import functools
    @functools.cache
    def doubled(x):
        return 2 * x
    scores, latest = [], {}
    for step in range(40):
        score = model(doubled(batch())).mean()
        scores.append(score)
        latest[step] = score
        model(batch()).sum().backward()
    print(f"{float(sum(scores)):.3f}", len(latest))
    """
    outcome = fix(workspace, source, prelude=TORCH)
    assert outcome.status == 0, outcome.stderr
    assert added(outcome) == [
        "@functools.lru_cache(maxsize=8)",
        "scores.append(score.item())",
        "latest[step] = score.item()",
    ]


def fix_with(workspace, source, **thresholds):
    changed = f"from unleak.thresholds import fixing; vars(fixing).update({thresholds})"
    return workspace.python(
        "-c", f"{changed}\nfrom unleak.__main__ import main; main()", "fix", workspace.write(source)
    )


def test_a_job_without_end_is_tried_for_a_few_steps(workspace):
    source = """
    import itertools, numpy as np
    edges = []
    for step in itertools.count():
        field = np.full(10_000, float(sum(range(100_000)) + step))  # slow, or it would fill the memory
        edges.append(field[:2])
        print(edges[-1].sum(), flush=True)
    """
    outcome = fix_with(workspace, source, PATIENCE_SECONDS=0.001)
    assert (outcome.status, added(outcome)) == (0, ["edges.append(field[:2].copy())"]), outcome.stderr
    assert "The rest was not run" in said(outcome)


def test_no_type_is_changed_in_a_job_whose_end_was_not_run(workspace):
    source = """
    import itertools
    optimizer, total = torch.optim.SGD(model.parameters(), lr=0.01), 0
    for step in itertools.count():
        loss = model(batch()).square().mean()
        loss.backward()
        optimizer.step(), optimizer.zero_grad()
        total += loss
    """
    outcome = fix(workspace, source, "--steps", "30", prelude=TORCH)
    assert (outcome.status, added(outcome)) == (0, ["total += loss.detach()"]), outcome.stderr
    assert "parameters" in said(outcome) and "The rest was not run" in said(outcome)


def test_the_edit_reaches_a_spawned_worker_under_a_command(workspace):
    source = """
    import multiprocessing, numpy as np
    edges = []
    def work(step):
        edges.append(np.full(50_000, float(step))[:2])
        return float(edges[-1].sum())
    if __name__ == "__main__":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(sum(pool.map(work, range(150), chunksize=1)))
    """
    outcome = workspace.unleak("fix", "--", "sh", "-c", '"$@"', "-", sys.executable, workspace.write(source))
    assert (outcome.status, added(outcome)) == (0, ["edges.append(np.full(50_000, float(step))[:2].copy())"]), (
        outcome.stderr
    )


def test_an_edit_that_makes_the_program_hang_is_given_up(workspace):
    source = VIEWS + "import signal\nif edges[0].base is None:\n    signal.pause()\n"
    outcome = fix_with(workspace, source, LEAST_TRIAL_SECONDS=0, SLOWEST_FACTOR=1)
    assert (outcome.status, outcome.stdout) == (3, "") and "but the program hung" in said(outcome), outcome.stderr


def test_an_installed_library_is_never_edited(workspace):
    library = "import numpy\nedges = []\ndef solve():\n    edges.append(numpy.ones(50_000)[:2])"
    workspace.install("solver", library)
    outcome = fix(workspace, "import solver\nfor step in range(40):\n    solver.solve()\nprint(step)", "--write")
    assert (workspace.folder / "site-packages" / "solver.py").read_text() == library
    assert (outcome.status, outcome.stdout) == (3, "") and "NOT FIXED" in outcome.stderr, outcome.stderr


BRIDGE = """
import drjit as dr
from drjit.llvm.ad import TensorXf
@dr.wrap(source="drjit", target="torch")
def score(image):
    return model(image).square().mean()
image, scores = TensorXf(batch()), []
dr.enable_grad(image)
for step in range(30):
    with dr.suspend_grad():
        scores.append(score(image))
print(scores[-1])
"""
TAPE = """
import warp as wp
@wp.kernel
def square(x: wp.array(dtype=float), y: wp.array(dtype=float)):
    y[wp.tid()] = x[wp.tid()] * x[wp.tid()]
tape, total = wp.Tape(), 0.0
for step in range(30):
    x, y = (wp.full(50_000, float(step), device="cpu", requires_grad=True) for _ in range(2))
    with tape:
        wp.launch(square, 50_000, [x, y], device="cpu")
    tape.backward(grads={y: wp.ones_like(y)})
    total += x.grad.numpy()[0]
    tape.reset()
print(total)
"""
SOLUTION = """
from torchdiffeq import odeint_adjoint
class Decay(nn.Module):
    def __init__(self):
        super().__init__()
        self.rates = nn.Linear(200, 200)
    def forward(self, t, y):
        return -self.rates(y)
for trial in range(30):
    decay = Decay()
    decay.last = odeint_adjoint(decay, torch.ones(200), torch.linspace(0, 1, 3), method="euler")[-1]
print(decay.last.sum().item())
"""
STATE = """
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = 2 * x
        return x * x
    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope
losses = []
for step in range(30):
    loss = Square.apply(model[0](batch())).mean()
    loss.backward()
    losses.append(loss)
"""


@pytest.mark.parametrize(
    ("source", "prelude", "cure"),
    [
        pytest.param(BRIDGE, TORCH, "@torch.no_grad()", marks=needs_llvm, id="a bridge's graph"),
        pytest.param(TAPE, "", "tape = wp.Tape()", id="a reused tape"),
        pytest.param(SOLUTION, TORCH, "from unleak.ode import odeint_adjoint", id="a cycle through the graph"),
        pytest.param(STATE, TORCH, "losses.append(loss.item())", id="state that outlives backward"),
    ],
)
def test_the_failures_that_unleak_exists_for(workspace, source, prelude, cure):
    outcome = fix(workspace, source, prelude=prelude)
    assert (outcome.status, added(outcome)) == (0, [cure]), outcome.stderr
