"""Finds the caller of a native stack frame from the library's `.eh_frame` tables, on x86-64.

Scanning the stack for return addresses would be wrong, because unused words of a frame hold those of earlier calls.
"""

import bisect
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from elftools.dwarf.callframe import FDE, RegisterRule
from elftools.elf.elffile import ELFFile

_FRAME_POINTER, _STACK_POINTER, _RETURN_ADDRESS = 6, 7, 16  # as DWARF numbers them
_WORD = struct.Struct("Q")


class Registers(NamedTuple):
    stack_pointer: int
    program_counter: int
    frame_pointer: Callable[[], int]  # lazy, because reading the innermost one stops the thread


class FrameTable:
    def __init__(self, file: ELFFile) -> None:
        debugging = file.get_dwarf_info(relocate_dwarf_sections=False, follow_links=False)
        entries = debugging.EH_CFI_entries() if debugging.has_EH_CFI() else []
        self._functions = sorted((entry for entry in entries if isinstance(entry, FDE)), key=_start)

    def caller(self, frame: Registers, base: int, read: Callable[[int, int], bytes]) -> Registers | None:
        """The caller's registers, or None if the table has no rule. `base` is where the file is mapped."""
        rules = self._rules(frame.program_counter - base - 1)  # within the call, which may end its function
        if not rules or rules["cfa"].reg not in (_FRAME_POINTER, _STACK_POINTER):
            return None
        top = rules["cfa"].offset + (
            frame.stack_pointer if rules["cfa"].reg == _STACK_POINTER else frame.frame_pointer()
        )
        places = {n: top + rule.arg for n, rule in rules.items() if getattr(rule, "type", None) == RegisterRule.OFFSET}

        def saved(register: int) -> int:
            return int(_WORD.unpack(read(places[register], _WORD.size))[0])

        if _RETURN_ADDRESS not in places or top <= frame.stack_pointer:
            return None
        pointer = (lambda: saved(_FRAME_POINTER)) if _FRAME_POINTER in places else frame.frame_pointer
        return Registers(top, saved(_RETURN_ADDRESS), pointer)

    def _rules(self, address: int) -> dict[Any, Any] | None:
        if not (index := bisect.bisect_right(self._functions, address, key=_start)):
            return None
        function = self._functions[index - 1]
        rows = [row for row in function.get_decoded().table if row["pc"] <= address]
        return rows[-1] if rows and address < _start(function) + function.header["address_range"] else None


def _start(function: FDE) -> int:
    return int(function.header["initial_location"])
