"""Runs a job so that it changes nothing outside itself, with no privilege and no namespace.

A seccomp filter stops the job's threads at each system call that could change a file or reach the network. A tracer,
which is a process of its own, gives the call a path in a scratch folder, or answers it. If the tracer dies, the kernel
kills the job, and without a tracer those calls fail. So nothing is ever undone, and a kill leaves nothing half done.
"""

import contextlib
import ctypes
import gc
import itertools
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import NoReturn

from unleak.findings import Withheld
from unleak.frameworks import services
from unleak.process.channel import Stream, stream_pair
from unleak.session.isolation import landlock, syscalls
from unleak.session.isolation.file_calls import FileCalls
from unleak.session.isolation.listings import Listings
from unleak.session.isolation.network import Network
from unleak.session.isolation.overlay import Overlay
from unleak.session.isolation.paths import Resolver
from unleak.session.isolation.scratch import Scratch
from unleak.session.isolation.tracer import JobTracer
from unleak.session.launch import NotIsolated, fork
from unleak.session.tracing import last_error

_SET_PARENT_DEATH_SIGNAL, _SET_DUMPABLE, _SET_NO_NEW_PRIVILEGES, _SET_TRACER = 1, 4, 38, 0x59616D61  # for `prctl`
_MOST_LISTED = 10_000  # changes, and refused addresses. A saved report must stay small enough to be opened

_libc = ctypes.CDLL(None, use_errno=True)


class Isolation:
    def __init__(self, allows_network: bool, announce: Callable[[str], None]) -> None:
        """`announce` is told at once of the first address that is blocked, since the job may then retry for ever."""
        if sys.platform != "linux" or not syscalls.IS_SUPPORTED:
            raise NotIsolated("isolation needs Linux on x86-64 or 64-bit Arm")
        try:
            self.scratch = Scratch()
        except OSError as error:
            raise NotIsolated(f"unleak could not make a temporary folder ({error.strerror}; set TMPDIR)") from None
        # Bytecode would be thrown away anyway, and writing it would make the job's imports slow. See `tracer`.
        self.variables = {"PYTHONDONTWRITEBYTECODE": "1"} | ({} if allows_network else services.OFFLINE_SWITCHES)
        self._allows_network, self._announce = allows_network, announce
        self._supervisor = os.getpid()
        ours, theirs = stream_pair()
        with theirs:
            self._tracer = fork(lambda: self._trace(Stream(theirs)))
        self._stream = Stream(ours)

    def enter(self) -> None:
        """Isolate the calling process. Runs in the job's first process, before its `exec`."""
        _prctl(_SET_DUMPABLE, 1)
        _prctl(_SET_TRACER, self._tracer)  # for Yama. It fails where there is none
        self._stream.send(os.getpid())
        if refusal := self._stream.receive(str):
            raise NotIsolated(f"this system does not let unleak trace it (ptrace: {refusal})")
        program = ctypes.create_string_buffer(code := syscalls.change_filter())
        header = ctypes.create_string_buffer(syscalls.filter_header(code, ctypes.addressof(program)))
        arguments = map(ctypes.c_long, (syscalls.NUMBERS["seccomp"], syscalls.ADD_FILTER, 0))
        if _prctl(_SET_NO_NEW_PRIVILEGES, 1) or _libc.syscall(*arguments, header):
            raise NotIsolated(f"this system does not let unleak filter system calls (seccomp: {last_error().strerror})")
        try:
            landlock.restrict(self.scratch.roots)
            self._try_a_change()
        except OSError as error:
            raise NotIsolated(f"a test write was not redirected to the temporary folder ({error.strerror})") from None

    def finish(self) -> Withheld:
        """Kill what is left of the job, which cannot run without its tracer, and return what it would have changed."""
        os.kill(self._tracer, signal.SIGTERM)
        with self._stream.connection:
            try:
                self._stream.connection.shutdown(socket.SHUT_WR)
                while not isinstance(message := self._stream.receive(object), Withheld):
                    pass
            except (EOFError, OSError):
                message = Withheld(notes=("The process that isolates the job died, so the job was killed.",))
        os.waitpid(self._tracer, 0)
        return message

    def _try_a_change(self) -> None:
        probe = self.scratch.roots[0] + b"-probe"
        os.mkdir(probe)
        try:
            os.stat(probe)
            os.stat(self.scratch.layer_for(probe) + probe)
        finally:
            os.rmdir(probe)

    def _trace(self, stream: Stream) -> NoReturn:
        """The tracer process's main function. SIGTERM ends it, and it gets one if the supervisor dies."""
        os.setsid()  # out of the reach of Ctrl-C and Ctrl-Z
        gc.freeze()  # so that no file object of the supervisor's closes a descriptor whose number is in use again
        kept = sorted({2, stream.connection.fileno(), *self.scratch.locks})
        for low, high in itertools.pairwise([-1, *kept, os.sysconf("SC_OPEN_MAX")]):
            if low + 1 < high:
                os.closerange(low + 1, high)
        notes: dict[str, None] = {}
        refused: dict[str, None] = {}

        def refuse(address: str) -> None:
            if not refused:
                with contextlib.suppress(OSError):
                    self._announce(address)
            if len(refused) < _MOST_LISTED:
                refused[address] = None

        overlay = Overlay(self.scratch, notes.setdefault)
        resolver = Resolver(overlay)
        listings = Listings(overlay, resolver)
        network = Network(overlay, resolver, self._supervisor, self._allows_network, refuse)
        handlers = FileCalls(overlay, resolver, listings).handlers | network.handlers
        tracer = JobTracer(handlers, lambda: overlay.has_changes or listings.has_listed, notes.setdefault)
        try:
            self._serve(stream, tracer)
            changes = sorted(overlay.changes(), key=lambda change: change.path)
            unlisted = max(len(changes) - _MOST_LISTED, 0)
            listed = tuple(changes[:_MOST_LISTED])
            stream.send(Withheld(listed, unlisted, tuple(refused), tuple(notes), self._allows_network))
        finally:
            if os.getppid() != self._supervisor:
                self.scratch.remove()
            os._exit(0)

    def _serve(self, stream: Stream, tracer: JobTracer) -> None:
        _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)
        if os.getppid() != self._supervisor:
            return
        try:
            tracer.seize(stream.receive(int))
            stream.send("")
        except EOFError:  # no job was started
            return
        except OSError as error:
            stream.send(error.strerror)
        signal.signal(signal.SIGTERM, lambda *_: tracer.kill_all())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        tracer.run()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        if not tracer.is_ending:  # the supervisor may yet die, and leave the scratch folder to us
            signal.sigwait([signal.SIGTERM])


def _prctl(*arguments: int) -> int:
    return int(_libc.prctl(*map(ctypes.c_ulong, (*arguments, 0, 0, 0)[:5])))
