"""What the tracer notes about the program's lines, so that a snapshot can blame one of them.

It holds ids and code, never the program's objects. Its records are arrays of a fixed size, because every tracked
object that it kept would make the program's collector run earlier, and every byte would look like growth.
"""

import bisect
import inspect
import itertools
import mmap
import re
from array import array
from types import CodeType, FrameType
from typing import cast, final

from unleak.findings import Location
from unleak.heap import frames, passive
from unleak.journal import source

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
        self._samples = array("Q", bytes(8 * _SAMPLES * len(self._variables)))

    @property
    def location(self) -> Location:
        return source.locate(self.code.co_filename, self.number)

    def note(self, frame: FrameType, order: int) -> None:
        """Record which objects the line's variables name as it is about to run."""
        index = self.runs % _SAMPLES
        self.runs += 1
        self.order = order
        for name, slot in self._variables.items():
            self._samples[index] = id(dict.get(frame.f_globals, name) if slot < 0 else frames.read(frame, slot, name))
            index += _SAMPLES

    def ids(self) -> dict[str, set[int]]:
        """For each variable, the ids that it had in the latest runs. Those objects may have died since."""
        starts = zip(self._variables, itertools.count(0, _SAMPLES))
        return {name: set(self._samples[start : start + min(self.runs, _SAMPLES)]) for name, start in starts}


def unmetered_numbers(count: int) -> memoryview:
    """Zeros in pages of their own, which do not count as allocated memory. Every short-lived thread may need some."""
    return memoryview(mmap.mmap(-1, 8 * count, flags=mmap.MAP_PRIVATE)).cast("q")


def line_id(line: Line | None) -> int:
    return 0 if line is None else id(line)


def line_at(address: int) -> Line | None:
    """The journal never lets go of a line, so its id stays valid."""
    return cast(Line, passive.at(address)) if address else None


class Origins:
    """Which line made each graph node of one thread. A node is known by its number in the framework's count."""

    def __init__(self) -> None:
        self.nodes = 0  # the latest count
        self._count = 0
        self._ends = self._lines = memoryview(b"")

    def advance(self, nodes: int, line: Line | None) -> None:
        """The count has reached `nodes`, and `line` made every node since the last call."""
        if not self._count:
            self._ends, self._lines = unmetered_numbers(_ORIGINS), unmetered_numbers(_ORIGINS)
        elif self._count == _ORIGINS:
            self._count = half = _ORIGINS // 2
            self._ends[:half], self._lines[:half] = self._ends[half:], self._lines[half:]
            self._lines[0] = 0
        self.nodes = self._ends[self._count] = nodes
        self._lines[self._count] = line_id(line)
        self._count += 1

    def line(self, birth: int | None) -> Line | None:
        index = self._count if birth is None else bisect.bisect_right(self._ends, birth, hi=self._count)
        return line_at(self._lines[index]) if index < self._count else None


class Journal:
    def __init__(self) -> None:
        self.order = 0
        self._lines: dict[tuple[str, str, int], dict[int, Line]] = {}

    def lines_of(self, code: CodeType) -> dict[int, Line]:
        return self._lines.setdefault((code.co_filename, code.co_name, code.co_firstlineno), {})

    def lines(self) -> list[Line]:
        return [line for lines in list(self._lines.values()) for line in list(lines.values())]
