"""Finds steps where Python runs no loop: the calls of a function that `map`, a pool, a server, C or itself repeats."""

import itertools
from types import FrameType
from typing import Any

from unleak.agent.codes import Code, Codes, is_recursive
from unleak.agent.loops import Calls, LoopTree, TracedLoop
from unleak.agent.recorder import HOT_ITERATIONS, TraceRecorder
from unleak.agent.spans import Span
from unleak.heap import frames
from unleak.thresholds import pacing


class Repeats:
    """Of one thread. A `line_event` stands for one run of the user's line that makes the calls. 0 is no line."""

    def __init__(self, recorder: TraceRecorder[Any], codes: Codes) -> None:
        self._recorder, self._codes = recorder, codes
        self.forget()

    def forget(self) -> None:
        self.running: list[Calls] = []  # those that count as steps, and whose line is still running
        self._calls: dict[Code, Calls] = {}
        self._recursions: dict[Code, Calls] = {}
        self._working: set[Code] = set()  # the functions that have been seen to use a framework

    def on_call(self, frame: FrameType, code: Code, line_event: int, tree: LoopTree) -> None:
        """Recursive calls are counted as they begin, since none may return before the last one has begun."""
        if not is_recursive(frame):
            return
        if (calls := self._recursions.get(code)) is None:
            # Where the outermost calls are the steps, the inner ones are not.
            is_inner = any(outer and outer.loop for outer in (self._calls.get(code), tree.tasks.get(code)))
            calls = self._recursions[code] = Calls(line_event, is_judged=is_inner)
        self._count(calls, frame, tree)

    def on_return(self, frame: FrameType, code: Code, line_event: int, tree: LoopTree | None) -> None:
        if code.may_recurse:
            if is_recursive(frame):
                return
            if (recursion := self._recursions.pop(code, None)) and recursion.loop:
                self._recorder.on_loop_exit(recursion.loop)
        if tree is None:
            return
        if code.is_resumable:
            if not code.is_coroutine or code.is_pausing(frame) or self._is_awaited(frame):
                return
            line_event = 0
        known = self._calls if line_event else tree.tasks  # calls that no line makes add up over all threads
        calls = known.get(code)
        if calls is None or calls.line_event != line_event:
            calls = known[code] = Calls(line_event)
        self._count(calls, frame, tree)

    def on_line_end(self, line_event: int) -> None:
        ended = [calls.loop for calls in self.running if calls.line_event == line_event and calls.loop]
        self.running = [calls for calls in self.running if calls.line_event != line_event]
        for loop in ended:
            self._recorder.on_loop_exit(loop)

    def _count(self, calls: Calls, frame: FrameType, tree: LoopTree) -> None:
        calls.count += 1
        if calls.count > 1 and not calls.is_judged:
            self._judge(calls, frame, tree)
        if loop := calls.loop:
            self._recorder.on_step(loop, frame)
            # The first calls can mislead, so ask again before each snapshot, when memory has been read more often.
            is_asked = loop.this_pass == HOT_ITERATIONS or (
                loop.this_pass > HOT_ITERATIONS and loop.iterations + 1 == loop.schedule.due
            )
            if calls.line_event and is_asked and self._recorder.is_idle(loop):  # such as a key for sorting
                calls.loop = None
                self._recorder.on_loop_exit(loop)

    def _judge(self, calls: Calls, frame: FrameType, tree: LoopTree) -> None:
        """Give the calls a loop, if they are steps. It takes one call after the warm-up to see what a call does."""
        before, now = calls.before, self._recorder.progress()
        calls.before = now
        if before is None or calls.count <= pacing.FIRST_STEP:
            return
        code, calls.is_judged = self._codes.of(frame), True
        if calls is self._recursions.get(code):
            first = next(itertools.filterfalse(is_recursive, frames.stack(frame)))
            if self._are_steps(first, has_worked=False):  # within a loop, a recursion is part of one step
                self._begin(calls, first, code.recursion_span, tree)
            return
        if now.work_since(before):
            self._working.add(code)  # a later call between windows may not show it
        is_step = code.is_coroutine or self._are_steps(frame, code in self._working)
        if is_step and (loop := self._begin(calls, frame, code.call_span, tree)):
            loop.nest.is_concurrent = loop.nest.is_concurrent or code.is_coroutine
            if calls.line_event:
                self.running.append(calls)
            else:
                loop.nest.has_batches = any(self._codes.of(f).starts_batch for f in self._codes.stack(frame))

    def _begin(self, calls: Calls, frame: FrameType, span: Span, tree: LoopTree) -> TracedLoop | None:
        if loop := tree.find(frame, span):
            loop.enter(missed=calls.count - 1)
            calls.loop = loop
            self._codes.follow_stack(frame, ())
        return loop

    def _are_steps(self, frame: FrameType, has_worked: bool) -> bool:
        """Calls that a model or a library's loop makes are no steps. Inside the user's loop they need a framework."""
        is_direct = True
        for caller in self._codes.stack(frame.f_back):
            code = self._codes.of(caller)
            is_direct = is_direct and not code.is_users
            if code.activity or (code.spans_around(caller.f_lineno or 0) and (is_direct or not has_worked)):
                return False
        return True

    def _is_awaited(self, frame: FrameType) -> bool:
        """Whether the user's code awaits this coroutine, which is then no task of its own."""
        callers = map(self._codes.of, frames.stack(frame.f_back))
        return any(code.is_users for code in itertools.takewhile(lambda code: code.is_resumable, callers))
