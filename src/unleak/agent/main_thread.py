"""What the main thread is doing, and how another thread ends it."""

import ctypes
import os
import threading
import time

from unleak.frameworks.launchers import WAITING_MODULES
from unleak.heap import frames
from unleak.heap.interpreter import python_function
from unleak.process import writing

POLL_SECONDS = 0.05


def ident() -> int:
    return threading.main_thread().ident or 0


def is_current() -> bool:
    return threading.get_ident() == ident()


def is_waiting() -> bool:
    """Whether it is idle, or has ended. A snapshot uses sockets and locks too, and may be in the middle of a save."""
    if (top := frames.other_tops().get(ident())) is None:
        return True
    modules = [name if type(name := frame.f_globals.get("__name__")) is str else "" for frame in frames.stack(top)]
    caller = next((module for module in modules if module not in WAITING_MODULES), "")
    return modules[0] in WAITING_MODULES and not caller.startswith("unleak.")


def is_joining() -> bool:
    """Whether it waits for another thread to end. Call it in another thread."""
    stack = frames.stack(frames.other_tops().get(ident()))
    return any(frame.f_code.co_qualname in ("Thread.join", "_shutdown") for frame in stack)


def end() -> None:
    """Raise `SystemExit` in it, as soon as it next runs Python."""
    if threading.main_thread().is_alive():
        interrupt = python_function("PyThreadState_SetAsyncExc", ctypes.c_int, ctypes.c_ulong, ctypes.py_object)
        interrupt(ident(), SystemExit)


def await_safe_moment() -> None:
    """Wait until ending it would leave no file half written."""
    while writing.has_unfinished_file(os.getpid()) and not is_waiting():
        time.sleep(POLL_SECONDS)
