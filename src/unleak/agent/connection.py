"""The agent's side of the conversation with the supervisor."""

from collections import deque
from dataclasses import replace
from typing import Any

from unleak import frameworks
from unleak.agent import questions
from unleak.agent.loops import Nest, TracedLoop
from unleak.agent.snapshots import Snapshots
from unleak.frameworks.launchers import process_name
from unleak.journal.lines import Journal
from unleak.process.channel import AgentSocket
from unleak.process.copies import describe_failure
from unleak.process.meters import Meters
from unleak.protocol import Counted, Crowded, Judged, Request, Status

_COARSE = (
    "The program's allocator does not report how much memory is allocated, so unleak measured only resident memory. "
    "A leak in compiled code goes unnoticed if it is under 32 MB in all."
)


class Connection:
    def __init__(self, descriptor: int, meters: Meters, sibling: bool) -> None:
        self.status = Status()
        self.expects_growth = False  # the latest snapshot found some
        self.is_undecided = False
        self.requests: deque[Request] = deque()
        self._longest = 0  # the key of the loop in the status
        self._socket = AgentSocket(descriptor)
        self.snapshots = Snapshots(self._socket, meters, self.limit, self.listen, sibling)
        if not meters.is_exact:
            self.limit(_COARSE)

    def listen(self) -> None:
        for message in self._socket.receive():
            if isinstance(message, Judged):
                self.snapshots.discard_oldest()
                self.expects_growth, self.is_undecided = message.has_growth, message.is_undecided
            elif isinstance(message, Crowded):
                self.snapshots.crowded(message.for_good)
            elif isinstance(message, Request):
                self.requests.append(message)

    def update(self, **changes: Any) -> None:
        self.status = replace(self.status, **changes)
        self.send(self.status)

    def send_counts(self, nest: Nest) -> None:
        for key, state in nest.states().items():
            self.send(Counted(nest.key, key, state))

    def limit(self, text: str) -> None:
        if text not in self.status.limits:
            self.update(limits=(*self.status.limits, text))

    def left_out_snapshot(self) -> None:
        if not self.status.lacks_snapshots:
            self.update(lacks_snapshots=True)

    def saw(self, loop: TracedLoop) -> None:
        longest, is_idle = self.status.longest_loop, loop.schedule.is_idle and loop.nest.snapshots <= 1
        is_longer = (not is_idle, loop.iterations) > (not self.status.is_idle, longest.iterations if longest else 0)
        if longest is None or is_longer or loop.key == self._longest:
            self._longest = loop.key
            work = max(self.status.work, loop.nest.work)
            self.update(longest_loop=loop.state(), is_idle=is_idle, name=process_name(), work=work)

    def gave_up(self, reason: str) -> None:
        self.status = replace(self.status, has_failed=True)
        self.limit(reason)

    def failed(self, error: BaseException) -> None:
        self.gave_up(f"unleak stopped watching after an error of its own: {describe_failure(error)}")

    def ended_by(self, error: BaseException, journal: Journal) -> None:
        """If memory ran out, report what held it. The frames of the traceback still have their variables."""
        try:
            if figures := questions.out_of_memory(error):
                self.update(out_of_memory=figures)  # first, since a copy needs memory too
                holders, figures = questions.at_exhaustion(error, figures, journal)
                self.update(largest_holders=holders, out_of_memory=figures)
        except Exception as failure:
            self.limit(f"unleak could not list what held the most memory: {describe_failure(failure)}")

    def send(self, message: object) -> None:
        try:
            self._socket.send(message)
        except OSError as error:
            if frameworks.AUTHORS.program_frames(error):
                raise
