"""Finds the Python lines that ran when a leak's blocks were made, from the marks of `agent/line_marks.py`."""

import contextlib
import linecache
import marshal
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import IO, NamedTuple

from unleak.agent.line_marks import LINE_BITS, MARK
from unleak.findings import Frame, Location
from unleak.frameworks import FRAMEWORK_PACKAGES
from unleak.native.events import BlamedStack, NativeCall
from unleak.thresholds import native as thresholds

_ALLOCATE, _FREE, _CLOCK = b"+-c"


class PythonCall(NamedTuple):
    callers_place: int
    file: str
    function: str
    package: str
    is_installed: bool

    @property
    def is_users(self) -> bool:
        return not (self.is_installed or self.package in FRAMEWORK_PACKAGES)


class PythonLine(NamedTuple):
    file: str
    line: int
    function: str
    is_users: bool

    def frame(self) -> Frame:
        return Frame(self.function, "", Location(self.file, self.line, linecache.getline(self.file, self.line).strip()))


def read_calls(file: IO[bytes]) -> list[PythonCall]:
    """The Python calls that the marks refer to, numbered from 1."""
    file.seek(0)
    calls = []
    with contextlib.suppress(EOFError, ValueError, TypeError):
        while True:
            calls.append(PythonCall(*marshal.load(file)))
    return calls


def usual_callers(
    lines: Iterable[bytes],
    calls: list[PythonCall],
    sites: Sequence[NativeCall],
    last_millisecond: int,
    blamed: Callable[[int], BlamedStack],
) -> list[tuple[PythonLine, ...]]:
    """For each native call, the Python stack under which most of its leaked blocks were allocated, if there is one."""
    votes: dict[NativeCall, Counter[tuple[PythonLine, ...]]] = defaultdict(Counter)
    for (stack, place), count in Counter(_lasting(lines, last_millisecond)).items():
        if (made := blamed(stack)).calls[0] in sites and not made.is_in_python_thread:
            votes[made.calls[0]][_callers(calls, place)] += count
    return [_majority(votes[site]) for site in sites]


def _lasting(lines: Iterable[bytes], last_millisecond: int) -> Iterable[tuple[int, int]]:
    """The native stack and the Python line of each block that was allocated while lines were marked, and kept."""
    live: dict[bytes, tuple[int, int]] = {}
    place, mark_length = 0, len(b"- %x" % MARK)
    for line in lines:
        if (letter := line[0]) == _FREE:
            if len(line) == mark_length:
                place = int(line[2:], 16) ^ MARK
            else:
                live.pop(line[2:], None)
        elif letter == _ALLOCATE and place:
            _, _, stack, address = line.split()
            live[address] = int(stack, 16), place
        elif letter == _CLOCK and int(line[2:], 16) >= last_millisecond:
            break
    return live.values()


def _callers(calls: list[PythonCall], place: int) -> tuple[PythonLine, ...]:
    found: list[PythonLine] = []
    while 0 < place >> LINE_BITS <= len(calls) and not (found and found[-1].is_users):
        call = calls[(place >> LINE_BITS) - 1]
        found.append(PythonLine(call.file, place % (1 << LINE_BITS), call.function, call.is_users))
        place = call.callers_place
    return tuple(found)


def _majority(votes: Counter[tuple[PythonLine, ...]]) -> tuple[PythonLine, ...]:
    by_line: Counter[tuple[PythonLine, ...]] = Counter()
    for callers, count in votes.items():
        by_line[callers[-1:]] += count
    for line, count in by_line.most_common(1):
        if count >= thresholds.FEWEST_MARKED and count > by_line.total() / 2:
            return next(callers for callers, _ in votes.most_common() if callers[-1:] == line)
    return ()
