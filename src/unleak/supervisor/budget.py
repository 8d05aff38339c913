"""Keeps the copies of the program within one budget. Each comes to own the pages that the program rewrites."""

import contextlib
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from unleak.frameworks import launchers
from unleak.process.meters import free_memory
from unleak.protocol import Crowded
from unleak.supervisor.backlog import Backlog
from unleak.thresholds import budget as thresholds

_FIELDS = re.compile(rb"^(Anonymous|Pss_Anon|Private_Dirty): *(\d+) kB", re.MULTILINE)


class _Pages(NamedTuple):
    whole: int = 0
    share: int = 0  # with each page divided among those that have it
    own: int = 0


def budget(program: int, used: int, free: int, share: float = 1) -> int:
    """For a program of so many bytes, when its copies use `used`, and `free` more are left for the machine's ranks.

    `share` is its part among the processes of the job that have copies.
    """
    room = (free / launchers.local_ranks() * share + used) * thresholds.ROOM_SHARE
    return int(min(max(thresholds.LEAST_BYTES * share, thresholds.PROGRAM_SHARE * program), room))


class Budget:
    def __init__(
        self, program: int, backlog: Backlog, tell: Callable[[Crowded], None], share: Callable[[], float]
    ) -> None:
        self.is_program_ending = False  # Python then touches all its objects, and is about to free them
        self._share = share
        self._is_over = False
        self._has_paused = False  # the program, for all its later snapshots
        self._program = program
        self._backlog = backlog
        self._tell = tell
        self._has_told = False  # since the latest copy was made
        self._wakeup = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def wake(self) -> None:
        """A copy has been made."""
        self._has_told = False
        self._wakeup.set()

    def finish(self) -> None:
        self._is_over = True
        self._wakeup.set()

    def _watch(self) -> None:
        while self._wakeup.wait() and not self._is_over:
            self._wakeup.clear()
            while pids := self._backlog.pids():
                started = time.thread_time()
                self._enforce(pids)
                time.sleep(max(thresholds.POLL_SECONDS, (time.thread_time() - started) / thresholds.POLL_SHARE))

    def _enforce(self, pids: list[int]) -> None:
        """The first of `pids` is being examined. What its walk takes is the price of any answer at all."""
        program, (examined, *waiting) = _pages(self._program), map(_pages, pids)
        own = examined.own + sum(copy.own for copy in waiting)
        # Either may be too low: the first misses what several copies share, and the second what workers do.
        used = max(own, examined.share + sum(copy.share for copy in waiting) + program.share - program.whole)
        free = free_memory()
        left = free / launchers.local_ranks()
        added = used if program.whole else used - examined.whole
        if left < thresholds.SCARCE_FACTOR * examined.whole and left < added + _below(pids[0]):
            self._drop(pids[-1])
        elif program.whole and not self.is_program_ending:  # once it has ended, they own what it has freed
            most = budget(program.whole, used, free, self._share())
            if used - min(examined.own, thresholds.WALK_SHARE * most) > thresholds.DROPPING_SHARE * most:
                if waiting or not self._has_paused:
                    self._drop(pids[-1])
            elif used - examined.own > thresholds.CROWDED_SHARE * most and not self._has_told:
                self._has_told = True
                self._tell(Crowded(for_good=False))

    def _drop(self, pid: int) -> None:
        self._has_paused = True
        self._tell(Crowded(for_good=True))
        self._backlog.drop(pid)


def _below(pid: int) -> int:
    """What the copies for its proofs take."""
    with contextlib.suppress(psutil.Error):
        return sum(_pages(child.pid).own for child in psutil.Process(pid).children(recursive=True))
    return 0


def _pages(pid: int) -> _Pages:
    with contextlib.suppress(OSError, KeyError):  # it has just ended
        found = {name: 1024 * int(n) for name, n in _FIELDS.findall(Path(f"/proc/{pid}/smaps_rollup").read_bytes())}
        return _Pages(found[b"Anonymous"], found.get(b"Pss_Anon", 0), found[b"Private_Dirty"])
    return _Pages()
