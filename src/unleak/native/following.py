"""Follows a wrapper, such as a shell script or `cargo run`, to the programs that it starts.

heaptrack takes itself out of the environment, so it cannot be handed down. Instead the wrapper is traced. When one of
its processes has loaded a program, that gets other variables before its first instruction, and is traced no further.
"""

import contextlib
import ctypes
import os
import signal
import struct
from collections.abc import Callable, Mapping
from pathlib import Path

from unleak.native import CannotRecord, program
from unleak.native.program import Program
from unleak.supervisor import tracing
from unleak.supervisor.tracing import WORD, RegisterIndex, TraceRequest

_FORK, _VFORK, _CLONE, _EXEC, _STOP = 1, 2, 3, 4, 128  # the events
_OPTIONS = sum(1 << event for event in (_FORK, _VFORK, _CLONE, _EXEC))
_ANY_THREAD = 0x40000000  # __WALL
_LAST_AUXILIARY = bytes(2 * WORD)


class Follower:
    """Only the thread that made it may use it. `enter` gives the environment for a program that is about to run."""

    def __init__(self, wrapper: Program, enter: Callable[[int, Program], Mapping[str, str]]) -> None:
        self.status: int | None = None
        self.fault = ""
        self._enter = enter
        self._traced: set[int] = set()
        self.pid, release = _fork_waiting(wrapper)
        try:
            if not tracing.IS_SUPPORTED:
                raise OSError(0, "it works only on x86-64")
            tracing.request(TraceRequest.SEIZE, self.pid, _OPTIONS)
            self._traced.add(self.pid)
        except OSError as error:
            self.fault = error.strerror or ""
        os.close(release)

    def poll(self) -> bool:
        """Lets go on whatever waits for us. True if anything did."""
        has_news = False
        for pid in self._traced | ({self.pid} if self.status is None else set()):
            try:
                found, status = os.waitpid(pid, os.WNOHANG | _ANY_THREAD)
            except ChildProcessError:  # a thread that has taken its process's id by an `exec`
                self._traced.discard(pid)
                continue
            has_news |= bool(found)
            if found and os.WIFSTOPPED(status):
                with contextlib.suppress(ProcessLookupError):
                    self._resume(pid, status >> 16, os.WSTOPSIG(status))
            elif found:
                self._traced.discard(pid)
                self.status = os.waitstatus_to_exitcode(status) if pid == self.pid else self.status
        return has_news

    def _resume(self, pid: int, event: int, number: int) -> None:
        if event in (_FORK, _VFORK, _CLONE):
            child = ctypes.create_string_buffer(WORD)
            tracing.request(TraceRequest.GET_EVENT, pid, child)
            self._traced.add(*struct.unpack("Q", child))
        if event == _STOP and number != signal.SIGTRAP:  # as by Ctrl-Z
            tracing.request(TraceRequest.LISTEN, pid)
        elif event == _EXEC and not self._goes_on_after_exec(pid):
            tracing.request(TraceRequest.DETACH, pid)
            self._traced.discard(pid)
        else:
            tracing.request(TraceRequest.CONTINUE, pid, 0 if event else number)

    def _goes_on_after_exec(self, pid: int) -> bool:
        folder = Path(f"/proc/{pid}")
        with contextlib.suppress(OSError, CannotRecord):
            arguments, settings = (os.fsdecode((folder / name).read_bytes()) for name in ("cmdline", "environ"))
            environment = dict(setting.partition("=")[::2] for setting in settings.split("\0")[:-1])
            started = Program(os.readlink(folder / "exe"), tuple(arguments.split("\0")[:-1]), environment)
            if started.is_wrapper:
                return True
            if not started.is_tool:
                program.check_linking(started.executable, started.name)
                _set_environment(pid, len(started.arguments), self._enter(pid, started))
        return False


def _fork_waiting(wrapper: Program) -> tuple[int, int]:
    """The process, and a descriptor whose closing lets it run."""
    waiting, release = os.pipe()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if pid := os.fork():
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(waiting)
        return pid, release
    try:
        os.close(release)
        os.read(waiting, 1)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)) or number in program.IGNORED_BY_PYTHON:
                signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.execve(wrapper.executable, wrapper.arguments, wrapper.environment)
    finally:
        os._exit(127)


def _set_environment(pid: int, argument_count: int, environment: Mapping[str, str]) -> None:
    """A new stack has the arguments' count and addresses, those of the variables, and the auxiliary vector."""
    thread = tracing.stopped_thread(pid)
    top = thread.registers[RegisterIndex.STACK]
    settings = [os.fsencode(f"{name}={value}\0") for name, value in environment.items()]
    texts_start = address = top - sum(map(len, settings))
    addresses = bytearray()
    for setting in settings:
        addresses += struct.pack("Q", address)
        address += len(setting)
    auxiliary = Path(f"/proc/{pid}/auxv").read_bytes() + _LAST_AUXILIARY
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        vectors = os.pread(memory.fileno(), WORD * (argument_count + 2), top) + addresses + bytes(WORD) + auxiliary
        new_top = (texts_start - len(vectors)) & -2 * WORD
        stack = vectors.ljust(texts_start - new_top, b"\0") + b"".join(settings)
        if os.pwrite(memory.fileno(), stack, new_top) == len(stack):
            tracing.set_register(thread, RegisterIndex.STACK, new_top)
