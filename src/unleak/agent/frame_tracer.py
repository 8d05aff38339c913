"""Follows one frame: notes its lines in the journal, and sees its loops turn over."""

import itertools
import opcode
from types import FrameType
from typing import Any, Protocol

from unleak.agent.base import Agent
from unleak.agent.codes import Code, is_recursive, is_resumable
from unleak.agent.loops import Calls, LoopTree, Progress, TracedLoop
from unleak.agent.pacer import Pacer
from unleak.agent.repeats import Repeats
from unleak.agent.spans import Span
from unleak.heap import frames
from unleak.heap.authors import Author
from unleak.journal.lines import Line

CHECK_EVENTS = 3_000
_USER_LINE_EVENTS = 3
_HOT_ITERATIONS = 200
_PAUSES = {opcode.opmap["YIELD_VALUE"], opcode.opmap["RESUME"]}


class TracedThread(Protocol):
    """The part of a `ThreadTracer` that its frames use."""

    agent: Agent
    tree: LoopTree | None
    pacer: Pacer
    line: Line | None
    repeats: Repeats
    stretch: int
    events: int
    checked: int
    user_event: int
    is_open: bool

    def trace(self) -> None: ...
    def progress(self) -> Progress: ...
    def ended(self, loop: TracedLoop) -> None: ...
    def activity(self) -> int: ...
    def switch_to(self, line: Line | None) -> None: ...
    def tick(self, loop: TracedLoop) -> None: ...
    def check(self, frame: FrameType) -> None: ...
    def mute(self, frame: FrameType) -> None: ...
    def absorb(self, error: BaseException) -> bool: ...


class FrameTracer:
    """The local trace function of one frame."""

    __slots__ = (
        "_activity",
        "_caller",
        "_code",
        "_has_run",
        "_last_ticked",
        "_lines",
        "_loops",
        "_number",
        "_offset",
        "_paused_activity",
        "_paused_in",
        "_thread",
        "_ticked",
        "stretch",
    )

    def __init__(self, thread: TracedThread, code: Code, frame: FrameType) -> None:
        self.stretch = thread.stretch
        self._thread = thread
        self._code = code
        self._lines = thread.agent.journal.lines_of(code.code) if code.author is Author.USER else None
        self._caller = thread.line
        self._offset = frame.f_lasti
        self._number = frame.f_lineno or 0
        self._loops: list[TracedLoop] = []  # those that it is inside and that have ticked, innermost last
        self._paused_in: TracedLoop | None = None
        self._ticked = self._has_run = False
        self._activity = self._paused_activity = thread.activity()
        self._last_ticked: Span | None = None  # the loop that ticked last: its work is that of the loops around it too

    def begin(self, frame: FrameType) -> "FrameTracer":
        """A recursion's calls are counted as they begin, since none may return before the last has."""
        thread = self._thread
        if self._code.may_recurse and thread.tree and is_recursive(frame):
            self._count_call(frame, thread.repeats.recursed(self._code, self._caller, thread.tree), thread.tree)
        return self

    def resume(self, frame: FrameType) -> "FrameTracer":
        thread = self._thread
        self._caller = thread.line
        if self._code.is_coroutine:  # what other tasks did meanwhile is not its work
            self._activity += thread.activity() - self._paused_activity
            if self._lines is not None:
                thread.switch_to(self._lines.get(frame.f_lineno))
        return self

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        thread = self._thread
        if not thread.is_open or thread.stretch != self.stretch:
            return
        try:
            thread.events += 1
            if event == "line":
                self._on_line(frame)
            elif event == "return":
                self._on_return(frame)
        except BaseException as error:
            if not thread.absorb(error):
                raise

    def _on_line(self, frame: FrameType) -> None:
        thread, number, offset = self._thread, frame.f_lineno, frame.f_lasti
        if self._lines is not None:
            if thread.repeats.running:
                self._end_calls()
            line = self._lines.get(number)
            if line is None:
                line = self._lines.setdefault(number, Line(frame.f_code, number))
                thread.trace()  # it may lead anywhere
            thread.switch_to(line)
            thread.events += _USER_LINE_EVENTS
            thread.user_event = thread.events
            thread.agent.journal.order += 1
            line.note(frame, thread.agent.journal.order)
        while self._loops and not self._loops[-1].span.covers(number):
            self._leave()
        self._ticked = False
        # A loop on one line first jumps back to a place that lies after the one at which that line began.
        if (offset <= self._offset or self._repeats_line(number)) and thread.tree:
            self._jumped_back(frame, number, thread.tree)
        self._offset, self._number, self._has_run = offset, number, True
        if thread.events - thread.checked > CHECK_EVENTS and thread.is_open:
            thread.check(frame)

    def _repeats_line(self, number: int) -> bool:
        if not (number == self._number and self._has_run) or self._lines is None or is_resumable(self._code.code):
            return False
        return any(span.header == span.end for span in self._code.spans_around(number))

    def _on_return(self, frame: FrameType) -> None:
        thread, can_pause = self._thread, is_resumable(frame.f_code)
        if self._lines is not None and thread.repeats.running:
            self._end_calls()
        if is_paused := can_pause and frame.f_code.co_code[frame.f_lasti] in _PAUSES:
            self._paused_activity = thread.activity()
            self._leave_comprehension()
        while self._loops and not is_paused:
            self._leave()
        if self._lines is not None:
            thread.switch_to(self._caller)
            if self._code.may_recurse:
                if is_recursive(frame):
                    return
                if loop := thread.repeats.end_recursion(self._code):
                    thread.ended(loop)
            if not (thread.tree and thread.is_open):
                return
            if not can_pause or (self._code.is_coroutine and not (is_paused or self._is_awaited(frame))):
                caller = None if can_pause else self._caller
                self._count_call(frame, thread.repeats.returned(self._code, caller, thread.tree), thread.tree)

    def _leave_comprehension(self) -> None:
        """Python 3.12 inlines it, so no line says that it has ended. One that has never paused before has."""
        loop = self._loops[-1] if self._loops and self._code.is_coroutine else None
        if loop and loop.span.is_comprehension and self._paused_in is not loop and loop.this_pass > 1:
            self._leave()
        self._paused_in = self._loops[-1] if self._loops else None

    def _is_awaited(self, frame: FrameType) -> bool:
        """By the program, and so is no task of its own."""
        codes = self._thread.agent.codes
        callers = itertools.takewhile(lambda code: is_resumable(code.code), map(codes.of, frames.stack(frame.f_back)))
        return any(code.author is Author.USER for code in callers)

    def _count_call(self, frame: FrameType, calls: Calls, tree: LoopTree) -> None:
        thread = self._thread
        if calls.count > 1 and not calls.is_judged:
            thread.repeats.recognise(calls, frame, tree, thread.progress())
        if loop := calls.loop:
            thread.tick(loop)
            # The first calls can mislead, so ask again before each snapshot, when more readings of the meter are in.
            is_checked = loop.this_pass == _HOT_ITERATIONS or (
                loop.this_pass > _HOT_ITERATIONS and loop.iterations + 1 == loop.due
            )
            if calls.line and is_checked and thread.pacer.is_idle(loop):  # such as a key for sorting
                calls.loop = None
                thread.ended(loop)

    def _end_calls(self) -> None:
        assert self._lines is not None
        if line := self._lines.get(self._number):
            for loop in self._thread.repeats.leave(line):
                self._thread.ended(loop)

    def _jumped_back(self, frame: FrameType, number: int, tree: LoopTree) -> None:
        thread = self._thread
        is_bookkeeping = False  # as most of a library's loops are
        if self._lines is None and not tree.chosen:
            before, self._activity = self._activity, thread.activity()
            is_bookkeeping = before == self._activity
            if is_bookkeeping and self._last_ticked is None and not self._code.counted_loops:
                return
        span = self._code.repeated_by(self._number, number)
        if span is None:
            return
        is_around = self._last_ticked and span.header < self._last_ticked.header <= span.end
        if is_bookkeeping and not (is_around or span in self._code.counted_loops):
            return
        self._last_ticked = span
        while self._loops and self._loops[-1].span.header > span.header:
            self._leave()
        if not self._loops or self._loops[-1].span is not span:
            if (entered := tree.find(frame, span)) is None:
                return
            entered.enter()
            self._loops.append(entered)
        loop = self._loops[-1]
        self._ticked = True
        thread.tick(loop)
        if loop.this_pass == _HOT_ITERATIONS and thread.is_open and not tree.chosen and self._is_hot(loop):
            self._code.is_hot = loop.parent is not None
            thread.switch_to(self._caller)
            thread.trace()  # for what follows it
            thread.mute(frame)

    def _is_hot(self, loop: TracedLoop) -> bool:
        """A function that is nothing but one long, idle loop is not worth following."""
        code = self._code.code
        is_alone = all(loop.span.covers(span.header) for span in self._code.spans)
        can_end = code.co_name != "<module>" and (code.co_name == "<genexpr>" or not is_resumable(code))
        return is_alone and can_end and not loop.snapshots and self._thread.pacer.is_idle(loop)

    def _leave(self) -> None:
        thread, loop = self._thread, self._loops.pop()
        if not self._ticked and thread.is_open:  # `break`, or a `while` test: the last iteration never jumped back
            thread.tick(loop)
        self._ticked = False
        thread.ended(loop)
