"""Follows one frame: notes its lines in the journal, and sees its loops turn over."""

import opcode
from types import FrameType
from typing import TYPE_CHECKING, Any

from unleak.diagnosis.journal import Line
from unleak.heap.authors import Author
from unleak.watcher.codes import Code, is_resumable
from unleak.watcher.loops import Loop, LoopTree
from unleak.watcher.spans import Span

if TYPE_CHECKING:
    from unleak.watcher.tracer import ThreadTracer

CHECK_EVENTS = 3_000
_USER_LINE_EVENTS = 3
_HOT_ITERATIONS = 200
_PAUSES = {opcode.opmap["YIELD_VALUE"], opcode.opmap["RESUME"]}


class FrameTracer:
    """The local trace function of one frame."""

    __slots__ = (
        "_activity",
        "_caller",
        "_code",
        "_last_ticked",
        "_lines",
        "_loops",
        "_number",
        "_offset",
        "_thread",
        "_ticked",
        "window",
    )

    def __init__(self, thread: "ThreadTracer", code: Code, frame: FrameType) -> None:
        self.window = thread.window
        self._thread = thread
        self._code = code
        self._lines = thread.host.journal.lines_of(code.code) if code.author is Author.USER else None
        self._caller = thread.line
        self._offset = frame.f_lasti
        self._number = frame.f_lineno or 0
        self._loops: list[Loop] = []  # those that it is inside and that have ticked, innermost last
        self._ticked = False
        self._activity = thread.activity()
        self._last_ticked: Span | None = None  # the loop that ticked last: its work is that of the loops around it too

    def resume(self) -> "FrameTracer":
        self._caller = self._thread.line
        return self

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        thread = self._thread
        if not thread.is_open or thread.window != self.window:
            return
        try:
            thread.events += 1
            if event == "line":
                self._on_line(frame)
            elif event == "return":
                self._on_return(frame)
        except BaseException as error:
            if not thread.survive(error):
                raise

    def _on_line(self, frame: FrameType) -> None:
        thread, number, offset = self._thread, frame.f_lineno, frame.f_lasti
        if self._lines is not None:
            line = self._lines.get(number) or self._lines.setdefault(number, Line(frame.f_code, number))
            thread.switch_to(line)
            thread.events += _USER_LINE_EVENTS
            thread.user_event = thread.events
            thread.host.journal.order += 1
            line.note(frame, thread.host.journal.order)
        while self._loops and not self._loops[-1].span.covers(number):
            self._leave()
        self._ticked = False
        if offset <= self._offset and thread.tree:
            self._jumped_back(frame, number, thread.tree)
        self._offset, self._number = offset, number
        if thread.events - thread.checked > CHECK_EVENTS and thread.is_open:
            thread.check(frame)

    def _on_return(self, frame: FrameType) -> None:
        if self._loops and not (is_resumable(frame.f_code) and frame.f_code.co_code[frame.f_lasti] in _PAUSES):
            while self._loops:
                self._leave()
        if self._lines is not None:
            self._thread.switch_to(self._caller)

    def _jumped_back(self, frame: FrameType, number: int, tree: LoopTree) -> None:
        thread = self._thread
        is_bookkeeping = False  # as most of a library's loops are
        if self._lines is None and not tree.chosen:
            before, self._activity = self._activity, thread.activity()
            is_bookkeeping = before == self._activity
            if is_bookkeeping and self._last_ticked is None:
                return
        span = self._code.repeated_by(self._number, number)
        if span is None:
            return
        if is_bookkeeping and not (self._last_ticked and span.header < self._last_ticked.header <= span.end):
            return
        self._last_ticked = span
        while self._loops and self._loops[-1].span.header > span.header:
            self._leave()
        if not self._loops or self._loops[-1].span is not span:
            if (entered := tree.find(frame, span)) is None:
                return
            entered.this_pass = 0
            self._loops.append(entered)
        loop = self._loops[-1]
        self._ticked = True
        thread.tick(loop)
        if loop.this_pass == _HOT_ITERATIONS and thread.is_open and not tree.chosen and self._is_hot(loop):
            self._code.is_hot = loop.parent is not None
            thread.switch_to(self._caller)
            frame.f_trace = thread.mute(frame)

    def _is_hot(self, loop: Loop) -> bool:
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
        if thread.is_open and not thread.is_errand:
            thread.pacer.ended(loop)
            if loop.parent is None:
                thread.host.uplink.saw(loop, is_idle=loop.nest.snapshots <= 1 and thread.pacer.is_idle(loop))
