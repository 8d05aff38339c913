"""Starts an agent and its supervisor from inside the program. If that fails, the program continues unwatched."""

import os
import subprocess
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Generic, TypeVar

from unleak import frameworks
from unleak.agent.base import Agent
from unleak.api.results import ShownReport
from unleak.findings import Report
from unleak.heap import interpreter
from unleak.judge.verdict import conclude
from unleak.process import channel
from unleak.process.copies import describe_failure
from unleak.protocol import Ended, Supervise

A = TypeVar("A", bound=Agent)

_START = "import sys; sys.path += sys.argv[4:]; from unleak.supervisor.standalone import serve; serve(*sys.argv[1:4])"
_INSTALLED_IN = str(Path(__file__).parents[2])


class Supervised(Generic[A]):
    def __init__(self, make_agent: Callable[[int], A], order: Supervise) -> None:
        ours, theirs = channel.stream_pair()
        self._stream = channel.Stream(ours)
        supervisors_end, self._agents_end = channel.datagram_pair()
        descriptors = [end.fileno() for end in (theirs, supervisors_end, self._agents_end)]
        path = [*(entry for entry in sys.path if isinstance(entry, str) and entry), _INSTALLED_IN]
        with theirs, supervisors_end:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _START, *map(str, descriptors), *path],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the program
            )
        try:
            self._stream.send(order)
            self.agent = make_agent(self._agents_end.fileno())
        except BaseException:
            self._end_supervisor()
            raise

    def finish(self, error: BaseException | None) -> ShownReport:
        """Stop watching and return the report. `error` is the exception that ended the loop, if any."""
        try:
            self.agent.finish(error)
            return ShownReport.of(self._report())
        finally:
            self._end_supervisor()
            self.agent.connection.snapshots.discard_all()

    def _report(self) -> Report:
        try:
            self._stream.send(Ended())
            return self._stream.receive(Report)
        except (EOFError, OSError):
            return conclude(Report(), ["unleak's analysis process died before it could report. Run this again."])

    def _end_supervisor(self) -> None:
        self._process.kill()
        self._process.wait()
        self._stream.connection.close()
        self._agents_end.close()


def start(
    make_agent: Callable[[int], A], accepted: Collection[str], announces: bool, folder: str = ""
) -> Supervised[A] | ShownReport:
    """Start watching, or return a report that says why that failed. `make_agent` gets its socket's descriptor."""
    if refusal := interpreter.UNSUPPORTED or frameworks.refusal():
        return ShownReport.of(conclude(Report(), [refusal]))
    try:
        return Supervised(make_agent, Supervise(os.getpid(), frozenset(accepted), announces, folder))
    except Exception as error:
        if frameworks.AUTHORS.program_frames(error):
            raise
        return ShownReport.of(conclude(Report(), [f"unleak could not start watching: {describe_failure(error)}."]))
