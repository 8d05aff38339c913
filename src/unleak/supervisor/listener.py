"""Hears the agent, judges its snapshots as they come, and writes the report."""

import contextlib
import math
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from unleak.findings import Finding, Process, Report, Severity, Verdict
from unleak.judge.assessment import Assessment
from unleak.judge.children import ChildGrowth, copying_note
from unleak.judge.nests import loop_of, watched
from unleak.judge.stepless import judge_against_time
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
    LoopState,
    Moment,
    Prove,
    Proved,
    Request,
    SnapshotTaken,
    Status,
    Summary,
    Used,
    Walk,
)
from unleak.report import merging
from unleak.supervisor.backlog import Backlog, Waiting
from unleak.supervisor.budget import Budget
from unleak.supervisor.common import Common
from unleak.supervisor.meter import Meter
from unleak.supervisor.skipping import Skipping
from unleak.thresholds import judging as thresholds
from unleak.thresholds.children import LEAST_UNSEEN_GAIN
from unleak.thresholds.pacing import FEWEST_STEPS

T = TypeVar("T")

_SLOW_SECONDS = 0.5  # for one snapshot
_CLOSED = (
    "The program closed unleak's connection, along with its other descriptors or by `exec`, and was then not watched."
)


class Listener:
    def __init__(
        self,
        sockets: tuple[socket.socket, socket.socket],
        program: int,
        assessment: Assessment,
        on_leak: Callable[[Finding], object],
        on_stop: Callable[[], object] = object,
        common: Common | None = None,
        is_live: bool = False,
    ) -> None:
        self.pid = program
        self.so_far: Report | None = None  # kept up to date if it `is_live`
        self.fulfilled: Fulfilled | None = None  # the latest request
        self.is_replaced = False  # the process has become another Python, by `exec`
        self._is_live = is_live
        self._common = common or Common(program)
        self._ours, self._agent_end = sockets
        self._on_leak = on_leak
        self._on_stop = on_stop
        self._assessment = assessment
        self._children = self._common.children
        self._skipping = Skipping()
        self._backlog = Backlog(self._skipping.counts)
        self._budget = Budget(program, self._backlog, self.tell, lambda: self._common.budget_share(self._backlog))
        self._common.backlogs.append(self._backlog)
        self._status = Status()
        self._failures: deque[str] = deque(maxlen=3)
        self._unproved = ""  # why the latest proof that failed did so
        self._judged = self._lost = 0
        self._is_cancelled = self._is_slow = self._is_last = self._has_dropped = self._has_dropped_latest = False
        self._judge_in_order = ThreadPoolExecutor(1)
        self._thread = threading.Thread(target=self._serve, daemon=True)

    @property
    def status(self) -> Status:
        return self._status

    @property
    def has_finished(self) -> bool:
        """Whether the process has run to its end, as far as its agent could tell."""
        return self._status.ended_at < math.inf

    @property
    def expects_snapshots(self) -> bool:
        return not self._status.lacks_snapshots or bool(self._backlog.pids())

    @property
    def has_steps(self) -> bool:
        return self._assessment.report(()) is not None

    def start(self, descriptor: int | None = None) -> None:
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
            self._judge_in_order.submit(self._update_so_far)

    def cancel(self) -> None:
        """Drop the snapshots that are still waiting."""
        self._is_cancelled = True

    def finish(self, ending: str = "") -> Report:
        """Call it once the agent will send no more."""
        self.end()
        return self.report(ending, self._children.finish())

    def end(self, is_last: bool = True) -> None:
        """Judge what still waits. Once the job's last process has ended, the processors are free for that."""
        self._is_last = is_last
        self._agent_end.setblocking(True)
        channel.send_datagram(self._agent_end, Ended())
        self._meter.finish()
        self._thread.join()
        self._budget.finish()
        self._common.backlogs.remove(self._backlog)
        self._ours.close()
        self._agent_end.close()
        if self._meter.has_closed_connection and not (self.has_finished or self.is_replaced):
            self._status = replace(self._status, has_failed=True, limits=(*self._status.limits, _CLOSED))
        if self._lost > thresholds.LOST_SHARE * self._judged:
            self._failures.append(f"{self._lost} of {self._lost + self._judged} copies of the process hung or died.")

    def report(self, ending: str, children: Collection[ChildGrowth] = ()) -> Report:
        report, status = self._report(ending, children), self._status
        state = status.longest_loop
        has_steps = self._judged > 0 or (state is not None and state.is_call)
        work = status.work + 1 if status.work else int(has_steps)
        is_brief = report.verdict is Verdict.INCONCLUSIVE and not (self.has_steps or self._needs_verdict())
        steps = report.loop.steps if report.loop else 0
        name = status.name or "python"
        process = Process(name, self.pid, socket.gethostname(), report.verdict, steps, work, is_brief)
        if status.copied:
            report = replace(report, findings=(*report.findings, copying_note(status.copied)))
        return merging.of_process(report, process)

    def _needs_verdict(self) -> bool:
        """However few its steps were: something went wrong in it, or it grew."""
        status, state = self._status, self._status.longest_loop
        evidence = watched(state) if state else None
        gain = evidence.bytes_per_step * evidence.loop.steps if evidence else 0
        has_grown = gain >= LEAST_UNSEEN_GAIN or (gain > 0 and self._has_dropped)
        return bool(status.has_failed or status.largest_holders or status.has_long_step or has_grown)

    def _report(self, ending: str, children: Collection[ChildGrowth]) -> Report:
        limits = (*self._status.limits, *dict.fromkeys(f"A snapshot failed: {text}" for text in self._failures))
        self._assessment.is_over = not ending
        report = self._assessment.report(children) or self._without_snapshots()
        if report.verdict is Verdict.CLEAN and self._status.has_failed:
            reason = "Nothing had grown when unleak stopped watching, but the rest of the run was not seen."
            report = replace(report, verdict=Verdict.INCONCLUSIVE, reason=reason)
        elif report.verdict is Verdict.CLEAN and self._has_dropped_latest and _meter_grew(report):
            reason = "Memory grew, and the last snapshots were dropped to save memory or time. Let it run for longer."
            report = replace(report, verdict=Verdict.INCONCLUSIVE, reason=reason)
        elif report.verdict is Verdict.CLEAN and self._status.lacks_snapshots and _meter_grew(report):
            report = replace(report, verdict=Verdict.INCONCLUSIVE, reason="Memory grew after the last snapshot.")
        elif report.verdict is Verdict.CLEAN and self._status.has_long_step:
            report = Report(Verdict.INCONCLUSIVE, reason="A busy thread ended too few steps.", limits=report.limits)
        elif report.verdict is not Verdict.LEAK and self._has_missed_the_work():
            reason = "The loop that uses the framework was over before unleak saw it. Name it: --loop FILE:LINE."
            report = Report(Verdict.INCONCLUSIVE, reason=reason, limits=report.limits)
        if self._unproved and any(f.severity is not Severity.NOTE and not f.proof for f in report.findings):
            limits = (*limits, f"No proof could be made: {self._unproved}.")
        if (collected := self._status.collected) and collected.cycles:
            report = replace(report, steps_left=None, seconds_left=None)
        return replace(
            report,
            limits=(*report.limits, *limits),
            collected=collected,
            ending=ending,
            largest_holders=self._status.largest_holders,
            flat_seconds=self._status.flat_seconds,
        )

    def _has_missed_the_work(self) -> bool:
        is_unseen = self._status.unseen_nodes >= thresholds.LEAST_UNSEEN_NODES and not self._status.has_failed
        return is_unseen and not self._assessment.has_seen_work

    def _without_snapshots(self) -> Report:
        status, state = self._status, self._status.longest_loop
        loop = loop_of(state) if state else None
        readings = [r for r in self._meter.history.readings if status.imported_at <= r.step <= status.ended_at]
        against_time = judge_against_time(readings, free_memory())
        if status.largest_holders:
            reason = "Memory ran out before there were enough steps to compare."
        elif self._failures or (status.limits and not status.is_idle):
            reason = "The program's steps could not be analysed, for the reason below."
        elif against_time and (state is None or (status.is_idle and against_time.findings)):
            return against_time
        elif state is None or loop is None:
            reason = "No loop was found, so there are no steps to compare. If there is one, name it: --loop FILE:LINE."
        elif loop.steps < FEWEST_STEPS:
            reason = f"Too few steps: the longest loop ran {loop.steps}. Let it run for {FEWEST_STEPS} or more."
        elif status.is_idle or self._is_nearly_idle(state):
            return Report(Verdict.CLEAN, loop=loop, watched=(watched(state),))
        else:
            reason = "Too few snapshots could be taken of the loop. Let it run for longer."
        return Report(Verdict.INCONCLUSIVE, reason=reason, loop=loop)

    def _is_nearly_idle(self, state: LoopState) -> bool:
        """A little noise on the meter can start an idle loop's snapshots just before its end."""
        bound = watched(state).bound
        is_level = bound is not None and bound < thresholds.LEAST_DATA_RATE
        return is_level and self._judged > 0 and not self._assessment.has_snapshot_of_work

    def _serve(self) -> None:
        """Keeps the socket clear, since the agent never waits for it, while one worker judges in order."""
        with self._judge_in_order as judge:
            while True:
                message, descriptors = channel.receive_datagram(self._ours)
                match message:
                    case Status() as status:
                        if status.has_marks > self._status.has_marks:
                            judge.submit(self._assessment.forget)
                        before, self._status = self._status, status
                        if (status.has_stopped, status.is_paused) > (before.has_stopped, before.is_paused):
                            self._on_stop()
                        self._budget.is_program_ending = self.has_finished
                        judge.submit(self._update_so_far)
                    case Fulfilled() as fulfilled:
                        self.fulfilled = fulfilled
                    case Counted() as counted:
                        judge.submit(self._assessment.counted, counted)
                    case SnapshotTaken() as taken:
                        self._children.snapshots += 1
                        snapshot = Waiting(taken, Stream(socket.socket(fileno=descriptors[0])))
                        self._backlog.add(snapshot)
                        self._budget.wake()
                        judge.submit(self._handle, snapshot)
                        judge.submit(self._update_so_far)
                    case Ended():
                        if self._is_last and len(self._common.with_copies()) <= 1:
                            self._backlog.program_has_ended()
                        return

    def _update_so_far(self) -> None:
        if self._is_live:
            self.so_far = replace(self.report(ending="still running"), ending="")

    def _handle(self, snapshot: Waiting) -> None:
        self._common.walks.acquire()
        taken, started = snapshot.taken, time.monotonic()
        try:
            if snapshot.is_dropped:
                pass
            elif taken.nest is None:
                self._ask_backward(snapshot)
            elif not (self._is_cancelled or self._is_needless(snapshot, taken.nest)):
                self._judge(snapshot, taken.nest)
                self._judged += 1
                self._is_slow = time.monotonic() - started > _SLOW_SECONDS
        except LostCopy:
            self._lost += not snapshot.is_dropped
        except Exception as error:  # the next snapshot may do better
            if not snapshot.is_dropped:
                self._failures.append(describe_failure(error))
        finally:
            self._common.walks.release()
            self._has_dropped_latest = snapshot.is_dropped or self._is_cancelled
            self._has_dropped |= snapshot.is_dropped
            self._backlog.remove_oldest()
            snapshot.stream.connection.close()
            if taken.pid is not None:
                copies.end(taken.pid)
        self.tell(Judged(self._assessment.has_growth, self._assessment.is_undecided))
        for finding in self._assessment.newly_certain():
            self._on_leak(finding)

    def _is_needless(self, snapshot: Waiting, nest: int) -> bool:
        """Once a leak is certain, the latest few show whether it went on. The rest are not worth a wait."""
        is_settled = self._is_slow and self._assessment.has_certain_leak(nest)
        return is_settled and self._backlog.is_superseded(snapshot)

    def _ask_backward(self, snapshot: Waiting) -> None:
        if self._assessment.has_graphs:
            self._backlog.start_oldest(Walk(prepares_proofs=False))
            self._assessment.saw_backward(self._receive(snapshot, Used))

    def _judge(self, snapshot: Waiting, nest: int) -> None:
        assessment = self._assessment
        wants_proofs = assessment.may_want_proofs(nest)
        self._backlog.start_oldest(Walk(wants_proofs, self._skipping.counts(nest)))
        summary = self._receive(snapshot, Summary)
        moment, growths = summary.moment, assessment.add(summary)
        if not summary.is_walked:
            return
        self._skipping.add(summary)
        snapshot.stream.send(Explain(growths, assessment.wants_notes(moment), self._skipping.uncounted(moment.nest)))
        explained = self._receive(snapshot, Explained)
        self._skipping.end(moment.nest, explained.not_static)
        assessment.noted(moment, explained.notes)
        for growth, draft in zip(growths, explained.drafts, strict=True):
            if isinstance(draft, Failure):
                self._failures.append(draft.reason)
            elif draft is not None:
                assessment.explained(moment, growth, draft)
        self._have_proved(snapshot, moment, assessment.to_prove(moment) if wants_proofs else [])

    def _have_proved(self, snapshot: Waiting, moment: Moment, growths: list[Growth]) -> None:
        """A failure here leaves the findings as they are, without their proofs."""
        try:
            snapshot.stream.send(Prove(growths))
            proofs = self._receive(snapshot, Proved, may_sleep=True).proofs
        except (LostCopy, FailedCopy, OSError):
            proofs = [Failure("its copies took too much memory" if snapshot.is_dropped else copies.LOST)] * len(growths)
        for growth, proof in zip(growths, proofs, strict=True):
            if isinstance(proof, Failure):
                self._unproved = proof.reason
            elif proof is not None:
                self._assessment.proved(moment, growth, proof)

    def _receive(self, snapshot: Waiting, expected: type[T], may_sleep: bool = False) -> T:
        pid = snapshot.taken.pid
        return copies.receive(
            snapshot.stream, expected, pid, is_cancelled=lambda: self._is_cancelled, may_sleep=may_sleep
        )


def _meter_grew(report: Report) -> bool:
    return any(loop.bytes_per_step >= thresholds.LEAST_DATA_RATE for loop in report.watched)
