"""Asks gdb for the frames, variables and types on a path. It reads the copy as a core file, and never the program."""

import json
import mmap
import os
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from unleak.native.copies import MemoryCopy

_SCRIPT = Path(__file__).with_name("in_gdb.py")
_SETTINGS = ("auto-load off", "debuginfod enabled off", "max-value-size unlimited")
_MOST_SECONDS = 60
_HEADER, _SEGMENT = struct.Struct("=16sHHIQQQIHHHHHH"), struct.Struct("=IIQQQQQQ")
_THREAD_STATUS = struct.Struct("=32xi76x27q8x")  # `struct elf_prstatus`, with the thread's id and registers
_CORE, _X86_64, _LOAD, _NOTES, _STATUS_NOTE, _AUXILIARY_NOTE, _READ_WRITE = 4, 62, 1, 4, 1, 6, 6


class Hop(NamedTuple):
    """From a root or a block to the next block."""

    places: list[int]  # of the words that point there
    start: int
    end: int


class PathQuestion(NamedTuple):
    thread: int  # on whose stack the root is, or 0
    symbol: str  # or else its name
    address: int  # of that symbol, or of the word on the stack
    hops: list[Hop]


class PathNames(NamedTuple):
    frame: str = ""  # the function that has the root as a local
    variable: str = ""
    hops: tuple[tuple[str, str], ...] = ()  # as far as types lead: the fields that hold each pointer, and their type


def ask(copy: MemoryCopy, questions: list[PathQuestion]) -> list[PathNames] | None:
    """None if gdb gave no answer."""
    if not (gdb := shutil.which("gdb")):
        return None
    # The user's Python is not the one inside gdb.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    try:
        _make_core_file(copy)
        with tempfile.NamedTemporaryFile("w+") as exchange:
            json.dump(questions, exchange)
            exchange.flush()
            subprocess.run(
                [
                    *(gdb, "-nx", "-batch", *(f"-iex=set {setting}" for setting in _SETTINGS)),
                    *(f"--se={copy.executable}", f"--core=/proc/self/fd/{copy.file.fileno()}", f"--command={_SCRIPT}"),
                ],
                env=environment | {"UNLEAK_QUESTIONS": exchange.name},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                pass_fds=[copy.file.fileno()],
                timeout=_MOST_SECONDS,
                start_new_session=True,
            )
            answers = json.loads(Path(exchange.name).read_bytes())["answers"]
        return [PathNames(frame, variable, tuple(map(tuple, hops))) for frame, variable, hops in answers]
    except (OSError, subprocess.TimeoutExpired, TypeError, ValueError):
        return None


def _make_core_file(copy: MemoryCopy) -> None:
    notes = b"".join(_note(_STATUS_NOTE, _THREAD_STATUS.pack(thread.id, *thread.registers)) for thread in copy.threads)
    notes += _note(_AUXILIARY_NOTE, copy.auxiliary_vector)
    end = len(copy.contents)
    segments = [_SEGMENT.pack(_NOTES, 0, end, 0, 0, len(notes), 0, 4)]
    for start, stop, _, offset in copy.ranges:
        segments.append(_SEGMENT.pack(_LOAD, _READ_WRITE, offset, start, 0, stop - start, stop - start, mmap.PAGESIZE))
    sizes = _HEADER.size, _SEGMENT.size, len(segments), 0, 0, 0
    header = _HEADER.pack(b"\x7fELF\2\1\1", _CORE, _X86_64, 1, 0, end + len(notes), 0, 0, *sizes)
    os.pwrite(copy.file.fileno(), header, 0)
    os.pwrite(copy.file.fileno(), notes + b"".join(segments), end)


def _note(kind: int, body: bytes) -> bytes:
    return struct.pack("=III8s", len(b"CORE\0"), len(body), kind, b"CORE") + body
