"""What the tracers of all threads share, whether the steps are found or marked."""

import os
import weakref
from collections.abc import Callable
from typing import Any

from unleak.diagnosis.explain import Evidence
from unleak.diagnosis.journal import Journal
from unleak.heap.young import Marker
from unleak.watcher.codes import Codes
from unleak.watcher.lookout import Lookout
from unleak.watcher.meters import Meters
from unleak.watcher.uplink import Uplink

_hosts: "weakref.WeakSet[Host]" = weakref.WeakSet()


class Host:
    fallback: Callable[..., Any] = id  # stands in for a tracer where Python cannot trace just one other thread

    def __init__(self, descriptor: int, sibling: bool) -> None:
        self.codes = Codes()
        self.journal = Journal()
        self.meters = Meters()
        self.uplink = Uplink(descriptor, self.meters, sibling)
        self.lookout = Lookout(self.codes, self.meters)
        self.spent = 0.0  # seconds that all windows have cost
        self.is_running = True
        self.pid = os.getpid()
        _hosts.add(self)

    @property
    def collections(self) -> int:
        """By --collect, so far."""
        return 0

    def between_steps(self) -> None:
        pass

    def photograph(self, evidence: Evidence, marker: Marker) -> bool:
        return self.uplink.camera.take(evidence, marker)

    def wants_window(self, closed_at: list[float]) -> bool:
        """Whether the meters or the analyst call for another. `closed_at` has a time for each untraced thread."""
        self.uplink.listen()
        self.lookout.read_meters(is_watching=not closed_at)
        return bool(closed_at) and self.lookout.wants_another_look(
            max(closed_at), self.spent, self.uplink.expects_growth, self.uplink.camera.is_behind
        )

    def stop(self) -> None:
        raise NotImplementedError

    def failed(self, error: BaseException) -> None:
        """Whatever went wrong, the program goes on without us."""
        self.stop()
        self.uplink.failed(error)


def _stop_all() -> None:
    for host in list(_hosts):
        if host.is_running:
            host.stop()


os.register_at_fork(after_in_child=_stop_all)
