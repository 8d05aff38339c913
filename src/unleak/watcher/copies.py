"""Waits for an answer from a copy of the process, which may never give one."""

import contextlib
import os
import select
import signal
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import psutil

from unleak.watcher import fork
from unleak.watcher.channel import Stream, stream_pair

T = TypeVar("T")

_GLANCE_SECONDS = 0.3
_DEADLINE_SECONDS = 120.0
_ALL_CHILDREN = 0x40000000  # __WALL: a copy sends no signal when it ends


class LostCopy(Exception):
    """It hung or died. That happens now and then, when another thread held a lock at the fork."""


class FailedCopy(Exception):
    """It met an error, and described it."""


def describe_failure(error: BaseException) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({os.path.basename(place.filename)}:{place.lineno})"


def receive(
    stream: Stream,
    pid: int | None,
    seconds: float = _DEADLINE_SECONDS,
    is_hurried: Callable[[], bool] = bool,
    may_sleep: bool = False,
) -> Any:
    """A copy can wait for ever on a lock that another thread held, and then uses no processor time.

    One that `may_sleep` is itself waiting for a copy, and has only the deadline.
    """
    deadline, used = time.monotonic() + seconds, -1.0
    poller = select.poll()
    poller.register(stream.connection, select.POLLIN)
    while not poller.poll(_GLANCE_SECONDS * 1000):
        if pid is not None:
            try:
                copy = psutil.Process(pid)
                before, used = used, sum(copy.cpu_times()[:2])
                is_stuck = used == before and copy.status() in (psutil.STATUS_SLEEPING, psutil.STATUS_ZOMBIE)
            except psutil.Error:
                raise LostCopy from None
            if (is_stuck and not may_sleep) or time.monotonic() > deadline or is_hurried():
                raise LostCopy
    try:
        message = stream.receive()
    except (EOFError, OSError):
        raise LostCopy from None
    if isinstance(message, FailedCopy):
        raise message
    return message


def end(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, _ALL_CHILDREN)


def compute(job: Callable[[dict[int, FrameType]], T], seconds: float = _DEADLINE_SECONDS) -> T:
    """The result of `job`, run in a copy. It is given the innermost frame of each thread."""
    ours, theirs = stream_pair()
    with ours, theirs:
        copy = fork.fork(sibling=False)
        if copy is None:
            raise LostCopy
        if copy.pid == 0:
            try:
                fork.isolate(keep=theirs.fileno())
                Stream(theirs).send(job(copy.frames))
            except Exception as error:
                Stream(theirs).send(FailedCopy(describe_failure(error)))
            finally:
                os._exit(0)
        theirs.close()
        try:
            result: T = receive(Stream(ours), copy.pid, seconds)
        finally:
            end(copy.pid)
    return result
