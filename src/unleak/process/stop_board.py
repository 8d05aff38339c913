"""A folder through which the supervisor asks a job to stop, and the job's processes agree on how.

Unlike a message, a file there is seen by all of them at once, and by those that start later.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import signal
import zlib
from typing import Any, NamedTuple

from unleak.process.channel import out_of_the_way
from unleak.process.restarts import STOPPED_STATUS, note_stop

_REQUEST, _INTERRUPTED, _PEERS = "request", "interrupted", "peers"


class StopRequest(NamedTuple):
    """Asks each process to stop at the end of its next step."""

    loops: list[tuple[str, int]]  # whose iterations are known to be steps, by file and line
    any_model_loop: bool = False  # so are those of any other loop that calls a model
    pauses_workers: bool = False  # only workers have steps. They wait at the end of one, and the job then gets Ctrl-C


class StopBoard:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._locks = -1  # the descriptor
        self._key: int | None = None

    def ask(self, request: StopRequest) -> None:
        self._post(_REQUEST, request)

    def request(self) -> StopRequest | None:
        if (found := self._read(_REQUEST)) is None:
            return None
        loops, *rest = found
        return StopRequest([(file, line) for file, line in loops], *rest)

    def note_interrupt(self, pids: list[int]) -> None:
        self._post(_INTERRUPTED, pids)

    def interrupted(self) -> list[int]:
        """The processes that the supervisor has sent Ctrl-C."""
        return self._read(_INTERRUPTED) or []

    def is_gone(self) -> bool:
        return not os.access(self._folder, os.F_OK)

    def join(self, place: object) -> None:
        """Register as a peer of the other processes whose steps end at `place`, such as the other ranks.

        Each peer holds a shared lock on one byte. Children do not inherit it, and the kernel releases it at death.
        """
        with contextlib.suppress(OSError):
            if self._locks < 0:
                with open(os.path.join(self._folder, _PEERS), "a+b") as file:
                    descriptor = out_of_the_way(file.fileno())
                os.set_inheritable(descriptor, False)
                self._locks = descriptor
            fcntl.lockf(self._locks, fcntl.LOCK_UN)
            self._key = zlib.crc32(ascii(place).encode())
            fcntl.lockf(self._locks, fcntl.LOCK_SH, 1, self._key)

    def agreed_step(self, step: int) -> int:
        """The step at which to stop, for a process that first sees the request at the end of `step`.

        Ranks must all stop at the same step, or some would hang in a collective call. No rank is more than one step
        ahead of another.
        """
        if not self._has_peers():
            return step
        self._post(f"step-{self._key}", [step + 2])
        (agreed,) = self._read(f"step-{self._key}") or [step]
        return int(agreed) if agreed <= step + 3 else step

    def exit_as_stopped(self) -> None:
        """Make the exit status non-zero, even if the program caught the stop. Call this as the last exit handler.

        A launcher kills every rank as soon as one fails, so this first waits until the peers have finished saving.
        """
        with contextlib.suppress(OSError):
            note_stop(self._folder)
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc.exit, ctypes.c_void_p(STOPPED_STATUS), None)  # Python has closed its files by then
        if self._key is not None:
            with contextlib.suppress(OSError, KeyboardInterrupt):
                fcntl.lockf(self._locks, fcntl.LOCK_UN)
                fcntl.lockf(self._locks, fcntl.LOCK_EX, 1, self._key)
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # files that were left open have yet to be flushed
                fcntl.lockf(self._locks, fcntl.LOCK_UN)

    def _has_peers(self) -> bool:
        if self._key is None:
            return False
        try:
            fcntl.lockf(self._locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self._key)
            fcntl.lockf(self._locks, fcntl.LOCK_SH, 1, self._key)
        except OSError:
            return True
        return False

    def _post(self, name: str, content: object) -> None:
        """Publish `content` atomically. If `name` is already posted, the earlier content stays."""
        path = os.path.join(self._folder, name)
        with contextlib.suppress(OSError):
            with open(draft := f"{path}.{os.getpid()}", "w", encoding="ascii") as file:
                json.dump(content, file)
            os.symlink(draft, path)

    def _read(self, name: str) -> list[Any] | None:
        path = os.path.join(self._folder, name)
        if os.access(path, os.F_OK):
            with contextlib.suppress(OSError), open(path, encoding="ascii") as file:
                return list(json.load(file))
        return None
