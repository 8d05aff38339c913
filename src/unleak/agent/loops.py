"""The loops that have been seen to run, as a tree, with how often each has."""

import itertools
import math
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import NamedTuple, final

from unleak.agent.codes import Code, Codes
from unleak.agent.levels import Levels
from unleak.agent.runners import Runners
from unleak.agent.spans import Span
from unleak.heap.authors import Author
from unleak.heap.young import Marker
from unleak.journal import source
from unleak.journal.lines import Line
from unleak.protocol import LoopState
from unleak.thresholds import pacing

_MOST_NESTS = 256
_PERIODS = 12
_keys = itertools.count(1)


class Progress(NamedTuple):
    """Where one thread stands. Its seconds leave out the time that unleak took."""

    seconds: float
    clock: int
    models: int
    backwards: int

    def work_since(self, before: "Progress") -> int:
        """2 if graphs were recorded, 1 if models were only called, and otherwise 0."""
        has_graphs = self.clock > before.clock or self.backwards > before.backwards
        return 2 if has_graphs else int(self.models > before.models)


@dataclass
class Costs:
    """Seconds that following a thread has taken."""

    tracing: float = 0.0  # in windows
    counting: float = 0.0  # between them


class Nest:
    """An outermost loop, as called from one place, and every loop inside it."""

    def __init__(self, caller: Span | None = None) -> None:
        self.key = next(_keys)
        self.caller = caller  # the program's line
        self.has_worked = False  # with a framework
        self.loops: dict[tuple[int, Span], TracedLoop] = {}
        self.marker: Marker | None = None
        self.snapshots = 0
        self.costs = Costs()
        self.runners = Runners()
        self.has_batches = False  # its steps are the items of batches, and compare only where one begins
        self.batch = 1  # the latest whose beginning was seen
        self.is_concurrent = False  # several threads or tasks run its steps
        self.work = 0  # as in a `Moment`
        self.start: Progress | None = None
        self.seconds = 0.0  # from its first tick to its latest

    @property
    def idle_machine_seconds(self) -> float:
        """Without the scheduler's pauses and the slow steps after each fork, which are most of a brief loop."""
        usual = max(loop.iterations * loop.usual_period for loop in list(self.loops.values()))
        return min(self.seconds, max(usual, self.seconds - pacing.DISTURBED_SECONDS))

    def states(self) -> dict[int, LoopState]:
        counted = {outer for loop in list(self.loops.values()) if loop.snapshots for outer in loop.lineage()}
        return {loop.key: loop.state() for loop in counted}


@final
class TracedLoop:
    def __init__(self, nest: Nest, parent: "TracedLoop | None", span: Span, in_model: bool) -> None:
        self.key = next(_keys)
        self.nest = nest
        self.parent = parent
        self.span = span
        self.in_model = in_model  # such as a loop over layers: part of a step, and never one itself
        self.is_marked = False  # the program has said that its iterations are the steps
        self.iterations = 0
        self.gaps = 0  # times that iterations were missed, and estimated
        self.passes = 0
        self.this_pass = 0
        self.longest_pass = 0
        self._entered_at = 0  # the iteration of the loop around it
        self._feeds_outer = False
        self.has_worked = False  # with a framework
        self.calls_model = False  # or backward. A loop that only saves may record graphs too
        self.has_ended = False  # its first pass
        self.is_checked = False  # no backward that could have used that pass's graphs went unseen
        self.marks: deque[int] = deque(maxlen=3)  # the framework's clock at the latest ticks
        self.period = 0.0
        self.shortest_period = math.inf  # which a pause by the scheduler does not spoil
        self._periods: deque[float] = deque(maxlen=_PERIODS)  # of the latest steps
        self.first: Progress | None = None  # at its first tick in the stretch
        self.latest: Progress | None = None
        self.stretch = -1
        self.seen = 0  # ticks in the stretch
        self._doubted = 0  # iterations before the stretch that the time suggests, but the framework's clock does not
        # For the pacer.
        self.is_outer = False  # a loop inside it had a snapshot in its first step
        self.is_idle = False
        self.own_passes = pacing.OWN_PASSES
        self.snapshots = 0
        self.due = pacing.FIRST_STEP
        self.burst = pacing.BURST_SNAPSHOTS
        self.gap = pacing.BURST_GAP
        self.trial_readings = pacing.TRIAL_READINGS
        self.extras = pacing.MOST_EXTRA
        self.alert_ends = 0
        self.last_snapshot = 0
        self.levels: Levels | None = None
        self.last_judged = (0, 0)  # the step and the level when a snapshot was last due
        self.rates: deque[float] = deque(maxlen=2)  # between the latest times that one was
        self.snapshot_levels: deque[int] = deque(maxlen=pacing.BURST_SNAPSHOTS)
        self.is_rising = False

    @property
    def steps_per_pass(self) -> int:
        return self.longest_pass if self.parent else self.iterations

    @property
    def usual_period(self) -> float:
        """The lower quartile."""
        periods = sorted(self._periods)
        return periods[len(periods) // 4] if periods and not self.nest.is_concurrent else self.period

    @property
    def turns_with_outer(self) -> bool:
        """Whether it only turns with the loop around it: it runs once, or is a generator that feeds that loop."""
        return self.parent is not None and (self.longest_pass < 2 or self._feeds_outer)

    def lineage(self) -> list["TracedLoop"]:
        return [self, *self.outer_loops()]

    def outer_loops(self) -> Iterator["TracedLoop"]:
        loop = self.parent
        while loop is not None:
            yield loop
            loop = loop.parent

    def enter(self, missed: int = 0) -> None:
        """A pass has begun, `missed` iterations ago."""
        self.passes += self.parent is not None or self.has_ended or not self.passes  # or it is only seen again
        self.this_pass = missed
        self._entered_at = self.parent.iterations if self.parent else 0
        self.iterations += missed

    def tick(self, stretch: int, now: Progress) -> None:
        """An iteration has ended. None is missed within one stretch."""
        ticks = 1
        if self.stretch != stretch:
            ticks, self._doubted = self._missed(now)
            self.stretch, self.seen, self.first = stretch, 0, now
            self.marks.clear()
        elif self.first and self.latest:
            # If the steps still move the clock, the time was a pause. If not, they had ceased to move it.
            ticks += self._doubted if now.clock == self.latest.clock else 0
            self._doubted = 0
            self._periods.append(now.seconds - self.latest.seconds)
            self.nest.work = max(self.nest.work, work := now.work_since(self.first))
            self.has_worked = self.has_worked or work > 0
            self.calls_model |= now.models > self.first.models or now.backwards > self.first.backwards
            self.period = max(now.seconds - self.first.seconds, 1e-9) / self.seen
            self.nest.is_concurrent = self.nest.is_concurrent or self.nest.runners.are_several
            self.shortest_period = self.period if self.nest.is_concurrent else min(self.shortest_period, self.period)
        if self.parent and self.this_pass and self.parent.iterations > self._entered_at:
            self._feeds_outer = True
        self.gaps += ticks > 1
        self.iterations += ticks
        self.seen += 1
        self.this_pass += 1
        self.longest_pass = max(self.longest_pass, self.this_pass)
        self.latest = now
        self.nest.start = self.nest.start or now
        self.nest.has_worked = self.nest.has_worked or self.has_worked
        self.nest.seconds = now.seconds - self.nest.start.seconds
        self.marks.append(now.clock)

    def _missed(self, now: Progress) -> tuple[int, int]:
        """The iterations since the last stretch, and how many more there may have been. Time gives too few, since
        traced ones are slower, or too many after a pause. The framework's clock gives them exactly, if each has moved
        it on by as much.
        """
        if not (self.latest and self.period):
            return 1, 0
        strides = {after - before for before, after in itertools.pairwise(self.marks)}
        stride = strides.pop() if len(strides) == 1 and len(self.marks) == self.marks.maxlen else 0
        by_clock = round((now.clock - self.latest.clock) / stride) if stride else 0
        by_time = round((now.seconds - self.latest.seconds) / self.period)
        if by_clock <= 0:
            return max(1, by_time), 0
        return by_clock, by_time - by_clock if by_time > pacing.PAUSED_FACTOR * by_clock else 0

    def state(self) -> LoopState:
        return LoopState(
            source.locate(self.span.file, self.span.header),
            self.parent and self.parent.key,
            self.iterations,
            self.steps_per_pass,
            self.passes,
            self.gaps,
            self.has_ended,
            self.is_checked,
            self.span.is_call,
            self.levels.history() if self.levels else (),
            self.span.scope if self.span.is_call else "",
            self.span.end,
        )


def marked_loop(file: str, line: int) -> TracedLoop:
    """One whose steps the program marks itself."""
    loop = TracedLoop(Nest(), None, Span(file, line, line, line, ""), in_model=False)
    loop.nest.loops[0, loop.span] = loop
    loop.is_marked = True
    loop.enter()
    return loop


@dataclass(slots=True)
class Calls:
    """Those of one function that one run of one line has made."""

    line: Line | None
    run: int
    count: int = 0
    before: Progress | None = None  # at the end of the call before
    is_judged: bool = False  # whether they are steps
    loop: TracedLoop | None = None


class LoopTree:
    """The loops of all threads. `chosen` limits them to the one that the user named."""

    def __init__(self, codes: Codes, chosen: Span | None) -> None:
        self._codes = codes
        self.chosen = chosen
        self.nests: dict[tuple[object, ...], Nest] = {}
        self.tasks: dict[Code, Calls] = {}  # of the functions that no line of the program calls
        self._repeated: dict[tuple[object, ...], Span] = {}  # by a function whose calls are steps, and its callers

    def find(self, frame: FrameType, span: Span) -> TracedLoop | None:
        """The loop `span` as `frame` runs it. The loops around it are read off the stack."""
        if self.chosen and (span[1:] != self.chosen[1:] or os.path.realpath(span.file) != self.chosen.file):
            return None
        callers: list[Span] = []
        loop: TracedLoop | None = None
        in_model = False
        # What called unleak, such as a notebook's kernel, is no part of the program that unleak was given.
        own = itertools.takewhile(lambda f: self._codes.of(f).author is not Author.UNLEAK, self._codes.stack(frame))
        stack = list(own)[::-1]
        for caller in stack[self._task_start(stack) :]:
            code = self._codes.of(caller)
            in_model = in_model or (code.activity is not None and loop is not None)
            spans = [] if self.chosen else code.spans_around(caller.f_lineno or 0)
            if caller is frame and span.is_call:
                self._repeated[code, *callers] = span
            if self._repeated and (repeated := self._repeated.get((code, *callers))):
                spans = [repeated, *spans]
            if caller is frame:
                spans = [*itertools.takewhile(lambda outer: outer is not span, spans), span]
            for outer in spans:
                nest = loop.nest if loop else self._nest([] if self.chosen else callers, outer)
                key = (loop.key if loop else 0, outer)
                loop = nest.loops.get(key) or nest.loops.setdefault(key, TracedLoop(nest, loop, outer, in_model))
            if code.author is Author.USER:
                line = caller.f_lineno or 0
                callers.append(Span(caller.f_code.co_filename, line, line, line, ""))
        return loop

    def _task_start(self, stack: list[FrameType]) -> int:
        """An event loop interleaves its tasks, so they are inside none of the loops that wait for them."""
        codes = map(self._codes.of, stack)
        tasks = (
            i
            for i, code in enumerate(codes)
            if code.is_coroutine and (code in self.tasks) and self.tasks[code].is_judged
        )
        return next(tasks, 0)

    def _nest(self, callers: list[Span], span: Span) -> Nest:
        place = (*callers, span)
        if place not in self.nests:
            if len(self.nests) >= _MOST_NESTS:
                del self.nests[next(iter(self.nests))]
            self.nests[place] = Nest(callers[-1] if callers else None)
        return self.nests[place]
