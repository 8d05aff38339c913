"""Finds steps where Python runs no loop: a function that `map`, a pool, a server, C or itself keeps calling."""

import itertools
from types import FrameType

from unleak.agent.codes import Code, Codes, is_recursive
from unleak.agent.loops import Calls, LoopTree, Progress, TracedLoop
from unleak.agent.spans import Span
from unleak.heap import frames
from unleak.heap.authors import Author
from unleak.journal.lines import Line
from unleak.thresholds import pacing


class Repeats:
    def __init__(self, codes: Codes) -> None:
        self.running: list[Calls] = []  # those that are loops, and whose line has not been left
        self._codes = codes
        self._calls: dict[Code, Calls] = {}
        self._recursions: dict[Code, Calls] = {}
        self._working: set[Code] = set()

    def returned(self, code: Code, line: Line | None, tree: LoopTree) -> Calls:
        """The calls so far. Those that no `line` has made are counted together, in whichever thread."""
        known, run = (self._calls, line.runs) if line else (tree.tasks, 0)
        calls = known.get(code)
        if calls is None or calls.line is not line or calls.run != run:
            calls = known[code] = Calls(line, run)
        calls.count += 1
        return calls

    def recursed(self, code: Code, line: Line | None, tree: LoopTree) -> Calls:
        """The calls that a function has made of itself. They are no steps where its outermost calls are."""
        if (calls := self._recursions.get(code)) is None:
            is_inner = any(outer and outer.loop for outer in (self._calls.get(code), tree.tasks.get(code)))
            calls = self._recursions[code] = Calls(line, 0, is_judged=is_inner)
        calls.count += 1
        return calls

    def end_recursion(self, code: Code) -> TracedLoop | None:
        calls = self._recursions.pop(code, None)
        return calls.loop if calls else None

    def recognise(self, calls: Calls, frame: FrameType, tree: LoopTree, now: Progress) -> None:
        """Give the calls a loop, if they are steps."""
        before, calls.before = calls.before, now
        if before is None or calls.count < pacing.FEWEST_CALLS:
            return
        code, calls.is_judged = self._codes.of(frame), True
        if calls is self._recursions.get(code):
            first = next(itertools.filterfalse(is_recursive, frames.stack(frame)))
            if self._are_steps(first, has_worked=False):  # within a loop, a recursion is part of one step
                self._begin(calls, first, code.recursion_span, tree)
            return
        if now.work_since(before):
            self._working.add(code)  # which a call between windows may not show
        is_step = code.is_coroutine or self._are_steps(frame, code in self._working)
        if is_step and (loop := self._begin(calls, frame, code.call_span, tree)):
            loop.nest.is_concurrent = loop.nest.is_concurrent or code.is_coroutine
            if calls.line:
                self.running.append(calls)
            else:
                loop.nest.has_batches = any(self._codes.of(f).starts_batch for f in self._codes.stack(frame))

    def leave(self, line: Line | None) -> list[TracedLoop]:
        """The loops that end with this line."""
        ended = [calls.loop for calls in self.running if calls.line is line and calls.loop]
        self.running = [calls for calls in self.running if calls.line is not line]
        return ended

    def _begin(self, calls: Calls, frame: FrameType, span: Span, tree: LoopTree) -> TracedLoop | None:
        if loop := tree.find(frame, span):
            loop.enter(missed=calls.count - 1)
            calls.loop = loop
            self._codes.follow_stack(frame, ())
        return loop

    def _are_steps(self, frame: FrameType, has_worked: bool) -> bool:
        """Not if a library's loop makes them, or a model. Inside another loop, only if they do a framework's work."""
        is_direct = True
        for caller in self._codes.stack(frame.f_back):
            code = self._codes.of(caller)
            is_direct = is_direct and code.author is not Author.USER
            if code.activity or (code.spans_around(caller.f_lineno or 0) and (is_direct or not has_worked)):
                return False
        return True
