"""Places an address within its executable or library: that of a variable, or of code that heaptrack has no name for.

heaptrack drops every name that its C++ demangler rejects. That includes a Rust function which the optimiser has
marked with a suffix, as it does to many in a release build. The symbol table still has them.
"""

import bisect
import functools
import os
import re
import subprocess

LISTER = "nm"
_MAPPING = re.compile(rb"^(\w+)-\w+ \S+ 0+ \S+ \d+ +(/.*?)(?: \(deleted\))?$", re.MULTILINE)
_SUFFIXED = re.compile(r"^(\w+) (\w+) [tTwW] (_ZN\S+17h[0-9a-f]{16}E\.\S+)$", re.MULTILINE)
_VARIABLE = re.compile(r"^ *\d+: (\w+) +(\w+) (OBJECT|TLS) .* \d+ ([^@\s]+)", re.MULTILINE)
_FIXED_ADDRESS = 2  # ET_EXEC


class Modules:
    def __init__(self) -> None:
        self._starts: dict[str, int] = {}

    def look(self, pid: int) -> None:
        """Notes where each is loaded, which the recording leaves out."""
        with open(f"/proc/{pid}/maps", "rb") as maps:
            found = _MAPPING.findall(maps.read())
        self._starts = {os.fsdecode(path): int(start, 16) for start, path in reversed(found)} | self._starts

    def offset(self, module: str, address: int) -> int | None:
        """The address as `nm` and `addr2line` know it."""
        start = self._starts.get(os.path.realpath(module))
        if start is None or not os.access(module, os.R_OK):
            return None
        with open(module, "rb") as file:
            return address if file.read(17)[16:] == bytes([_FIXED_ADDRESS]) else address - start


def symbol_at(module: str, offset: int) -> str:
    return _covering(_suffixed_symbols(module), offset)[0]


def variable_at(module: str, offset: int, is_thread_local: bool) -> tuple[str, int]:
    """Its symbol and where it starts. A thread-local's offset is that within its module's thread-locals."""
    return _covering(_variables(module)[is_thread_local], offset)


def _covering(symbols: list[tuple[int, int, str]], offset: int) -> tuple[str, int]:
    index = bisect.bisect(symbols, offset, key=lambda symbol: symbol[0]) - 1
    start, size, name = symbols[index] if index >= 0 else (0, 0, "")
    return (name, start) if offset < start + size else ("", offset)


@functools.cache
def _suffixed_symbols(module: str) -> list[tuple[int, int, str]]:
    listing = _output(LISTER, "--defined-only", "--print-size", "--no-sort", "--", module)
    return sorted((int(start, 16), int(size, 16), name) for start, size, name in _SUFFIXED.findall(listing))


@functools.cache
def _variables(module: str) -> tuple[list[tuple[int, int, str]], list[tuple[int, int, str]]]:
    """The statics and the thread-locals, which `nm` does not tell apart."""
    found: tuple[list[tuple[int, int, str]], list[tuple[int, int, str]]] = [], []
    for start, size, kind, name in _VARIABLE.findall(_output("readelf", "--syms", "--wide", "--", module)):
        found[kind == "TLS"].append((int(start, 16), int(size, 0), name))
    return sorted(found[0]), sorted(found[1])


def _output(*command: str) -> str:
    return os.fsdecode(subprocess.run(command, capture_output=True, start_new_session=True).stdout)
