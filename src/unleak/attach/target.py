"""Inspects a process from outside, and says why unleak cannot attach to it."""

import contextlib
import os
import shlex
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from unleak.attach.symbols import Image
from unleak.process.copies import stat_fields
from unleak.supervisor.children import descendants

_OLDEST = (3, 11)
_CLOCK_SLACK = 0.1  # seconds
_START_TIME = 19  # among the `stat_fields`
_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")


class Refusal(Exception):
    """Attaching is impossible. The message gives the cause, and what to do about it."""


class NotPython(Refusal):
    pass


@dataclass(frozen=True)
class Target:
    process: psutil.Process
    user: int
    group: int
    version: tuple[int, int]
    image: Image

    @property
    def pid(self) -> int:
        return self.process.pid


def find(pid: int) -> psutil.Process:
    with contextlib.suppress(psutil.NoSuchProcess):
        if is_running(process := psutil.Process(pid)):
            if (owner := int(_status(pid)["Tgid"])) != pid:
                raise Refusal(f"that is the id of a thread. Attach to its process, {owner}")
            return process
    raise Refusal("there is no such process. `pgrep -af python` lists the running Python processes")


def is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def inspect(process: psutil.Process) -> Target:
    try:
        return _inspect(process)
    except (PermissionError, psutil.AccessDenied):
        raise Refusal(_why_not_permitted(process)) from None
    except (FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess):
        raise NotPython("it has just exited, or is a kernel thread") from None


def command(process: psutil.Process) -> list[str]:
    with contextlib.suppress(psutil.Error):
        return process.cmdline()
    return []


def folder(process: psutil.Process) -> Path:
    """Its working folder, or ours if that cannot be read."""
    with contextlib.suppress(psutil.Error):
        return Path(process.cwd())
    return Path.cwd()


def age(process: psutil.Process) -> float:
    """Seconds since the process started. psutil's figure depends on the boot time, which is rounded to a second."""
    with contextlib.suppress(OSError):
        return time.clock_gettime(time.CLOCK_BOOTTIME) - int(stat_fields(process.pid)[_START_TIME]) / os.sysconf(
            "SC_CLK_TCK"
        )
    return 0.0


def resident(pid: int) -> int:
    """Its resident memory in bytes, or 0 once it has exited."""
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss
    return 0


def changed_since_start(process: psutil.Process) -> Callable[[str], bool]:
    """Return a function that tells whether a file was modified after the process started."""
    start, base = time.time() - age(process) + _CLOCK_SLACK, folder(process)
    return lambda file: os.path.isfile(base / file) and os.path.getmtime(base / file) > start


def shares_namespace(pid: int, kind: str) -> bool:
    return os.readlink(f"/proc/{pid}/ns/{kind}") == os.readlink(f"/proc/self/ns/{kind}")


def _inspect(process: psutil.Process) -> Target:
    pid, status = process.pid, _status(process.pid)
    image = Image(pid)
    if image.address("Py_AddPendingCall") is None:
        raise NotPython(image.missing or f"it is {process.name()}, not Python. {_instead(process)}")
    if not (shares_namespace(pid, "pid") and shares_namespace(pid, "net")):  # the agent connects to us by pid
        raise Refusal("it is in another container. Run `unleak attach` inside it, for example with `docker exec`")
    address = image.address("Py_Version")
    _, _, minor, major = image.read(address, 4) if address else bytes(4)  # this also checks that we may trace it
    if (major, minor) < _OLDEST:
        raise Refusal("its Python is older than 3.11. To use unleak, restart the job on Python 3.11 or later")
    if int(status["TracerPid"]):
        raise Refusal(f"process {status['TracerPid']} is already tracing it, perhaps a debugger. Detach that first")
    if process.status() == psutil.STATUS_STOPPED:
        raise Refusal(f"it is suspended. Resume it first: `kill -CONT {pid}`")
    return Target(process, process.uids().effective, process.gids().effective, (major, minor), image)


def _instead(process: psutil.Process) -> str:
    for child in descendants(process):
        with contextlib.suppress(OSError, psutil.Error):
            if Image(child.pid).address("Py_AddPendingCall"):
                return f"It runs Python as process {child.pid}: `unleak attach {child.pid}`"
    return "To watch a compiled program, restart it under `unleak native`"


def _why_not_permitted(process: psutil.Process) -> str:
    again = f"`sudo {shlex.join([sys.executable, '-m', 'unleak', 'attach', str(process.pid)])}`"
    if os.geteuid() == 0:
        return (
            "even root lacks permission to trace it. A container needs `--cap-add SYS_PTRACE`, and "
            "`kernel.yama.ptrace_scope` must be below 3. Otherwise, restart the job under `unleak run`"
        )
    if process.uids().effective != os.geteuid():
        return f"it belongs to {process.username()}. Attach as that user, or run {again}"
    scope = _SCOPE.read_text().strip() if _SCOPE.exists() else "0"
    cause = f", because `kernel.yama.ptrace_scope` is {scope}" if scope != "0" else ""
    return f"you lack permission to trace it{cause}. Run {again}. A container also needs `--cap-add SYS_PTRACE`"


def _status(pid: int) -> dict[str, str]:
    lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
