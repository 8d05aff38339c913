"""Takes a snapshot, in a copy of the process where that is possible."""

import os
from collections import deque
from collections.abc import Callable

from unleak.diagnosis.explain import Evidence
from unleak.heap import passive
from unleak.heap.young import Marker
from unleak.watcher import copies, fork, meters
from unleak.watcher.channel import Line, SnapshotTaken, Stream, stream_pair
from unleak.watcher.darkroom import backward_is_running, develop

_MOST_WAITING = 24


class Camera:
    def __init__(self, line: Line, gauges: meters.Meters, limit: Callable[[str], None], sibling: bool) -> None:
        self._line = line
        self._limit = limit
        self._meters = gauges
        self._sibling = sibling
        self._waiting: deque[int | None] = deque()  # the copies that the analyst has yet to judge
        fork.prepare()

    @property
    def is_behind(self) -> bool:
        """Whether so many snapshots wait to be judged that few more windows would get theirs."""
        return len(self._waiting) > _MOST_WAITING / 2

    def discard_oldest(self) -> None:
        if (pid := self._waiting.popleft()) and not self._sibling:
            copies.end(pid)

    def discard_all(self) -> None:
        while self._waiting:
            self.discard_oldest()

    def take(self, evidence: Evidence, marker: Marker) -> bool:
        """Whether a snapshot was taken. None is while too many wait, since each holds on to memory."""
        waiting = len(self._waiting)
        has_room = self._meters.free > self._meters.resident * (waiting + 1) / 2
        if waiting >= _MOST_WAITING or (waiting and not has_room):
            return False
        ours, theirs = stream_pair()
        with ours, theirs:
            copy = self._fork() if has_room else None
            if copy is None and backward_is_running():
                return False
            if copy is not None and copy.pid == 0:
                try:
                    fork.isolate(keep=ours.fileno())
                    develop(Stream(ours), evidence, marker, copy.frames)
                finally:
                    os._exit(0)
            self._waiting.append(copy and copy.pid)
            taken = SnapshotTaken(copy and copy.pid, evidence.moment.nest, evidence.moment.window)
            self._line.send(taken, theirs.fileno())
            if copy is None:
                theirs.close()
                with passive.collector_off():
                    develop(Stream(ours), evidence, marker, None)
        return True

    def _fork(self) -> fork.Copy | None:
        copy = fork.fork(self._sibling)
        if copy is None:
            self._limit("The process could not be forked, so it was paused for each snapshot.")
        return copy
