"""Graphs that a loop has built up are needed if a later backward uses them. This picks the calls to check."""

from collections import Counter

from unleak.agent.loops import TracedLoop
from unleak.thresholds import pacing


class BackwardChecks:
    def __init__(self) -> None:
        self.waiting: dict[TracedLoop, Counter[bool]] = {}  # with the calls so far, by whether they record a graph

    def loop_ended(self, loop: TracedLoop) -> None:
        if loop.levels and loop.levels.is_rising and loop.has_worked and loop.snapshots >= pacing.RISES:
            self.waiting[loop] = Counter()

    def due(self, records_graph: bool) -> list[TracedLoop]:
        """The loops for which this backward is to be checked. One that records a graph is seldom the last."""
        return [loop for loop, calls in self.waiting.items() if calls[records_graph] < pacing.BACKWARD_CHECKS]

    def checked(self, loop: TracedLoop, records_graph: bool) -> None:
        self.waiting[loop][records_graph] += 1
        if self.waiting[loop][False] == pacing.BACKWARD_CHECKS:
            self._conclude(loop)

    def saw_level(self, level: int) -> None:
        """Once most of the memory is free again, there is nothing left for a backward to use."""
        for loop in list(self.waiting):
            if loop.levels and 2 * level < loop.levels.at_snapshots[0] + loop.levels.at_snapshots[-1]:
                self._conclude(loop)

    def program_ended(self) -> None:
        for loop in list(self.waiting):
            self._conclude(loop)

    def _conclude(self, loop: TracedLoop) -> None:
        loop.is_checked = True
        del self.waiting[loop]
