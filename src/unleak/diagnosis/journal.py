"""What the tracer notes about the program's lines, so that a snapshot can blame one of them.

It holds ids and code, never the program's objects. Its records are bytes and arrays, because every tracked
object that it kept would make the program's collector run earlier.
"""

import bisect
import inspect
import re
from array import array
from collections import deque
from types import CodeType, FrameType
from typing import final

from unleak.diagnosis import source
from unleak.findings import Location
from unleak.heap import frames

_SAMPLES = 16
_ORIGINS = 50_000
_VARIABLE = re.compile(r"(?<![\w.])[^\W\d]\w*")


@final
class Line:
    """One line of the user's code that has run."""

    __slots__ = ("_samples", "_variables", "calls", "code", "number", "order", "runs")

    def __init__(self, code: CodeType, number: int) -> None:
        self.code = code
        self.number = number
        self.runs = 0
        self.order = 0  # of its latest run, among all lines
        self.calls: dict[int, CodeType] = {}  # library code that ran on its behalf, by id
        slots = frames.slot_names(code) if code.co_flags & inspect.CO_OPTIMIZED else ()
        names = dict.fromkeys(_VARIABLE.findall(source.text(code.co_filename, number)))
        self._variables = {n: slots.index(n) if n in slots else -1 for n in names if n in slots or n in code.co_names}
        self._samples: deque[bytes] = deque(maxlen=_SAMPLES)

    @property
    def location(self) -> Location:
        return source.locate(self.code.co_filename, self.number)

    def note(self, frame: FrameType, order: int) -> None:
        """Record which objects the line's variables name as it is about to run."""
        self.runs += 1
        self.order = order
        ids = array("Q")
        for name, slot in self._variables.items():
            ids.append(id(dict.get(frame.f_globals, name) if slot < 0 else frames.read(frame, slot, name)))
        self._samples.append(ids.tobytes())

    def ids(self) -> dict[str, set[int]]:
        """For each variable, the ids that it had in the latest runs. Those objects may have died since."""
        samples = [array("Q", sample) for sample in self._samples]
        return {name: {sample[index] for sample in samples} for index, name in enumerate(self._variables)}


class Origins:
    """Which line was running at each reading of one thread's framework clock."""

    def __init__(self) -> None:
        self.clock = 0
        self._ends = array("q")
        self._lines: list[Line | None] = []

    def advance(self, clock: int, line: Line | None) -> None:
        """Everything born since the last call, and before `clock`, was made by `line`."""
        self.clock = clock
        self._ends.append(clock)
        self._lines.append(line)
        if len(self._lines) > _ORIGINS:
            del self._ends[: _ORIGINS // 2], self._lines[: _ORIGINS // 2]
            self._lines[0] = None

    def line(self, birth: int | None) -> Line | None:
        index = len(self._lines) if birth is None else bisect.bisect_right(self._ends, birth)
        return self._lines[index] if index < len(self._lines) else None


class Journal:
    def __init__(self) -> None:
        self.order = 0
        self._lines: dict[tuple[str, str, int], dict[int, Line]] = {}

    def lines_of(self, code: CodeType) -> dict[int, Line]:
        return self._lines.setdefault((code.co_filename, code.co_name, code.co_firstlineno), {})

    def lines(self) -> list[Line]:
        return [line for lines in list(self._lines.values()) for line in list(lines.values())]
