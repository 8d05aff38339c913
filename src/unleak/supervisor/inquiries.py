"""How `unleak attach` talks to a job's supervisor, whether it has started that one or `unleak run` has.

These are lines of text and JSON, and not pickles, since root may be asking the supervisor of another user's job.
"""

import contextlib
import json
import os
import socket
import threading
from collections.abc import Callable
from dataclasses import asdict, dataclass, field

from unleak.findings import Report
from unleak.process import channel
from unleak.protocol import Fulfilled, Request
from unleak.supervisor.processes import Processes

ADDRESS = "{}-inquiries"  # from that at which the job's processes join


@dataclass(frozen=True)
class JobState:
    """The answer to every line."""

    report: Report | None = None
    is_settled: bool = False  # a leak in the report is certain, or as certain as it will get
    watched: tuple[int, ...] = ()  # pids
    fulfilled: dict[str, Fulfilled] = field(default_factory=dict)  # the latest request to each, by its pid
    refusals: dict[str, str] = field(default_factory=dict)  # why no agent could start, by the pid
    log: str = ""  # the event log in Base64, with the final report


def state_of(processes: Processes, line: str) -> JobState:
    """A line is empty, or has a request and a pid."""
    listeners = processes.listeners()
    for pid, listener in listeners.items():
        listener.refresh()
        if line.endswith(f" {pid}"):
            listener.request(Request(line.partition(" ")[0]))
    fulfilled = {str(pid): listener.fulfilled for pid, listener in listeners.items() if listener.fulfilled}
    is_settled = processes.has_certain_leak or not all(listener.expects_snapshots for listener in listeners.values())
    return JobState(processes.so_far(), is_settled, tuple(listeners), fulfilled)


def serve(connection: socket.socket, answer: Callable[[str], JobState]) -> None:
    with contextlib.suppress(OSError, ValueError), connection, connection.makefile("r") as lines:
        for line in lines:
            connection.sendall(json.dumps(asdict(answer(line.strip()))).encode() + b"\n")


def accept(entrance: socket.socket, processes: Processes) -> None:
    """For the rest of this process's life, from its own user or root."""

    def take(connection: socket.socket) -> None:
        with connection:
            if channel.credentials(connection)[1] in (0, os.geteuid()):
                serve(connection, lambda line: state_of(processes, line))

    threading.Thread(target=channel.accept_each, args=[entrance, take], daemon=True).start()
