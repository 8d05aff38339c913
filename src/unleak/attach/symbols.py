"""Finds the addresses of a process's functions before it is stopped, so that gdb need not read symbols."""

import contextlib
import mmap
import os
import re
from pathlib import Path
from typing import NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from unleak.attach.unwinding import FrameTable, Registers

_MAPPING = re.compile(r"^(\w+)-(\w+) .... (\w+) \S+ (\d+) +(/.*)$", re.MULTILINE)
_C_LIBRARY = re.compile(r"libc[.-]|ld-musl")
_DELETED = " (deleted)"
_offsets: dict[tuple[str, int], dict[str, int]] = {}  # by path and inode, since a job's processes share their files
_frame_tables: dict[tuple[str, int], FrameTable] = {}


class _Mapping(NamedTuple):
    extent: range
    offset: int
    inode: int
    path: str


class Image:
    """The program and the libraries that one process has mapped."""

    def __init__(self, pid: int) -> None:
        self.missing = ""  # why a file could not be searched
        self._folder = f"/proc/{pid}"
        self._program = os.readlink(f"{self._folder}/exe")
        found = _MAPPING.findall(os.fsdecode(Path(f"{self._folder}/maps").read_bytes()))
        self._mappings = [
            _Mapping(range(int(start, 16), int(end, 16)), int(offset, 16), int(inode), path)
            for start, end, offset, inode, path in found
        ]

    def address(self, name: str) -> int | None:
        """The address of a symbol in the interpreter or the C library."""
        firsts = {mapping.path: mapping for mapping in reversed(self._mappings) if not mapping.offset}
        for mapping in sorted(firsts.values(), key=lambda mapping: mapping.path != self._program):
            is_searched = self._is_interpreter(mapping.path) or _is_c_library(mapping.path)
            if is_searched and (offset := self._exports(mapping).get(name)) is not None:
                return mapping.extent.start + offset
        return None

    def read(self, address: int, size: int) -> bytes:
        with open(f"{self._folder}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)

    def is_called_by_python(self, frame: Registers | None) -> bool:
        """For a thread in a system call: whether the nearest caller outside the C library is Python itself."""
        while frame and (path := self._file_at(frame.program_counter)):
            if not _is_c_library(path):
                return self._is_interpreter(path) or ("/lib-dynload/" in path and "_ctypes" not in path)
            first = next(mapping for mapping in self._mappings if mapping.path == path)
            if path.endswith(_DELETED):
                break
            if (key := (path, first.inode)) not in _frame_tables:
                _frame_tables[key] = _read_frame_table(f"{self._folder}/root{path}")
            frame = _frame_tables[key].caller(frame, first.extent.start, self.read)
        return False

    def _file_at(self, address: int) -> str | None:
        return next((mapping.path for mapping in self._mappings if address in mapping.extent), None)

    def _is_interpreter(self, path: str) -> bool:
        return path == self._program or os.path.basename(path).startswith("libpython")

    def _exports(self, mapping: _Mapping) -> dict[str, int]:
        if mapping.path != self._program and mapping.path.endswith(_DELETED):
            name = mapping.path.removesuffix(_DELETED)
            self.missing = f"{name} was replaced on disk after the job started. Restart the job under `unleak run`"
            return {}
        path = f"{self._folder}/exe" if mapping.path == self._program else f"{self._folder}/root{mapping.path}"
        if (key := (mapping.path, mapping.inode)) not in _offsets:
            _offsets[key] = _read_offsets(path)
        return _offsets[key]


def _read_offsets(path: str) -> dict[str, int]:
    """The offset of each exported symbol from the file's first page."""
    with open(path, "rb") as stream, contextlib.suppress(ELFError):
        file = ELFFile(stream)
        start = min(segment["p_vaddr"] for segment in file.iter_segments("PT_LOAD")) & -mmap.PAGESIZE
        if isinstance(table := file.get_section_by_name(".dynsym"), SymbolTableSection):
            return {s.name: s["st_value"] - start for s in table.iter_symbols() if s["st_shndx"] != "SHN_UNDEF"}
    return {}


def _read_frame_table(path: str) -> FrameTable:
    with open(path, "rb") as stream:
        return FrameTable(ELFFile(stream))


def _is_c_library(path: str) -> bool:
    return bool(_C_LIBRARY.match(os.path.basename(path)))
