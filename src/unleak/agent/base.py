"""What the recorders of all threads share, whether the steps are found or marked."""

import contextlib
import os
import weakref
from collections.abc import Iterator

from unleak.agent.codes import Codes
from unleak.agent.connection import Connection
from unleak.agent.line_meters import LineMeters
from unleak.agent.stopping import Stopper
from unleak.agent.windows import WindowPolicy
from unleak.frameworks import AUTHORS
from unleak.heap.young import Marker
from unleak.journal.lines import Journal
from unleak.process.meters import Meters
from unleak.snapshot.explain import Evidence

_agents: "weakref.WeakSet[Agent]" = weakref.WeakSet()


class Agent:
    def __init__(self, descriptor: int, sibling: bool) -> None:
        self.codes = Codes(is_reported=lambda code, _: code.runs_backward)
        self.journal = Journal()
        self.meters = Meters()
        self.line_meters = LineMeters(self.meters)
        self.connection = Connection(descriptor, self.meters, sibling)
        self.windows = WindowPolicy(self.meters)
        self.is_running = True
        self.stopper: Stopper | None = None  # if the program may have to be stopped
        self.is_child = False  # of another watched Python
        self.unfollowed_threads = 0  # that have started without being followed
        self.asked_collections = 0  # by `unleak attach`, once it has watched
        self.pid = os.getpid()
        _agents.add(self)

    def between_steps(self) -> None:
        pass

    def closed_while_loading(self) -> None:
        pass

    def after_first_collection(self) -> None:
        pass

    def take_snapshot(self, evidence: Evidence, marker: Marker) -> bool:
        snapshots = self.connection.snapshots
        is_taken = snapshots.take(evidence, marker)
        if not is_taken and evidence.is_worth_a_wait and snapshots.has_waited_in_vain:
            self.connection.left_out_snapshot()
        return is_taken

    def wants_look(self, since: float | None, is_counting: bool) -> bool:
        """Whether memory or the supervisor calls for a new window. The last closed at `since`, if it has closed."""
        connection = self.connection
        connection.listen()
        self.windows.read_meters(since is None, is_counting)
        return since is not None and self.windows.is_due(
            since, connection.expects_growth, connection.snapshots.is_behind
        )

    def finish(self, error: BaseException | None) -> None:
        raise NotImplementedError

    def stop(self) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if AUTHORS.program_frames(error):
                raise
            self.failed(error)

    def failed(self, error: BaseException) -> None:
        """Whatever went wrong, the program goes on without us."""
        self.stop()
        self.connection.failed(error)


def is_any_running() -> bool:
    return any(agent.is_running for agent in list(_agents))


def stop_all() -> None:
    for agent in list(_agents):
        if agent.is_running:
            agent.stop()


os.register_at_fork(after_in_child=stop_all)
