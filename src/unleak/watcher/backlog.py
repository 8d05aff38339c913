"""The snapshots that wait to be judged, and when each may start its walk."""

import contextlib
import itertools
import os
import threading
from collections import deque
from dataclasses import dataclass

import psutil

from unleak.watcher.channel import SnapshotTaken, Stream
from unleak.watcher.meters import free_memory

_MOST_AT_ONCE = 4  # what one diagnosis needs
_WALK_SIZE = 2  # times its copy's: at worst it duplicates every page, and its own tables take as much again


@dataclass
class Waiting:
    taken: SnapshotTaken
    stream: Stream
    has_started: bool = False
    opens_window: bool = False


class Backlog:
    """One walks at a time while the program runs, since the processors are its own. Afterwards several do."""

    def __init__(self) -> None:
        self._waiting: deque[Waiting] = deque()
        self._at_once = 1
        self._latest_window = 0
        self._lock = threading.Lock()

    def add(self, snapshot: Waiting) -> None:
        with self._lock:
            snapshot.opens_window = snapshot.taken.window != self._latest_window
            self._latest_window = snapshot.taken.window
            self._waiting.append(snapshot)

    def remove_oldest(self) -> None:
        with self._lock:
            self._waiting.popleft()

    def is_superseded(self, snapshot: Waiting) -> bool:
        """Whether a later one of the same loops waits too. The first of a window always counts, since it takes
        two in one window to show that growth has stopped.
        """
        if snapshot.opens_window:
            return False
        with self._lock:
            return any(other is not snapshot and other.taken.nest == snapshot.taken.nest for other in self._waiting)

    def start_oldest(self, with_laboratory: bool) -> None:
        with self._lock:
            _start(self._waiting[0], with_laboratory)
            self._start_ahead()

    def program_has_ended(self) -> None:
        with self._lock:
            self._at_once = min(os.cpu_count() or 1, _MOST_AT_ONCE)
            self._start_ahead()

    def _start_ahead(self) -> None:
        """Each gets a laboratory, because what the earlier ones will show is not known yet."""
        for count, snapshot in enumerate(itertools.islice(self._waiting, 1, self._at_once), 2):
            with contextlib.suppress(psutil.Error):
                pid = snapshot.taken.pid
                if pid and count * _WALK_SIZE * psutil.Process(pid).memory_info().rss < free_memory():
                    _start(snapshot, with_laboratory=True)


def _start(snapshot: Waiting, with_laboratory: bool) -> None:
    if not snapshot.has_started:
        snapshot.has_started = True
        with contextlib.suppress(OSError):  # if it has died, the next read says so
            snapshot.stream.send(with_laboratory)
