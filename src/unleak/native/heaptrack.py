"""Runs a program under heaptrack.

The `heaptrack` command is a script that prints on the program's stdout and opens a window. So its two parts are used
directly: the library that hooks the allocator, and the interpreter that turns addresses into names.
"""

import contextlib
import fcntl
import gzip
import os
import re
import shutil
import subprocess
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from unleak.native import CannotRecord, modules, recording, symbols

_BLOCK = 1 << 18
_PIPE_BYTES = 1 << 20


@dataclass(frozen=True)
class Heaptrack:
    library: Path
    interpreter: Path

    def environment(self, original: Mapping[str, str], output: str) -> dict[str, str]:
        preloaded = ":".join(filter(None, (str(self.library), original.get("LD_PRELOAD"))))
        return {**original, "LD_PRELOAD": preloaded, "DUMP_HEAPTRACK_OUTPUT": output}


def find() -> Heaptrack:
    """An installation that has been seen to work, so that a long run is not lost to one that does not."""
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


class Recorder:
    """Compresses one process's recording into a file."""

    def __init__(self, heaptrack: Heaptrack, file: IO[bytes]) -> None:
        self.fault = ""  # why the file is incomplete
        self._source, self._sink = os.pipe()
        # The program waits whenever the pipe is full, as it is while the interpreter loads debug information.
        with contextlib.suppress(PermissionError):
            fcntl.fcntl(self._sink, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self.output = f"/proc/{os.getpid()}/fd/{self._sink}"  # a path that leaves nothing behind after a kill
        self._interpreter = subprocess.Popen(
            [heaptrack.interpreter],
            stdin=self._source,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"DEBUGINFOD_URLS": ""},
            start_new_session=True,  # out of Ctrl-C's reach
        )
        self._is_saved = threading.Event()
        threading.Thread(target=self._save, args=(file,), daemon=True).start()

    def finish(self) -> None:
        """Call it when the program has ended.

        A child that it forked may hold the pipe open for ever, so there is no end of file to wait for. Instead, more
        comment lines than the pipe and the interpreter can hold push the last events through.
        """
        padding = fcntl.fcntl(self._sink, fcntl.F_GETPIPE_SZ) + _BLOCK
        with open(self._sink, "wb") as sink:
            sink.write((b"\n# " + b"." * 253) * (padding // 256))
        self._interpreter.kill()
        self._interpreter.wait()
        self._is_saved.wait()

    def _save(self, file: IO[bytes]) -> None:
        assert self._interpreter.stdout
        try:
            with self._interpreter.stdout as lines, gzip.GzipFile("", "wb", 1, file) as packed:
                shutil.copyfileobj(lines, packed, _BLOCK)
        except OSError as error:
            self.fault = f"The recording could not be written: {error.strerror}. Set TMPDIR to a folder with room."
        self._is_saved.set()
        # Whatever became of the recording, the program must not block on the pipe.
        with contextlib.suppress(OSError), open(self._source, "rb", buffering=0) as source:
            while source.read(_BLOCK):
                pass
