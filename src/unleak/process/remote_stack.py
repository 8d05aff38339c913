"""Reads from another process which line its main thread is on. That works even while a long call holds the GIL.

The agent measures where its Python keeps things, and tests that on itself. The supervisor then follows the pointers.
"""

import contextlib
import ctypes
import os
import struct
import sys
from collections.abc import Iterator
from types import CodeType

from unleak.frameworks import AUTHORS
from unleak.heap import interpreter
from unleak.protocol import StackLayout

# From a thread's state to its frame, and in a frame to its code and to its caller.
_OFFSETS = {11: ((56, 8), 32, 48), 12: ((56, 0), 0, 8), 13: ((72,), 0, 8), 14: ((72,), 0, 8)}
_INSTRUCTION, _TYPE, _LENGTH, _TEXT_FLAGS, _BYTES = 56, 8, 16, 32, 32  # the same in all those versions
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}
_MOST_FRAMES, _MOST_BYTES, _PROBE_LINE = 500, 1 << 20, 987_654_321
_UNLEAK = os.path.dirname(os.path.dirname(__file__))


def own_layout() -> StackLayout | None:
    """For the calling thread. None unless following it leads to this very function."""
    if not interpreter.IS_KNOWN:
        return None
    code = own_layout.__code__.replace(co_firstlineno=_PROBE_LINE)
    fields = ctypes.string_at(id(code), CodeType.__basicsize__)
    wanted = ("N", id(code.co_filename)), ("N", id(code.co_linetable)), ("i", _PROBE_LINE)
    file, table, first_line = (fields.find(struct.pack(*field)) for field in wanted)
    to_frame, to_code, to_caller = _OFFSETS[sys.version_info.minor]
    layout = StackLayout(
        interpreter.python_function("PyThreadState_Get", ctypes.c_size_t)(),
        to_frame,
        (to_code, to_caller),
        (id(CodeType), file, table, first_line, CodeType.__basicsize__),
        (str.__basicsize__ - (32 if sys.version_info < (3, 12) else 24), str.__basicsize__ - 8),
        (os.path.dirname(os.__file__), _UNLEAK),
    )
    with AUTHORS.suppress(OSError, LookupError, ValueError, OverflowError):
        if any(file == __file__ for file, _ in _stack(os.getpid(), layout)):
            return layout
    return None


def users_line(pid: int, layout: StackLayout) -> tuple[str, int] | None:
    """The innermost file and line of the program's own. None if the system forbids reading, or the stack has moved."""
    with contextlib.suppress(OSError, LookupError, ValueError, OverflowError):
        for file, line in _stack(pid, layout):
            if line and not (file.startswith(("<", *layout.other_folders)) or "-packages" + os.sep in file):
                return file, line
    return None


def _stack(pid: int, layout: StackLayout) -> Iterator[tuple[str, int]]:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as stream:

        def read(address: int, count: int) -> bytes:
            return os.pread(stream.fileno(), min(count, _MOST_BYTES), address)

        def number(address: int, count: int = 8) -> int:
            return int.from_bytes(read(address, count), sys.byteorder)

        def text(address: int) -> str:
            flags = number(address + _TEXT_FLAGS, 4) >> 2
            width, is_ascii = flags & 7, flags >> 4 & 1
            start = address + layout.in_text[not is_ascii]
            return read(start, width * number(address + _LENGTH)).decode(_ENCODINGS[width], "surrogatepass")

        frame, (to_code, to_caller) = layout.thread, layout.in_frame
        code_type, to_file, to_table, to_first_line, to_instructions = layout.in_code
        for offset in layout.to_frame:
            frame = number(frame + offset)
        for _ in range(_MOST_FRAMES):
            if not frame:
                return
            code = number(frame + to_code) & ~1  # the lowest bit may be a tag
            if code and number(code + _TYPE) == code_type:
                table, at = number(code + to_table), number(frame + _INSTRUCTION) - code - to_instructions
                lines = read(table + _BYTES, number(table + _LENGTH))
                yield text(number(code + to_file)), _line(lines, number(code + to_first_line, 4), at)
            frame = number(frame + to_caller)


def _line(table: bytes, first_line: int, instruction: int) -> int:
    spans = _line.__code__.replace(co_linetable=table, co_firstlineno=first_line).co_lines()
    return next((line or 0 for start, end, line in spans if start <= instruction < end), 0)
