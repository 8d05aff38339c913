"""Stops a watched job when --steps, --seconds or --stop-on-leak says so."""

import signal
import threading
import time
from collections.abc import Callable

from unleak.findings import Finding
from unleak.process.stop_board import StopBoard, StopRequest
from unleak.session import Session
from unleak.session.stopping import ignores_interrupt
from unleak.supervisor.listener import Listener
from unleak.thresholds.stopping import QUIET_SECONDS

_REASON = "The program was stopped, as {} asks."
_POLL_SECONDS = 0.1


class Stops:
    def __init__(self, session: Session, board: str, listeners: Callable[[], list[Listener]]) -> None:
        self._session, self._board, self._listeners = session, StopBoard(board), listeners
        self._option = "--steps"  # unless another has asked first
        self._timers: list[threading.Timer] = []
        session.programs = lambda: [own.pid for own in listeners() if own.status.has_steps and own.status.work]
        session.is_in_step = lambda: bool(self._board.request()) and any(map(_is_stepping, listeners()))

    def after_seconds(self, seconds: float) -> None:
        self._later(seconds, lambda: self._interrupt("--seconds"))

    def for_leak(self, finding: Finding, listener: Listener, patience: float) -> None:
        """No force is used until a process has reached the end of a step, however long that takes."""

        def ask() -> None:
            if self._session.is_stopping:
                return
            self._option = "--stop-on-leak"
            loops = [(finding.loop.location.file, finding.loop.location.line)] if finding.loop else _loops([listener])
            stepping = [other for other in self._listeners() if _is_stepping(other)]
            is_worker = listener.status.is_child and not listener.status.has_steps
            if is_worker:  # which is not stopped, since the program that it works for is
                loops += _loops(stepping)
            self._board.ask(StopRequest(loops, True, pauses_workers=is_worker and not stepping))

        self._later(patience, ask)

    def on_stop(self) -> None:
        """A process has stopped or paused at the end of a step. The others follow."""
        if any(listener.status.is_paused for listener in self._listeners()):
            self._later(0, self._interrupt_when_paused)
            return
        self._board.ask(StopRequest(_loops([own for own in self._listeners() if own.status.has_stopped]), True))
        self._session.stop(_REASON.format(self._option))

    def close(self) -> None:
        for timer in self._timers:
            timer.cancel()

    def _interrupt_when_paused(self) -> None:
        """A worker that has no task never reaches the end of one."""
        request, deadline = self._board.request(), time.monotonic() + QUIET_SECONDS
        while request and time.monotonic() < deadline and not self._session.is_stopping:
            if not set(request.loops) & set(_loops([own for own in self._listeners() if not own.status.is_paused])):
                break
            time.sleep(_POLL_SECONDS)
        self._interrupt(self._option)

    def _interrupt(self, option: str) -> None:
        def prepare(pids: list[int]) -> None:
            self._board.note_interrupt(pids)
            # A job that a script has started with `&` ignores Ctrl-C.
            deaf = [own for own in self._listeners() if own.pid in pids and ignores_interrupt(own.pid)]
            if loops := _loops([own for own in deaf if _is_stepping(own)]):
                self._board.ask(StopRequest(loops))

        self._session.stop(_REASON.format(option), signal.SIGINT, prepare)

    def _later(self, seconds: float, action: Callable[[], None]) -> None:
        self._timers.append(timer := threading.Timer(seconds, action))
        timer.daemon = True
        timer.start()


def _is_stepping(listener: Listener) -> bool:
    return listener.status.has_steps and not (listener.status.has_stopped or listener.status.has_finished)


def _loops(listeners: list[Listener]) -> list[tuple[str, int]]:
    """The main loop of each."""
    states = (listener.status.longest_loop for listener in listeners)
    return [(state.location.file, state.location.line) for state in states if state]
