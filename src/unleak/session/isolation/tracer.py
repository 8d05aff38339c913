"""Traces every thread of an isolated job, and passes the system calls at which they stop to their handlers.

Imports look up tens of thousands of paths, and a stop costs more than the lookup. So at first threads stop only at
calls that change something. Once there is a change that a lookup could miss, they stop at every call for a while, in
case the change is undone at once, as with a temporary file. If it stays, each thread is made to install the filter for
lookups, which cannot be removed again.
"""

import contextlib
import errno
import mmap
import os
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

from unleak.process.copies import describe_failure
from unleak.session import tracing
from unleak.session.isolation import syscalls
from unleak.session.isolation.file_calls import Handler
from unleak.session.isolation.threads import ChangedCall, JobThread, SystemCall, answer, lay_out
from unleak.session.tracing import ANY_THREAD, BIRTHS, TraceEvent, TraceRequest

_MARK_CALLS, _KILL_WITH_TRACER = 1, 1 << 20  # PTRACE_O_TRACESYSGOOD and PTRACE_O_EXITKILL
_OPTIONS = tracing.FOLLOW_ALL | 1 << TraceEvent.SECCOMP | _MARK_CALLS | _KILL_WITH_TRACER
_AT_CALL = signal.SIGTRAP | 0x80
_PEEK = os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT | ANY_THREAD
_CALLS_BEFORE_FILTER = 200
_SPIN_SECONDS = 0.0002  # lookups come in bursts, and to be woken for each costs twice as much as to handle it
_BUFFER_BYTES = 1 << 20  # for a script's arguments too. Only the pages that are used take memory


class JobTracer:
    def __init__(
        self, handlers: Mapping[str, Handler], has_changes: Callable[[], bool], note: Callable[[str], None]
    ) -> None:
        self.is_ending = False
        self._handlers, self._has_changes, self._note = handlers, has_changes, note
        self._threads: dict[int, JobThread] = {}
        self._buffers: defaultdict[int, list[int]] = defaultdict(list)  # by process: free ones, for changed arguments
        self._calls = 0  # how many calls threads have stopped at because they lack the lookup filter
        self._is_watching = False  # whether lookups have to be intercepted
        self._can_spin = len(os.sched_getaffinity(0)) > 1

    def seize(self, pid: int) -> None:
        tracing.request(TraceRequest.SEIZE, pid, _OPTIONS)
        self._adopt(pid)

    def run(self) -> None:
        """Handle stops until no thread is left."""
        with contextlib.suppress(ChildProcessError):
            while True:
                found, status = self._wait()
                if os.WIFSTOPPED(status):
                    thread = self._threads.get(found) or self._adopt(found)
                    with contextlib.suppress(ProcessLookupError):  # it was killed meanwhile
                        os.kill(found, signal.SIGKILL) if self.is_ending else self._on_stop(thread, status)
                else:
                    self._threads.pop(found, None)
                    self._buffers.pop(found, None)

    def kill_all(self) -> None:
        """A signal handler may call it. `run` then kills the threads that it has yet to hear of, and returns."""
        self.is_ending = True
        for thread in list(self._threads):
            with contextlib.suppress(ProcessLookupError):
                os.kill(thread, signal.SIGKILL)

    def _wait(self) -> tuple[int, int]:
        until = time.perf_counter() + _SPIN_SECONDS
        while self._is_watching and self._can_spin and time.perf_counter() < until:
            if (event := os.waitpid(-1, ANY_THREAD | os.WNOHANG))[0]:
                return event
            os.sched_yield()
        return os.waitpid(-1, ANY_THREAD)

    def _adopt(self, new: int) -> JobThread:
        """Track a new thread. It has certainly inherited the lookup filter only if every other thread has it."""
        has_filter = bool(self._threads) and all(thread.has_lookup_filter for thread in self._threads.values())
        return self._threads.setdefault(new, JobThread(new, has_filter))

    def _on_stop(self, thread: JobThread, status: int) -> None:
        event, number, passed = status >> 16, os.WSTOPSIG(status), 0
        was_in_call, thread.is_in_call = thread.is_in_call, True
        if event == TraceEvent.SECCOMP:
            if thread.at_end is None:
                self._handle(SystemCall(thread))
        elif number == _AT_CALL and not was_in_call:
            self._on_unfiltered_call(SystemCall(thread))
        elif number == _AT_CALL:
            at_end, thread.at_end, thread.is_in_call = thread.at_end, None, False
            if at_end:
                at_end()
        elif event in BIRTHS:
            with contextlib.suppress(ChildProcessError):  # it has already come and gone
                os.waitid(os.P_PID, new := tracing.event_thread(thread.id), _PEEK)
                self._adopt(new)
        elif event == TraceEvent.EXEC:
            caller = self._threads.pop(tracing.event_thread(thread.id), thread)
            self._threads[thread.id] = thread = JobThread(thread.id, caller.has_lookup_filter)
            self._buffers.pop(thread.id, None)
            thread.is_in_call = True
        elif event == TraceEvent.STOP and number != signal.SIGTRAP:  # as by Ctrl-Z
            thread.is_in_call = False
            tracing.request(TraceRequest.LISTEN, thread.id)
            return
        else:
            thread.is_in_call, passed = False, 0 if event else number
        self._resume(thread, passed)

    def _resume(self, thread: JobThread, passed_signal: int) -> None:
        was_watching, self._is_watching = self._is_watching, self._has_changes() or self._calls > _CALLS_BEFORE_FILTER
        if self._is_watching > was_watching:
            for other in self._threads.values():
                if other is not thread:
                    with contextlib.suppress(ProcessLookupError):
                        tracing.request(TraceRequest.INTERRUPT, other.id)
        if thread.at_end or (self._is_watching and not thread.has_lookup_filter):
            tracing.request(TraceRequest.NEXT_SYSCALL, thread.id, passed_signal)
        else:
            thread.is_in_call = False
            tracing.request(TraceRequest.CONTINUE, thread.id, passed_signal)

    def _on_unfiltered_call(self, call: SystemCall) -> None:
        self._calls += 1
        if self._calls > _CALLS_BEFORE_FILTER:
            self._add_lookup_filter(call)
        elif call.name in syscalls.LOOKUPS:
            self._handle(call)

    def _handle(self, call: SystemCall) -> None:
        """Run the call's handler. If that fails, the call fails too, and never runs unredirected."""
        try:
            replacement = self._handlers[call.name](call)
        except OSError as error:
            replacement = answer(-(error.errno or errno.EIO))
        except Exception as error:
            self._note(f"A bug in unleak made the job's `{call.name}` system call fail: {describe_failure(error)}.")
            replacement = answer(-errno.EIO)
        if replacement:
            self._replace(call, replacement)

    def _replace(self, call: SystemCall, replacement: ChangedCall) -> None:
        name, arguments, finish = replacement
        numbers = [argument for argument in arguments if isinstance(argument, int)]
        if len(numbers) == len(arguments):
            call.run_instead(name, numbers, finish)
        elif buffer := self._take_buffer(call):
            self._run_with_data(call, name, buffer, *lay_out(arguments, buffer), finish)

    def _add_lookup_filter(self, call: SystemCall) -> None:
        def finish(result: int) -> None:
            call.thread.has_lookup_filter = True
            if result:
                self._note(f"A process of the job could not be isolated, so unleak killed it: {os.strerror(-result)}.")
                os.kill(call.thread.id, signal.SIGKILL)

        if buffer := self._take_buffer(call):
            program = syscalls.lookup_filter()
            arguments = [syscalls.ADD_FILTER, 0, buffer + len(program)]
            data = program + syscalls.filter_header(program, buffer)
            self._run_with_data(call, "seccomp", buffer, arguments, data, finish)

    def _run_with_data(
        self,
        call: SystemCall,
        name: str,
        buffer: int,
        arguments: list[int],
        data: bytes,
        finish: Callable[[int], int | None],
    ) -> None:
        def release(result: int) -> int | None:
            self._buffers[call.thread.process].append(buffer)
            try:
                return finish(result)
            except OSError:
                return -errno.EFAULT

        try:
            call.thread.write(buffer, data)
        except OSError:
            call.run_instead("getpid", (), lambda _: -errno.EFAULT)
        else:
            call.run_instead(name, arguments, release)

    def _take_buffer(self, call: SystemCall) -> int:
        """If the process has none to spare, the thread first maps one, and then makes its call again.

        The thread's stack will not do, since that of a goroutine is small.
        """
        try:
            free = self._buffers[call.thread.process]
        except FileNotFoundError:
            raise ProcessLookupError from None
        if free:
            return free.pop()

        def finish(address: int) -> int | None:
            if address < 0:
                return -errno.ENOMEM
            free.append(address)
            return None

        protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        call.run_instead("mmap", (0, _BUFFER_BYTES, protection, flags, -1, 0), finish)
        return 0
