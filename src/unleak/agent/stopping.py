"""Decides at the end of which step the program is stopped, and stops it there."""

import os
import threading
import time
from dataclasses import replace
from typing import NoReturn

from unleak.agent import main_thread
from unleak.agent.connection import Connection
from unleak.agent.loops import TracedLoop
from unleak.agent.pacer import is_counted
from unleak.process import writing
from unleak.process.restarts import STOPPED_STATUS
from unleak.process.stop_board import StopBoard, StopRequest


class Stopper:
    def __init__(self, folder: str, last_step: int, is_child: bool, connection: Connection) -> None:
        self.last_step = last_step
        self.request: StopRequest | None = None
        self.stopped_threads: set[int] = set()
        self._board = StopBoard(folder)
        self._is_child, self._connection = is_child, connection
        connection.status = replace(connection.status, is_child=is_child)
        self._joined: TracedLoop | None = None  # the loop whose steps are this process's
        self._in_main_thread: TracedLoop | None = None  # the latest there that calls a model
        self._stopped: TracedLoop | None = None
        self._agreed: dict[TracedLoop, int] = {}  # the step at which each is to stop
        self._awaited: set[TracedLoop] = set()  # those around a loop in which a stop was due, but not safe

    @property
    def is_wanted(self) -> bool:
        """Whether every end of a step must now be seen."""
        return self.request is not None or bool(self.stopped_threads)

    def look(self) -> None:
        self.request = self.request or self._board.request()

    def is_due(self, loop: TracedLoop) -> bool:
        """Called when an iteration of `loop` ends: whether the thread is to stop here."""
        if loop.in_model or threading.get_ident() in self.stopped_threads:
            return False
        is_workers = self._is_child and (loop.span.is_call or not loop.has_worked)  # its parent still needs it
        has_steps = not is_workers and is_counted(loop)
        if has_steps and not self.stopped_threads:
            self._note_steps(loop)
        if self._stopped:  # another thread has stopped. One that only writes or loads is left to finish
            is_due = loop is self._stopped or (has_steps and loop.calls_model)
        else:
            is_due = (has_steps and 0 < self.last_step <= loop.iterations) or self._is_asked(
                loop, has_steps, is_workers
            )
        is_due = is_due or loop in self._awaited
        if is_due and _may_be_within_a_step(loop):
            self._awaited.update(loop.outer_loops())
            return False
        return is_due

    def stop_at(self, loop: TracedLoop) -> None:
        """Stop the thread as `sys.exit` would, so that `finally` blocks run. A worker process only waits."""
        if self._is_child and self.request and self.request.pauses_workers:
            self._pause()
            return
        is_first, self._stopped = not self._stopped, self._stopped or loop
        self.stopped_threads.add(threading.get_ident())
        if is_first:
            self._connection.update(has_stopped=True)
        self._exit()

    def is_named(self, loop: TracedLoop) -> bool:
        return self.request is not None and loop.place in self.request.loops

    def stop_between_calls(self) -> None:
        """From unleak's thread, when no step is running: a server may never get another request."""
        if not (self._is_child or self.stopped_threads) and main_thread.is_waiting():
            self._connection.update(has_stopped=True)
            self._end_main_thread()

    def at_exit(self) -> None:
        if self._connection.status.has_stopped or (not self._is_child and os.getpid() in self._board.interrupted()):
            self._board.exit_as_stopped()

    def _note_steps(self, loop: TracedLoop) -> None:
        joined = self._joined
        if loop.calls_model and main_thread.is_current():
            self._in_main_thread = loop
        if loop is not joined and (not (joined and _is_running(joined)) or loop.calls_model > joined.calls_model):
            self._joined = loop
            self._board.join(loop.place)
            if joined is None:
                self._connection.update(has_steps=True)

    def _is_asked(self, loop: TracedLoop, has_steps: bool, is_workers: bool) -> bool:
        if loop.calls_model and has_steps:  # ranks must all see the request within a step
            self.look()
        if (request := self.request) is None or is_workers != (self._is_child and request.pauses_workers):
            return False
        if not self.is_named(loop):
            is_inside = any(map(self.is_named, loop.outer_loops()))
            if is_inside or not (request.any_model_loop and has_steps and loop.calls_model):
                return False
        if loop not in self._agreed:  # steps that were estimated cannot be compared with another process's
            self._agreed[loop] = loop.iterations if loop.gaps else self._board.agreed_step(loop.iterations)
        return loop.iterations >= self._agreed[loop]

    def _pause(self) -> None:
        self._connection.update(is_paused=True)
        while not (self._board.interrupted() or self._board.is_gone()):
            time.sleep(main_thread.POLL_SECONDS)
        self.request = StopRequest([])
        time.sleep(2 * main_thread.POLL_SECONDS)  # the signal comes just after the note

    def _exit(self) -> NoReturn:
        """The main thread must not take the end of another for the end of the work. So it is stopped first, once it is
        not saving anything, unless it has steps of its own."""
        has_steps = self._in_main_thread and _is_running(self._in_main_thread)
        if not (has_steps or main_thread.is_current()):
            main_thread.await_safe_moment()
            self._end_main_thread()
        raise SystemExit(STOPPED_STATUS)

    def _end_main_thread(self) -> None:
        if main_thread.ident() not in self.stopped_threads and threading.main_thread().is_alive():
            self.stopped_threads.add(main_thread.ident())
            main_thread.end()


def _is_running(loop: TracedLoop) -> bool:
    return not loop.lineage()[-1].has_ended


def _may_be_within_a_step(loop: TracedLoop) -> bool:
    """An inner loop may be an evaluation that runs now and then, or a save that goes layer by layer."""
    if loop.parent is None:
        return False
    is_occasional = 2 * loop.passes < loop.parent.iterations
    return is_occasional or (not loop.calls_model and writing.has_unfinished_file(os.getpid()))
