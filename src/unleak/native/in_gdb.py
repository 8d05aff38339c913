"""Runs inside gdb, and answers the questions of `debugger.py`. It only reads values, and calls nothing.

A pointer is looked for by its value, since the optimiser spreads a variable over registers and stack slots.
"""

import contextlib
import importlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

gdb: Any = importlib.import_module("gdb")

_STANDARD_TYPE = re.compile(r"(?:std|core|alloc|hashbrown|__gnu_cxx|lock_api|once_cell|spin|lazy_static)::")
_KEPT_REGISTERS = ("rbx", "rbp", "r12", "r13", "r14", "r15")  # a callee saves its caller's on its own stack
_MOST_FRAMES = 2000
_MOST_ITEMS = 16


def _pointers(value: Any, hop: Any, fields: str = "", named: str = "") -> Iterator[tuple[str, str, Any]]:
    """Those in a value that point into the hop's block, each with the program's own fields and the last one's type."""
    places, start, end = hop
    with contextlib.suppress(gdb.error):  # it was optimised away
        kind, named = value.type.strip_typedefs(), named or str(value.type)
        if kind.code == gdb.TYPE_CODE_PTR and start <= int(value) <= end:
            yield fields, named, value
        elif kind.code == gdb.TYPE_CODE_ARRAY and kind.target().sizeof >= 8:
            count = kind.sizeof // kind.target().sizeof
            indices = range(min(count, _MOST_ITEMS))
            for index in _indices(value.address, kind.target(), places, count) if value.address else indices:
                yield from _pointers(value[index], hop, f"{fields}[*]")
        elif kind.code in (gdb.TYPE_CODE_STRUCT, gdb.TYPE_CODE_UNION):
            is_own = not _STANDARD_TYPE.match(kind.name or "")
            for field in (field for field in kind.fields() if hasattr(field, "bitpos")):  # not a static member
                if is_own and field.name and not (field.is_base_class or field.artificial):
                    yield from _pointers(value[field], hop, f"{fields}.{re.sub(r'^__(?=[0-9])', '', field.name)}")
                else:
                    yield from _pointers(value[field], hop, fields, named)


def _indices(address: Any, item: Any, places: list[int], count: float) -> list[int]:
    indices = ((place - int(address)) // item.sizeof for place in places)
    return [index for index in indices if 0 <= index < count][:_MOST_ITEMS]


def _follow(value: Any, hops: list[Any], fields: str = "") -> list[tuple[str, str]]:
    """The names of as many hops as the types lead through."""
    best: list[tuple[str, str]] = []
    for own_fields, named, pointer in _pointers(value, hops[0], fields):
        below: list[tuple[str, str]] = []
        if hops[1:] and (item := pointer.type.strip_typedefs().target()).sizeof >= 8:
            # Otherwise it points to a base class, or to a header.
            is_array = int(pointer) == hops[0][1] and (hops[0][2] - hops[0][1]) % item.sizeof == 0
            for index in _indices(pointer, item, hops[1][0], float("inf") if is_array else 1)[:1]:
                with contextlib.suppress(gdb.error):
                    below = _follow((pointer + index).dereference(), hops[1:], "[*]" if index else "")
        best = max(best, [(own_fields, named), *below], key=len)
    return best


def _frames(thread: int) -> list[Any]:
    """Outermost first."""
    next(each for each in gdb.selected_inferior().threads() if each.ptid[1] == thread).switch()
    frames = [gdb.newest_frame()]
    with contextlib.suppress(gdb.error):
        while len(frames) < _MOST_FRAMES and (older := frames[-1].older()):
            frames.append(older)
    return frames[::-1]


def _locals(frame: Any) -> Iterator[tuple[str, Any]]:
    with contextlib.suppress(RuntimeError):  # it has no debug information
        block = frame.block()
        while block:
            for symbol in (symbol for symbol in block if symbol.is_variable or symbol.is_argument):
                with contextlib.suppress(gdb.error):
                    yield symbol.name, symbol.value(frame)
            block = None if block.function else block.superblock


def _has_word(frame: Any, caller: Any, address: int, hop: Any) -> bool:
    """Whether the frame has the pointer in a register, or the word among its own slots."""
    with contextlib.suppress(gdb.error):
        if caller and int(frame.read_register("rsp")) <= address < int(caller.read_register("rsp")):
            return True
        return any(hop[1] <= int(frame.read_register(name)) <= hop[2] for name in _KEPT_REGISTERS)
    return False


def _on_stack(thread: int, address: int, hops: list[Any]) -> tuple[str, str, list[tuple[str, str]]]:
    frames = _frames(thread)
    for frame in frames:
        for name, value in _locals(frame):
            if names := _follow(value, hops):
                return frame.name() or "", name, names
    owners = (f for caller, f in zip([None, *frames], frames) if _has_word(f, caller, address, hops[0]))  # noqa: B905
    return next((frame.name() or "" for frame in owners), ""), "", []


def _static(name: str, address: int, hops: list[Any]) -> list[tuple[str, str]]:
    # Debug information numbers the closures that `thread_local!` makes, and the symbol table does not.
    spellings = {
        name.replace("{{constant}}", "{constant#0}").replace("{{closure}}", f"{{closure#{n}}}") for n in (0, 1)
    }
    found = (s for each in spellings for s in (gdb.lookup_global_symbol(each), *gdb.lookup_static_symbols(each)))
    for symbol in filter(None, found):
        if names := _follow(gdb.Value(address).cast(symbol.type.pointer()).dereference(), hops):
            return names
    return []


def _answer(thread: int, symbol: str, address: int, hops: list[Any]) -> tuple[str, str, list[tuple[str, str]]]:
    try:
        return _on_stack(thread, address, hops) if thread else ("", "", _static(symbol, address, hops))
    except (RuntimeError, StopIteration):
        return "", "", []


if __name__ == "__main__":
    gdb.execute("set backtrace past-main on")  # or the slots of `main` have no end
    exchange = Path(os.environ["UNLEAK_QUESTIONS"])
    exchange.write_text(json.dumps({"answers": [_answer(*question) for question in json.loads(exchange.read_text())]}))
