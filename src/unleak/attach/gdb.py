"""Has gdb call a few functions in a job's main thread. Unless the thread is idle, none of them may use malloc."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from unleak.attach import target
from unleak.attach.target import Refusal, Target

_SETTINGS = ("sysroot /dev/null", "auto-solib-add off", "auto-load off", "exec-file-mismatch off", "language c")
_DONE = "unleak-done"
_PAGE_FLAGS = ("3", "0x22", "-1", "0")  # readable and writable, private and anonymous
_TEST_SECONDS = 10.0
_TRIAL = """
import ctypes, os, time
parent = os.getppid()
ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(parent))  # PR_SET_PTRACER, for Yama
print(flush=True)
while os.getppid() == parent:
    time.sleep(0.005)
"""


class Sleep(NamedTuple):
    """Where a thread waits in a system call."""

    stack_pointer: int
    program_counter: int


def is_installed() -> bool:
    return shutil.which("gdb") is not None


def queue(job: Target, code: str) -> None:
    """Have the interpreter run `code` in the main thread, at its next safe point."""
    check_installation()
    _queue(job, code)


def run_in_sleep(job: Target, code: str, sleep: Sleep) -> None:
    """Run `code` in a main thread that Python has blocked in a system call, which then continues.

    Python released the GIL before it blocked, so the thread can take it, as a callback from C would. If the thread has
    woken since `sleep` was read, nothing is run.
    """
    check_installation()
    call = functools.partial(_call, job)
    steps = [
        f"if (long) $sp == {sleep.stack_pointer} && (long) $pc == {sleep.program_counter}",
        f"if (int) {call('PyGILState_Check')} == 0",
        f"set $state = {call('PyGILState_Ensure')}",
        f"call {call('PyRun_SimpleString', '$code')}",
        f"call {call('PyGILState_Release', '$state')}",
        "end",
        "end",
    ]
    _run(job, code, steps)


def _queue(job: Target, code: str) -> None:
    function = str(_address(job, "PyRun_SimpleString"))
    _run(job, code, [f"call {_call(job, 'Py_AddPendingCall', function, '$code')}"])


def _run(job: Target, code: str, steps: list[str]) -> None:
    """gdb runs in its own session and is never killed, because it has to restore the thread's registers."""
    with _nameless_file(code.encode() + b"\0") as text, contextlib.ExitStack() as files:
        lines = [
            *(f"set {setting}" for setting in _SETTINGS),
            "handle all nostop noprint pass",
            "handle SIGINT nostop noprint pass",
            f"file /proc/{job.pid}/exe",
            f"attach {job.pid}",
            f"set $code = {_call(job, 'mmap', '0', str(len(code.encode()) + 1), *_PAGE_FLAGS)}",
            f"restore /proc/self/fd/{text} binary $code",
            *steps,
            "detach",
            f"echo \\n{_DONE}\\n",
        ]
        script = files.enter_context(_nameless_file("\n".join(lines).encode() + b"\n"))
        log = files.enter_context(_nameless_file(b""))  # a pipe would break if this process were killed
        command = ["gdb", "-nx", "-batch", "-readnever", "-x", f"/proc/self/fd/{script}"]
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[text, script],
            env=os.environ | {"DEBUGINFOD_URLS": "", "LC_ALL": "C"},
            start_new_session=True,
        ).wait()
        said = os.pread(log, os.fstat(log).st_size, 0).decode(errors="replace").strip().splitlines() or ["nothing"]
    if said[-1] != _DONE:
        errors = [line for line in said if line and not line.startswith("[")]
        raise Refusal(f"gdb failed with `{errors[-1].removesuffix('.')}`")


def _call(job: Target, name: str, *arguments: str) -> str:
    types = ", ".join(["long"] * len(arguments)) or "void"
    return f"(((long (*)({types})) {_address(job, name)})({', '.join(arguments)}))"


def _address(job: Target, name: str) -> int:
    if (address := job.image.address(name)) is None:
        raise Refusal(job.image.missing or f"its Python does not export {name}. Restart it under `unleak run`")
    return address


@contextlib.contextmanager
def _nameless_file(content: bytes) -> Iterator[int]:
    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.flush()
        yield file.fileno()


@functools.cache
def check_installation() -> None:
    """Try gdb on a test process. A gdb that does not know all of the CPU's registers corrupts the process it calls."""
    if not is_installed():
        raise Refusal("attaching needs gdb, which is not installed. Run `apt install gdb` or `conda install gdb`")
    with subprocess.Popen([sys.executable, "-I", "-S", "-c", _TRIAL], stdout=subprocess.PIPE) as trial:
        try:
            assert trial.stdout
            trial.stdout.readline()
            _queue(target.inspect(psutil.Process(trial.pid)), "__import__('os')._exit(0)")
            if trial.wait(_TEST_SECONDS):
                raise Refusal("the test process crashed")
        except (Refusal, subprocess.TimeoutExpired) as error:
            raise Refusal(
                f"gdb did not work on a test process, so unleak left the job alone: {error}. Recent processors "
                "need gdb 14 or later, and a container needs `--cap-add SYS_PTRACE`"
            ) from None
        finally:
            trial.kill()
