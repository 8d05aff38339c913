"""Runs a program under heaptrack.

The `heaptrack` command is a script that prints on the program's stdout and opens a window. So its two parts are used
directly: the library that hooks the allocator, and the interpreter that turns addresses into names.
"""

import contextlib
import fcntl
import gzip
import os
import re
import select
import shutil
import subprocess
import termios
import threading
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from unleak.native import CannotRecord, modules, recording, symbols

_BLOCK = 1 << 18
_PIPE_BYTES = 1 << 20
_COMMAND = re.compile(rb"(?<=\n)X .*?(?=\nI [0-9a-f]+ [0-9a-f]+\n)", re.DOTALL)  # the system's page size follows it
_CLOCK = re.compile(rb"c ([0-9a-f]+)\n")


@dataclass(frozen=True)
class Heaptrack:
    library: Path
    interpreter: Path

    def environment(self, original: Mapping[str, str], output: str) -> dict[str, str]:
        preloaded = ":".join(filter(None, (str(self.library), original.get("LD_PRELOAD"))))
        return {**original, "LD_PRELOAD": preloaded, "DUMP_HEAPTRACK_OUTPUT": output}


def find() -> Heaptrack:
    """Find heaptrack and try it out, so that a broken installation does not waste a long run."""
    command = shutil.which("heaptrack")
    if command is None:
        raise CannotRecord("heaptrack is not installed. On Debian or Ubuntu: apt install heaptrack")
    for tool in (symbols.DEMANGLER, modules.LISTER):
        if shutil.which(tool) is None:
            raise CannotRecord(f"{tool} is not installed. On Debian or Ubuntu: apt install binutils")
    script = Path(command).resolve()
    folders = dict(re.findall(r'^(\w+)_REL_PATH="(.*)"$', script.read_text(errors="replace"), re.MULTILINE))
    heaptrack = Heaptrack(
        (script.parent / folders.get("LIB", "") / "libheaptrack_preload.so").resolve(),
        (script.parent / folders.get("LIBEXEC", "") / "heaptrack_interpret").resolve(),
    )
    for part in (heaptrack.library, heaptrack.interpreter):
        if not part.is_file():
            raise CannotRecord(f"{script} has no {part.name} where it should be. Install heaptrack again")
    environment = heaptrack.environment(os.environ, "stdout")
    trial = subprocess.run([symbols.DEMANGLER], env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    if not trial.stdout:
        raise CannotRecord(f"{heaptrack.library} records nothing. Install heaptrack again")
    recording.check_version(trial.stdout.splitlines()[0])
    return heaptrack


@dataclass
class StreamMark:
    """A place in the raw events."""

    position: int
    millisecond: int = 0  # the last that was written before it
    following: bytes = b""  # as much as heaptrack's buffer holds


class Recorder:
    """Compresses one process's recording into a file. The raw events, which alone have addresses, go into another."""

    def __init__(self, heaptrack: Heaptrack, file: IO[bytes], raw_file: IO[bytes]) -> None:
        self.write_error = ""  # why the files are incomplete
        self.interpreter_status = 0
        self.stacks = 0  # roughly, so far
        self._source, self._sink = os.pipe()
        # The program waits whenever the pipe is full, as it is while the interpreter loads debug information.
        with contextlib.suppress(PermissionError):
            fcntl.fcntl(self._sink, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self.output = f"/proc/{os.getpid()}/fd/{self._sink}"  # a path that leaves nothing behind after a kill
        self._interpreter = subprocess.Popen(
            [heaptrack.interpreter],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"DEBUGINFOD_URLS": ""},
            start_new_session=True,  # out of Ctrl-C's reach
        )
        self._lock = threading.Lock()
        self._position = 0
        self._end: int | None = None
        self._marks: list[StreamMark] = []  # whose following bytes are still to come
        self._is_passed_on = threading.Event()
        self._saver = threading.Thread(target=self._save, args=(file,), daemon=True)
        self._saver.start()
        threading.Thread(target=self._pass_on, args=(raw_file,), daemon=True).start()

    def mark(self) -> StreamMark:
        """Of all that the program has written so far."""
        with self._lock:
            self._marks.append(mark := StreamMark(self._written()))
        return mark

    def finish(self) -> None:
        """A child that the program forked may hold the pipe open for ever, so there is no end of file to wait for."""
        if self._end is None:
            with self._lock:
                self._end = self._written() + 1
            with open(self._sink, "wb") as sink:
                sink.write(b"\n")
            self._is_passed_on.wait()
            self._saver.join()
            self.interpreter_status = self._interpreter.wait()

    def _written(self) -> int:
        waiting = array("i", [0])
        fcntl.ioctl(self._source, termios.FIONREAD, waiting)
        return self._position + waiting[0]

    def _blocks(self) -> Iterator[bytes]:
        readable, millisecond = select.poll(), 0
        readable.register(self._source, select.POLLIN)
        while self._end is None or self._position < self._end:
            readable.poll()
            with self._lock:
                block, start = os.read(self._source, _BLOCK), self._position
                self._position += len(block)
                for mark in self._marks:
                    offset = max(0, mark.position - start)
                    if not mark.following:
                        mark.millisecond = last_clock(block[:offset], millisecond)
                    mark.following += block[offset : offset + select.PIPE_BUF - len(mark.following)]
                self._marks = [mark for mark in self._marks if len(mark.following) < select.PIPE_BUF]
            millisecond = last_clock(block, millisecond)
            self.stacks += block.count(b"\nt ")
            yield block

    def _pass_on(self, raw_file: IO[bytes]) -> None:
        assert self._interpreter.stdin
        try:
            with self._interpreter.stdin as interpreter, gzip.GzipFile("", "wb", 1, raw_file) as packed:
                for block in _with_command_on_one_line(self._blocks()):
                    interpreter.write(block)
                    packed.write(block)
        except BrokenPipeError:  # the recording ends early, which the report says
            pass
        except OSError as error:
            self._note(error)
        self._is_passed_on.set()
        # Whatever became of the recording, the program must not block on the pipe.
        with contextlib.suppress(OSError), open(self._source, "rb", buffering=0) as source:
            while source.read(_BLOCK):
                pass

    def _save(self, file: IO[bytes]) -> None:
        assert self._interpreter.stdout
        try:
            with self._interpreter.stdout as lines, gzip.GzipFile("", "wb", 1, file) as packed:
                shutil.copyfileobj(lines, packed, _BLOCK)
        except OSError as error:
            self._note(error)

    def _note(self, error: OSError) -> None:
        self.write_error = error.strerror or str(error)


def _with_command_on_one_line(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """heaptrack writes the command line as it is, so the lines of a `python -c` script would be read as events."""
    head = b""
    for block in blocks:
        head += block
        if _COMMAND.search(head) or len(head) > _BLOCK:
            break
    yield _COMMAND.sub(lambda command: command[0].replace(b"\n", b" "), head, count=1)
    yield from blocks


def last_clock(lines: bytes, otherwise: int) -> int:
    found = _CLOCK.match(lines, lines.rfind(b"\nc ") + 1)
    return int(found[1], 16) if found else otherwise
