"""Gets the loader running in one process. How depends on its Python version and on what its main thread is doing."""

import contextlib
import functools
import math
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from unleak.agent import variables
from unleak.attach import gdb, remote_exec
from unleak.attach.target import Refusal, Target, is_running
from unleak.attach.unwinding import Registers
from unleak.session.tracing import RegisterIndex
from unleak.supervisor import stopping
from unleak.thresholds import attach as thresholds

_POLL_SECONDS = 0.05
_IN_NATIVE_CODE = (
    "its main thread stayed in native code for {:.0f} s, and unleak can attach only while that thread runs Python. "
    "The job is unaffected. Try again after the native call returns{}"
)


def enter(job: Target, address: str, has_called: Callable[[], bool], is_over: threading.Event) -> None:
    """Ask the job to run the loader, until it has called the supervisor at `address` or the job or the visit ends."""
    deadline, retry_at = math.inf, 0.0
    is_remote, is_queued = remote_exec.is_possible(job), False
    with contextlib.ExitStack() as requests:
        while not (has_called() or is_over.wait(_POLL_SECONDS)) and is_running(job.process):
            if time.monotonic() > max(deadline + thresholds.RETRY_SECONDS / 2, retry_at):
                hint = "" if gdb.is_installed() else ". If the job is idle, install gdb, which can attach to it"
                raise Refusal(_IN_NATIVE_CODE.format(thresholds.ENTRY_SECONDS, hint))
            if not retry_at <= time.monotonic() < deadline:
                continue
            sleep = _sleep(job) if gdb.is_installed() or not is_remote else None
            if not retry_at:  # the deadline starts only now, since getting here is slow on a busy machine
                if sleep or not is_remote:
                    gdb.check_installation()
                deadline = time.monotonic() + thresholds.ENTRY_SECONDS
            if sleep:
                gdb.run_in_sleep(job, _request(address, sys.float_info.max), sleep)  # it runs at once or not at all
            elif not is_queued:
                is_queued, code = True, _request(address, deadline)
                if not (is_remote and _asks_remotely(job, code, requests)):
                    gdb.queue(job, code)
            retry_at = time.monotonic() + thresholds.RETRY_SECONDS


def _asks_remotely(job: Target, code: str, requests: contextlib.ExitStack) -> bool:
    """Try `sys.remote_exec`. False if gdb has to ask instead, as where only root may trace the job."""
    try:
        requests.enter_context(remote_exec.request(job, code))
    except Refusal as refusal:
        if "not enabled" in str(refusal) or not gdb.is_installed():
            raise
        return False
    return True


def _request(address: str, deadline: float) -> str:
    """One expression for the main thread to run. It leaves `__main__` unchanged, and does nothing after the deadline.

    It imports `threading`, because that module takes the thread that first imports it for the main thread.
    """
    start = f"load('_thread').start_new_thread(names['exec'], ({_loader() + f'load({address!r})'!a}, {{}}))"
    body = f"load('time').monotonic() < {deadline} and load('threading') and {start}"
    return f"(lambda names: (lambda load: {body})(names['__import__']))((lambda: 0).__builtins__)"


@functools.cache
def _loader() -> str:
    return Path(variables.BOOT_FOLDER, "loader.py").read_text(encoding="utf-8")


def _sleep(job: Target) -> gdb.Sleep | None:
    """Where the main thread is blocked, if Python itself blocked it and it stays blocked for a while."""
    folder = Path(f"/proc/{job.pid}")

    def look() -> tuple[list[str], str]:
        return (folder / "syscall").read_text().split(), (folder / "status").read_text().partition("voluntary_")[2]

    with contextlib.suppress(OSError, OverflowError):  # it has ended, or woken and changed its stack
        call, _ = first = look()
        for _ in range(round(thresholds.ASLEEP_SECONDS / _POLL_SECONDS)):
            time.sleep(_POLL_SECONDS)
            if call[0] in ("running", "-1") or look() != first:
                return None
        sleep = gdb.Sleep(int(call[-2], 16), int(call[-1], 16))
        frame = Registers(sleep.stack_pointer, sleep.program_counter, functools.partial(_frame_pointer, job.pid))
        return sleep if job.image.is_called_by_python(frame) else None
    return None


def _frame_pointer(pid: int) -> int:
    """Read the main thread's frame pointer. Some distributions' C libraries cannot be unwound without it."""
    threads = stopping.while_stopped(pid, list)
    return next((thread.registers[RegisterIndex.FRAME] for thread in threads if thread.id == pid), 0)
