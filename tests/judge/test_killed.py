"""A job that is killed gets its cause from the last evidence. The tests kill it at a limit, as the kernel would."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest

from unleak.judge.events import Criteria, JobEnded, LastSeen, ProcessEnded, ProcessStarted, SeenFromOutside
from unleak.judge.job import JobJudge
from unleak.process import remote_stack

LIMIT = 400_000_000
START = """\
import ctypes, os, time
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
def save():
    return bytearray(1_500_000_000)
kept = []
print(os.getpid(), flush=True)
for step in range(300):
    time.sleep(0.01)
    """
MAPS = "ctypes.memset(libc.mmap(None, ctypes.c_size_t(5_000_000), 3, 0x22, -1, ctypes.c_long(0)), 1, 5_000_000)"


def killed_at_limit(workspace, line, *launcher):
    name = workspace.write(START + line + "\n", "größe.py")
    process = workspace.start_run(*(word.format(name) for word in launcher or ["{}"]))
    pid = int(process.stdout.readline())
    while int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") < LIMIT:
        time.sleep(0.002)
    os.kill(pid, signal.SIGKILL)
    return workspace.finish(process)


@pytest.mark.parametrize(
    ("line", "part"), [("kept.append(bytearray(5_000_000))", "held by the program"), (MAPS, "outside the allocator")]
)
def test_the_row_that_rose(workspace, line, part):
    outcome = killed_at_limit(workspace, line)
    error = outcome.report["out_of_memory"]
    assert error["cause"] == "leak" and part in error["explanation"], outcome.stderr
    assert error["resident"] == pytest.approx(LIMIT, rel=0.3) and outcome.finding["blame"]["source"] == line
    assert outcome.status == -signal.SIGKILL and "The process was killed." in outcome.stderr


@pytest.mark.parametrize("launcher", [(), ("--", "sh", "-c", f"{sys.executable} {{}}; exit $?")])
def test_the_line_that_jumped_although_it_held_the_gil(workspace, launcher):
    outcome = killed_at_limit(workspace, "step == 30 and save()", "--html", "page.html", *(launcher or ["{}"]))
    page = (workspace.folder / "page.html").read_text()
    assert "größe.py:5" in page and "Charged by the system" in page
    error = outcome.report["out_of_memory"]
    assert (outcome.verdict, error["cause"]) == ("inconclusive", "large-step"), outcome.stderr
    assert error["location"]["source"] == "return bytearray(1_500_000_000)" and "größe.py:5" in outcome.stderr


def test_a_kill_while_memory_is_flat_is_not_blamed_on_memory(workspace):
    outcome = workspace.run(workspace.write(START + "step == 40 and os.kill(os.getpid(), 9)\n"))
    assert (outcome.status, outcome.report["out_of_memory"]) == (-signal.SIGKILL, None), outcome.stderr


@pytest.mark.parametrize("file", ["/train.py", "/größe.py", "/訓練.py", "/🙂.py"])
def test_the_line_is_read_from_outside_whatever_the_files_name(file):
    names = {"where": lambda: remote_stack.users_line(os.getpid(), layout)}
    layout = remote_stack.own_layout()
    layout = layout._replace(other_folders=(*layout.other_folders, os.path.dirname(__file__)))
    exec(compile("\n\nfound = where()", file, "exec"), names)
    assert names["found"] == (file, 3)


@pytest.mark.parametrize(
    ("is_main", "before_rise", "cause"),
    [(False, 10**8, "large-step"), (False, 10**9, None), (True, 10**9, "other-process")],
)
def test_the_kernels_count_of_kills_is_put_down_to_a_worker_only_if_its_memory_rose(is_main, before_rise, cause):
    judge, seen = JobJudge(), LastSeen(10**9, before_rise, 0.5, 60.0, is_by_kernel=True)
    for event in ProcessStarted(1, "node", Criteria()), SeenFromOutside(last=seen), ProcessEnded(is_main):
        judge.take(1, event)
    judge.take(0, JobEnded("It failed.", was_killed=is_main))
    assert (judge.report.out_of_memory and judge.report.out_of_memory.cause) == cause
