"""Talks to one process's agent and to its snapshots, and passes on what they say as events. It decides nothing."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from unleak.findings import Finding, Report
from unleak.judge.events import Diagnosed, Outcome, ProcessEvent, ProofsMade, SeenFromOutside, SnapshotEnded
from unleak.judge.process import ProcessJudge
from unleak.process import channel, copies
from unleak.process.channel import FailedCopy, Stream
from unleak.process.copies import LostCopy, describe_failure
from unleak.process.meters import free_memory
from unleak.protocol import (
    Counted,
    Crowded,
    Ended,
    Explain,
    Explained,
    Failure,
    Fulfilled,
    Growth,
    Judged,
    Prove,
    Proved,
    Request,
    SnapshotTaken,
    StackLayout,
    Status,
    Summary,
    Used,
    Walk,
)
from unleak.supervisor.backlog import Backlog, Waiting
from unleak.supervisor.budget import Budget
from unleak.supervisor.common import Common
from unleak.supervisor.meter import Meter
from unleak.supervisor.skipping import Skipping

T = TypeVar("T")

_SLOW_SECONDS = 0.5  # for one snapshot


class Listener:
    def __init__(
        self,
        sockets: tuple[socket.socket, socket.socket],
        judge: ProcessJudge,
        record: Callable[[ProcessEvent], None],
        common: Common,
        on_leak: Callable[[Finding], object],
        on_stop: Callable[[], object],
        is_live: bool,
    ) -> None:
        """`record` gives an event to `judge`, and to the log."""
        self.pid = judge.pid
        self.status = Status()  # the latest, which the judge may not have come to yet
        self.so_far: Report | None = None  # kept up to date if it `is_live`
        self.fulfilled: Fulfilled | None = None  # the answer to the latest request
        self.is_replaced = False  # the process has become another Python, by `exec`
        self._ours, self._agent_end = sockets
        self._judge, self._record = judge, record
        self._common = common
        self._on_leak, self._on_stop = on_leak, on_stop
        self._is_live = is_live
        self._skipping = Skipping()
        self._backlog = Backlog(self._skipping.counts)
        self._budget = Budget(self.pid, self._backlog, self.tell, lambda: common.budget_share(self._backlog))
        common.backlogs.append(self._backlog)
        self._is_cancelled = self._is_slow = self._is_last = False
        self._in_order = ThreadPoolExecutor(1)  # the only thread that touches the judge, until `end`
        self._thread = threading.Thread(target=self._serve, daemon=True)

    @property
    def expects_snapshots(self) -> bool:
        return not self.status.lacks_snapshots or bool(self._backlog.pids())

    def start(self, descriptor: int | None) -> None:
        """`descriptor` is the number that the agent's socket has in the program, if that is known."""
        inode = os.fstat(self._agent_end.fileno()).st_ino
        self._meter = Meter(self.pid, None if descriptor is None else (descriptor, inode))
        self._ours.setblocking(True)
        self._thread.start()

    def tell(self, message: Judged | Crowded | Request) -> None:
        with contextlib.suppress(OSError):
            channel.send_datagram(self._ours, message, flags=socket.MSG_DONTWAIT)

    def request(self, request: Request) -> None:
        self.fulfilled = None
        self.tell(request)

    def refresh(self) -> None:
        """Have `so_far` brought up to date, now and from now on."""
        self._is_live = True
        with contextlib.suppress(RuntimeError):  # it has ended
            self._in_order.submit(self._update_so_far)

    def cancel(self) -> None:
        """Drop the snapshots that are still waiting."""
        self._is_cancelled = True

    def end(self, is_last: bool) -> None:
        """Deal with the snapshots that still wait. After the job's last process, all processors are free for that."""
        self._is_last = is_last
        self._agent_end.setblocking(True)
        channel.send_datagram(self._agent_end, Ended())
        self._meter.finish()
        self._thread.join()
        self._budget.finish()
        self._common.backlogs.remove(self._backlog)
        self._ours.close()
        self._agent_end.close()
        has_lost_agent = self._meter.has_closed_connection and not (self.status.has_finished or self.is_replaced)
        self._record(self._seen_from_outside(has_lost_agent))

    def _serve(self) -> None:
        """Keeps the socket clear, since the agent never waits for it. Another thread deals with the messages."""
        with self._in_order as in_order:
            while True:
                message, descriptors = channel.receive_datagram(self._ours)
                match message:
                    case Status():
                        before, self.status = self.status, message
                        if (message.has_stopped, message.is_paused) > (before.has_stopped, before.is_paused):
                            self._on_stop()
                        self._budget.is_program_ending = message.has_finished
                        in_order.submit(self._record, message)
                        in_order.submit(self._update_so_far)
                    case StackLayout():
                        self._meter.moments.layout = message
                    case Fulfilled():
                        self.fulfilled = message
                    case Counted():
                        in_order.submit(self._record, message)
                    case SnapshotTaken():
                        self._common.children.snapshots += 1
                        snapshot = Waiting(message, Stream(socket.socket(fileno=descriptors[0])))
                        self._backlog.add(snapshot)
                        self._budget.wake()
                        in_order.submit(self._handle, snapshot)
                        in_order.submit(self._update_so_far)
                    case Ended():
                        if self._is_last and len(self._common.with_copies()) <= 1:
                            self._backlog.program_has_ended()
                        return

    def _seen_from_outside(self, has_lost_agent: bool = False) -> SeenFromOutside:
        return SeenFromOutside(
            tuple(self._meter.history.readings), free_memory(), has_lost_agent, self._meter.moments.last_seen()
        )

    def _update_so_far(self) -> None:
        if self._is_live:
            self._judge.take(self._seen_from_outside())  # not logged, since the last one replaces it
            self.so_far = self._judge.report(has_finished=False)

    def _handle(self, snapshot: Waiting) -> None:
        with self._common.walks:
            try:
                ended = SnapshotEnded(self._examine(snapshot))
            except LostCopy:
                ended = SnapshotEnded(Outcome.LOST)
            except Exception as error:  # the next snapshot may do better
                ended = SnapshotEnded(Outcome.OTHER, describe_failure(error))
        if ended.outcome is not Outcome.JUDGED and (snapshot.is_dropped or self._is_cancelled):
            ended = SnapshotEnded(Outcome.DROPPED if snapshot.is_dropped else Outcome.CANCELLED)
        self._backlog.remove_oldest()
        snapshot.stream.connection.close()
        if snapshot.taken.pid is not None:
            copies.end(snapshot.taken.pid)
        self._record(ended)
        self.tell(Judged(self._judge.assessment.has_growth, self._judge.assessment.is_undecided))
        for finding in self._judge.to_announce:
            self._on_leak(finding)

    def _examine(self, snapshot: Waiting) -> Outcome:
        nest, started = snapshot.taken.nest, time.monotonic()
        if snapshot.is_dropped:
            return Outcome.DROPPED
        if nest is None and self._judge.assessment.has_graphs:  # it was taken as backward began
            self._backlog.start_oldest(Walk(prepares_proofs=False))
            self._record(self._receive(snapshot, Used))
        if nest is None or self._is_cancelled or self._is_needless(snapshot, nest):
            return Outcome.OTHER
        self._backlog.start_oldest(Walk(self._judge.assessment.may_want_proofs(nest), self._skipping.counts(nest)))
        self._record(summary := self._receive(snapshot, Summary))
        if summary.is_walked:
            self._skipping.add(summary)
            self._have_explained(snapshot, nest)
            self._have_proved(snapshot)
        self._is_slow = time.monotonic() - started > _SLOW_SECONDS
        return Outcome.JUDGED

    def _is_needless(self, snapshot: Waiting, nest: int) -> bool:
        """Once a leak is certain, the latest few snapshots show whether it went on. The rest are not worth a wait."""
        is_settled = self._is_slow and self._judge.assessment.has_certain_leak(nest)
        return is_settled and self._backlog.is_superseded(snapshot)

    def _have_explained(self, snapshot: Waiting, nest: int) -> None:
        growths = self._judge.to_explain
        snapshot.stream.send(Explain(growths, self._judge.assessment.wants_notes, self._skipping.uncounted(nest)))
        explained = self._receive(snapshot, Explained)
        self._skipping.end(nest, explained.not_static)
        drafts, failures = _by_growth(growths, explained.drafts)
        self._record(Diagnosed(drafts, tuple(explained.notes), failures))

    def _have_proved(self, snapshot: Waiting) -> None:
        """A failure here leaves the findings as they are, without their proofs."""
        growths = self._judge.to_prove
        try:
            snapshot.stream.send(Prove(growths))
            proofs = self._receive(snapshot, Proved, may_sleep=True).proofs
        except (LostCopy, FailedCopy, OSError):
            proofs = [Failure("the snapshots took too much memory" if snapshot.is_dropped else copies.LOST)] * len(
                growths
            )
        if growths:
            self._record(ProofsMade(*_by_growth(growths, proofs)))

    def _receive(self, snapshot: Waiting, expected: type[T], may_sleep: bool = False) -> T:
        pid = snapshot.taken.pid
        return copies.receive(
            snapshot.stream, expected, pid, is_cancelled=lambda: self._is_cancelled, may_sleep=may_sleep
        )


def _by_growth(growths: list[Growth], answers: Sequence[T | Failure | None]) -> tuple[dict[int, T], tuple[str, ...]]:
    """The answers by the key of their growth, and the reasons of those that failed."""
    pairs = zip(growths, answers, strict=True)
    given = {growth.key: answer for growth, answer in pairs if not (answer is None or isinstance(answer, Failure))}
    return given, tuple(answer.reason for answer in answers if isinstance(answer, Failure))
