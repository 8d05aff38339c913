"""Runs a job under the agent of `unleak peak`, until it has been measured."""

import os
import pickle
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from unleak.agent import variables
from unleak.agent.peak.recorder import FINAL, MEASURING, PROBLEM, SETTINGS, SETTLED, UNSETTLED
from unleak.event_log import EventLog
from unleak.peak import reporting
from unleak.peak.results import PeakReport
from unleak.peak_data import Measured, PeakSettings
from unleak.process.stop_board import StopBoard
from unleak.session import Ending, Session
from unleak.session.launch import python_command
from unleak.thresholds import peak as thresholds

_STOPPED = "The program was then stopped."
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class PeakJob:
    command: Sequence[str]
    is_command: bool  # or else these are the arguments of this Python
    settings: PeakSettings
    seconds: float = 0  # after which it is given up, unless 0


def measure(job: PeakJob, session: Session, log: EventLog | None = None) -> tuple[PeakReport, Ending]:
    (folder := session.folder / "peak").mkdir()
    (folder / SETTINGS).write_bytes(pickle.dumps(job.settings))
    command = list(job.command) if job.is_command else python_command(job.command)
    session.start(command, variables.with_agent(dict(os.environ), {variables.PEAK: str(folder)}))
    _wait(session, folder, job.seconds)
    ending = session.finish()
    recordings = [pickle.loads(f.read_bytes()) for f in sorted(folder.iterdir()) if f.suffix in (SETTLED, UNSETTLED)]
    problems = sorted({file.read_text() for file in folder.glob(f"*{PROBLEM}")})
    measured = Measured(recordings, problems, has_failed=bool(ending.status))
    if log:
        log.add(measured)
    report = reporting.report(*measured)
    report = replace(report, command=tuple(job.command), ending=str(ending))
    return replace(report, status=ending.status, withheld=ending.withheld), ending


def _wait(session: Session, folder: Path, seconds: float) -> None:
    """A process cannot tell if it is the one that matters, or merely a worker. So only a `FINAL` one stops itself."""
    started = changed = time.monotonic()
    names: set[str] = set()
    session.programs = lambda: [int(file.stem) for file in folder.glob(f"*{FINAL}")]
    session.is_in_step = lambda: _is_measuring(folder)
    while not session.is_stopping:
        has_ended = session.wait(_POLL_SECONDS)
        now, present = time.monotonic(), {file.name for file in folder.iterdir()}
        changed, names = (changed if present == names else now), present
        endings = {os.path.splitext(name)[1] for name in names}
        is_settled = SETTLED in endings and not _is_measuring(folder)
        if FINAL in endings:
            session.stop(_STOPPED)
        elif has_ended:
            return
        elif (is_settled and now > changed + thresholds.PATIENCE_SECONDS) or 0 < seconds < now - started:
            # Ctrl-C lets it close its files, but leaves a traceback above the report.
            session.stop(
                _STOPPED,
                signal.SIGTERM if session.is_isolated else signal.SIGINT,
                StopBoard(str(folder)).note_interrupt,
            )
    session.wait()


def _is_measuring(folder: Path) -> bool:
    return any(psutil.pid_exists(int(file.stem)) for file in folder.glob(f"*{MEASURING}"))
