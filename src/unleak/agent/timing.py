"""How long a loop's steps take, which tells how many went by while the tracer was closed."""

import itertools
import math
from collections import deque
from typing import NamedTuple

from unleak.thresholds import pacing


class Progress(NamedTuple):
    """How far one thread has come."""

    seconds: float  # without the time that unleak took
    nodes: int  # the framework's count of the graph nodes that the thread has made
    models: int  # calls of a model
    backwards: int

    def work_since(self, before: "Progress") -> int:
        """2 if graphs were recorded, 1 if models were only called, and otherwise 0."""
        has_graphs = self.nodes > before.nodes or self.backwards > before.backwards
        return 2 if has_graphs else int(self.models > before.models)


class StepTiming:
    def __init__(self) -> None:
        self.stretch = -1
        self.seen = 0  # steps in this stretch
        self.first: Progress | None = None  # at the end of the first of them
        self.latest: Progress | None = None
        self.node_counts: deque[int] = deque(maxlen=3)  # at the ends of the latest steps
        self.period = 0.0  # the mean time of a step in this stretch
        self.shortest_period = math.inf  # which a pause by the scheduler does not spoil
        self._periods: deque[float] = deque(maxlen=pacing.FEWEST_STEPS)
        self._doubted = 0  # missed steps that the time suggests, but the count of nodes does not

    @property
    def usual_period(self) -> float:
        """The lower quartile of the latest steps."""
        periods = sorted(self._periods)
        return periods[len(periods) // 4] if periods else self.period

    def add(self, stretch: int, now: Progress, is_concurrent: bool) -> int:
        """A step has ended. Returns the number of steps since the last call, which is an estimate in a new stretch."""
        steps = 1
        if self.stretch != stretch:
            steps, self._doubted = self._missed(now)
            self.stretch, self.seen, self.first = stretch, 0, now
            self.node_counts.clear()
        elif self.first and self.latest:
            # If steps still make nodes, the extra time was a pause. If not, it went on steps that made none.
            steps += self._doubted if now.nodes == self.latest.nodes else 0
            self._doubted = 0
            self._periods.append(now.seconds - self.latest.seconds)
            self.period = max(now.seconds - self.first.seconds, 1e-9) / self.seen
            self.shortest_period = self.period if is_concurrent else min(self.shortest_period, self.period)
        self.seen += 1
        self.latest = now
        self.node_counts.append(now.nodes)
        return steps

    def _missed(self, now: Progress) -> tuple[int, int]:
        """The steps since the last stretch, and how many more there may have been.

        Time gives too few, since traced steps are slower, or too many after a pause. The count of graph nodes gives
        them exactly, if every step makes the same number.
        """
        if not (self.latest and self.period):
            return 1, 0
        strides = {after - before for before, after in itertools.pairwise(self.node_counts)}
        stride = strides.pop() if len(strides) == 1 and len(self.node_counts) == self.node_counts.maxlen else 0
        by_nodes = round((now.nodes - self.latest.nodes) / stride) if stride else 0
        by_time = round((now.seconds - self.latest.seconds) / self.period)
        if by_nodes <= 0:
            return max(1, by_time), 0
        return by_nodes, by_time - by_nodes if by_time > pacing.PAUSED_FACTOR * by_nodes else 0
