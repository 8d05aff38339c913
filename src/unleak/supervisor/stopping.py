"""Stops every thread of a process for a moment, without a signal that the process or its parent could notice.

A thread of ours becomes the tracer, and then simply ends. The kernel lets the program go on at that moment, with any
signal that it was about to get, and does the same if unleak is killed.
"""

import concurrent.futures
import contextlib
import ctypes
import errno
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from unleak.session import tracing
from unleak.session.tracing import RegisterIndex, StoppedThread, TraceRequest

_T = TypeVar("_T")
_STOP_SECONDS = 0.5
_POLL_SECONDS = 0.0002
_RESTART_UNLESS_HANDLED = 514  # the kernel's ERESTARTNOHAND
_EPOLL_CALLS, _EPOLL_WITH_TIMESPEC = (232, 281), 441


def while_stopped(pid: int, work: Callable[[list[StoppedThread]], _T]) -> _T:
    """Meanwhile nothing may `wait` for the process, since it would take the stop for an exit."""
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        tracer = executor.submit(threading.get_native_id).result()
        outcome = executor.submit(lambda: work(_stop(pid)))
    while os.path.exists(f"/proc/self/task/{tracer}"):  # joining it does not wait for its very end
        time.sleep(_POLL_SECONDS)
    return outcome.result()


def _stop(pid: int) -> list[StoppedThread]:
    seized: set[int] = set()
    stopped: dict[int, StoppedThread] = {}
    deadline = time.monotonic() + _STOP_SECONDS
    while running := [t for t in map(int, os.listdir(f"/proc/{pid}/task")) if t not in stopped and _is_alive(t)]:
        if time.monotonic() > deadline:
            raise TimeoutError(errno.ETIMEDOUT, "one of its threads would not stop")
        for thread in running:
            with contextlib.suppress(ProcessLookupError):
                if thread not in seized:
                    tracing.request(TraceRequest.SEIZE, thread)
                    seized.add(thread)
                    tracing.request(TraceRequest.INTERRUPT, thread)
                stopped[thread] = tracing.stopped_thread(thread)
                _hide_interruption(stopped[thread])
        time.sleep(_POLL_SECONDS)
    if not stopped:
        raise ProcessLookupError(errno.ESRCH, "it had ended")
    return list(stopped.values())


def _is_alive(thread: int) -> bool:
    try:
        return Path(f"/proc/{thread}/stat").read_bytes().rpartition(b") ")[2][:1] not in b"ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def _hide_interruption(thread: StoppedThread) -> None:
    """After a stop a few system calls fail with EINTR, which a program without signal handlers may not expect."""
    call, timeout = thread.registers[RegisterIndex.SYSTEM_CALL], thread.registers[RegisterIndex.FOURTH_ARGUMENT]
    if call < 0 or thread.registers[RegisterIndex.RESULT] != -errno.EINTR:
        return
    # Starting again would put off an event loop's timers, so it is told that nothing has happened yet.
    is_timed = ctypes.c_int(timeout).value >= 0 if call in _EPOLL_CALLS else call == _EPOLL_WITH_TIMESPEC and timeout
    tracing.set_register(thread, RegisterIndex.RESULT, 0 if is_timed else -_RESTART_UNLESS_HANDLED)
