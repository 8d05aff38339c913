"""Runs work in a forked copy of the process, and waits for an answer that may never come."""

import os
import select
import signal
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

from unleak.frameworks import AUTHORS
from unleak.process import fork
from unleak.process.channel import FailedCopy, Stream, stream_pair
from unleak.protocol import Failure, Reply

T = TypeVar("T")

LOST = "the snapshot (a forked copy of the process) hung or died"
_POLL_MILLISECONDS = 300
_DEADLINE_SECONDS = 120.0
_TRIES = 3
_ALL_CHILDREN = 0x40000000  # __WALL: a copy sends no signal when it ends
_STATE, _USER_TIME, _SYSTEM_TIME, _EXIT_SIGNAL = 0, 11, 12, 35  # among the `stat_fields`


class LostCopy(Exception):
    """A copy hung or died. That happens now and then, when another thread held a lock at the fork."""


class NoCopy(LostCopy):
    """The process cannot be forked."""


def describe_failure(error: BaseException) -> str:
    if isinstance(error, LostCopy | FailedCopy):
        return str(error) or LOST
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({os.path.basename(place.filename)}:{place.lineno})"


def stat_fields(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the process's name."""
    with open(f"/proc/{pid}/stat", "rb") as stat:
        return stat.read().rpartition(b")")[2].split()


def is_copy(pid: int) -> bool:
    """Whether unleak forked this process. Only its copies send no signal to their parent when they exit."""
    return not int(stat_fields(pid)[_EXIT_SIGNAL])


def receive(
    stream: Stream,
    expected: type[T],
    pid: int | None,
    seconds: float = _DEADLINE_SECONDS,
    is_cancelled: Callable[[], bool] = bool,
    may_sleep: bool = False,
) -> T:
    """Wait for a copy's message, and raise `LostCopy` if the copy hangs.

    A copy that uses no CPU time is waiting for a lock that another thread held at the fork. One that `may_sleep` is
    itself waiting for a copy, so only the deadline applies to it.
    """
    deadline, used = time.monotonic() + seconds, -1
    poller = select.poll()
    poller.register(stream.connection, select.POLLIN)
    try:
        while not poller.poll(_POLL_MILLISECONDS) and pid is not None:
            fields = stat_fields(pid)
            before, used = used, int(fields[_USER_TIME]) + int(fields[_SYSTEM_TIME])
            is_stuck = used == before and fields[_STATE] in b"SZ"  # sleeping, or a zombie
            if (is_stuck and not may_sleep) or time.monotonic() > deadline or is_cancelled():
                raise LostCopy
        return stream.receive(expected)
    except (EOFError, FileNotFoundError, ProcessLookupError, ConnectionError):
        raise LostCopy from None


def end(pid: int) -> None:
    with AUTHORS.suppress(OSError):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, _ALL_CHILDREN)


def compute(
    job: Callable[[dict[int, FrameType]], T],
    seconds: float = _DEADLINE_SECONDS,
    is_cancelled: Callable[[], bool] = bool,
) -> T:
    """The result of `job`, run in a copy. It is given the innermost frame of each thread."""
    ours, theirs = stream_pair()
    with ours, theirs:
        copy = fork.fork(sibling=False)
        if copy is None:
            raise NoCopy
        if copy.pid == 0:
            try:
                fork.isolate(keep=theirs.fileno())
                Stream(theirs).send(Reply(job(copy.frames)))
            except Exception as error:
                Stream(theirs).send(Failure(describe_failure(error)))
            finally:
                os._exit(0)
        theirs.close()
        try:
            answer: Reply[T] = receive(Stream(ours), Reply, copy.pid, seconds, is_cancelled)
        finally:
            end(copy.pid)
    return answer.value


def compute_with_retries(job: Callable[[dict[int, FrameType]], T], is_cancelled: Callable[[], bool] = bool) -> T:
    """Like `compute`, but tries again. Other threads may be anywhere at a fork, so the next copy may well be fine."""
    for _ in range(_TRIES - 1):
        try:
            return compute(job, is_cancelled=is_cancelled)
        except LostCopy:
            if is_cancelled():
                raise
    return compute(job, is_cancelled=is_cancelled)
