"""Runs a job under the agent of `unleak peak`, until it has been measured."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from unleak.agent import variables
from unleak.agent.peak.recorder import FINAL, MEASURING, PROBLEM, SETTINGS, SETTLED, UNSETTLED
from unleak.peak import reporting
from unleak.peak.results import PeakReport
from unleak.peak_data import PeakSettings
from unleak.supervisor.job import NotStarted, python_options
from unleak.supervisor.signals import Relay, describe_ending
from unleak.thresholds import peak as thresholds

_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class PeakJob:
    command: Sequence[str]
    is_command: bool  # or else these are the arguments of this Python
    settings: PeakSettings
    seconds: float = 0  # after which it is given up, unless 0


def measure(job: PeakJob, relay: Relay) -> tuple[PeakReport, int, bool]:
    """Also the program's status, and whether it was stopped."""
    with tempfile.TemporaryDirectory(prefix="unleak-") as name:
        folder = Path(name)
        (folder / SETTINGS).write_bytes(pickle.dumps(job.settings))
        command = list(job.command) if job.is_command else [sys.executable, *python_options(), *job.command]
        try:
            environment = variables.with_agent(dict(os.environ), {variables.PEAK: name})
            program = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            raise NotStarted(error.strerror) from None
        relay.deliver = program.send_signal
        relay.take_ignored()
        was_stopped = _wait(program, folder, job.seconds) or any(folder.glob(f"*{FINAL}"))
        status = 0 if was_stopped else program.returncode
        recordings = [
            pickle.loads(f.read_bytes()) for f in sorted(folder.iterdir()) if f.suffix in (SETTLED, UNSETTLED)
        ]
        problems = sorted({file.read_text() for file in folder.glob(f"*{PROBLEM}")})
    report = reporting.report(recordings, problems, has_failed=bool(status))
    ending = "The program was then stopped." if was_stopped else describe_ending(status)
    return replace(report, command=tuple(job.command), ending=ending), status, was_stopped


def _wait(program: "subprocess.Popen[bytes]", folder: Path, seconds: float) -> bool:
    """Whether it had to be ended. A process cannot tell if it is the one that matters, or merely a worker."""
    started = changed = time.monotonic()
    names: set[str] = set()
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            program.wait(_POLL_SECONDS)
            return False
        now, present = time.monotonic(), {file.name for file in folder.iterdir()}
        changed, names = (changed if present == names else now), present
        endings = {os.path.splitext(name)[1] for name in names}
        is_settled = SETTLED in endings and not any(map(_is_running, folder.glob(f"*{MEASURING}")))
        patience = thresholds.GRACE_SECONDS if FINAL in endings else thresholds.PATIENCE_SECONDS
        if ((FINAL in endings or is_settled) and now > changed + patience) or 0 < seconds < now - started:
            _end(program)
            return True


def _is_running(file: Path) -> bool:
    return psutil.pid_exists(int(file.stem))


def _end(program: "subprocess.Popen[bytes]") -> None:
    """A shell passes no signal on, so each process gets its own. The children go last, or their parent complains."""
    with contextlib.suppress(psutil.Error):
        top = psutil.Process(program.pid)
        processes = [top, *top.children(recursive=True)]
        for end in (psutil.Process.terminate, psutil.Process.kill):
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    end(process)
            _, processes = psutil.wait_procs(processes, thresholds.GRACE_SECONDS)
    program.wait()
