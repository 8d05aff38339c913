"""Makes a copy of the process that the program cannot notice.

`os.fork` will not do. It runs the program's fork handlers (OpenBLAS stops its threads in one, and a framework
warns in another), sends it SIGCHLD, lets `os.wait` find the child, and in the child runs the finalizers of other
threads' data. The bare system call does nothing in the parent. All risk moves to the copy, where a hang costs one
snapshot.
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
import select
import signal
import struct
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, final

from unleak.heap.interpreter import IS_KNOWN, python_function
from unleak.process import arenas, rdma

_CLONE_NUMBERS = {"x86_64": 56, "aarch64": 220}
_CLONE_PARENT = 0x8000
_SET_PARENT_DEATH_SIGNAL = 1
_WORD = ctypes.sizeof(ctypes.c_void_p)
_Head, _Neighbours = ctypes.c_size_t * 1, ctypes.c_size_t * 2  # of the list of threads, and of one thread in it
_REQUESTS = 3 * _WORD  # in a thread's state: the flags of `eval_breaker`, among them that to give up the GIL
_INTERPRETER_WORDS = 2048
_ISOLATION_MILLISECONDS = 1_000  # after which the copy has probably hung

_libc = ctypes.PyDLL(None)  # unlike CDLL, it keeps the GIL


this_thread_state: Callable[[], int] = python_function("PyThreadState_Get", ctypes.c_void_p)


class Copy(NamedTuple):
    pid: int  # 0 in the copy itself
    frames: dict[int, FrameType]  # in the copy: the innermost frame of each thread


def fork(sibling: bool) -> Copy | None:
    """Fork a copy, or return None if that is impossible or unsafe.

    A `sibling` becomes a child of our parent, which has to wait for it.
    """
    forker = prepare()
    return forker.fork(sibling) if forker and not rdma.forbids_fork() else None


@functools.cache
def prepare() -> "_Forker | None":
    """Set up for forking, once. This searches the heap, so it is quickest before the program has imported anything."""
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
        head, neighbours = _Head.from_address(self._thread_list), _Neighbours.from_address(state)
        real_head, real_neighbours = _Head(), _Neighbours()
        unlink = _assignment(head, [state]), _assignment(neighbours, [0, 0])
        # From Python 3.14 on, a call through ctypes runs the audit hooks, and the one that remakes the GIL is such.
        requests = [ctypes.c_uint8.from_address(state + _REQUESTS)] if sys.version_info >= (3, 14) and IS_KNOWN else []
        # Until the GIL has been remade, the copy hangs if it runs any bytecode while another thread wanted the
        # GIL. So these steps are driven by iterators, in C. The other threads are unlinked so that Python does
        # not tear them down: their data stays as it was, to be walked.
        steps: list[Callable[[], Any]] = [
            *(functools.partial(setattr, flag, "value", 0) for flag in (*arenas.known_locks(), *requests)),
            gc.disable,
            self._handlers.clear,
            _assignment(real_head, head),
            _assignment(real_neighbours, neighbours),
            *unlink,
            self._after_fork,
            _assignment(head, real_head),
            _assignment(neighbours, real_neighbours),
            sys._current_frames,  # only now, since it runs the audit hooks
            *unlink,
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
            return Copy(0, done.pop(steps.index(sys._current_frames)))  # or this frame would hold itself
        return Copy(child, {}) if (child := next(pid)) > 0 else None


def _assignment(target: Any, words: Any) -> Callable[[], None]:
    return functools.partial(operator.setitem, target, slice(None), words)


def isolate(keep: int, last: int | None = None, outlives_parent: bool = False) -> None:
    """In the copy: close the program's files, and arrange to be killed first if memory runs out or the parent dies.

    `keep` stays open. `last` is closed last, which tells `await_isolation` that the others are closed.
    """
    arenas.unlock()
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    null = os.open(os.devnull, os.O_RDWR)
    # Closing them would free their numbers for our own use, and a file object that is freed writes to its number.
    for descriptor in sorted(set(map(int, os.listdir("/proc/self/fd"))) - {keep}, key=lambda number: number == last):
        os.dup2(null, descriptor)
    if not outlives_parent:
        die_with_parent()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.setrecursionlimit(sys.getrecursionlimit() + 200)


def await_isolation(descriptor: int) -> None:
    """Wait until the copy has closed the program's files.

    Until then, a file lock stays held and a pipe stays open even after the program closes them. This keeps the GIL and
    blocks signals, so that no Python code closes one in the meantime.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        _libc.poll(
            ctypes.create_string_buffer(struct.pack("ihh", descriptor, select.POLLIN, 0)), 1, _ISOLATION_MILLISECONDS
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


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
