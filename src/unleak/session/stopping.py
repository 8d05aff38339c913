"""Waits for a job that was asked to stop, and sends it stronger signals only when its cleanup has stalled."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Collection

import psutil

from unleak.process import writing
from unleak.process.copies import is_copy
from unleak.thresholds import stopping as thresholds

_FORCES = (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)  # the first still lets `finally` blocks run
_POLL_SECONDS, _LOOK_SECONDS = 0.02, 0.5
_FORCED = "Force was needed: the program did not exit, so unleak sent {}. Its cleanup may be incomplete."
_WAITING = "The program is still writing files, so unleak is waiting for it to finish."


class JobStop:
    def __init__(
        self,
        top: int,
        programs: Callable[[], Collection[int]],
        is_in_step: Callable[[], bool],
        tell: Callable[[str], None] | None,
    ) -> None:
        """`tell` informs the user of a long wait. If it is None, the job gets no extra time for writing files."""
        self.force = ""  # a sentence for the report, once a stronger signal was needed
        self._group, self._ignored = _group(top), _ignored(top)
        self._programs, self._is_in_step, self._tell = programs, is_in_step, tell
        self._waits_for_writes = tell is not None
        self._asked: list[psutil.Process] = []  # the job has ended when these have
        with contextlib.suppress(psutil.Error):
            self._asked.append(psutil.Process(top))
        self._thread: threading.Thread | None = None

    def begin(self, number: int, before: Callable[[list[int]], object]) -> None:
        if number:
            self._send(number, before)
        forces = _FORCES[_FORCES.index(signal.Signals(number)) + 1 :] if number else _FORCES
        self._thread = threading.Thread(target=self._see_to_the_end, args=[forces], daemon=True)
        self._thread.start()

    def is_over(self, seconds: float) -> bool:
        assert self._thread
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _see_to_the_end(self, forces: tuple[signal.Signals, ...]) -> None:
        deadline = time.monotonic() + thresholds.LONGEST_CLEANUP_SECONDS
        for number in forces:
            if self._ends_by_itself(deadline):
                return
            self.force = _FORCED.format(number.name)
            self._send(number)

    def _ends_by_itself(self, deadline: float) -> bool:
        started = looked = progressed = time.monotonic()
        written = None
        while any(map(_is_running, self._asked)):
            time.sleep(_POLL_SECONDS)
            if (now := time.monotonic()) - looked < _LOOK_SECONDS:
                continue
            looked, pids = now, [process.pid for process in self._family() if self._waits_for_writes]
            before, written = written, [*filter(None, map(writing.progress, pids))]
            if now < deadline and before is not None and (written != before or any(map(writing.awaits_disk, pids))):
                progressed = now
            is_busy = self._is_in_step() or any(map(writing.has_unfinished_file, pids))
            patience = thresholds.BUSY_SECONDS if is_busy and not self.force else thresholds.QUIET_SECONDS
            if now - progressed > patience:
                return False
            if self._tell and progressed - started > thresholds.QUIET_SECONDS:
                self._tell(_WAITING)
                self._tell = None
        return True

    def _send(self, number: int, before: Callable[[list[int]], object] = id) -> None:
        """Signal each process, since a shell passes no signal on. Children go last, or their parent would complain."""
        programs = set(self._programs())
        if number == signal.SIGINT:  # a launcher that keeps its ranks from the terminal passes it on itself
            programs = {pid for pid in programs if _group(pid) == self._group}
        family = self._family()
        targets = [p for p in family if p in self._asked or p.pid in programs or self._is_in_foreground(p.pid)]
        self._asked += [process for process in targets if process not in self._asked]
        before([process.pid for process in targets])
        for process in targets:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def _family(self) -> list[psutil.Process]:
        """The processes that were asked to stop and their descendants, parents first, without unleak's snapshots."""
        family: dict[psutil.Process, None] = {}
        for root in self._asked:
            with contextlib.suppress(psutil.Error):
                if root not in family and _is_running(root):
                    family |= dict.fromkeys([root, *filter(_is_the_jobs, root.children(recursive=True))])
        return list(family)

    def _is_in_foreground(self, pid: int) -> bool:
        """False for a process that was meant to keep running, by `setsid`, `nohup` or a script's `&`."""
        return _group(pid) == self._group and _ignored(pid) <= self._ignored


def ignores_interrupt(pid: int) -> bool:
    return signal.SIGINT in _ignored(pid)


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False


def _is_the_jobs(process: psutil.Process) -> bool:
    with contextlib.suppress(OSError):
        return not is_copy(process.pid)
    return False


def _group(pid: int) -> int:
    with contextlib.suppress(OSError):
        return os.getpgid(pid)
    return 0


def _ignored(pid: int) -> set[int]:
    """Which of SIGHUP and SIGINT the process ignores. `nohup` and `&` cause that, and programs seldom do."""
    with contextlib.suppress(OSError, StopIteration), open(f"/proc/{pid}/status", "rb") as status:
        mask = next(int(line.split()[1], 16) for line in status if line.startswith(b"SigIgn:"))
        return {number for number in (signal.SIGHUP, signal.SIGINT) if mask >> number - 1 & 1}
    return set()
