"""The other end of the agent's line: judges snapshots as they come, and writes the report."""

import contextlib
import os
import pickle
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from unleak import frameworks
from unleak.diagnosis.assessment import Assessment
from unleak.diagnosis.growth import Growth
from unleak.diagnosis.snapshot import Moment
from unleak.findings import Finding, Report, Severity, Verdict
from unleak.watcher import channel, copies
from unleak.watcher.backlog import Backlog, Waiting
from unleak.watcher.channel import SnapshotTaken, Status, Stream
from unleak.watcher.children import Children
from unleak.watcher.copies import FailedCopy, LostCopy, describe_failure
from unleak.watcher.laboratory import NO_PROOF

ENOUGH_STEPS = 12
_SLOW_SECONDS = 0.5  # for one snapshot


class Analyst:
    def __init__(
        self,
        line: tuple[socket.socket, socket.socket],
        program: int,
        accepted: Collection[str],
        on_leak: Callable[[Finding], None],
    ) -> None:
        self._ours, self._agent_end = line
        self._on_leak = on_leak
        self._assessment = Assessment(accepted)
        self._children = Children(program)
        self._children.ours.append(os.getpid())
        self._backlog = Backlog()
        self._status = Status()
        self._failures: deque[str] = deque(maxlen=3)
        self._unproved = ""  # why the latest proof that failed did so
        self._judged = self._lost = 0
        self._is_hurried = self._is_slow = False
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def start(self) -> None:
        self._ours.setblocking(True)
        self._thread.start()

    def tell(self, word: bytes) -> None:
        with contextlib.suppress(OSError):
            self._ours.send(word, socket.MSG_DONTWAIT)

    def hurry(self) -> None:
        """Drop the snapshots that are still waiting."""
        self._is_hurried = True

    def finish(self, ending: str = "") -> Report:
        """Call it once the agent will send no more."""
        self._agent_end.setblocking(True)
        self._agent_end.send(pickle.dumps(None))
        self._thread.join()
        self._ours.close()
        self._agent_end.close()
        if self._lost > self._judged / 4:
            self._failures.append(f"{self._lost} of {self._lost + self._judged} copies of the process hung or died.")
        limits = (*self._status.limits, *dict.fromkeys(f"A snapshot failed: {text}" for text in self._failures))
        report = self._assessment.report(self._children.finish()) or self._without_snapshots()
        if report.verdict is Verdict.CLEAN and self._assessment.unexplained():
            reason = "Memory grows, but the snapshot that should have explained it failed. Run it again."
            report = replace(report, verdict=Verdict.INCONCLUSIVE, reason=reason)
        elif report.verdict is Verdict.CLEAN and self._status.has_failed:
            reason = "Nothing had grown when unleak stopped watching, but the rest of the run was not seen."
            report = replace(report, verdict=Verdict.INCONCLUSIVE, reason=reason)
        if self._unproved and any(f.severity is not Severity.NOTE and not f.proof for f in report.findings):
            limits = (*limits, f"No proof could be made: {self._unproved}.")
        if (collected := self._status.collected) and collected.cycles:
            report = replace(report, steps_left=None)
        return replace(
            report,
            limits=(*report.limits, *limits),
            collected=collected,
            ending=ending,
            largest_holders=self._status.largest_holders,
            flat_seconds=self._status.flat_seconds,
        )

    def _without_snapshots(self) -> Report:
        status, loop = self._status, self._status.longest_loop
        if not status.has_framework:
            reason = f"The program never imported a framework that unleak reads ({', '.join(frameworks.SUPPORTED)})."
        elif status.largest_holders:
            reason = "Memory ran out before there were enough steps to compare."
        elif self._failures or (status.limits and not status.is_idle):
            reason = "The program's steps could not be analysed, for the reason below."
        elif loop is None:
            reason = "No loop was found, so there are no steps to compare. If there is one, name it: --loop FILE:LINE."
        elif loop.steps < ENOUGH_STEPS:
            reason = f"Too few steps: the longest loop ran {loop.steps}. Let it run for {ENOUGH_STEPS} or more."
        elif status.is_idle:
            return Report(Verdict.CLEAN, loop=loop)
        else:
            reason = "Too few snapshots could be taken of the loop. Let it run for longer."
        return Report(Verdict.INCONCLUSIVE, reason=reason, loop=loop)

    def _serve(self) -> None:
        """Keeps the line clear, since the agent never waits for it, while one worker judges in order."""
        with ThreadPoolExecutor(1) as judge:
            while True:
                data, descriptors, _, _ = socket.recv_fds(self._ours, channel.LARGEST_DATAGRAM, 1)
                match pickle.loads(data):
                    case Status() as status:
                        self._status = status
                    case SnapshotTaken() as taken:
                        self._children.snapshots += 1
                        self._children.ours.append(taken.pid or 0)
                        snapshot = Waiting(taken, Stream(socket.socket(fileno=descriptors[0])))
                        self._backlog.add(snapshot)
                        judge.submit(self._handle, snapshot)
                    case None:
                        self._backlog.program_has_ended()
                        return

    def _handle(self, snapshot: Waiting) -> None:
        taken, started = snapshot.taken, time.monotonic()
        try:
            if not (self._is_hurried or self._is_needless(snapshot)):
                self._judge(snapshot)
                self._judged += 1
                self._is_slow = time.monotonic() - started > _SLOW_SECONDS
        except LostCopy:
            self._lost += 1
        except Exception as error:  # the next snapshot may do better
            self._failures.append(str(error) if type(error) is FailedCopy else describe_failure(error))
        finally:
            self._backlog.remove_oldest()
            snapshot.stream.connection.close()
            if taken.pid is not None:
                copies.end(taken.pid)
        self.tell(channel.JUDGED_GROWING if self._assessment.has_growth else channel.JUDGED_FLAT)
        for finding in self._assessment.newly_certain():
            self._on_leak(finding)

    def _is_needless(self, snapshot: Waiting) -> bool:
        """Once a leak is certain, a window's two ends show whether it went on. The rest are not worth a wait."""
        is_settled = self._is_slow and self._assessment.has_certain_leak(snapshot.taken.nest)
        return is_settled and self._backlog.is_superseded(snapshot)

    def _judge(self, snapshot: Waiting) -> None:
        taken, stream = snapshot.taken, snapshot.stream
        wants_proofs = self._assessment.may_want_proofs(taken.nest)
        self._backlog.start_oldest(with_laboratory=wants_proofs)
        summary = self._receive(taken, stream)
        growths = self._assessment.add(summary)
        if not summary.is_walked:
            return
        stream.send((growths, self._assessment.wants_notes(summary.moment)))
        drafts, notes = self._receive(taken, stream)
        self._assessment.noted(summary.moment, notes)
        for growth, draft in zip(growths, drafts, strict=True):
            if isinstance(draft, str):
                self._failures.append(draft)
            elif draft is not None:
                self._assessment.explained(summary.moment, growth, draft)
        moment = summary.moment
        self._have_proved(taken, stream, moment, self._assessment.to_prove(moment) if wants_proofs else [])

    def _have_proved(self, taken: SnapshotTaken, stream: Stream, moment: Moment, growths: list[Growth]) -> None:
        """A failure here leaves the findings as they are, without their proofs."""
        try:
            stream.send(growths)
            proofs = copies.receive(stream, taken.pid, is_hurried=lambda: self._is_hurried, may_sleep=True)
        except (LostCopy, FailedCopy, OSError):
            proofs = [NO_PROOF] * len(growths)
        for growth, proof in zip(growths, proofs, strict=True):
            if isinstance(proof, str):
                self._unproved = proof
            elif proof is not None:
                self._assessment.proved(moment, growth, proof)

    def _receive(self, taken: SnapshotTaken, stream: Stream) -> Any:
        return copies.receive(stream, taken.pid, is_hurried=lambda: self._is_hurried)
