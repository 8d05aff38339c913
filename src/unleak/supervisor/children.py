"""Finds the processes of a job that keep growing, by their resident memory alone."""

import contextlib
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import replace

import psutil

from unleak.judge.children import ChildGrowth, ChildHistory
from unleak.process.copies import is_copy
from unleak.supervisor import meter


def descendants(process: psutil.Process) -> Iterator[psutil.Process]:
    """Without this process, the copies, and all below them."""
    with contextlib.suppress(psutil.Error):
        left_out = {os.getpid()} - {process.pid}
        for child in process.children(recursive=True):  # each comes after its parent
            with contextlib.suppress(psutil.Error, OSError):
                if child.pid in left_out or child.ppid() in left_out or is_copy(child.pid):
                    left_out.add(child.pid)
                else:
                    yield child


class Children:
    def __init__(self, top: int) -> None:
        self.snapshots = 0  # taken in the job so far
        self._top = top
        self._living: dict[int, ChildHistory] = {}
        self._growing: deque[ChildGrowth] = deque(maxlen=100)
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._read_until_the_end, daemon=True)
        self._thread.start()

    def finish(self, seen: Collection[int] = ()) -> list[ChildGrowth]:
        """Without those that have been `seen` into."""
        self._is_over.set()
        self._thread.join()
        last = [growth for pid in self._living.keys() - set(seen) if (growth := self._judge(pid))]
        # Workers that are made anew for each epoch do not add up.
        return last or sorted((g for g in self._growing if g.pid not in seen), key=lambda growth: growth.gain)[-1:]

    def _read_until_the_end(self) -> None:
        """Finding the children means reading every process of the machine, so it is done less often."""
        started = next_search = time.monotonic()
        pids: set[int] = set()
        while not self._is_over.wait(meter.pause(started)):
            if self.snapshots and time.monotonic() >= next_search:
                before = time.thread_time()
                with contextlib.suppress(psutil.Error):
                    pids = {child.pid for child in descendants(psutil.Process(self._top))}
                next_search = time.monotonic() + 100 * (time.thread_time() - before)
            self._read_all(pids)

    def _read_all(self, pids: set[int]) -> None:
        for pid in self._living.keys() - pids:
            if growth := self._judge(pid):
                self._growing.append(growth)
        for pid in pids:
            if child := meter.read(pid, self._living.get(pid), self.snapshots):
                self._living[pid] = child

    def _judge(self, pid: int) -> ChildGrowth | None:
        growth = self._living.pop(pid).growth(self.snapshots)
        return growth and replace(growth, host=socket.gethostname())
