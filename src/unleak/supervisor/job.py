"""Runs the program in a process of its own, so that the report survives whatever ends it."""

import contextlib
import functools
import json
import os
import shlex
import shutil
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from unleak.agent import variables
from unleak.findings import Finding, Report
from unleak.process import channel
from unleak.protocol import NATIVE_COMMAND, Settings
from unleak.session import Ending, Session
from unleak.session.launch import python_command
from unleak.session.signals import describe_ending
from unleak.thresholds.judging import LEAST_DATA_RATE

if TYPE_CHECKING:
    from unleak.event_log import EventLog
    from unleak.supervisor.listener import Listener

_KILLED = -signal.SIGKILL, 128 + signal.SIGKILL  # the second is a shell's word for the first


@dataclass(frozen=True)
class Job:
    command: Sequence[str]
    is_command: bool  # or else these are the arguments of this Python
    loop: tuple[str, int]  # the file is empty unless --loop names one
    stop_on_leak: bool
    collects: bool
    accepted: frozenset[str]
    last_step: int = 0
    seconds: float = 0
    max_growth: int | None = None  # bytes per step
    folder: Path | None = None
    leak_patience: float = 0  # seconds for which `stop_on_leak` lets the program go on

    @property
    def may_be_stopped(self) -> bool:
        return bool(self.stop_on_leak or self.last_step or self.seconds)


class Supervisor:
    def __init__(self, job: Job, session: Session, log: "EventLog | None" = None) -> None:
        self._log = log
        self._job = job
        self._session = session
        self._announced: set[str] = set()

    def run(self, announce: Callable[[Finding], None]) -> tuple[Report, Ending]:
        job, session, address = self._job, self._session, f"unleak-{os.urandom(12).hex()}"
        entrance = channel.listen(address) if sys.platform == "linux" else None
        sockets = None if job.is_command else channel.datagram_pair()
        descriptor = sockets and channel.out_of_the_way(sockets[1].fileno())
        board = str(session.folder) if job.may_be_stopped else ""
        self._launch(Settings(-1, *job.loop, job.collects, job.last_step, board, address, os.getpid()), descriptor)
        from unleak.judge.events import Criteria  # these load while the program starts
        from unleak.supervisor import inquiries
        from unleak.supervisor.folder import FolderWriter
        from unleak.supervisor.processes import Processes
        from unleak.supervisor.stops import Stops

        least_rate = LEAST_DATA_RATE if job.max_growth is None else min(job.max_growth, LEAST_DATA_RATE)
        criteria, on_leak = Criteria(job.accepted, least_rate), functools.partial(self._on_leak, announce)
        self._stops = stops = Stops(session, board, lambda: list(processes.listeners().values()))
        processes = Processes(session.pid, criteria, on_leak, stops.on_stop, bool(job.folder), self._log)
        if sockets and descriptor:
            os.close(descriptor)
            processes.add(session.pid, descriptor, sockets)
        with contextlib.ExitStack() as resources:
            resources.callback(stops.close)
            if entrance:
                processes.accept(entrance)
                asked_at = resources.enter_context(channel.listen(inquiries.ADDRESS.format(address)))
                resources.callback(asked_at.shutdown, socket.SHUT_RD)
                inquiries.accept(asked_at, processes)
            writer = job.folder and FolderWriter(job.folder, processes.so_far)
            if job.seconds:
                stops.after_seconds(job.seconds)
            session.wait()
            session.await_cleanup()
            session.on_signal = lambda number: processes.cancel() if number == signal.SIGINT else None
            was_killed = session.status in _KILLED and not session.is_stopping
            found = processes.finish(describe_ending(session.status or 0), was_killed)
        ending = session.finish()
        report = self._completed(found, ending)
        try:
            if writer:
                writer.finish(report)
        except OSError as error:
            report = replace(report, limits=(*report.limits, f"{job.folder} could not be written: {error.strerror}."))
        return report, ending

    def _completed(self, report: Report, ending: Ending) -> Report:
        job = self._job
        native = shlex.join(["unleak", "native", "--", *([] if job.is_command else [_python()]), *job.command])
        return with_command(replace(report, ending=str(ending)), job.command, native)

    def _on_leak(self, announce: Callable[[Finding], None], finding: Finding, listener: "Listener") -> None:
        if self._session.status is not None or finding.fingerprint in self._announced:
            return
        self._announced.add(finding.fingerprint)
        announce(finding)
        if self._job.stop_on_leak:
            self._stops.for_leak(finding, listener, self._job.leak_patience)

    def _launch(self, settings: Settings, descriptor: int | None) -> None:
        environment = dict(os.environ)
        ours = {variables.SETTINGS: json.dumps(asdict(settings)), variables.STOP_BOARD: settings.stop_board}
        command = list(self._job.command)
        if descriptor is not None:
            script = os.path.realpath(command[command[0] == "--"])
            folder = "." if command[0] == "-m" else script if os.path.isdir(script) else os.path.dirname(script)
            ours |= {variables.DESCRIPTOR: str(descriptor), variables.FOLDER: folder}
            command = python_command(command)
            if sys.flags.ignore_environment:  # Python must read PYTHONPATH, so what it was to ignore is withheld
                environment = {variables.WITHHELD * k.startswith("PYTHON") + k: v for k, v in environment.items()}
        self._session.start(command, variables.with_agent(environment, ours))


def with_command(report: Report, command: Sequence[str], native: str) -> Report:
    """`native` runs the same program under `unleak native`."""
    findings = tuple(replace(f, fix=f.fix.replace(NATIVE_COMMAND, native)) for f in report.findings)
    return replace(
        report, findings=findings, reason=report.reason.replace(NATIVE_COMMAND, native), command=tuple(command)
    )


def _python() -> str:
    """This interpreter, by its short name if that is how the shell finds it."""
    name = os.path.basename(sys.executable)
    return name if shutil.which(name) == sys.executable else sys.executable
