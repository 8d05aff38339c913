"""Turns tracing on in another thread. Signals would reach only the main thread, and belong to the program."""

import ctypes
import operator
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from unleak.watcher.fork import python_function, this_thread_state
from unleak.watcher.tracer import ThreadTracer

_STATE_WORDS = 24


class Thread:
    """One of the program's threads. It is made in that thread, just after `sys.settrace(tracer.callback)`."""

    def __init__(self, tracer: ThreadTracer) -> None:
        self.tracer = tracer
        self.is_alive = True
        self._state = this_thread_state()
        words = (ctypes.c_size_t * _STATE_WORDS).from_address(self._state)
        # A thread's state holds the C trace function, the profiler's object, and then the tracer's object.
        self._slot = operator.indexOf(words, id(tracer.callback))
        self._words = words
        self._trampoline = words[self._slot - 2]

    def has_other_tracer(self, fallback: object) -> bool:
        """Whether a debugger or a coverage tool is tracing the thread. Those come first."""
        ours = (0, id(self.tracer.callback), id(fallback))
        return self.is_alive and self._words[self._slot] not in ours

    def is_untraced(self) -> bool:
        """Python drops a trace function that raises, and `torch.compile` and others switch it off for a while."""
        return self.is_alive and not self._words[self._slot]

    def trace(self, top: FrameType, fallback: Callable[..., Any]) -> None:
        """`fallback` is installed in every thread where Python cannot address just one. It must pass calls on."""
        self.tracer.open(top)
        if sys.version_info >= (3, 13):
            sys._settraceallthreads(fallback)  # type: ignore[attr-defined, unused-ignore]
            return
        install = python_function("_PyEval_SetTrace", ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.py_object)
        if self.is_alive:  # no thread switch can come between this test and the call
            install(self._state, self._trampoline, self.tracer.callback)


class Threads:
    """The threads that have been traced and are still running."""

    def __init__(self) -> None:
        self._all: dict[int, Thread] = {}
        self._local = threading.local()

    def all(self) -> list[Thread]:
        return list(self._all.values())

    def current(self) -> Thread | None:
        return self._all.get(threading.get_ident())

    def add(self, tracer: ThreadTracer) -> None:
        sys.settrace(tracer.callback)
        thread = self._all[tracer.thread] = Thread(tracer)
        self._local.farewell = _Farewell(thread, self._all)


class _Farewell:
    """Dies with its thread's local data, which is before the thread's state is freed."""

    def __init__(self, thread: Thread, threads: dict[int, Thread]) -> None:
        self._thread = thread
        self._threads = threads

    def __del__(self) -> None:
        self._thread.is_alive = False
        self._threads.pop(self._thread.tracer.thread, None)
        self._thread.tracer.settle()
