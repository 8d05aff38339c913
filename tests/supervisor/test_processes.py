"""Ranks that each have an `unleak run` of their own, under a launcher."""

import json
import sys

import pytest
from conftest import TORCH, UNLEAK

DDP = """
import torch.distributed as dist
dist.init_process_group("gloo")
ddp = nn.parallel.DistributedDataParallel(model)
for step in range(30):
    loss = ddp(batch()).pow(2).mean()
    loss.backward()
    losses.append(loss if rank == 1 else loss.item())
dist.barrier()
dist.destroy_process_group()
"""
# Ranks import PyTorch cold, so where the launcher is the subject they do without it. With --strict, growth fails too.
PLAIN = """
for step in range(30):
    losses.append(bytes(99_000) if rank == 1 else step)
"""
# Rank 0 goes on only when rank 1 has finished its loop.
RANK = """
import os, pathlib, psutil, time
rank, losses, peer = int(os.environ["RANK"]), [], pathlib.Path("peer")
{loop}
if rank == 1:
    peer.symlink_to(str(os.getppid()))
while not peer.is_symlink():
    time.sleep(0.02)
{ending}
"""
# Rank 0 saves its checkpoint only when rank 1's unleak has exited, or waits for the other ranks.
LATE_CHECKPOINT = """
def state_of_peer():
    try:
        process = psutil.Process(int(os.readlink(peer)))
        return "waiting" if process.name() == "unleak-finished" and process.status() != "zombie" else None
    except psutil.NoSuchProcess:
        return "gone"
if rank == 0:
    while not state_of_peer():
        time.sleep(0.02)
    print("checkpoint saved with rank 1", state_of_peer())
"""


def torchrun(workspace, loop, ending, *command):
    workspace.environment["GLOO_SOCKET_IFNAME"] = "lo"
    program = workspace.write(RANK.format(loop=loop, ending=ending), prelude=TORCH * (loop == DDP))
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    process = workspace.start(
        sys.executable,
        *launcher,
        *(command or ["-m", "unleak"]),
        "run",
        "--strict",
        "--json",
        "rank{rank}.json",
        program,
    )
    outcome = workspace.finish(process)
    return outcome, [json.loads((workspace.folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize(
    ("loop", "command", "may_fail"),
    [
        pytest.param(DDP, ["-m", "unleak"], True, id="ddp"),
        pytest.param(PLAIN, ["--no-python", *UNLEAK], True, id="a command"),
        pytest.param(PLAIN, ["--no-python", "bash", "-c", '"$@"; exit $?', "bash", *UNLEAK], False, id="a shell"),
        pytest.param(PLAIN, ["--max-restarts=2", "-m", "unleak"], False, id="restarts"),
    ],
)
def test_a_leak_on_one_rank_neither_stops_the_others_work_nor_restarts_it(workspace, loop, command, may_fail):
    outcome, (healthy, leaky) = torchrun(workspace, loop, LATE_CHECKPOINT, *command)
    verdict = "leak" if loop == DDP else "growth"
    assert (healthy["verdict"], healthy["ending"], leaky["verdict"]) == ("clean", "", verdict), outcome.stderr
    assert "losses.append" in leaky["findings"][0]["blame"]["source"]
    assert outcome.stdout == f"checkpoint saved with rank 1 {'waiting' if may_fail else 'gone'}\n"
    assert (outcome.status != 0) == may_fail
    assert ("`unleak report` exits with 3" in leaky["ending"]) != may_fail


@pytest.mark.parametrize(
    ("variables", "status"),
    [
        ({"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8", "LOCAL_RANK": "0"}, 0),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, 0),
        ({"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}, 0),
        ({"SLURM_NTASKS": "8", "WORLD_SIZE": "1"}, 3),
    ],
)
def test_with_peers_that_cannot_be_waited_for_the_status_is_the_programs(workspace, variables, status):
    workspace.environment |= variables
    source = "kept = []\nfor step in range(20):\n    kept.append(bytes(99_000))\n"
    outcome = workspace.run("--strict", workspace.write(source))
    assert (outcome.verdict, outcome.status) == ("growth", status), outcome.stderr


def test_every_rank_reports_when_one_fails(workspace):
    outcome, (failed, stopped) = torchrun(workspace, PLAIN, "os._exit(7) if rank == 0 else time.sleep(999)")
    assert "status 7" in failed["ending"] and "Terminated" in stopped["ending"], outcome.stderr
    assert (failed["verdict"], stopped["verdict"]) == ("clean", "growth")
