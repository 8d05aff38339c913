"""Takes a snapshot, in a copy of the process where that is possible."""

import os
import time
from collections import deque
from collections.abc import Callable
from types import FrameType

from unleak.agent.pauses import PauseLimit
from unleak.frameworks.launchers import local_ranks
from unleak.heap import passive
from unleak.heap.young import Marker
from unleak.process import copies, fork
from unleak.process.channel import AgentSocket, Stream, stream_pair
from unleak.process.meters import Meters
from unleak.protocol import SnapshotTaken
from unleak.snapshot.backward import serve_backward
from unleak.snapshot.explain import Evidence
from unleak.snapshot.main import backward_is_running, serve
from unleak.thresholds import budget

_POLL_SECONDS = 0.005
_MOST_WAITING, _RESERVED = 24, 6
_Work = Callable[[Stream, dict[int, FrameType] | None], None]


class Snapshots:
    def __init__(
        self,
        socket: AgentSocket,
        meters: Meters,
        limit: Callable[[str], None],
        listen: Callable[[], None],
        sibling: bool,
    ) -> None:
        self.pause_limit: PauseLimit | None = None  # with one, the program neither waits for its copies nor is walked
        self._outlives_parent = False
        self._socket = socket
        self._limit = limit
        self._listen = listen
        self._meters = meters
        self._is_crowded = self._waits_for_each = self.has_waited_in_vain = False
        self._sibling = sibling
        self._waiting: deque[int | None] = deque()  # the copies that the supervisor has yet to judge
        fork.prepare()

    @property
    def is_behind(self) -> bool:
        """Whether so many snapshots wait to be judged that few more windows would get theirs."""
        return len(self._waiting) > _MOST_WAITING / 2

    @property
    def shares_pages(self) -> bool:
        """Whether a copy may still be alive."""
        return bool(self._waiting)

    def outlive_process(self) -> None:
        """Let the copies outlive the program, as those forked as its siblings do. They end with the supervisor."""
        self._outlives_parent = not self._sibling

    def crowded(self, for_good: bool) -> None:
        self._is_crowded = True
        self._waits_for_each = self._waits_for_each or for_good

    def discard_oldest(self) -> None:
        if (pid := self._waiting.popleft()) and not self._sibling:
            copies.end(pid)

    def discard_all(self) -> None:
        while self._waiting:
            self.discard_oldest()

    def take(self, evidence: Evidence, marker: Marker) -> bool:
        """Whether a snapshot was taken. Each that waits holds on to memory, so there is a limit to their number."""
        moment = evidence.moment
        is_outer = any(loop.parent == moment.pacer for loop in moment.loops.values())
        if waits := evidence.is_worth_a_wait and not self.pause_limit:
            self._wait(until=_MOST_WAITING - 1)
        is_unique = waits or evidence.is_decisive or moment.closing or is_outer
        return self._take(moment.nest, is_unique, lambda stream, frames: serve(stream, evidence, marker, frames))

    def take_at_backward(self, frame: FrameType) -> bool:
        """Take a snapshot that tells only which graphs the call in `frame` is about to use."""
        return self._take(None, True, lambda stream, _: serve_backward(stream, frame))

    def _take(self, nest: int | None, is_unique: bool, work: _Work) -> bool:
        """No later snapshot could stand in for one that `is_unique`, such as that at the end of an epoch."""
        self._listen()
        self._meters.refresh(with_free=False)
        room = self._meters.free / local_ranks()
        if self._is_crowded or room < self._meters.resident * (len(self._waiting) + 1) / 2:
            self._drain()
        waiting, has_room = len(self._waiting), room > self._meters.resident / 2
        if self.pause_limit:
            is_turn = not (waiting and (self._is_crowded or self._waits_for_each or not has_room))
            if not (has_room := is_turn and self.pause_limit.allows(is_unique, room)):
                return False
        started = time.thread_time()
        if waiting >= _MOST_WAITING - (0 if is_unique else _RESERVED) or (waiting and not has_room):
            return False
        ours, theirs = stream_pair()
        awaited, released = stream_pair()
        with ours, theirs, awaited, released:
            copy = self._fork() if has_room else None
            if copy is None and (nest is None or self.pause_limit or backward_is_running()):
                return False
            if copy is not None and copy.pid == 0:
                try:
                    fork.isolate(keep=ours.fileno(), last=released.fileno(), outlives_parent=self._outlives_parent)
                    work(Stream(ours), copy.frames)
                finally:
                    os._exit(0)
            if copy is not None:
                released.close()
                fork.await_isolation(awaited.fileno())
            if self.pause_limit:
                self.pause_limit.charge(time.thread_time() - started)
            self._waiting.append(copy and copy.pid)
            self._socket.send(SnapshotTaken(copy and copy.pid, nest), theirs.fileno())
            if copy is None:
                theirs.close()
                with passive.collector_off():
                    work(Stream(ours), None)
        if self._waits_for_each or room < budget.SCARCE_FACTOR * self._meters.resident / 2:
            self._drain()
        return True

    def _drain(self) -> None:
        """Wait for all copies to be judged. They need no memory of their own while this thread writes to none."""
        if self.pause_limit:
            self._is_crowded = self._is_crowded and bool(self._waiting)
        else:
            self._wait(until=0)
            self._is_crowded = False

    def _wait(self, until: int) -> None:
        """Wait for the copies to be judged `until` that many are left."""
        deadline = time.monotonic() + (0 if self.has_waited_in_vain else budget.LONGEST_WAIT)
        while len(self._waiting) > until and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            self._listen()
        self.has_waited_in_vain = len(self._waiting) > until or (self.has_waited_in_vain and bool(self._waiting))

    def _fork(self) -> fork.Copy | None:
        copy = fork.fork(self._sibling)
        if copy is None:
            self._limit("The program could not be forked, so unleak paused it while taking each snapshot.")
        return copy
