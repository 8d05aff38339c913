"""Forks the job's first process, which waits until everything is ready before it executes the program."""

import contextlib
import os
import pickle
import re
import signal
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

STDOUT, STDERR = "stdout", "stderr"  # in the folder that takes a job's output
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)  # the program must not inherit that
_FLAGS = re.compile(r"^-[bBdEiIOPqRsSuvx]+")  # those that take no value
_WITHOUT_LOCKING_OUT = str.maketrans({"E": "", "S": "", "I": "sP"})


class NotStarted(Exception):
    """Nothing of the job has run. The message says why."""


class NotIsolated(NotStarted):
    """The job could not be isolated. The message is only the cause, which the caller puts into a sentence."""


class Child:
    """Replaces `subprocess`, because a tracer has to attach to the process before its `exec`."""

    def __init__(
        self,
        executable: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        output: Path | None,
        prepare: Callable[[], object],
    ) -> None:
        """`prepare` runs in the child. The program inherits descriptors that the shell passed us, as for `<(...)`."""
        gate, self._release = os.pipe()
        self._errors, sink = os.pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())

        def become_program() -> None:
            try:
                os.close(self._release)
                if not os.read(gate, 1):  # the supervisor has died
                    return
                if output:
                    _hide(output)
                prepare()
                for number in signal.valid_signals():
                    if callable(signal.getsignal(number)) or number in _IGNORED_BY_PYTHON:
                        signal.signal(number, signal.SIG_DFL)
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                os.execvpe(executable, list(command), environment)
            except NotStarted as error:
                os.write(sink, pickle.dumps(error))
            except Exception as error:
                cause = getattr(error, "strerror", None) or repr(error)
                os.write(sink, pickle.dumps(NotStarted(f"cannot run {command[0]}: {cause}")))

        self.pid = fork(become_program)
        os.close(gate)
        os.close(sink)

    def release(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._release, b"!")

    def check_started(self, waits: bool) -> None:
        """Raise the child's error if the program could not be started. With `waits`, first wait for the `exec`."""
        os.set_blocking(self._errors, waits)
        with contextlib.suppress(BlockingIOError):
            if error := os.read(self._errors, 1 << 16):
                raise pickle.loads(error)

    def close(self) -> None:
        os.close(self._release)
        os.close(self._errors)


def fork(work: Callable[[], object]) -> int:
    """Run `work` in a child process with all signals blocked, and return the child's pid."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # it takes no lock of our threads'
            pid = os.fork()
        if not pid:
            try:
                work()
            finally:
                os._exit(127)
        return pid
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def python_command(arguments: Sequence[str]) -> list[str]:
    """A command for this interpreter with its own options, such as -u and -O, except those that disable the agent."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if options and options[-1].startswith("-") and options[-1].endswith(("m", "c")):
        options[-1] = options[-1][:-1]
    kept = (_FLAGS.sub(lambda flags: flags[0].translate(_WITHOUT_LOCKING_OUT), option) for option in options)
    return [sys.executable, *(option for option in kept if option != "-"), *arguments]


def _hide(folder: Path) -> None:
    """Detach this process from the terminal and from Ctrl-C, and send its output to files in `folder`."""
    os.setpgid(0, 0)
    for descriptor, path in enumerate((Path(os.devnull), folder / STDOUT, folder / STDERR)):
        opened = os.open(path, os.O_WRONLY | os.O_CREAT if descriptor else os.O_RDONLY, 0o600)
        os.set_inheritable(os.dup2(opened, descriptor), True)
