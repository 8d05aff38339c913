"""Looks at the running process for what heaptrack does not record: child processes, an `exec`, load addresses."""

import contextlib
import os
from collections import Counter

import psutil

from unleak.native.events import ChildUsage
from unleak.native.modules import Modules


class RunningProcess:
    def __init__(self, pid: int, executable: str) -> None:
        self.pid = pid
        self.successor = ""  # the executable that took over the process
        self.modules = Modules()
        self._process = psutil.Process(pid)
        self._executable = os.path.realpath(executable)
        self._looks = self._looks_with_children = 0
        self._names: Counter[str] = Counter()
        self._own_seconds = self._child_seconds = 0.0

    def look(self) -> None:
        with contextlib.suppress(psutil.Error, OSError):
            running = os.readlink(f"/proc/{self._process.pid}/exe")  # psutil would give its first answer again
            if running.removesuffix(" (deleted)") != self._executable:
                self.successor = running
            self.modules.look(self._process.pid)
            children = self._descendants()
            self._looks += 1
            self._looks_with_children += bool(children)
            times = self._process.cpu_times()
            self._own_seconds = times.user + times.system
            seconds = times.children_user + times.children_system
            for child in children:
                with contextlib.suppress(psutil.Error):
                    self._names[child.name()] += 1
                    seconds += sum(child.cpu_times()[:4])
            self._child_seconds = max(self._child_seconds, seconds)

    @property
    def is_running(self) -> bool:
        with contextlib.suppress(psutil.Error):
            is_zombie = self._process.status() == psutil.STATUS_ZOMBIE and self._process.num_threads() == 1
            return self._process.is_running() and not is_zombie
        return False

    def _descendants(self) -> list[psutil.Process]:
        try:
            return self._process.children(recursive=True)
        except psutil.Error:
            return []

    @property
    def children(self) -> ChildUsage:
        name = max(self._names, key=self._names.__getitem__, default="")
        return ChildUsage(name, self._looks_with_children / max(1, self._looks), self._child_seconds, self._own_seconds)
