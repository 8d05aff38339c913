"""Ranks that each have an `unleak run` of their own, under a launcher."""

import json
import sys

import pytest
from conftest import TORCH, UNLEAK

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


def torchrun(workspace, ending, *command):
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
    process = workspace.start(
        sys.executable, *launcher, *(command or ["-m", "unleak"]), "run", "--json", "rank{rank}.json", program
    )
    outcome = workspace.finish(process)
    return outcome, [json.loads((workspace.folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize(
    ("command", "may_fail"),
    [
        (["-m", "unleak"], True),
        (["--no-python", *UNLEAK], True),
        (["--no-python", "bash", "-c", '"$@"; exit $?', "bash", *UNLEAK], False),
        (["--max-restarts=2", "-m", "unleak"], False),
    ],
)
def test_a_leak_on_one_rank_neither_stops_the_others_work_nor_restarts_it(workspace, command, may_fail):
    # The last pause gives the launcher its chance to stop this rank.
    late = "while rank == 0 and not os.path.exists('rank1.json'): time.sleep(0.1)\n    if rank == 0: time.sleep(2); print('checkpoint saved')"
    outcome, (healthy, leaky) = torchrun(workspace, late, *command)
    assert (healthy["verdict"], healthy["ending"], leaky["verdict"]) == ("clean", "", "leak"), outcome.stderr
    assert "losses.append" in leaky["findings"][0]["blame"]["source"]
    assert outcome.stdout.count("checkpoint saved") == 1 and (outcome.status != 0) == may_fail
    assert ("`unleak report` gives 3" in leaky["ending"]) != may_fail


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
    outcome, (failed, stopped) = torchrun(workspace, "os._exit(7) if rank == 0 else time.sleep(100)")
    assert "status 7" in failed["ending"] and "Terminated" in stopped["ending"], outcome.stderr
    assert (failed["verdict"], stopped["verdict"]) == ("clean", "leak")
