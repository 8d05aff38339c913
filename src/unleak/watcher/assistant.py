"""An analyst for a program that has no supervisor. It has a process of its own, so that its records do not
pass for the program's growth, and so that it can still report if the program is killed."""

import os
import socket
import subprocess
import sys
from collections.abc import Collection

from unleak import render
from unleak.findings import Report, Verdict
from unleak.watcher import channel
from unleak.watcher.channel import Stream

_START = "import sys; sys.path[:] = sys.argv[4:]; from unleak.watcher.assistant import serve; serve(*sys.argv[1:4])"
_INSTALLED_IN = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


class Assistant:
    def __init__(self, accepted: Collection[str], announces: bool) -> None:
        self._pid = os.getpid()
        self._orders, theirs = channel.stream_pair()
        analysts_end, self.line = channel.line_pair()
        descriptors = [end.fileno() for end in (theirs, analysts_end, self.line)]
        path = [*(entry for entry in sys.path if isinstance(entry, str) and entry), _INSTALLED_IN]
        with theirs, analysts_end:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _START, *map(str, descriptors), *path],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the program
            )
        Stream(self._orders).send((self._pid, frozenset(accepted), announces))

    def finish(self) -> Report:
        try:
            Stream(self._orders).send(None)
            report: Report = Stream(self._orders).receive()
        except (EOFError, OSError):
            report = Report(Verdict.INCONCLUSIVE, reason="The process that compares the snapshots ended early.")
        finally:
            self._process.kill()
            self._process.wait()
            self._orders.close()
            self.line.close()
        return report


def serve(*descriptors: str) -> None:
    from unleak.watcher.analyst import Analyst

    connection, analysts_end, agents_end = (socket.socket(fileno=int(descriptor)) for descriptor in descriptors)
    orders = Stream(connection)
    program, accepted, announces = orders.receive()
    analyst = Analyst((analysts_end, agents_end), program, accepted, render.announce if announces else lambda _: None)
    analyst.start()
    try:
        orders.receive()
    except (EOFError, OSError):
        from unleak.render import terminal

        terminal.print_report(analyst.finish(ending="The program ended inside the loop."), sys.stderr)
    else:
        orders.send(analyst.finish())
