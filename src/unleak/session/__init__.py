"""Starts, isolates and stops a job, for `run`, `peak`, `fix` and `native`."""

import contextlib
import functools
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Self

from unleak.findings import Withheld
from unleak.session import launch
from unleak.session.signals import Relay, describe_ending

if TYPE_CHECKING:
    from unleak.session.isolation import Isolation
    from unleak.session.stopping import JobStop

_SHORTEST_POLL, _LONGEST_POLL = 0.0005, 0.02


class Reach(Enum):
    """What the job can change."""

    EVERYTHING = auto()
    NETWORK = auto()
    NOTHING = auto()


@dataclass(frozen=True)
class Ending:
    status: int  # the job's exit status: negative for a signal, and 0 if unleak stopped the job
    stop_reason: str = ""  # a sentence, if unleak stopped the job
    force: str = ""  # a sentence, if the job had to be sent stronger signals
    withheld: Withheld | None = None  # what an isolated job would have changed

    def __str__(self) -> str:
        return " ".join(filter(None, (self.stop_reason, self.force))) or describe_ending(self.status)


def say(text: str) -> None:
    """Print a message for the user while the job is running."""
    from unleak.report.words import printable

    with contextlib.suppress(OSError):
        print(f"unleak: {printable(text)}", file=sys.stderr, flush=True)


class Session:
    """One run of a job. Entering it forks, so do that before any thread is started.

    A foreground job inherits our streams, and signals are passed on to it so that none ends us before the report is
    written. A job that `is_hidden` has no input, writes its output to `folder`, and is stopped if we are interrupted.
    """

    def __init__(self, reach: Reach = Reach.EVERYTHING, is_hidden: bool = False, is_repeat: bool = False) -> None:
        self.pid = 0
        self.status: int | None = None  # of its first process
        self.variables: dict[str, str] = {}  # for the job, besides those that `start` is given
        self.programs: Callable[[], Collection[int]] = tuple  # the pids that do the job's work, wherever they are
        self.is_in_step: Callable[[], bool] = bool  # whether one of those has yet to finish its step
        self.on_signal: Callable[[int], None] = lambda number: None
        self.on_traced_stop: Callable[[int], None] = lambda status: None  # if we trace its first process
        self._reach, self._is_hidden, self._is_repeat = reach, is_hidden, is_repeat
        self._isolation: Isolation | None = None
        self._relay: Relay | None = None
        self._child: launch.Child | None = None
        self._stop: JobStop | None = None
        self._stop_reason = ""
        self._lock = threading.Lock()
        self._resources = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with self._resources:
            if not self._is_hidden:
                self._relay = self._resources.enter_context(contextlib.closing(Relay()))
                self._relay.notice = lambda number: self.on_signal(number)
            if self._reach is not Reach.EVERYTHING:
                self._isolate()
            self._resources = self._resources.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._resources:
            if self._isolation:
                self._isolation.finish()
                if self.pid:
                    self.wait()
            elif self._is_hidden and self.pid and self.status is None:
                self.stop("unleak was interrupted.", signal.SIGINT)
                self.wait()
                self.await_cleanup()

    @property
    def is_stopping(self) -> bool:
        return bool(self._stop_reason)

    @property
    def is_isolated(self) -> bool:
        return self._reach is not Reach.EVERYTHING

    @functools.cached_property
    def folder(self) -> Path:
        """A folder for files that pass between unleak and the job. Even an isolated job's writes here are real."""
        if self._isolation:
            return Path(tempfile.mkdtemp(dir=os.fsdecode(self._isolation.scratch.roots[0])))
        return Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="unleak-")))

    def start(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        executable: str = "",
        seize: Callable[[int], object] | None = None,
    ) -> None:
        """Start the job. `seize` gets its pid before the `exec`. Without `seize`, this waits for the `exec`."""
        isolation, output = self._isolation, self.folder if self._is_hidden else None
        environment = {**(isolation.variables if isolation else {}), **environment, **self.variables}
        prepare = isolation.enter if isolation else object
        self._child = launch.Child(executable or command[0], command, environment, output, prepare)
        self.pid = self._child.pid
        self._resources.callback(self._child.close)
        if seize:
            seize(self.pid)
        self._child.release()
        if not seize:
            self._child.check_started(waits=True)
        if self._relay:
            self._relay.deliver = self._forward
            self._relay.take_ignored()

    def wait(self, seconds: float | None = None, meanwhile: Callable[[], bool] | None = None) -> bool:
        """Wait for the job's first process, and return whether it has exited.

        `meanwhile` is called often, and returns whether it had work to do.
        """
        deadline, pause = time.monotonic() + (seconds or 0), _SHORTEST_POLL
        is_polling = seconds is not None or meanwhile is not None
        while self.status is None and (seconds is None or time.monotonic() < deadline):
            time.sleep(pause * is_polling)
            found, status = os.waitpid(self.pid, os.WNOHANG * is_polling)
            if found and os.WIFSTOPPED(status):
                self.on_traced_stop(status)
            elif found:
                self.status = os.waitstatus_to_exitcode(status)
                assert self._child
                self._child.check_started(waits=False)
            pause = _SHORTEST_POLL if (meanwhile and meanwhile()) or found else min(2 * pause, _LONGEST_POLL)
        return self.status is not None

    def stop(self, reason: str, number: int = 0, before: Callable[[list[int]], object] = id) -> None:
        """Stop the job with signal `number`, or 0 if it was asked in another way. Stronger signals follow if it stalls.

        Any thread may call this, and only the first call counts. `before` gets the pids that the signal will go to.
        """
        from unleak.session.stopping import JobStop

        with self._lock:
            if self._stop_reason or (number and self.status is not None):
                return
            self._stop_reason = reason
            if self.status is None:
                tell = None if self.is_isolated else say  # an isolated job's writes are discarded anyway
                self._stop = JobStop(self.pid, self.programs, self.is_in_step, tell)
                self._stop.begin(number, before)

    def await_cleanup(self, meanwhile: Callable[[], object] = object) -> None:
        """Wait for every process that was asked to stop. A shell may exit while its program is still saving."""
        with self._lock:
            stop = self._stop
        while stop and not stop.is_over(_LONGEST_POLL):
            meanwhile()

    def finish(self) -> Ending:
        """Call this after `wait`, when the job's snapshots are no longer needed.

        Processes that the job left running continue, unless it is isolated.
        """
        assert self.status is not None
        self.await_cleanup()
        isolation, self._isolation = self._isolation, None
        force = self._stop.force if self._stop else ""
        withheld = isolation.finish() if isolation else None
        return Ending(0 if self._stop_reason else self.status, self._stop_reason, force, withheld)

    def _isolate(self) -> None:
        from unleak.session.isolation import Isolation

        def announce(address: str) -> None:
            if not self._is_repeat:
                say(f"The job is isolated, so it cannot reach {address}. If it needs to, add --allow-network.")

        self._isolation = Isolation(self._reach is Reach.NETWORK, announce)
        self._resources.callback(self._isolation.scratch.remove)

    def _forward(self, number: int) -> None:
        if self.status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)
