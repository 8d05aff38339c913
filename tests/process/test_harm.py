"""What a job must never notice of unleak."""

import time

import psutil
import pytest
from conftest import TORCH, UNLEAK
from support.limits import GB, container
from support.packages import needs

from unleak.supervisor.budget import budget

KEEPS = """
kept = []
for step in range(30):
    kept.append(bytearray(100_000))
    sum(range(20_000))
"""
REWRITES = """
    import time, numpy as np
    state, kept = np.ones(100_000_000), []
    for step in range(14):
        for part in np.split(state, 20):
            part[::512] += 1  # in every page
            time.sleep({pause})
        kept.append(np.ones(10_000))
"""


def most_memory(process):
    """Of the process and all below it, with each page counted once."""
    top, most = psutil.Process(process.pid), 0
    while process.poll() is None:
        try:
            members = [top, *top.children(recursive=True)]
            total = sum(member.memory_full_info().pss for member in members)
            if members == [top, *top.children(recursive=True)]:  # a fork meanwhile would count pages twice
                most = max(most, total)
        except psutil.Error:
            pass
        time.sleep(0.05)
    return most


def test_copies_of_a_program_that_rewrites_its_memory_do_not_pile_up(workspace):
    process = workspace.start_run(workspace.write(REWRITES.format(pause=0.002)))
    most = most_memory(process)
    outcome = workspace.finish(process)
    assert "kept.append" in outcome.finding["blame"]["source"], outcome.stderr
    assert most < 2 * 850e6  # how close it keeps to its budget depends on the scheduler: see benchmarks/budget.py


@pytest.mark.parametrize(
    ("program", "free", "ranks", "expected"),
    [
        (GB // 2, 20 * GB, 1, 0.3 * GB),
        (8 * GB, 20 * GB, 1, 2 * GB),
        (8 * GB, 2 * GB, 1, GB),
        (8 * GB, 8 * GB, 8, GB / 2),
    ],
)
def test_the_budget(monkeypatch, program, free, ranks, expected):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert budget(program, 0, free) == expected


@pytest.mark.parametrize("version", [1, 2])
def test_the_time_left_is_that_of_the_container(workspace, version):
    container(workspace.folder / "system", version, {"jobs": 4 * GB}, anonymous=GB, shared=GB, cache=GB)
    workspace.environment["UNLEAK_SYSTEM_ROOT"] = str(workspace.folder / "system")
    assert workspace.diagnose(KEEPS, prelude="").report["steps_left"] == pytest.approx(2 * GB / 100_000, rel=0.01)


def test_with_no_room_for_a_copy_none_is_made(workspace):
    container(workspace.folder / "system", 2, {"jobs": GB + 200_000_000}, anonymous=GB)
    workspace.environment["UNLEAK_SYSTEM_ROOT"] = str(workspace.folder / "system")
    outcome = workspace.run(workspace.write("state = b'x' * 500_000_000" + KEEPS))
    assert "kept" in outcome.path and outcome.finding["proof"] == ""
    assert "could not be forked" in outcome.report["limits"][-1], outcome.stderr


def test_the_kernel_picks_a_copy_before_the_program(workspace):
    source = """
        import psutil, signal
        from pathlib import Path
        me = psutil.Process()
        me.parent().send_signal(signal.SIGSTOP)
        for step in range(6):
            data = bytearray(100_000); sum(range(50_000))
        copies = [p for p in me.parent().children() if p != me and p.cmdline() == me.cmdline()]
        print(*{Path(f"/proc/{p.pid}/oom_score_adj").read_text().strip() for p in copies})
        me.parent().send_signal(signal.SIGCONT)
    """
    assert workspace.run(workspace.write(source)).stdout == "1000\n"


def test_a_lock_a_pipe_and_a_socket_end_when_the_program_closes_them(workspace):
    source = """
        import fcntl, os, socket
        lock = pipe = None
        for step in range(200):
            if lock:
                lock.close(), os.close(pipe[1]), ours.close()
                assert os.read(pipe[0], 1) == b"" == theirs.recv(1, socket.MSG_DONTWAIT)
                os.close(pipe[0])
            lock, pipe, (ours, theirs) = open("lock", "w"), os.pipe2(os.O_NONBLOCK), socket.socketpair()
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            sum(range(20_000))
    """
    outcome = workspace.diagnose(source, prelude="")
    assert (outcome.status, outcome.verdict) == (0, "clean") and len(outcome.report["watched"]) == 1


@pytest.mark.parametrize("way", ["script", "module", "path", "check"])
def test_a_projects_own_modules_with_standard_names(workspace, way):
    names = ("statistics", "resource", "pickle", "json")
    folder = {"script": "src/", "path": "shared/"}.get(way, "")
    for name in names:
        workspace.write(f"print('own {name}')\nMINE = 1", f"{folder}{name}.py")
    if way == "path":
        workspace.environment["PYTHONPATH"] = "shared"
    uses = "".join(f"import {name}; {name}.MINE\n" for name in names)
    if way == "check":
        uses += "import unleak\nkept = []\nprint(unleak.check(lambda: kept.append(bytes(9_000))).verdict)\n" + uses
        assert workspace.python(workspace.write(uses)).stdout.split()[-3:] == ["own", "json", "growth"]
        return
    program = workspace.write(uses + KEEPS, "src/program.py" if way == "script" else "program.py")
    outcome = workspace.run(*(["-m", "program"] if way == "module" else [program]))
    assert (outcome.stdout, outcome.verdict) == ("".join(f"own {name}\n" for name in names), "growth"), outcome.stderr


@pytest.mark.parametrize("flags", ["-sE", "-I", "-Eu"])
def test_flags_that_make_python_ignore_its_variables(workspace, flags):
    workspace.write("", "elsewhere/hidden.py")
    workspace.environment |= {"PYTHONPATH": "elsewhere", "PYTHONOPTIMIZE": "1"}
    shows = "import importlib.util, os, sys\nprint(__debug__, importlib.util.find_spec('hidden'), sys.path, sorted(os.environ))"
    program = workspace.write(shows + KEEPS)
    outcome = workspace.python(flags, *UNLEAK[1:], "run", "--json", "report.json", program)
    assert (outcome.stdout, outcome.verdict) == (workspace.python(flags, program).stdout, "growth"), outcome.stderr


def test_a_recursion_error_that_the_program_catches(workspace):
    source = "def deep():\n    deep()\ntry:\n    deep()\nexcept RecursionError:\n    pass\n"
    assert workspace.diagnose(source + KEEPS.replace("20_000", "10"), prelude="").verdict == "growth"


def test_a_program_that_closes_its_descriptors(workspace):
    assert workspace.diagnose("import os\nos.closerange(3, 256)" + KEEPS, prelude="").verdict == "growth"
    # It runs for long enough to be judged against time, and that must not make it clean.
    outcome = workspace.run(workspace.write("import os, time\nos.closerange(3, 65536)\ntime.sleep(3.5)" + KEEPS))
    assert (outcome.status, outcome.verdict) == (0, "inconclusive"), outcome.stderr
    assert "closed unleak's connection" in outcome.report["limits"][0]


@needs("libibverbs1")
@pytest.mark.parametrize("is_safe", [False, True])
def test_no_fork_where_it_would_corrupt_memory_that_a_network_card_uses(workspace, is_safe):
    workspace.write("", "infiniband/uverbs0")
    source = f"""
        import ctypes
        verbs, card = ctypes.CDLL("libibverbs.so.1"), open("infiniband/uverbs0")
        {"verbs.ibv_fork_init()" if is_safe else ""}
        print(verbs.ibv_is_fork_initialized())
    """
    outcome = workspace.run(workspace.write(source.replace("\n        ", "\n").rstrip() + KEEPS))
    assert outcome.verdict == "growth" and (outcome.stdout != "0\n" or not is_safe), outcome.stderr
    assert any("could not be forked" in limit for limit in outcome.report["limits"]) == (outcome.stdout == "0\n")


def test_a_version_that_is_too_old_is_told_the_oldest(workspace):
    source = "torch.__version__ = '2.1.2+cpu'\nfor step in range(20):\n    model(batch())\n"
    outcome = workspace.run(workspace.write(source, prelude=TORCH))
    assert (outcome.status, outcome.verdict) == (0, "inconclusive")
    assert outcome.report["limits"] == ["unleak needs PyTorch 2.5 or later, and this is 2.1.2."]
