"""Copies a running program's memory now and then, so that it can be searched once the program has ended.

Only at the end is it known what grew, and by then the program has freed its local variables or has been killed.
"""

import shutil
import tempfile
import time

from unleak.native.copies import MemoryCopy
from unleak.native.heaptrack import Recorder
from unleak.native.judge.suspects import SHORTEST_LEAK_SECONDS
from unleak.process.meters import free_memory
from unleak.session import tracing
from unleak.supervisor import stopping
from unleak.thresholds import native as thresholds


class Copier:
    """Keeps a few copies, since the last may show a program that is already cleaning up."""

    def __init__(self, pid: int, recorder: Recorder) -> None:
        self.copies: list[MemoryCopy] = []
        self.fault = "" if tracing.IS_SUPPORTED else "it can pause a program only on x86-64"
        self._pid, self._recorder = pid, recorder
        self._started = self._work_began = self._tried = self._counted = time.monotonic()
        self._stacks, self._spent = 0, 0.0

    def copy_if_due(self) -> None:
        now = time.monotonic()
        if now - self._counted < SHORTEST_LEAK_SECONDS / 2 or not tracing.IS_SUPPORTED:
            return
        is_starting = self._recorder.stacks - self._stacks > thresholds.NEW_STACKS_PER_SECOND * (now - self._counted)
        self._stacks, self._counted = self._recorder.stacks, now
        # Two copies fall within the shortest growth that counts as a leak, so the later one has half of its blocks.
        gap = thresholds.CERTAIN_SHARE / 2 * (now - self._work_began)
        if is_starting:  # this may still be the work, so one copy must fall within such growth
            self._work_began, gap = now, thresholds.CERTAIN_SHARE * (now - self._started)
        is_affordable = self._spent <= thresholds.COPY_TIME_SHARE * (now - self._started)
        if is_affordable and now - self._tried >= max(SHORTEST_LEAK_SECONDS, gap):
            try:
                self._copy()
            except OSError as error:
                self.fault = f"the program could not be paused to copy its memory ({error.strerror})"
            self._tried = self._counted = time.monotonic()
            self._spent += self._tried - now

    def _copy(self) -> None:
        room = min(free_memory(), shutil.disk_usage(tempfile.gettempdir()).free)  # the folder may be in memory
        most = int(thresholds.COPY_ROOM_SHARE * room)
        self.copies.append(stopping.while_stopped(self._pid, lambda threads: MemoryCopy(self._recorder, threads, most)))
        if len(self.copies) > thresholds.COPIES_KEPT:
            self.copies.pop(self._least_useful()).file.close()

    def _least_useful(self) -> int:
        """The copy to drop: one from start-up, or else the one closest to its neighbours. Never the last whole one."""
        times = [self._work_began, *(copy.time for copy in self.copies)]
        whole = [index for index, copy in enumerate(self.copies) if copy.is_whole][-1:]

        def gap(index: int) -> float:
            before, own, after = times[index : index + 3]
            return 0 if own < self._work_began else (after - before) / (times[-1] - before)

        return min((index for index in range(len(self.copies) - 1) if index not in whole), key=gap)

    def close(self) -> None:
        while self.copies:
            self.copies.pop().file.close()
