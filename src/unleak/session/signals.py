"""Passes signals on to the program, exactly once.

Ctrl-C and `kill -- -PGID` reach the whole process group, program included, while `kill PID` reaches only the
supervisor. A second SIGINT would interrupt the program's clean-up, so the two must be told apart. A small process
in the same group reports each signal that it gets: what it does not report is forwarded.
"""

import contextlib
import os
import resource
import select
import signal
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from unleak.process.fork import die_with_parent

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGWINCH")
_RELAYED = [getattr(signal, name) for name in _NAMES]
_REPORT_SECONDS = 0.1


class Relay:
    """Forwards signals. This forks, so make it before any thread is started."""

    def __init__(self) -> None:
        self.deliver: Callable[[int], None] = lambda number: None  # gets the signals that only we were sent
        self.notice: Callable[[int], None] = lambda number: None  # gets every signal
        self._reports, sink = os.pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _RELAYED)
        self._reporter = os.fork()
        if self._reporter == 0:
            self._report(sink)
        os.close(sink)
        # A signal that is ignored, as under nohup, stays ignored for now so that the program inherits that.
        heeded = [number for number in _RELAYED if signal.getsignal(number) is not signal.SIG_IGN]
        self._previous = {number: signal.signal(number, self._on_signal) for number in heeded}
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def take_ignored(self) -> None:
        """Once the program has started, also forward the ignored signals. It may have set handlers for them."""
        self._previous |= {n: signal.signal(n, self._on_signal) for n in _RELAYED if n not in self._previous}

    def close(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        os.kill(self._reporter, signal.SIGKILL)
        os.waitpid(self._reporter, 0)
        os.close(self._reports)

    def _report(self, sink: int) -> NoReturn:
        try:
            die_with_parent()
            os.closerange(0, sink)
            while True:
                os.write(sink, bytes([signal.sigwait(_RELAYED)]))
        finally:
            os._exit(0)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.notice(number)
        if not (select.select([self._reports], [], [], _REPORT_SECONDS)[0] and os.read(self._reports, 1)):
            self.deliver(number)


def describe_ending(status: int) -> str:
    """A sentence for the program's exit status, which is negative for a signal. Empty for a normal exit."""
    if status == -signal.SIGKILL:
        return "The program was killed (SIGKILL), which is what the system does when memory runs out."
    if status < 0:
        return f"The program was ended by a signal: {signal.strsignal(-status)}."
    return f"The program exited with status {status}." if status else ""


def end_by(number: int) -> None:
    """Die by the same signal as the program, so that a shell or a scheduler sees the same status."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the program's core file is the one that matters
    with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
