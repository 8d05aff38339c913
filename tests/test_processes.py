"""Programs of several processes: ranks under torchrun, and workers."""

import json
import sys

import pytest
from conftest import TORCH

DDP = """
    import os, time, torch.distributed as dist
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    ddp = nn.parallel.DistributedDataParallel(model)
    losses = []
    for step in range(30):
        loss = ddp(batch()).pow(2).mean()
        loss.backward()
        losses.append(loss if rank == 1 else loss.item())
    dist.barrier()
    dist.destroy_process_group()
    {ending}
"""
WORKER = """
    import time
    class Squares(torch.utils.data.Dataset):
        seen = []
        def __len__(self): return 150
        def __getitem__(self, index):
            time.sleep(0.02)
            self.seen.append({stored})
            return torch.ones(64)
    if __name__ == "__main__":
        for x in torch.utils.data.DataLoader(Squares(), num_workers=1, multiprocessing_context="{method}"):
            model(x).sum().backward()
"""


def torchrun(workspace, ending):
    workspace.environment["GLOO_SOCKET_IFNAME"] = "lo"
    program = workspace.write(DDP.format(ending=ending), prelude=TORCH)
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    process = workspace.start(sys.executable, *launcher, "-m", "unleak", "run", "--json", "rank{rank}.json", program)
    outcome = workspace.finish(process)
    return outcome, [json.loads((workspace.folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]


def test_a_leak_on_one_rank_does_not_stop_the_others_work(workspace):
    outcome, (healthy, leaky) = torchrun(workspace, "if rank == 0: time.sleep(4); print('checkpoint saved')")
    assert (healthy["verdict"], healthy["ending"], leaky["verdict"]) == ("clean", "", "leak"), outcome.stderr
    assert "losses.append" in leaky["findings"][0]["blame"]["source"]
    assert "checkpoint saved" in outcome.stdout and outcome.status != 0


def test_every_rank_reports_when_one_fails(workspace):
    outcome, (failed, stopped) = torchrun(workspace, "os._exit(7) if rank == 0 else time.sleep(100)")
    assert "status 7" in failed["ending"] and "Terminated" in stopped["ending"], outcome.stderr
    assert (failed["verdict"], stopped["verdict"]) == ("clean", "leak")


def test_a_workers_growth_is_reported(workspace):
    outcome = workspace.diagnose(WORKER.format(stored="torch.ones(250_000)", method="fork"))
    assert (outcome.verdict, outcome.finding["kind"]) == ("growth", "child-growth"), outcome.stderr
    assert outcome.finding["bytes_per_step"] == pytest.approx(1_000_000, rel=0.5)
    assert "num_workers=0" in outcome.finding["fix"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_healthy_worker_is_clean(workspace, method):
    outcome = workspace.diagnose(WORKER.format(stored="index", method=method))
    assert outcome.verdict == "clean", outcome.stderr
