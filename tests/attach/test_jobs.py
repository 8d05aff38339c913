"""Real jobs, attached to in mid-run. Each leak has its healthy twin."""

import re
import socket
import sys
import textwrap
import threading
import time
import urllib.request

import psutil
import pytest
from conftest import TORCH
from jupyter_client.manager import KernelManager
from support.jobs import PRELUDE, Job, needs_gdb, wait_until

pytestmark = needs_gdb
TWINS = pytest.mark.parametrize(("cure", "verdict"), [("", "leak"), (".item()", "clean")], ids=["leaky", "healthy"])
RATE = 169_700


def attach(job, verdict, seconds=6):
    """A leak ends the watching by itself, however slow the machine."""
    outcome = job.attach("--seconds", str(120 if verdict == "leak" else seconds))
    assert (outcome.status, outcome.verdict) == (3 if verdict == "leak" else 0, verdict), outcome.stderr
    if verdict == "leak":
        assert "kept.append(" in outcome.finding["blame"]["source"] and "kept" in outcome.path, outcome.stderr
        assert outcome.finding["bytes_per_step"] == pytest.approx(RATE, rel=0.2), outcome.stderr
    return outcome


@TWINS
def test_a_training_thread_while_the_main_one_waits(start_job, cure, verdict):
    source = f"""
        import threading
        def train():
            kept = [model(batch()).sum(){cure} for _ in range(1_000)]
            ready()
            while goes_on(0.02):
                kept.append(model(batch()).sum(){cure})
        (thread := threading.Thread(target=train)).start()
        thread.join()
    """
    job = start_job(source, TORCH)
    outcome = attach(job, verdict)
    if verdict == "leak":
        assert outcome.finding["held_bytes"] > 1_000 * RATE and outcome.finding["proof"]
    else:
        # In mid-step, an activation is larger than the model.
        assert any(holder["name"].startswith("model") for holder in outcome.report["holders_now"]), outcome.stderr
        assert "may still leak" in outcome.report["ending"]
    assert (job.stop().status, job.process.returncode) == (0, 0)


@TWINS
def test_the_ranks_of_torchrun(start_job, cure, verdict):
    source = f"""
        import torch.distributed as distributed
        distributed.init_process_group("gloo")
        kept, is_over = [], torch.zeros(1)
        time.sleep(2)
        if not distributed.get_rank():
            ready()
        while not is_over:
            kept.append(model(batch()).sum(){cure} if distributed.get_rank() else None)
            distributed.all_reduce(is_over.fill_(not goes_on(0.03)))
        distributed.destroy_process_group()
    """
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d")
    job = start_job(source, TORCH, (*torchrun, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"))
    outcome = attach(job, verdict, seconds=15)
    assert {"rank 0", "rank 1"} < {process["name"] for process in outcome.report["processes"]}
    assert verdict == "clean" or outcome.finding["process"] == "rank 1"
    assert job.stop().status == 0


@TWINS
def test_a_dataloader_worker(start_job, cure, verdict):
    source = f"""
        class Items(torch.utils.data.Dataset):
            kept = []
            def __len__(self):
                return 100_000
            def __getitem__(self, index):
                self.kept.append(model(batch()).sum(){cure})
                return index
        for step, _ in enumerate(torch.utils.data.DataLoader(Items(), num_workers=1)):
            if step == 50:
                ready()
            if not goes_on(0.04):
                break
    """
    job = start_job(source, TORCH)
    outcome = attach(job, verdict, seconds=10)
    assert "DataLoader worker 0" in [process["name"] for process in outcome.report["processes"]]
    assert (ended := job.stop()).status == 0 and ended.stderr == ""


@TWINS
def test_a_uvicorn_server(workspace, cure, verdict):
    source = f"""
        import fastapi
        api, kept = fastapi.FastAPI(), []
        @api.get("/")
        def predict():
            kept.append(model(batch()).sum(){cure})
            return len(kept)
    """
    workspace.write(source, "app.py", PRELUDE + TORCH)
    with socket.create_server(("127.0.0.1", 0)) as entrance:
        command = (sys.executable, "-m", "uvicorn", "app:api", "--log-level=error", f"--fd={entrance.fileno()}")
        job = Job(workspace, workspace.start(*command, pass_fds=[entrance.fileno()]))
        url = f"http://127.0.0.1:{entrance.getsockname()[1]}/"
    answers, is_over, opener = [], threading.Event(), urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def request():
        while not is_over.wait(0.02):
            answers.append(int(opener.open(url, timeout=100).read()))

    (client := threading.Thread(target=request)).start()
    try:
        wait_until(lambda: len(answers) > 20)
        assert attach(job, verdict).report["loop"]["function"] == "predict"
        assert client.is_alive()
        is_over.set()
        client.join()
        idle = job.attach("--seconds", "4")
        assert idle.verdict == "inconclusive" and "idle" in idle.report["reason"], idle.stderr
        assert verdict == "clean" or idle.report["holders_now"][0]["name"] == "kept"
    finally:
        is_over.set()
        job.kill()
    assert answers == list(range(1, len(answers) + 1))


@TWINS
def test_a_jupyter_kernel_at_work_and_then_idle(workspace, monkeypatch, cure, verdict):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(workspace.folder))
    manager = KernelManager(ip="127.0.0.1")
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=workspace.folder)
    try:
        client = manager.client()
        client.start_channels()
        client.wait_for_ready(timeout=120)
        job = Job(workspace, manager.provisioner.process)
        client.execute_interactive(PRELUDE + TORCH, timeout=120)
        cell = f"""
            kept = []
            while goes_on(0.02):
                kept.append(model(batch()).sum(){cure})
        """
        client.execute(textwrap.dedent(cell))
        outcome = attach(job, verdict)
        assert outcome.report["loop"]["location"]["source"] == "while goes_on(0.02):", outcome.stderr
        (workspace.folder / "stop").touch()
        assert client.get_shell_msg(timeout=60)["content"]["status"] == "ok"
        idle = job.attach("--seconds", "5")
        assert idle.verdict == "inconclusive" and "idle" in idle.report["reason"], idle.stderr
        assert verdict == "clean" or idle.report["holders_now"][0]["name"] == "kept"
        assert client.execute_interactive("assert sys.gettrace() is None", timeout=60)["content"]["status"] == "ok"
        client.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)


CYCLES = """
    import weakref
    class Keeping(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, owner):
            ctx.owner = owner
            return x * 2
        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2, None
    class Owner:
        pass
    owners, weight = weakref.WeakSet(), torch.ones(50_000, requires_grad=True)
    def step():
        owners.add(owner := Owner())
        owner.result = Keeping.apply(weight, owner).exp()
    for _ in range(1_000):
        step()
    ready()
    while goes_on():
        step()
    print(len(owners))
"""


def test_hidden_cycles_are_counted_from_before_and_left_alone(start_job):
    job = start_job(CYCLES, TORCH)
    outcome = job.attach()
    assert outcome.finding["kind"] == "hidden-cycle" and not outcome.finding["held_is_partial"], outcome.stderr
    assert outcome.finding["held_bytes"] > 1_000 * 200_000 and outcome.report["collected"] is None
    assert int(job.stop().stdout) > 1_000


def test_collect_frees_them_and_goes_on_after_attach_has_left(start_job):
    job = start_job(CYCLES, TORCH)
    outcome = job.attach("--collect")
    assert outcome.finding["kind"] == "hidden-cycle" and outcome.report["collected"]["bytes"] > 1_000 * 200_000
    assert re.search(r"--collect freed [\d.]+ [MG]B in \d+,\d\d\d hidden cycles", outcome.stderr), outcome.stderr
    process = psutil.Process(job.pid)
    time.sleep(12)  # about 1,000 more steps
    assert process.children() == [] and int((ended := job.stop()).stdout) < 500 and ended.stderr == ""
