"""The loops that have been seen to run, as a tree, with how often each has."""

import itertools
import math
import os
from collections import deque
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple, final

from unleak.diagnosis import source
from unleak.diagnosis.snapshot import LoopState
from unleak.heap import frames
from unleak.heap.authors import Author
from unleak.heap.young import Marker
from unleak.watcher.codes import Codes
from unleak.watcher.spans import Span

_MOST_NESTS = 256
_keys = itertools.count(1)


class Progress(NamedTuple):
    """Where one thread stands. Its seconds leave out the time that unleak took."""

    seconds: float
    clock: int
    models: int
    backwards: int


class Nest:
    """An outermost loop, as called from one place, and every loop inside it."""

    def __init__(self) -> None:
        self.key = next(_keys)
        self.loops: dict[tuple[int, Span], Loop] = {}
        self.marker: Marker | None = None
        self.snapshots = 0
        self.is_judged = False  # a window has run its course in it
        self.start: Progress | None = None

    def states(self) -> dict[int, LoopState]:
        counted = {outer for loop in self.loops.values() if loop.snapshots for outer in loop.lineage()}
        return {loop.key: loop.state() for loop in counted}


@final
class Loop:
    def __init__(self, nest: Nest, parent: "Loop | None", span: Span, in_model: bool) -> None:
        self.key = next(_keys)
        self.nest = nest
        self.parent = parent
        self.span = span
        self.in_model = in_model  # such as a loop over layers: part of a step, and never one itself
        self.is_marked = False  # the program has said that its iterations are the steps
        self.iterations = 0
        self.this_pass = 0
        self.longest_pass = 0
        self.marks: deque[int] = deque(maxlen=3)  # the framework's clock at the latest ticks
        self.period = 0.0
        self.shortest_period = math.inf  # which a pause by the scheduler does not spoil
        self.first: Progress | None = None  # at its first tick in the window
        self.latest: Progress | None = None
        self.window = -1
        self.seen = 0  # ticks in the window
        # For the pacer.
        self.snapshots = 0
        self.due = 0
        self.burst = 0
        self.last_snapshot = 0
        self.levels: deque[int] = deque(maxlen=4)
        self.is_rising = False
        self.restarts = 0

    @property
    def steps_per_pass(self) -> int:
        return self.longest_pass if self.parent else self.iterations

    def lineage(self) -> Iterator["Loop"]:
        loop: Loop | None = self
        while loop is not None:
            yield loop
            loop = loop.parent

    def tick(self, window: int, now: Progress) -> None:
        """An iteration has ended."""
        ticks = 1
        if self.window != window:
            ticks = max(1, round(self._missed(now)))
            self.window, self.seen, self.first = window, 0, now
            self.marks.clear()
        elif self.first:
            self.period = max(now.seconds - self.first.seconds, 1e-9) / self.seen
            self.shortest_period = min(self.shortest_period, self.period)
        self.iterations += ticks
        self.seen += 1
        self.this_pass += 1
        self.longest_pass = max(self.longest_pass, self.this_pass)
        self.latest = now
        self.marks.append(now.clock)

    def _missed(self, now: Progress) -> float:
        """The iterations since the last window. Time gives too few, since traced ones are slower. The framework's
        clock gives them exactly, if each has moved it on by as much.
        """
        if not (self.latest and self.period):
            return 0
        strides = {after - before for before, after in itertools.pairwise(self.marks)}
        stride = strides.pop() if len(strides) == 1 and len(self.marks) == self.marks.maxlen else 0
        by_clock = (now.clock - self.latest.clock) / stride if stride else 0
        return max((now.seconds - self.latest.seconds) / self.period, by_clock)

    def state(self) -> LoopState:
        location = source.locate(self.span.file, self.span.header)
        return LoopState(location, self.parent and self.parent.key, self.iterations, self.steps_per_pass)


class LoopTree:
    """One thread's loops. `chosen` limits them to the one that the user named."""

    def __init__(self, codes: Codes, chosen: Span | None) -> None:
        self._codes = codes
        self.chosen = chosen
        self._nests: dict[tuple[object, ...], Nest] = {}

    def find(self, frame: FrameType, span: Span) -> Loop | None:
        """The loop `span` as `frame` runs it. The loops around it are read off the stack."""
        if self.chosen and (span[1:] != self.chosen[1:] or os.path.realpath(span.file) != self.chosen.file):
            return None
        callers: list[object] = []
        loop: Loop | None = None
        in_model = False
        # What called unleak, such as a notebook's kernel, is no part of the program that unleak was given.
        stack = itertools.takewhile(lambda f: self._codes.of(f).author is not Author.UNLEAK, frames.stack(frame))
        for caller in reversed(list(stack)):
            code = self._codes.of(caller)
            in_model = in_model or (code.activity is not None and loop is not None)
            spans = [] if self.chosen else code.spans_around(caller.f_lineno or 0)
            if caller is frame:
                spans = [*itertools.takewhile(lambda outer: outer is not span, spans), span]
            for outer in spans:
                nest = loop.nest if loop else self._nest((outer,) if self.chosen else (*callers, outer))
                key = (loop.key if loop else 0, outer)
                loop = nest.loops.get(key) or nest.loops.setdefault(key, Loop(nest, loop, outer, in_model))
            if code.author is Author.USER:
                callers += (caller.f_code.co_filename, caller.f_lineno)
        return loop

    def _nest(self, place: tuple[object, ...]) -> Nest:
        if place not in self._nests:
            if len(self._nests) >= _MOST_NESTS:
                del self._nests[next(iter(self._nests))]
            self._nests[place] = Nest()
        return self._nests[place]
