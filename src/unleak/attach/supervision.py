"""Connects to the job's supervisor: the one that `unleak run` started, or else a new one."""

import contextlib
import itertools
import json
import os
import signal
import socket
import threading

import psutil

from unleak.agent import variables
from unleak.attach import host
from unleak.attach.target import Refusal, Target
from unleak.event_log import EventLog
from unleak.plain_data import from_plain
from unleak.process import channel
from unleak.supervisor import inquiries
from unleak.supervisor.children import descendants
from unleak.supervisor.inquiries import JobState

_MOST_SEARCHED = 4  # processes below the given one, which may be `unleak run` itself


class Supervision:
    def __init__(self, connection: socket.socket, host_pid: int = 0, address: str = "") -> None:
        self.loaders = address and host.LOADERS.format(address)  # empty if `unleak run` has loaded the agents
        self._connection = connection
        self._lines = connection.makefile("rb")
        self._host_pid = host_pid
        self._lock = threading.Lock()

    def ask(self, line: str = "") -> JobState:
        with self._lock, contextlib.suppress(OSError):
            self._connection.sendall(f"{line}\n".encode())
            if answer := self._lines.readline():
                state: JobState = from_plain(json.loads(answer), JobState)
                return state
        raise EOFError

    def close(self) -> None:
        if self._host_pid:
            os.kill(self._host_pid, signal.SIGKILL)
            os.waitpid(self._host_pid, 0)
        self._lines.close()
        self._connection.close()


def of_run(process: psutil.Process) -> Supervision | None:
    """Connect to the `unleak run` that watches the process, if any. Its address is in the process's environment."""
    for candidate in (process, *itertools.islice(descendants(process), _MOST_SEARCHED)):
        connection = socket.socket(socket.AF_UNIX)
        with contextlib.suppress(psutil.Error, OSError, LookupError, ValueError, TypeError):
            address = json.loads(candidate.environ()[variables.SETTINGS])["address"]
            connection.connect(f"\0{inquiries.ADDRESS.format(address)}")
            pid, user = channel.credentials(connection)
            if user == process.uids().effective and (candidate is process or pid == process.pid):
                return Supervision(connection)
        connection.close()
    return None


def start(job: Target, accepted: frozenset[str], log: EventLog | None) -> Supervision:
    address = f"unleak-{os.urandom(12).hex()}"
    pid, connection = host.start(job, address, accepted, log)
    supervision = Supervision(connection, pid, address)
    try:
        supervision.ask()
    except EOFError:
        supervision.close()
        raise Refusal(f"unleak could not switch to the job's user. Attach as {job.process.username()}") from None
    return supervision
