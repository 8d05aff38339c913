"""Makes a copy of the process that the program cannot notice.

`os.fork` will not do. It runs the program's fork handlers (OpenBLAS stops its threads in one, JAX warns in
another), sends it SIGCHLD, lets `os.wait` find the child, and in the child runs the finalizers of other threads'
data. The bare system call does nothing in the parent. All risk moves to the copy, where a hang costs one snapshot.
"""

import _imp
import contextlib
import ctypes
import functools
import gc
import itertools
import operator
import os
import resource
import signal
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, final

from unleak.watcher import arenas

_CLONE_NUMBERS = {"x86_64": 56, "aarch64": 220}
_CLONE_PARENT = 0x8000
_SET_PARENT_DEATH_SIGNAL = 1
_WORD = ctypes.sizeof(ctypes.c_void_p)
_INTERPRETER_WORDS = 2048

_libc = ctypes.PyDLL(None)  # unlike CDLL, it keeps the GIL


def python_function(name: str, result: Any, *arguments: Any) -> Any:
    """A function of the C API. A prototype of our own leaves the shared `ctypes.pythonapi` as the program set it."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


this_thread_state: Callable[[], int] = python_function("PyThreadState_Get", ctypes.c_void_p)


class Copy(NamedTuple):
    pid: int  # 0 in the copy itself
    frames: dict[int, FrameType]  # in the copy: the innermost frame of each thread


def fork(sibling: bool) -> Copy | None:
    """None where the platform or the system refuses. A `sibling` is a child of our parent, which must wait for it."""
    forker = prepare()
    return forker and forker.fork(sibling)


@functools.cache
def prepare() -> "_Forker | None":
    """This searches the heap, so it is quickest before the program has imported anything."""
    return _Forker() if sys.platform == "linux" and os.uname().machine in _CLONE_NUMBERS else None


@final
class _Forker:
    def __init__(self) -> None:
        self._handlers = _child_handlers()
        self._thread_list = _thread_list_address()
        self._after_fork = python_function("PyOS_AfterFork_Child", None)

    def fork(self, sibling: bool) -> Copy | None:
        arguments = (_CLONE_NUMBERS[os.uname().machine], _CLONE_PARENT if sibling else 0, 0, 0, 0, 0)
        clone = functools.partial(_libc.syscall, *map(ctypes.c_long, arguments))
        state = this_thread_state()
        # Until the GIL has been remade, the copy hangs if it runs any bytecode while another thread wanted the
        # GIL. So these steps are driven by iterators, in C. The other threads are unlinked so that Python does
        # not tear them down: their data stays as it was, to be walked.
        steps: list[Callable[[], Any]] = [
            gc.disable,
            sys._current_frames,
            self._handlers.clear,
            functools.partial(setattr, ctypes.c_void_p.from_address(self._thread_list), "value", state),
            functools.partial(setattr, ctypes.c_void_p.from_address(state), "value", None),
            functools.partial(setattr, ctypes.c_void_p.from_address(state + _WORD), "value", None),
            self._after_fork,
        ]
        pid, same_pid = itertools.tee(map(operator.call, [clone]))
        in_copy = itertools.compress(steps, itertools.cycle(map(operator.not_, same_pid)))
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        done: list[Any] = []
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # the copy keeps them blocked
            _imp.acquire_lock()
            done += map(operator.call, in_copy)
        finally:
            if not done:
                with contextlib.suppress(RuntimeError):
                    _imp.release_lock()
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if done:
            return Copy(0, done.pop(1))  # or this frame would hold itself
        return Copy(child, {}) if (child := next(pid)) > 0 else None


def isolate(keep: int) -> None:
    """In the copy: let go of the program's files, and be the first to go when memory or the parent does."""
    arenas.unlock()
    null = os.open(os.devnull, os.O_RDWR)
    # Closing them would free their numbers for our own use, and a file object that is freed writes to its number.
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {keep}:
        os.dup2(null, descriptor)
    die_with_parent()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    sys.setrecursionlimit(sys.getrecursionlimit() + 200)


def die_with_parent() -> None:
    if sys.platform == "linux":
        _libc.prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))


def _child_handlers() -> list[object]:
    """The interpreter's list of `os.register_at_fork(after_in_child=...)` handlers."""
    probe = functools.partial(int)
    os.register_at_fork(after_in_child=probe)
    handlers: list[object] = next(found for found in gc.get_referrers(probe) if type(found) is list)
    handlers.remove(probe)
    return handlers


def _thread_list_address() -> int:
    """Where the interpreter keeps the head of its list of threads."""
    interpreter = python_function("PyInterpreterState_Get", ctypes.c_void_p)()
    head = python_function("PyInterpreterState_ThreadHead", ctypes.c_void_p, ctypes.c_void_p)(interpreter)
    words = (ctypes.c_size_t * _INTERPRETER_WORDS).from_address(interpreter)
    return int(interpreter + _WORD * operator.indexOf(words, head))
