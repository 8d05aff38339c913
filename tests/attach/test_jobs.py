"""Real jobs, attached to in mid-run. Each is first healthy, and is attached to again once it has begun to leak."""

import re
import socket
import sys
import threading
import urllib.request

import psutil
import pytest
from conftest import TORCH
from jupyter_client.manager import KernelManager
from support.jobs import PRELUDE, Job, wait_until
from support.packages import needs

pytestmark = needs("gdb")
RATE = 169_700
TRAINING = f"""{TORCH}
def leaks():
    return os.path.exists("leak")
def loss():
    result = model(batch()).sum()
    return result if leaks() else result.item()
"""


def check_healthy(job, processes=1):
    outcome = job.watch(processes=processes)
    assert (outcome.status, outcome.verdict) == (0, "clean"), outcome.stderr
    (job.workspace.folder / "leak").touch()
    return outcome


def check_leak(outcome):
    assert (outcome.status, outcome.verdict) == (3, "leak"), outcome.stderr
    assert "kept.append(" in outcome.finding["blame"]["source"] and "kept" in outcome.path, outcome.stderr
    assert outcome.finding["bytes_per_step"] == pytest.approx(RATE, rel=0.2), outcome.stderr
    return outcome


def check_twins(job, processes=1):
    """A leak ends the watch by itself, however slow the machine."""
    return check_healthy(job, processes), check_leak(job.watch(steps=10**9))


def check_idle(job):
    outcome = job.attach("--seconds", "0.1")
    assert outcome.verdict == "inconclusive" and "idle" in outcome.report["reason"], outcome.stderr
    assert outcome.report["holders_now"][0]["name"] == "kept", outcome.stderr


def test_a_training_thread_while_the_main_one_waits(start_job):
    source = """
        import threading
        def train():
            kept = []
            ready()
            while goes_on() and not leaks():
                kept.append(loss())
            kept = [loss() for _ in range(300)]
            ready()
            while goes_on():
                kept.append(loss())
        (thread := threading.Thread(target=train)).start()
        thread.join()
    """
    job = start_job(source, TRAINING)
    healthy = check_healthy(job)
    # In mid-step, an activation is larger than the model.
    assert any(holder["name"].startswith("model") for holder in healthy.report["holders_now"]), healthy.stderr
    assert "may still leak" in healthy.report["ending"]
    job.process.stdout.readline()
    leaky = check_leak(job.attach("--seconds", "200"))
    assert leaky.finding["held_bytes"] > 300 * RATE and leaky.finding["proof"]
    assert job.stop().status == 0


def test_the_ranks_of_torchrun(start_job):
    source = """
        import torch.distributed as distributed
        distributed.init_process_group("gloo")
        kept, is_over = [], torch.zeros(1)
        distributed.barrier()
        if not distributed.get_rank():
            ready()
        while not is_over:
            kept.append(loss() if distributed.get_rank() else None)
            distributed.all_reduce(is_over.fill_(not goes_on(0.02)))
        distributed.destroy_process_group()
    """
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d")
    job = start_job(source, TRAINING, (*torchrun, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"))
    healthy, leaky = check_twins(job, processes=3)
    for outcome in (healthy, leaky):
        assert {"rank 0", "rank 1"} < {process["name"] for process in outcome.report["processes"]}
    assert leaky.finding["process"] == "rank 1"
    assert job.stop().status == 0


def test_a_dataloader_worker(start_job):
    source = """
        class Items(torch.utils.data.Dataset):
            kept = []
            def __len__(self):
                return 100_000
            def __getitem__(self, index):
                self.kept.append(loss())
                return index
        for step, _ in enumerate(torch.utils.data.DataLoader(Items(), num_workers=1)):
            if step == 5:
                ready()
            if not goes_on(0.02):
                break
    """
    job = start_job(source, TRAINING)
    for outcome in check_twins(job, processes=2):
        assert "DataLoader worker 0" in [process["name"] for process in outcome.report["processes"]]
    assert (ended := job.stop()).status == 0 and ended.stderr == ""


def test_a_uvicorn_server(workspace):
    source = """
        import fastapi
        api, kept = fastapi.FastAPI(), []
        @api.get("/")
        def predict():
            kept.append(loss())
            return len(kept)
    """
    workspace.write(source, "app.py", PRELUDE + TRAINING)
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
        assert [outcome.report["loop"]["function"] for outcome in check_twins(job)] == ["predict", "predict"]
        assert client.is_alive()
        is_over.set()
        client.join()
        check_idle(job)
    finally:
        is_over.set()
        job.kill()
    assert answers == list(range(1, len(answers) + 1))


def test_a_jupyter_kernel_at_work_and_then_idle(workspace, monkeypatch):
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
        client.execute_interactive(PRELUDE + TRAINING, timeout=120)
        client.execute("kept = []\nwhile goes_on(0.02):\n    kept.append(loss())")
        for outcome in check_twins(job):
            assert outcome.report["loop"]["location"]["source"] == "while goes_on(0.02):", outcome.stderr
        (workspace.folder / "stop").touch()
        assert client.get_shell_msg(timeout=60)["content"]["status"] == "ok"
        check_idle(job)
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
        return weakref.ref(owner)
    for _ in range(1_000):
        step()
    ready()
    while goes_on():
        step()
    for _ in range(2):
        first = step()
        while first() and len(owners) < 1_000:
            step(), time.sleep(0.01)
        print("kept" if first() else "freed")
"""


def test_hidden_cycles_are_counted_from_before_and_freed_only_by_collect(start_job):
    job = start_job(CYCLES, TORCH)
    outcome = job.watch(steps=10**9)
    assert outcome.finding["kind"] == "hidden-cycle" and not outcome.finding["held_is_partial"], outcome.stderr
    assert outcome.finding["held_bytes"] > 1_000 * 200_000 and outcome.report["collected"] is None

    outcome = job.watch("--collect", steps=10**9)
    assert outcome.finding["kind"] == "hidden-cycle" and outcome.report["collected"]["bytes"] > 1_000 * 200_000
    assert re.search(r"--collect freed [\d.]+ [MG]B in \d+,\d\d\d hidden", outcome.stderr), outcome.stderr
    wait_until(lambda: psutil.Process(job.pid).children() == [])
    assert ((ended := job.stop()).stdout, ended.stderr) == ("freed\nfreed\n", "")  # after attach has left
