"""Decides when a process gets its agent. A helper that repeats nothing never pays for loading one."""

from __future__ import annotations

import os
import sys

from unleak.agent import variables
from unleak.process import restarts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_UNLEAK = os.path.dirname(__file__) + os.sep
_MOST_CALLS = 20_000  # that are traced while waiting. A large import passes this in its first moments
_MOST_STANDARD_CALLS = 1_000_000  # after which a process that runs only the standard library is left alone


def begin() -> None:
    found = variables.take()
    if calls := found[variables.CALLS]:
        _mark_lines(calls)
        return
    if board := found[variables.PEAK] or found[variables.STOP_BOARD]:
        restarts.exit_if_restarted(board)
    if trial := os.environ.get(variables.TRIAL):
        _join_trial(trial)
    if folder := found[variables.PEAK]:
        _measure_peak(folder)
        return
    settings = found[variables.SETTINGS]
    if sys.platform == "linux":
        variables.pass_on({variables.SETTINGS: settings, variables.STOP_BOARD: board})
        os.register_at_fork(after_in_child=lambda: _after_fork(settings))
    if descriptor := found[variables.DESCRIPTOR]:
        _start(settings, None, descriptor=int(descriptor), folders=[found[variables.FOLDER]])
    elif sys.gettrace() is None:
        _Waiter(settings, is_child=found[variables.PARENT] == variables.this_rank()).wait(None)


def _join_trial(folder: str) -> None:
    from unleak.shadowing import standard_modules

    with standard_modules([os.path.dirname(sys.argv[0])]):
        from unleak.agent import trials
    trials.begin(folder)


def _measure_peak(folder: str) -> None:
    from unleak.shadowing import standard_modules

    variables.pass_on({variables.PEAK: folder})
    try:
        with standard_modules([os.path.dirname(sys.argv[0])]):
            from unleak.agent.peak import agent
        agent.begin(folder)
    except OSError:  # the supervisor has gone, or is on another machine
        pass


def _mark_lines(path: str) -> None:
    from unleak.shadowing import standard_modules

    try:
        with standard_modules([os.path.dirname(sys.argv[0])]):
            from unleak.agent import line_marks
        line_marks.begin(path)
    except Exception:  # a Python without ctypes. Its report has no Python lines
        pass


def _after_fork(settings: str) -> None:
    if base := sys.modules.get("unleak.agent.base"):
        base.stop_all()
    if sys.gettrace() is None or type(sys.gettrace()) is _Waiter:  # and not a debugger's
        _Waiter(settings, is_child=True).wait(sys._getframe(1).f_back)


def _start(
    settings: str, top: FrameType | None, is_child: bool = False, descriptor: int = -1, folders: Any = ()
) -> None:
    from unleak.shadowing import standard_modules

    with standard_modules(folders):
        from unleak.agent.joining import start_supervised
    start_supervised(settings, descriptor, is_child, top)


class _Waiter:
    """The trace function of a process without an agent. A child waits until it repeats a line or starts a thread."""

    def __init__(self, settings: str, is_child: bool) -> None:
        self._settings = settings
        self._is_child = is_child
        self._calls = 0
        self._seen: set[tuple[str, int, int]] = set()

    def wait(self, frame: FrameType | None) -> None:
        while frame is not None:
            frame.f_trace = None if _is_standard(frame) else self
            frame = frame.f_back
        sys.settrace(self)

    def __call__(self, frame: FrameType, event: str, argument: object) -> _Waiter | None:
        if id(sys.gettrace()) != id(self):
            return None
        code, is_due = frame.f_code, False
        if event == "call":
            self._calls += 1
            is_due = code.co_qualname == "Thread.start"
            if not is_due and _is_standard(frame):
                if self._calls > _MOST_STANDARD_CALLS:
                    sys.settrace(None)
                return None
            is_due = is_due or self._calls > _MOST_CALLS
        elif event == "line":
            place = code.co_filename, frame.f_lineno, frame.f_lasti
            is_due = place in self._seen or not self._is_child
            self._seen.add(place)
        if is_due and _can_import(frame):
            self._start(frame)
            return None
        return None if _is_standard(frame) else self

    def _start(self, top: FrameType) -> None:
        sys.settrace(None)
        frame: FrameType | None = top
        while frame is not None:
            frame.f_trace = None if frame.f_trace is self else frame.f_trace
            frame = frame.f_back
        try:  # noqa: SIM105
            _start(self._settings, top, self._is_child)
        except Exception:  # the supervisor has gone, or is on another machine. It meters what it cannot hear
            pass


def _is_standard(frame: FrameType) -> bool:
    """Or generated, or unleak's own."""
    file = frame.f_code.co_filename
    if file.startswith("<"):
        return frame.f_globals.get("__name__") != "__main__"
    return file.startswith(_UNLEAK) or (file.startswith(_STANDARD_LIBRARY) and "-packages" not in file)


def _can_import(top: FrameType) -> bool:
    """Not while a module is being looked for, or one that the agent may need is half made."""
    frame: FrameType | None = top
    is_in_module = False
    while frame is not None:
        file = frame.f_code.co_filename
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__":
            if _is_standard(frame):
                return False
            is_in_module = True
        elif file.startswith(_UNLEAK) or (file.startswith("<frozen importlib") and not is_in_module):
            return False
        frame = frame.f_back
    return True
