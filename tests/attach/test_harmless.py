"""Getting in and out of a job, and the refusals. These need no framework, and also run on the newest Python."""

import concurrent.futures
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from conftest import UNLEAK
from support.jobs import BARE_PYTHON, wait_until
from support.packages import needs

from unleak.attach import entry, host, supervision, target

pytestmark = needs("gdb")
HAS_REMOTE_EXEC = sys.version_info >= (3, 14)
NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a job as another user")

# It ends by printing all that unleak could have left in the interpreter.
LEFT_OVER = """
def left_over():
    import atexit, threading
    tools = [sys.monitoring.get_tool(tool) for tool in range(6)] if hasattr(sys, "monitoring") else []
    frames = [frame for top in sys._current_frames().values() for frame in (top, top.f_back) if frame]
    found = [sys.gettrace(), threading.gettrace(), *tools, *(frame.f_trace for frame in frames)]
    print([each for each in found if each], threading.current_thread().name, list(globals())[-1])
"""
STORING = """
    def main():
        kept = []
        ready()
        while goes_on():
            kept.append(bytearray(20_000))
        left_over()
    main()
"""
UNTOUCHED = (0, "[] MainThread main\n", "")
IMPATIENT = (
    sys.executable,
    "-c",
    "from unleak.thresholds import attach; attach.ENTRY_SECONDS = attach.RETRY_SECONDS = 0.1\n"
    "from unleak.__main__ import main; main()",
)


def ending(job):
    outcome = job.stop()
    return outcome.status, outcome.stdout, outcome.stderr


def words(outcome):
    return " ".join(outcome.stderr.split())


def test_a_job_without_unleak_is_diagnosed_twice_and_left_as_it_was(start_job):
    job = start_job(STORING, LEFT_OVER, BARE_PYTHON)
    before, held, steps = job.traces(), [], 40
    for _ in range(2):
        outcome = job.watch(steps=steps)
        assert (outcome.status, outcome.verdict, outcome.stdout) == (0, "growth", ""), outcome.stderr
        assert outcome.finding["blame"]["source"] == "kept.append(bytearray(20_000))"
        assert outcome.finding["bytes_per_step"] == pytest.approx(20_000, rel=0.05)
        wait_until(lambda: job.traces() == before)
        assert "Holds now" in outcome.stderr and not outcome.finding["held_is_partial"]
        held.append(outcome.finding["held_bytes"])
    # The report counts steps until unleak detaches, which is after it has measured the holder.
    assert held[1] > held[0] + 20_000 * steps
    assert ending(job) == UNTOUCHED


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_nothing_stays_when_attach_is_ended(start_job, number):
    job = start_job(STORING, LEFT_OVER, BARE_PYTHON)
    before = job.traces()
    attach = job.start_attach(start_new_session=True)
    wait_until(lambda: job.traces()[2])  # a snapshot
    ours = psutil.Process(attach.pid).children(recursive=True)
    assert any("Watching" in line for line in attach.stderr)
    (os.killpg if number == signal.SIGINT else os.kill)(attach.pid, number)
    outcome = job.workspace.finish(attach)
    assert (outcome.status, bool(outcome.report)) == ((0, True) if number == signal.SIGINT else (-number, False))
    wait_until(lambda: job.traces() == before and not any(map(target.is_running, ours)))
    assert ending(job) == UNTOUCHED


WAITS = {
    "read": ("result = os.read(0, 5)", "b'hello'"),
    "select": ("import select; result = select.select([0], [], [])[0]", "[0]"),
    "epoll": (
        "import select; poll = select.epoll(); poll.register(0, select.EPOLLIN); result = poll.poll()[0][0]",
        "0",
    ),
    "join": (
        "import threading; (t := threading.Thread(target=os.read, args=(0, 5))).start(); result = t.join()",
        "None",
    ),
}


@pytest.mark.parametrize("wait", WAITS)
def test_an_idle_job_shows_its_largest_holders_and_its_call_goes_on(start_job, wait):
    line, result = WAITS[wait]
    source = f"table = [bytearray(100_000) for _ in range(300)]\nready()\n{line}\nprint(result)\ndef main(): left_over()\nmain()"
    job = start_job(source, LEFT_OVER, BARE_PYTHON)
    outcome = job.attach("--seconds", "0.1")
    assert (outcome.status, outcome.verdict) == (0, "inconclusive") and "idle" in outcome.report["reason"]
    assert re.search(r"What holds the most memory now: 30.0 MB table list", words(outcome)), outcome.stderr
    ended = job.workspace.finish(job.process, "hello")
    assert (ended.status, ended.stdout, ended.stderr) == (0, f"{result}\n{UNTOUCHED[1]}", "")


def test_a_sleep_is_not_cut_short(start_job):
    source = (
        "import signal; signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))\nready(); time.sleep(999); print('woke')"
    )
    job = start_job(source)
    assert job.attach("--seconds", "0.1").verdict == "inconclusive"
    job.process.send_signal(signal.SIGUSR1)
    assert ending(job) == (7, "", "")


def test_slow_steps_say_how_long_to_watch(start_job):
    source = """
        kept = []
        ready()
        while os.read(0, 1):
            kept.append(bytearray(1_000_000))
            time.sleep(0.3)
            print(flush=True)
    """
    job = start_job(source, "", BARE_PYTHON)
    attach = job.start_watch("--strict", steps=0)
    for _ in range(3):
        job.process.stdin.write("."), job.process.stdin.flush(), job.process.stdout.readline()
    outcome = job.end_watch(attach)
    assert (outcome.status, outcome.verdict) == (3, "inconclusive"), outcome.stderr
    assert re.search(r"Too few steps: .* Watch for longer: --seconds \d+0\.", outcome.report["reason"])
    assert outcome.report["holders_now"][0]["name"] == "kept"


@pytest.mark.parametrize("call", ["ctypes.PyDLL(None).read", "ctypes.CDLL(None).read"], ids=["with the GIL", "without"])
def test_a_main_thread_in_native_code_is_refused_and_the_request_lapses(start_job, call):
    source = f"""
        sys.modules.pop("threading", None)  # `ctypes` imports it in some versions
        ready()
        print({call}(0, ctypes.create_string_buffer(5), 5))
        for _ in range(50):  # a request that had not lapsed would run here, and import `threading` at once
            time.sleep(0)
        print([name for name in sys.modules if "unleak" in name or name in ("threading", "_socket")])
    """
    job = start_job(source, "", BARE_PYTHON)
    wait_until(lambda: Path(f"/proc/{job.pid}/syscall").read_text().startswith("0 0x0 "))  # `read`, of stdin
    outcome = job.attach(unleak=IMPATIENT)
    assert outcome.status == 2 and "stayed in native code" in outcome.stderr
    ended = job.workspace.finish(job.process, "hello")
    assert (ended.status, ended.stdout, ended.stderr) == (0, "5\n[]\n", "")


# It sleeps in a frame whose unused words all look like return addresses into `decoy`'s file.
SLEEPER = """
#include <sys/syscall.h>
void *decoy;
long doze(void) {
    void *volatile unused[16];
    for (int i = 0; i < 16; i++) unused[i] = decoy;
    long result, number = SYS_pause;
    __asm__ volatile("syscall" : "=a"(result) : "a"(number) : "rcx", "r11", "memory");
    return unused[0] ? result : 0;
}
int pause(void) { return doze() + 1; }
"""


@needs("g++")
@pytest.mark.parametrize("frames", ["-fomit-frame-pointer", "-fno-omit-frame-pointer"])
@pytest.mark.parametrize(
    ("decoy", "call", "is_pythons"),
    [("ctypes.CDLL('libm.so.6').cos", "signal.pause()", True), ("ctypes.pythonapi.Py_Main", "library.pause()", False)],
    ids=["by Python", "by native code"],
)
def test_who_put_a_thread_to_sleep_is_not_told_by_stale_words(workspace, start_job, frames, decoy, call, is_pythons):
    library = str(workspace.folder / "libc-sleeper.so")
    options = ["-shared", "-fPIC", "-O0", "-mno-red-zone", frames, "-o", library]
    subprocess.run(["gcc", *options, "-xc", "-"], input=SLEEPER, text=True, check=True)
    workspace.environment["LD_PRELOAD"] = library
    source = f"""
        import signal
        library = ctypes.CDLL({library!r})
        ctypes.c_void_p.in_dll(library, "decoy").value = ctypes.cast({decoy}, ctypes.c_void_p).value
        ready()
        {call}
    """
    job = start_job(source)
    wait_until(lambda: Path(f"/proc/{job.pid}/syscall").read_text().split()[0] == "34")
    assert (entry._sleep(target.inspect(psutil.Process(job.pid))) is not None) == is_pythons


def test_a_job_that_ends_meanwhile_gives_its_report(start_job):
    job = start_job("kept = []\nready()\nwhile goes_on():\n    kept.append(bytearray(20_000))\nsys.exit(7)")
    attach = job.start_watch(steps=12)
    assert ending(job) == (7, "", "")
    outcome = job.workspace.finish(attach)
    assert outcome.status == 0 and "The job ended" in outcome.report["ending"], outcome.stderr


def test_a_child_that_is_forked_meanwhile_keeps_nothing_of_unleak(start_job):
    source = """
        ready()
        while not os.path.exists("fork"):
            time.sleep(0.01)
        import warnings; warnings.simplefilter("ignore")
        if not os.fork():
            print(max(map(int, os.listdir("/proc/self/fd"))) < 100, sys.gettrace(), flush=True)
            os._exit(0)
        os.wait()
    """
    job = start_job(source, "", BARE_PYTHON)
    attach = job.start_watch(steps=0)
    (job.workspace.folder / "fork").touch()
    assert ending(job) == (0, "True None\n", "")
    job.workspace.finish(attach)


def test_a_second_attach_is_refused_while_the_first_watches(start_job):
    job = start_job(STORING, LEFT_OVER, BARE_PYTHON)
    first = job.start_watch()
    second = job.attach()
    assert second.status == 2 and "is watching it already" in second.stderr
    assert job.end_watch(first).verdict == "growth"


def test_a_job_under_unleak_run_is_reported_and_still_watched(start_job):
    job = start_job(STORING, LEFT_OVER, (*UNLEAK, "run"))
    script = next(child for child in psutil.Process(job.pid).children() if "unleak" not in child.cmdline())
    for pid in (job.pid, script.pid):
        outcome = job.watch(steps=60, pid=pid)
        assert outcome.verdict == "growth" and outcome.finding["held_bytes"] > 1e6, outcome.stderr
    assert "GROWTH" in job.stop().stderr


@pytest.mark.parametrize("is_same", [True, False])
def test_a_job_that_has_imported_unleak_itself(start_job, workspace, is_same):
    import unleak

    copy = shutil.copytree(Path(unleak.__file__).parent, workspace.folder / "own" / "unleak")
    with (copy / "__init__.py").open("a") as file:
        file.write("" if is_same else "# another version\n")
    source = "sys.path.append('own'); import unleak\nkept = []\nready()\nwhile goes_on():\n    kept.append(bytearray(9_000))\n    unleak.step()"
    job = start_job(source, "", BARE_PYTHON)
    outcome = job.watch()
    if is_same:
        assert outcome.finding["loop"]["location"]["source"] == "unleak.step()", outcome.stderr
    else:
        assert outcome.status == 2 and "has imported another unleak, from own" in words(outcome).replace(
            f"{workspace.folder}/", ""
        )
    assert ending(job) == (0, "", "")


def test_a_script_that_was_edited_since_is_named(start_job, workspace):
    job = start_job("kept = []\nready()\nwhile goes_on():\n    kept.append(bytearray(9_000))")
    assert job.watch(steps=12).report["limits"] == []
    (workspace.folder / "program.py").write_text("# edited\n")
    assert "program.py changed after the job started" in job.watch(steps=0).report["limits"][-1]


def test_refusals(start_job, workspace):
    def refusal(*arguments):
        outcome = workspace.unleak("attach", *map(str, arguments))
        assert (outcome.status, outcome.stdout) == (2, ""), outcome.stderr
        return outcome.stderr

    assert "no such process" in refusal(999_999_999)
    assert "expected a process id" in refusal("train.py")
    source = "import threading; threading.Thread(target=time.sleep, args=[99], daemon=True).start(); ready()\nwhile goes_on(): pass"
    job = start_job(source, command=("bash", "-c", f'{sys.executable} "$0"; true'))
    python = psutil.Process(job.pid).children()[0]
    assert f"it is bash, not Python. It runs Python as process {python.pid}" in refusal(job.pid)
    assert f"Attach to its process, {python.pid}" in refusal(python.threads()[1].id)
    assert "would overwrite" in refusal("--json", "program.py", python.pid)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as cat:
        assert "unleak native" in refusal(cat.pid)
    python.suspend()
    wait_until(lambda: python.status() == psutil.STATUS_STOPPED)
    assert f"kill -CONT {python.pid}" in refusal(python.pid)
    python.resume()
    workspace.environment["PATH"] = ""
    if HAS_REMOTE_EXEC:
        assert job.watch(pid=python.pid).verdict == "clean"
    else:
        assert "apt install gdb" in refusal(python.pid)
    assert ending(job) == (0, "", "")


@needs("g++")
def test_an_old_python_is_refused(workspace):
    """A program with the symbols of Python 3.10, which had no `Py_Version`."""
    workspace.write('#include <unistd.h>\nextern "C" void Py_AddPendingCall() {}\nint main() { pause(); }', "old.cpp")
    subprocess.run(["g++", "-rdynamic", "old.cpp", "-o", "old"], cwd=workspace.folder, check=True)
    with workspace.start("./old") as old:
        outcome = workspace.unleak("attach", str(old.pid))
        old.kill()
    assert outcome.status == 2 and "older than 3.11" in outcome.stderr


def test_a_gdb_that_fails_never_gets_to_the_job(start_job, workspace):
    job = start_job("ready(); os.read(0, 1)")
    workspace.write('#!/bin/sh\ngrep attach "$5" >> attached; echo "Couldn\'t write extended state status."', "bin/gdb")
    (workspace.folder / "bin/gdb").chmod(0o755)
    workspace.environment["PATH"] = f"{workspace.folder}/bin:{os.environ['PATH']}"
    outcome = job.attach()
    assert outcome.status == 2 and "extended state status" in outcome.stderr and "gdb 14" in outcome.stderr
    assert f"attach {job.pid}\n" not in (workspace.folder / "attached").read_text()


def as_nobody(action):
    """The status of a child that is another user, and has loaded all that it needs."""
    if not (pid := os.fork()):
        try:
            os.setuid(NOBODY)
            os._exit(int(action()))
        finally:
            os._exit(99)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@needs_root
@needs("python3")
def test_root_attaches_to_another_users_job_through_a_supervisor_of_that_user(workspace):
    source = "import os, time\nkept = [bytearray(9_000_000)]\nprint(flush=True)\nwhile not os.read(0, 0): kept.append(bytearray(9_000)); time.sleep(0.01)"
    with subprocess.Popen(
        ["/usr/bin/python3", "-c", source], user=NOBODY, group=NOBODY, cwd="/", env={}, stdout=subprocess.PIPE
    ) as job:
        try:
            job.stdout.readline()
            attach = workspace.start(*UNLEAK, "attach", "--json", "report.json", "--seconds", "0.1", str(job.pid))
            assert "Attaching" in attach.stderr.readline()
            assert NOBODY in [child.uids().real for child in psutil.Process(attach.pid).children()]
            outcome = workspace.finish(attach)
        finally:
            job.kill()
    assert outcome.report["holders_now"][0]["name"] == "kept", outcome.stderr


@needs_root
@pytest.mark.filterwarnings("ignore:.*fork")
def test_another_user_neither_gets_in_nor_is_listened_to(start_job):
    job = start_job(STORING, LEFT_OVER, BARE_PYTHON)
    ours = target.inspect(psutil.Process(job.pid))

    def is_refused():
        with pytest.raises(target.Refusal, match=r"it belongs to root.*sudo"):
            target.inspect(psutil.Process(job.pid))
        return True

    def gets_source(address):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(f"\0{address}")
            return bool(connection.recv(1))

    def is_loaded_from():
        with socket.socket(socket.AF_UNIX) as entrance:
            entrance.bind(f"\0{address}")
            entrance.listen()
            os.write(listening, b".")
            connection, _ = entrance.accept()
            connection.settimeout(10)
            return connection.recv(1) != b""  # a loader that waits for source would let it time out

    assert as_nobody(is_refused) == 1
    supervisor = supervision.start(ours, frozenset(), log=None)
    assert (as_nobody(lambda: gets_source(supervisor.loaders)), gets_source(supervisor.loaders)) == (0, True)
    supervisor.close()

    address, (waiting, listening) = host.LOADERS.format(f"unleak-test-{job.pid}"), os.pipe()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        stranger = pool.submit(as_nobody, is_loaded_from)
        os.read(waiting, 1)
        entry.enter(ours, address, stranger.done, threading.Event())
    assert stranger.result() == 0 and ending(job) == UNTOUCHED


LONG_STEPS = "wait_for_unleak(); hashlib.pbkdf2_hmac('sha1', b'', b'', 10**9)"
POLLING_PRELUDE = """
import hashlib, threading
def poll():
    while goes_on():
        pass
def watch_imports():
    while "unleak" not in sys.modules:
        time.sleep(0.01)
def wait_for_unleak():
    (watcher := threading.Thread(target=watch_imports)).start()
    watcher.join()
"""
POLLING = {
    "thread": "threading.Thread(target=poll, daemon=True).start()\nready()\n{}",
    # The data makes the child too large to pass for a helper process, which a verdict may leave out.
    "parent": "if not os.fork():\n    data = b'x' * 30_000_000\n    ready()\n    {}\npoll()",
}


@pytest.mark.parametrize(
    ("poller", "work", "attachable", "verdict"),
    [
        ("thread", LONG_STEPS, 1, "inconclusive"),
        ("thread", "threading.Event().wait()", 1, "clean"),
        ("parent", LONG_STEPS, 2, "inconclusive"),
        ("parent", "ctypes.CDLL(None).pause()", 1, "inconclusive"),
        ("parent", "time.sleep(999)", 2, "clean"),
    ],
    ids=["busy thread", "idle thread", "busy child", "child in native code", "idle child"],
)
def test_a_loop_that_only_polls_does_not_vouch_for_a_long_step(start_job, poller, work, attachable, verdict):
    job = start_job(POLLING[poller].format(work), POLLING_PRELUDE, BARE_PYTHON)
    outcome = job.watch(processes=attachable)
    assert outcome.verdict == verdict, outcome.stderr
