"""`unleak.watch_process`: for a process that no `unleak run` stands above, such as a worker of a Ray cluster."""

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
    """Watch the rest of this process's life, and keep its report in the folder that UNLEAK_FOLDER names."""
    if not (folder := os.environ.get(_FOLDER)):
        raise ValueError(f"unleak.watch_process needs the environment variable {_FOLDER}, the folder for its report")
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
