"""The loops that have been seen to run, as a tree, with the steps of each.

A step is one iteration. A pass is one run of a loop from start to end. A nest is an outer loop with all inside it.
"""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import final

from unleak.agent.account import Costs
from unleak.agent.codes import Code, Codes
from unleak.agent.levels import Levels
from unleak.agent.runners import Runners
from unleak.agent.schedule import Schedule
from unleak.agent.spans import Span
from unleak.agent.timing import Progress, StepTiming
from unleak.heap.authors import Author
from unleak.heap.young import Marker
from unleak.journal import source
from unleak.protocol import LoopState
from unleak.thresholds import pacing

_MOST_NESTS = 256
_keys = itertools.count(1)


class Nest:
    """An outermost loop, as called from one place, and every loop inside it."""

    def __init__(self, caller: Span | None = None) -> None:
        self.key = next(_keys)
        self.caller = caller  # the program's line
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
        self.seconds = 0.0  # from the end of its first step to that of its latest

    @property
    def has_worked(self) -> bool:
        """Whether its steps use a framework."""
        return self.work > 0

    @property
    def idle_machine_seconds(self) -> float:
        """Its time without the scheduler's pauses and the slow steps after each fork, which dominate a brief loop."""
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
        self.has_worked = False  # its steps use a framework
        self.calls_model = False  # or backward. A loop that only saves may record graphs too
        self.has_ended = False  # its first pass is over
        self.is_checked = False  # every backward that could have used that pass's graphs has been seen
        self.snapshots = 0
        self.unseen_gain = 0  # as in a `LoopState`. Only an outermost loop has one
        self.timing = StepTiming()
        self.schedule = Schedule()
        self.levels: Levels | None = None  # until its memory is first read

    @property
    def place(self) -> tuple[str, int]:
        return self.span.file, self.span.header

    @property
    def steps_per_pass(self) -> int:
        return self.longest_pass if self.parent else self.iterations

    @property
    def usual_period(self) -> float:
        return self.timing.period if self.nest.is_concurrent else self.timing.usual_period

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
        """Called when a pass is first seen, which began `missed` iterations ago."""
        self.passes += self.parent is not None or self.has_ended or not self.passes  # or it is only seen again
        self.this_pass = missed
        self._entered_at = self.parent.iterations if self.parent else 0
        self.iterations += missed

    def count_step(self, stretch: int, now: Progress) -> None:
        """Called when an iteration ends. In a new stretch, those that were missed are estimated."""
        nest, timing = self.nest, self.timing
        if stretch == timing.stretch and (first := timing.first):
            nest.work = max(nest.work, work := now.work_since(first))
            nest.is_concurrent = nest.is_concurrent or nest.runners.are_several
            self.has_worked = self.has_worked or work > 0
            self.calls_model |= now.models > first.models or now.backwards > first.backwards
        else:
            self.lineage()[-1].unseen_gain = 0
        steps = timing.add(stretch, now, nest.is_concurrent)
        if self.parent and self.this_pass and self.parent.iterations > self._entered_at:
            self._feeds_outer = True
        self.gaps += steps > 1
        self.iterations += steps
        self.this_pass += 1
        self.longest_pass = max(self.longest_pass, self.this_pass)
        nest.start = nest.start or now
        nest.seconds = now.seconds - nest.start.seconds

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
            {name: levels.history() for name, levels in list(self.levels.apart.items())} if self.levels else {},
            self.unseen_gain,
        )


def marked_loop(file: str, line: int) -> TracedLoop:
    """A loop whose steps the program ends itself, as with `unleak.step()`."""
    loop = TracedLoop(Nest(), None, Span(file, line, line, line, ""), in_model=False)
    loop.nest.loops[0, loop.span] = loop
    loop.is_marked = True
    loop.enter()
    return loop


@dataclass(slots=True)
class Calls:
    """The calls of one function that one run of one line has made."""

    line_event: int  # the tracer's number for that run, or 0 if no line of the user's makes the calls
    count: int = 0
    before: Progress | None = None  # at the end of the call before
    is_judged: bool = False  # it has been decided whether they are steps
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
            if code.is_users:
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
