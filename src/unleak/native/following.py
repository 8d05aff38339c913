"""Follows a wrapper, such as a shell script or `cargo run`, to the programs that it starts.

heaptrack takes itself out of the environment, so it cannot be handed down. Instead the wrapper is traced. When one of
its processes has loaded a program, that gets other variables before its first instruction, and is traced no further.
"""

import contextlib
import os
import signal
import struct
from collections.abc import Callable, Mapping
from pathlib import Path

from unleak.native import CannotRecord, program
from unleak.native.program import Program
from unleak.session import tracing
from unleak.session.tracing import WORD, RegisterIndex, TraceEvent, TraceRequest

_LAST_AUXILIARY = bytes(2 * WORD)


class Follower:
    """Only the thread that made it may use it. `enter` gives the environment for a program that is about to run."""

    def __init__(self, enter: Callable[[int, Program], Mapping[str, str]]) -> None:
        self.fault = ""
        self._enter = enter
        self._wrapper = 0
        self._traced: set[int] = set()  # but for the wrapper, which its session waits for

    def seize(self, wrapper: int) -> None:
        self._wrapper = wrapper
        try:
            if not tracing.IS_SUPPORTED:
                raise OSError(0, "it works only on x86-64")
            tracing.request(TraceRequest.SEIZE, wrapper, tracing.FOLLOW_ALL)
        except OSError as error:
            self.fault = error.strerror or ""

    def poll(self) -> bool:
        """Lets go on whatever waits for us. True if anything did."""
        has_news = False
        for pid in set(self._traced):
            try:
                found, status = os.waitpid(pid, os.WNOHANG | tracing.ANY_THREAD)
            except ChildProcessError:  # a thread that has taken its process's id by an `exec`
                self._traced.discard(pid)
                continue
            has_news |= bool(found)
            if found and os.WIFSTOPPED(status):
                self.resume(status, pid)
            elif found:
                self._traced.discard(pid)
        return has_news

    def resume(self, status: int, pid: int = 0) -> None:
        """After a stop, of the wrapper unless `pid` is given."""
        pid, event, number = pid or self._wrapper, status >> 16, os.WSTOPSIG(status)
        with contextlib.suppress(ProcessLookupError):
            if event in tracing.BIRTHS:
                self._traced.add(tracing.event_thread(pid))
            if event == TraceEvent.STOP and number != signal.SIGTRAP:  # as by Ctrl-Z
                tracing.request(TraceRequest.LISTEN, pid)
            elif event == TraceEvent.EXEC and not self._goes_on_after_exec(pid):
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
