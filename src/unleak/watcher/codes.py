"""What the tracer knows about each code object that it has met."""

import inspect
from types import CodeType, FrameType

from unleak import frameworks
from unleak.heap.authors import Author
from unleak.watcher import spans
from unleak.watcher.spans import Span

_MOST_CODES = 50_000


class Code:
    __slots__ = ("_spans", "activity", "author", "code", "is_hot", "is_import", "is_traced", "may_loop")

    def __init__(self, frame: FrameType) -> None:
        code = self.code = frame.f_code
        self.author = frameworks.AUTHORS.of_code(code.co_filename, frame.f_globals)
        self.activity = None
        self.may_loop = False
        if self.author is Author.PLATFORM:
            self.activity = frameworks.activity(dict.get(frame.f_globals, "__name__", ""), code)
        elif self.author is not Author.UNLEAK:
            self.may_loop = spans.may_loop(code)
        is_user = self.author is Author.USER
        self.is_import = not is_user and code.co_name == "<module>" and not code.co_filename.startswith("<")
        self.is_traced = self.may_loop or is_user
        self.is_hot = False  # nothing but one long, idle loop
        self._spans: tuple[Span, ...] | None = None

    @property
    def spans(self) -> tuple[Span, ...]:
        """Found on demand, because it means parsing the file."""
        if self._spans is None:
            self._spans = spans.of_code(self.code) if self.may_loop else ()
        return self._spans

    def spans_around(self, line: int) -> list[Span]:
        return [span for span in self.spans if span.covers(line)]

    def repeated_by(self, origin: int, landing: int) -> Span | None:
        """The loop that begins a new iteration when control jumps back from one line to another."""
        for span in reversed(self.spans):
            if span.header <= landing <= span.body and span.covers(origin):
                return span
        return None


class Codes(dict[int, Code]):
    """By the id of the code object, which its entry keeps alive. Hashing code would be slow."""

    def of(self, frame: FrameType) -> Code:
        known = self.get(id(frame.f_code))
        if known is None:
            if len(self) > _MOST_CODES:
                self.clear()
            known = self[id(frame.f_code)] = Code(frame)
        return known


def is_resumable(code: CodeType) -> bool:
    return bool(code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR))
