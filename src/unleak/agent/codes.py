"""What the tracer knows about each code object that it has met."""

import functools
import inspect
import opcode
import os
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FrameType

from unleak import frameworks
from unleak.agent import spans
from unleak.agent.spans import Span
from unleak.frameworks import launchers
from unleak.frameworks.reader import Activity
from unleak.heap import frames
from unleak.heap.authors import Author, package_name

_MOST_CODES = 50_000
_PAUSES = {opcode.opmap["YIELD_VALUE"], opcode.opmap["RESUME"]}
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Code:
    def __init__(self, frame: FrameType) -> None:
        code = self.code = frame.f_code
        self.author = frameworks.AUTHORS.of_code(code.co_filename, frame.f_globals)
        self.activity = None
        self.may_loop = False
        module, is_user = dict.get(frame.f_globals, "__name__", ""), self.author is Author.USER
        package = package_name(frame.f_globals)
        self.is_users, self.is_resumable = is_user, bool(code.co_flags & _RESUMABLE)
        if self.author is Author.PLATFORM:
            self.activity = frameworks.activity(module, code)
        elif is_user or (self.author is Author.LIBRARY and not _is_dispatcher(code.co_filename)):
            self.may_loop = spans.may_loop(code)
        self.calls_model, self.runs_backward = self.activity is Activity.MODEL, self.activity is Activity.BACKWARD
        self.is_reported = False  # the recorder wants its calls, although it is not the user's
        self.starts_process = (module, code.co_name) == launchers.PROCESS_START
        self.starts_batch = (module, code.co_name) == launchers.BATCH_START
        self.is_coroutine = bool(code.co_flags & inspect.CO_COROUTINE)
        self._runs_tasks = package == "asyncio"
        is_program = is_user or (module == "__main__" and self.author is Author.LIBRARY)  # as in `-m pytest`
        self.is_import = not is_program and code.co_name == "<module>" and not code.co_filename.startswith("<")
        self.is_traced = self.may_loop or is_user
        names_itself = code.co_name in code.co_names or code.co_name in code.co_freevars
        self.may_recurse = is_user and names_itself and not self.is_resumable
        self.is_hot = False  # nothing but one long, idle loop
        self.is_followed = False  # the tracer follows it between windows too
        self.can_be_muted = not (self.is_resumable or _may_end_iteration(code))  # its frame dies when the call ends
        self.counted_loops: Collection[Span] = ()  # of a library: those whose iterations are known to be steps

    @property
    def can_be_skipped(self) -> bool:
        """Whether the rest of a long call of it can go untraced, since it leads to no steps."""
        return self.author is Author.PLATFORM and not (self.is_followed or self._runs_tasks)

    @functools.cached_property
    def spans(self) -> tuple[Span, ...]:
        """Its loops. They are found on demand, because that means parsing the file."""
        return spans.of_code(self.code) if self.may_loop else ()

    @functools.cached_property
    def call_span(self) -> Span:
        return spans.of_call(self.code)

    @functools.cached_property
    def recursion_span(self) -> Span:
        """It differs from `call_span`, or one loop would count two kinds of step."""
        return self.call_span._replace(is_recursion=True)

    def is_pausing(self, frame: FrameType) -> bool:
        """At a return event: whether the frame only yields or awaits."""
        return self.is_resumable and self.code.co_code[frame.f_lasti] in _PAUSES

    def is_only(self, loop: Span) -> bool:
        """Whether the function has no loop outside this one, and ends soon after it."""
        name = self.code.co_name
        can_end = name != "<module>" and (name == "<genexpr>" or not self.is_resumable)
        return can_end and all(loop.covers(span.header) for span in self.spans)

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

    def __init__(self, is_reported: Callable[[Code, FrameType], bool]) -> None:
        self.followed: list[CodeType] = []  # between windows too
        self._is_reported = is_reported

    def of(self, frame: FrameType) -> Code:
        known = self.get(id(frame.f_code))
        if known is None:
            if len(self) > _MOST_CODES + len(self.followed):
                for key in [key for key, code in list(self.items()) if not code.is_followed]:
                    self.pop(key, None)
            known = Code(frame)
            known.is_reported = not known.is_users and self._is_reported(known, frame)
            self[id(frame.f_code)] = known
            if known.is_users and not self.is_in_model(frame):
                self._follow(known)
        return known

    def stack(self, top: FrameType | None) -> Iterator[FrameType]:
        """`top` and its callers, without the frames that a worker has inherited from the process that forked it."""
        for frame in frames.stack(top):
            yield frame
            if self.of(frame).starts_process:
                return

    def is_in_model(self, frame: FrameType) -> bool:
        callers = (self.get(id(caller.f_code)) for caller in frames.stack(frame.f_back))
        return any(code is not None and code.activity is not None for code in callers)

    def follow_stack(self, top: FrameType, loops: Collection[Span]) -> None:
        """From now on, see these loops turn over between windows too."""
        for frame in self.stack(top):
            if (code := self.of(frame)).author is not Author.UNLEAK:
                self._follow(code)
                if code.author is Author.LIBRARY:
                    code.counted_loops = {*code.counted_loops, *(span for span in code.spans if span in loops)}

    def _follow(self, code: Code) -> None:
        if not code.is_followed:
            code.is_followed = True
            if code.is_traced:
                self.followed.append(code.code)


def _is_dispatcher(file: str) -> bool:
    return file.rpartition(f"-packages{os.sep}")[2].partition(os.sep)[0] in launchers.DISPATCHERS


def _may_end_iteration(code: CodeType) -> bool:
    """The traceback of a `StopIteration` keeps its frames, and that is the one error which most programs raise."""
    return "next" in code.co_name or not {"next", "StopIteration"}.isdisjoint(code.co_names)


def is_recursive(frame: FrameType) -> bool:
    return frame.f_back is not None and frame.f_back.f_code is frame.f_code
