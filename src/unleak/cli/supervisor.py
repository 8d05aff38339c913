"""Runs the program in a process of its own, so that the report survives whatever ends it."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import unleak.watcher
from unleak.cli.signals import Relay, describe_ending
from unleak.findings import Finding, Report
from unleak.watcher import channel

if TYPE_CHECKING:
    from unleak.watcher.analyst import Analyst

_BOOT = Path(unleak.watcher.__file__).with_name("boot")
_GRACE_SECONDS = 10.0


@dataclass(frozen=True)
class Job:
    command: Sequence[str]
    loop: tuple[str, int] | None
    stop_on_leak: bool
    collects: bool
    accepted: frozenset[str]


class Supervisor:
    def __init__(self, job: Job, relay: Relay) -> None:
        self.status = 0  # the program's: negative for a signal, and 0 if it was we who stopped it
        self.was_stopped = False
        self._job = job
        self._relay = relay

    def run(self, announce: Callable[[Finding], None]) -> Report:
        def on_leak(finding: Finding) -> None:
            if program.returncode is None:
                announce(finding)
                if self._job.stop_on_leak and not self.was_stopped:
                    self._stop(analyst, program)

        line = channel.line_pair()
        program = self._launch(line[1].fileno())
        self._relay.deliver = program.send_signal
        self._relay.take_ignored()
        # These load while the program starts.
        from unleak.diagnosis.advice import NATIVE_COMMAND
        from unleak.watcher.analyst import Analyst

        analyst = Analyst(line, program.pid, self._job.accepted, on_leak)
        analyst.start()
        status = program.wait()
        self._relay.notice = lambda number: analyst.hurry() if number == signal.SIGINT else None
        self.status = 0 if self.was_stopped else status
        report = analyst.finish(self._ending(status))
        native = shlex.join(["unleak", "native", "--", _python(), *self._job.command])
        findings = tuple(replace(f, fix=f.fix.replace(NATIVE_COMMAND, native)) for f in report.findings)
        return replace(report, findings=findings, command=tuple(self._job.command))

    def _launch(self, descriptor: int) -> "subprocess.Popen[bytes]":
        os.set_inheritable(descriptor, True)
        original = os.environ.get("PYTHONPATH")
        path = filter(None, (str(_BOOT), original))
        settings = repr(astuple(channel.Settings(descriptor, self._job.loop, self._job.collects)))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(path), "UNLEAK_AGENT": settings}
        if original is not None:
            environment["UNLEAK_PYTHONPATH"] = original
        # Descriptors that the shell passed us, as for `<(...)`, are the program's.
        return subprocess.Popen(
            [sys.executable, *_python_options(), *self._job.command], env=environment, close_fds=False
        )

    def _stop(self, analyst: "Analyst", program: "subprocess.Popen[bytes]") -> None:
        self.was_stopped = True
        analyst.tell(channel.STOP)
        for delay, insist in ((_GRACE_SECONDS, program.terminate), (2 * _GRACE_SECONDS, program.kill)):
            timer = threading.Timer(delay, insist)
            timer.daemon = True
            timer.start()

    def _ending(self, status: int) -> str:
        if self.was_stopped:
            return "The program was stopped, as --stop-on-leak asks."
        return describe_ending(status)


def _python() -> str:
    """This interpreter, by its short name if that is how the shell finds it."""
    name = os.path.basename(sys.executable)
    return name if shutil.which(name) == sys.executable else sys.executable


def _python_options() -> list[str]:
    """Those that this interpreter was given, such as -u and -O, less the ones that would lock the agent out."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if options and options[-1].startswith("-") and options[-1].endswith(("m", "c")):
        options[-1] = options[-1][:-1]
    return [option for option in options if option not in ("-", "-I", "-E", "-S")]
