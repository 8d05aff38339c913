"""`unleak.watch_process`, for a process that was not started under `unleak run`, such as a Ray worker."""

import os
import sys
from pathlib import Path

from unleak import accepted
from unleak.agent.loop_agent import LoopAgent
from unleak.api.starting import Supervised, start
from unleak.protocol import Settings

_FOLDER = "UNLEAK_FOLDER"
_started: dict[int, Supervised[LoopAgent]] = {}  # by pid


def watch_process() -> None:
    """Watch this process for leaks until it exits.

    The report is kept up to date in the folder that the environment variable UNLEAK_FOLDER names. Read it with `unleak
    report FOLDER`. Raises `ValueError` if that variable is not set. Does nothing if unleak is already watching the
    process.
    """
    if not (folder := os.environ.get(_FOLDER)):
        raise ValueError(f"unleak.watch_process needs a folder for its report. Set the environment variable {_FOLDER}")
    if LoopAgent.at_work:
        return
    os.makedirs(folder, exist_ok=True)
    started = start(_agent, accepted.fingerprints(Path.cwd()), announces=False, folder=os.path.abspath(folder))
    if isinstance(started, Supervised):
        _started[os.getpid()] = started
        started.agent.run_until_exit(sys._getframe(1))
    else:
        print(f"unleak: {started.reason}", file=sys.stderr)


def _agent(descriptor: int) -> LoopAgent:
    return LoopAgent(Settings(descriptor, is_child=True), sibling=False)
