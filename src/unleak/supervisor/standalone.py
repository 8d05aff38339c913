"""The supervisor of a program that has started it, as `watch` and `check` do. It has a process of its own, so that
its records do not pass for the program's growth, and so that it can still report if the program is killed."""

import socket
import sys
from pathlib import Path

from unleak.findings import Finding
from unleak.judge.events import Criteria
from unleak.process.channel import Stream
from unleak.protocol import Ended, Supervise
from unleak.report import announce
from unleak.supervisor.folder import FolderWriter
from unleak.supervisor.processes import Processes


def serve(*descriptors: str) -> None:
    connection, our_end, agents_end = (socket.socket(fileno=int(descriptor)) for descriptor in descriptors)
    program = Stream(connection)
    order = program.receive(Supervise)

    def on_leak(finding: Finding, _: object) -> None:
        if order.announces:
            announce(finding)

    processes = Processes(order.program, Criteria(order.accepted), on_leak, is_live=bool(order.folder))
    processes.add(order.program, None, (our_end, agents_end))
    if order.folder:
        writer = FolderWriter(Path(order.folder), processes.so_far)
        connection.recv(1)  # until the program has gone
        writer.finish(processes.finish())
        return
    try:
        program.receive(Ended)
    except (EOFError, OSError):
        from unleak.report import terminal

        terminal.print_report(processes.finish(ending="The program ended inside the loop."), sys.stderr)
    else:
        program.send(processes.finish())
