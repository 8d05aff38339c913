"""The supervisor of a program that has started it, as `watch` and `check` do. It has a process of its own, so that
its records do not pass for the program's growth, and so that it can still report if the program is killed."""

import socket
import sys
from pathlib import Path

from unleak.judge.assessment import Assessment
from unleak.process.channel import Stream
from unleak.protocol import Ended, Supervise
from unleak.report import announce
from unleak.supervisor.folder import FolderWriter
from unleak.supervisor.listener import Listener


def serve(*descriptors: str) -> None:
    connection, our_end, agents_end = (socket.socket(fileno=int(descriptor)) for descriptor in descriptors)
    program = Stream(connection)
    order = program.receive(Supervise)
    assessment = Assessment(order.accepted)
    on_leak = announce if order.announces else id
    listener = Listener((our_end, agents_end), order.program, assessment, on_leak, is_live=bool(order.folder))
    listener.start()
    if order.folder:
        writer = FolderWriter(Path(order.folder), lambda: listener.so_far)
        connection.recv(1)  # until the program has gone
        writer.finish(listener.finish())
        return
    try:
        program.receive(Ended)
    except (EOFError, OSError):
        from unleak.report import terminal

        terminal.print_report(listener.finish(ending="The program ended inside the loop."), sys.stderr)
    else:
        program.send(listener.finish())
