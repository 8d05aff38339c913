"""The supervisor for a job that was started without one. It is a separate process that runs as the job's user.

It exits with `unleak attach`, and the agents leave when it exits. So killing `unleak attach` needs no cleanup.
"""

import base64
import contextlib
import json
import marshal
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from dataclasses import asdict, replace
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from typing import NoReturn

import psutil

import unleak
from unleak.attach.target import Target
from unleak.event_log import EventLog
from unleak.judge.events import Criteria
from unleak.process import channel, fork
from unleak.protocol import Settings
from unleak.supervisor import inquiries
from unleak.supervisor.inquiries import JobState
from unleak.supervisor.processes import Processes

LOADERS = "{}-loaders"  # the loaders' address, made from the agents' address
COLLECT_FIRST, FINISH, LEAVE = "collect first", "finish", "leave"
STARTING = "unleak did not finish loading in it in time"  # a process's refusal for as long as its agent is loading
_ANSWER_SECONDS = 25.0
_Package = tuple[str, dict[str, bytes], dict[bytes, dict[str, bytes]]]  # folder, sources, bytecode by version


def start(job: Target, address: str, accepted: frozenset[str], log: EventLog | None) -> tuple[int, socket.socket]:
    """Fork the host, and return its pid and a connection for inquiries. Call this before any thread is started."""
    ours, theirs = channel.stream_pair()
    if pid := os.fork():
        theirs.close()
        return pid, ours
    ours.close()
    _serve(job, address, accepted, log, theirs)


def _serve(
    job: Target, address: str, accepted: frozenset[str], log: EventLog | None, connection: socket.socket
) -> NoReturn:
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        files = _read_package(is_compiled=job.version == sys.version_info[:2])
        if job.user != os.geteuid():  # the job sends pickles, which must not be loaded with more rights
            os.setgroups([])
            os.setresgid(job.group, job.group, job.group)
            os.setresuid(job.user, job.user, job.user)
        fork.die_with_parent()
        inquiries.serve(connection, _Host(job.pid, address, accepted, log, files).answer)
    finally:
        os._exit(0)


def _read_package(is_compiled: bool) -> _Package:
    package = Path(unleak.__file__).parent
    paths = list(package.rglob("*.py"))
    sources = {str(path.relative_to(package.parent)): path.read_bytes() for path in paths}
    loaders = [SourceFileLoader("", str(path)) for path in paths if is_compiled]
    compiled = {loader.path: marshal.dumps(loader.get_code("")) for loader in loaders}
    return str(package.parent), sources, {MAGIC_NUMBER: compiled}


class _Host:
    def __init__(self, top: int, address: str, accepted: frozenset[str], log: EventLog | None, files: _Package) -> None:
        self._log = log
        self._top, self._address, self._files = top, address, files
        self._lines: dict[int, socket.socket] = {}  # by pid: the connection to its loader, and later its agent
        self._refusals: dict[int, str] = {}
        self._collects_first = False
        self._lock = threading.Lock()
        self._processes = Processes(top, Criteria(accepted), lambda *_: None, is_live=True, log=log)
        self._processes.accept(channel.listen(address))
        entrance = channel.listen(LOADERS.format(address))
        threading.Thread(target=channel.accept_each, args=[entrance, self._load], daemon=True).start()

    def answer(self, line: str) -> JobState:
        if line.startswith(FINISH):  # with the seconds for the snapshots that still wait
            threading.Timer(float(line.removeprefix(FINISH)), self._processes.cancel).start()
            self._tell_all(lambda agent: agent.sendall(b"."))
            report = self._processes.finish("still running")
            return JobState(report, log=base64.b64encode(self._log.finish()).decode() if self._log else "")
        if line == COLLECT_FIRST:
            self._collects_first = True
            return JobState()
        if line == LEAVE:
            self._tell_all(lambda agent: agent.shutdown(socket.SHUT_WR))
            return JobState()
        with self._lock:
            refusals = {str(pid): reason for pid, reason in self._refusals.items()}
        return replace(inquiries.state_of(self._processes, line), refusals=refusals)

    def _load(self, line: socket.socket) -> None:
        """Send unleak's source to a loader. If a process was asked twice, its second loader gets nothing."""
        with contextlib.suppress(OSError, psutil.Error), line:
            pid = channel.peer(line)
            with self._lock:
                if pid in self._lines or pid in self._refusals:
                    return
                self._refusals[pid] = STARTING
            settings = Settings(address=self._address, is_child=pid != self._top and _is_worker(pid))
            settings = replace(settings, collects_first=self._collects_first and pid == self._top)
            data = marshal.dumps((*self._files, json.dumps(asdict(settings))), 2)  # a format that every Python reads
            line.sendall(len(data).to_bytes(8) + data)
            with line.makefile(errors="replace") as stream:
                reason = stream.readline()
            with self._lock:
                if reason == "\n":
                    self._lines[pid] = line.dup()
                    del self._refusals[pid]
                else:
                    self._refusals[pid] = reason.strip().removesuffix(".") or "it exited while unleak was loading"

    def _tell_all(self, tell: Callable[[socket.socket], None]) -> None:
        """Apply `tell` to each agent's connection, and wait until each has answered or closed it."""
        with self._lock:
            lines = list(self._lines.values())
        for line in lines:
            with contextlib.suppress(OSError):
                tell(line)
        for line in lines:
            with contextlib.suppress(OSError):
                line.settimeout(_ANSWER_SECONDS)
                line.recv(1)


def _is_worker(pid: int) -> bool:
    """Whether a child works for its parent. A child with a different rank is a program of its own."""
    process = psutil.Process(pid)
    return process.environ().get("RANK") == psutil.Process(process.ppid()).environ().get("RANK")
