"""The snapshots that wait to be judged, and when each may start its walk."""

import contextlib
import itertools
import os
import signal
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from unleak.frameworks.launchers import local_ranks
from unleak.heap.skips import SkipCounts
from unleak.process.channel import Stream
from unleak.process.meters import free_memory
from unleak.protocol import SnapshotTaken, Walk

_MOST_AT_ONCE = 4  # what one diagnosis needs
_LATEST_WALKED = 3
_WALK_SIZE = 2  # times its copy's: at worst it duplicates every page, and its own tables take as much again


@dataclass
class Waiting:
    taken: SnapshotTaken
    stream: Stream
    has_started: bool = False
    is_dropped: bool = False  # for its memory


class Backlog:
    """One walks at a time while the program runs, since the processors are its own. Afterwards several do."""

    def __init__(self, skips: Callable[[int], SkipCounts | None]) -> None:
        """`skips` tells what the walks of a nest skip, once the first has chosen that."""
        self._skips = skips
        self._waiting: deque[Waiting] = deque()
        self._at_once = 1
        self._lock = threading.Lock()

    def add(self, snapshot: Waiting) -> None:
        with self._lock:
            self._waiting.append(snapshot)

    def remove_oldest(self) -> None:
        with self._lock:
            self._waiting.popleft()

    def pids(self) -> list[int]:
        """Of the copies, oldest first."""
        with self._lock:
            return [pid for snapshot in self._waiting if (pid := snapshot.taken.pid) and not snapshot.is_dropped]

    def drop(self, pid: int) -> None:
        with self._lock, contextlib.suppress(OSError):  # while it is listed, nobody has waited for it and freed its pid
            for snapshot in (snapshot for snapshot in self._waiting if snapshot.taken.pid == pid):
                snapshot.is_dropped = True
                os.kill(pid, signal.SIGKILL)

    def is_superseded(self, snapshot: Waiting) -> bool:
        """Whether later ones of the same loops wait too, and enough of them to show that growth has stopped."""
        with self._lock:
            return sum(other.taken.nest == snapshot.taken.nest for other in self._waiting) > _LATEST_WALKED

    def start_oldest(self, turn: Walk) -> None:
        with self._lock:
            _start(self._waiting[0], turn)
            self._start_ahead()

    def program_has_ended(self) -> None:
        with self._lock:
            self._at_once = min(os.cpu_count() or 1, _MOST_AT_ONCE)
            self._start_ahead()

    def _start_ahead(self) -> None:
        """Each prepares proofs, because what the earlier ones will show is not known yet."""
        for count, snapshot in enumerate(itertools.islice(self._waiting, 1, self._at_once), 2):
            with contextlib.suppress(psutil.Error):
                pid, nest = snapshot.taken.pid, snapshot.taken.nest
                skips = {} if nest is None else self._skips(nest)
                if skips is None:
                    continue
                if (
                    pid
                    and count * _WALK_SIZE * psutil.Process(pid).memory_info().rss < free_memory() / local_ranks() / 2
                ):
                    _start(snapshot, Walk(prepares_proofs=True, skips=skips))


def _start(snapshot: Waiting, turn: Walk) -> None:
    if not snapshot.has_started:
        snapshot.has_started = True
        with contextlib.suppress(OSError):  # if it has died, the next read says so
            snapshot.stream.send(turn)
