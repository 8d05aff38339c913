"""Runs the program in a process of its own, so that the report survives whatever ends it."""

import contextlib
import functools
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from unleak.agent import variables
from unleak.findings import Finding, Report, Verdict
from unleak.process import channel
from unleak.protocol import NATIVE_COMMAND, Settings, Stop
from unleak.supervisor.signals import Relay, describe_ending
from unleak.thresholds.diagnosis import LEAST_DATA_RATE

if TYPE_CHECKING:
    from unleak.supervisor.listener import Listener

_GRACE_SECONDS = 10.0
_NO_PYTHON = (
    "The command started no Python that unleak could watch, which takes 3.11 or later, on this machine, with "
    "unleak's folder left on its PYTHONPATH. For a compiled program, run `{}`."
)
_FLAGS = re.compile(r"^-[bBdEiIOPqRsSuvx]+")  # those that take no value
_WITHOUT_LOCKING_OUT = str.maketrans({"E": "", "S": "", "I": "sP"})


class NotStarted(Exception):
    """The message is the system's reason."""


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


class Supervisor:
    def __init__(self, job: Job, relay: Relay) -> None:
        self.status = 0  # the program's: negative for a signal, and 0 if it was we who stopped it
        self.stopped_by = ""  # the option, if it was we who ended it
        self._job = job
        self._relay = relay
        self._announced: set[str] = set()

    def run(self, announce: Callable[[Finding], None]) -> Report:
        job, address = self._job, f"unleak-{os.urandom(12).hex()}"
        entrance = channel.listen(address) if sys.platform == "linux" else None
        sockets = None if job.is_command else channel.datagram_pair()
        descriptor = sockets and channel.out_of_the_way(sockets[1].fileno())
        self._program = program = self._launch(address, descriptor)
        self._relay.deliver = program.send_signal
        self._relay.take_ignored()
        from unleak.analysis.assessment import Assessment  # these load while the program starts
        from unleak.supervisor import inquiries
        from unleak.supervisor.folder import FolderWriter
        from unleak.supervisor.processes import Processes

        least_rate = LEAST_DATA_RATE if job.max_growth is None else min(job.max_growth, LEAST_DATA_RATE)
        assess, on_leak = (
            functools.partial(Assessment, job.accepted, least_rate),
            functools.partial(self._on_leak, announce),
        )
        processes = Processes(program.pid, assess, on_leak, lambda: self._insist("--steps"), is_live=bool(job.folder))
        if sockets and descriptor:
            os.close(descriptor)
            processes.add(program.pid, descriptor, sockets)
        if entrance:
            processes.accept(entrance)
            inquiries.accept(channel.listen(inquiries.ADDRESS.format(address)), processes)
        writer = job.folder and FolderWriter(job.folder, processes.so_far)
        if job.seconds:
            _later(job.seconds, lambda: self._interrupt("--seconds"))
        status = program.wait()
        self._relay.notice = lambda number: processes.cancel() if number == signal.SIGINT else None
        self.status = 0 if self.stopped_by else status
        report = self._completed(processes.finish(describe_ending(status)), status)
        try:
            if writer:
                writer.finish(report)
        except OSError as error:
            report = replace(report, limits=(*report.limits, f"{job.folder} could not be written: {error.strerror}."))
        return report

    def _completed(self, report: Report | None, status: int) -> Report:
        job = self._job
        native = shlex.join(["unleak", "native", "--", *([] if job.is_command else [_python()]), *job.command])
        report = report or Report(
            Verdict.INCONCLUSIVE, reason=_NO_PYTHON.format(native), ending=describe_ending(status)
        )
        if self.stopped_by:
            report = replace(report, ending=f"The program was stopped, as {self.stopped_by} asks.")
        return with_command(report, job.command, native)

    def _on_leak(self, announce: Callable[[Finding], None], finding: Finding, listener: "Listener") -> None:
        if self._program.returncode is not None or finding.fingerprint in self._announced:
            return
        self._announced.add(finding.fingerprint)
        announce(finding)
        if not self._job.stop_on_leak or self.stopped_by:
            return
        if self._job.leak_patience:
            _later(self._job.leak_patience, lambda: self._interrupt("--stop-on-leak"))
        elif listener.pid == self._program.pid:
            listener.tell(Stop())
            self._insist("--stop-on-leak")
        else:
            self._interrupt("--stop-on-leak")

    def _launch(self, address: str, descriptor: int | None) -> "subprocess.Popen[bytes]":
        job, environment = self._job, dict(os.environ)
        settings = Settings(-1, *job.loop, job.collects, job.last_step, address, os.getpid())
        ours, command = {variables.SETTINGS: json.dumps(asdict(settings))}, list(job.command)
        if descriptor is not None:
            script = os.path.realpath(command[command[0] == "--"])
            folder = "." if command[0] == "-m" else script if os.path.isdir(script) else os.path.dirname(script)
            ours |= {variables.DESCRIPTOR: str(descriptor), variables.FOLDER: folder}
            command = [sys.executable, *python_options(), *command]
            if sys.flags.ignore_environment:  # Python must read PYTHONPATH, so what it was to ignore is withheld
                environment = {variables.WITHHELD * k.startswith("PYTHON") + k: v for k, v in environment.items()}
        try:  # descriptors that the shell passed us, as for `<(...)`, are the program's
            return subprocess.Popen(command, env=variables.with_agent(environment, ours), close_fds=False)
        except OSError as error:
            raise NotStarted(error.strerror) from None

    def _interrupt(self, option: str) -> None:
        """As Ctrl-C does, which reaches the whole process group. Whoever has started us may be in it too."""
        import psutil

        if self._program.returncode is not None or self.stopped_by:
            return
        self._insist(option)
        with contextlib.suppress(psutil.Error):
            top = psutil.Process(self._program.pid)
            for process in (top, *top.children(recursive=True)):
                with contextlib.suppress(psutil.Error, OSError):
                    if process is top or os.getpgid(process.pid) == os.getpgrp():
                        process.send_signal(signal.SIGINT)

    def _insist(self, option: str) -> None:
        """It has been asked to end, but may not listen."""
        if not self.stopped_by:
            self.stopped_by = option
            _later(_GRACE_SECONDS, self._program.terminate)
            _later(2 * _GRACE_SECONDS, self._program.kill)


def with_command(report: Report, command: Sequence[str], native: str) -> Report:
    """`native` runs the same program under `unleak native`."""
    findings = tuple(replace(f, fix=f.fix.replace(NATIVE_COMMAND, native)) for f in report.findings)
    return replace(report, findings=findings, command=tuple(command))


def _later(seconds: float, action: Callable[[], None]) -> None:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()


def _python() -> str:
    """This interpreter, by its short name if that is how the shell finds it."""
    name = os.path.basename(sys.executable)
    return name if shutil.which(name) == sys.executable else sys.executable


def python_options() -> list[str]:
    """Those that this interpreter was given, such as -u and -O, less the ones that would lock the agent out."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if options and options[-1].startswith("-") and options[-1].endswith(("m", "c")):
        options[-1] = options[-1][:-1]
    kept = (_FLAGS.sub(lambda flags: flags[0].translate(_WITHOUT_LOCKING_OUT), option) for option in options)
    return [option for option in kept if option != "-"]
