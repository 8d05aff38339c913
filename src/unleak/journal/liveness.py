"""Which variables a piece of code can still read, on any path through its bytecode."""

import dis
import functools
import inspect
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType

from unleak.journal import blocks
from unleak.peak_data import Variable

_ACCESS = re.compile(r"(LOAD|STORE|DELETE)_(?:FAST|NAME|GLOBAL|FROM_DICT_OR_GLOBALS)")  # one opcode can have two
_ENDS = re.compile(r"RETURN_(VALUE|CONST)|RAISE_VARARGS|RERAISE|JUMP_(FORWARD|BACKWARD).*")
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_READS_ANY_NAME = frozenset({"locals", "globals", "vars", "eval", "exec", "breakpoint"})


class Flow:
    def __init__(self, code: CodeType) -> None:
        self._file = code.co_filename
        self._next: dict[int, list[int]] = {}
        self._handler: dict[int, list[int]] = defaultdict(list)
        self._lines: dict[int, int] = {}
        self._accesses: dict[str, dict[int, str]] = defaultdict(dict)  # the first kind at each offset
        bytecode = dis.Bytecode(code)
        instructions = list(bytecode)
        for one, following in itertools.zip_longest(instructions, instructions[1:]):
            # Otherwise any `with` could swallow an error, skip an assignment, and so read the value before it.
            is_unlikely = one.opname == "WITH_EXCEPT_START" and "suppress" not in code.co_names
            goes_on = following and not (is_unlikely or _ENDS.fullmatch(one.opname))
            self._next[one.offset] = ([following.offset] if goes_on else []) + [one.argval] * (one.opcode in _JUMPS)
            self._lines[one.offset] = (one.positions and one.positions.lineno) or 0
            for kind, name in _accesses(one):
                self._accesses[name].setdefault(one.offset, kind)
        for entry in getattr(bytecode, "exception_entries", ()):
            for offset in range(entry.start, entry.end, 2):
                self._handler[offset].append(entry.target)
        self._previous = defaultdict(list)
        for offset, targets in self._next.items():
            for target in (*targets, *self._handler[offset]):
                self._previous[target].append(offset)
        self._shared = _shared_names(code)
        self._reads_any = not _READS_ANY_NAME.isdisjoint({*self._accesses, *self._shared})
        self._arguments = inspect.getargs(code)
        self._live = functools.cache(self._live)  # type: ignore[method-assign]
        self._drop = functools.cache(self._drop)  # type: ignore[method-assign]
        self._naming = functools.cache(self._naming)  # type: ignore[method-assign]

    def variables(self, offset: int, ran: Mapping[int, int]) -> Iterator[Variable]:
        """At the statement that began at `offset`. `ran` has the order in which the others last ended, by line."""
        for name in self._accesses:
            if last := max(self._naming(name) & ran.keys(), key=ran.__getitem__, default=0):
                is_dead = not (self._reads_any or name in self._shared or offset in self._live(name))
                line, is_bound = self._drop(name, last, self._lines.get(offset, 0)) if is_dead else (0, True)
                yield Variable(name, (self._file, last), (self._file, line) if line else None, is_bound)

    def _naming(self, name: str) -> set[int]:
        units = (blocks.at(self._file, self._lines[offset]) for offset in self._accesses[name])
        return {unit.first for unit in units if unit}

    def _live(self, name: str) -> set[int]:
        accesses = self._accesses[name]
        pending = [offset for offset, kind in accesses.items() if kind == "LOAD"]
        live = set(pending)
        while pending:
            earlier = [offset for offset in self._previous[pending.pop()] if not (offset in live or offset in accesses)]
            live.update(earlier)
            pending += earlier
        return live

    def _drop(self, name: str, last_use: int, current: int) -> tuple[int, bool]:
        """The first statement from the last use on after which it is dead, if the program has got past that."""
        used = blocks.at(self._file, last_use)
        for unit in (later for outer in (used.around() if used else ()) for later in (outer, *outer.following())):
            if unit.children and unit.covers(current):
                break
            if unit.is_in_finally:  # which also runs on the way to a handler
                continue
            inside = {offset for offset, line in self._lines.items() if unit.covers(line)}
            exits = [(offset, target) for offset in inside for target in self._next[offset] if target not in inside]
            if exits and self._live(name).isdisjoint(target for _, target in exits):
                return unit.first, self._can_delete(name, exits)
        return 0, True

    def _can_delete(self, name: str, exits: list[tuple[int, int]]) -> bool:
        """Whether it is bound whenever these edges are taken, also the second time round."""
        is_argument = name in (*self._arguments.args, self._arguments.varargs, self._arguments.varkw)
        unbound = self._until_stored(name, [*(target for _, target in exits), *[0] * (not is_argument)])
        return "DELETE" not in self._accesses[name].values() and unbound.isdisjoint(offset for offset, _ in exits)

    def _until_stored(self, name: str, starts: Iterable[int]) -> set[int]:
        reached, pending = set(), list(starts)
        while pending:
            if (offset := pending.pop()) not in reached and self._accesses[name].get(offset) != "STORE":
                reached.add(offset)
                pending += (*self._next[offset], *self._handler[offset])
        return reached


of_code = functools.lru_cache(maxsize=256)(Flow)


def _accesses(instruction: dis.Instruction) -> Iterator[tuple[str, str]]:
    names = instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)
    return zip(_ACCESS.findall(instruction.opname), names, strict=False)


def _shared_names(code: CodeType) -> set[str]:
    """Those that other code can read at any time."""
    names = {*code.co_cellvars, *code.co_freevars}
    is_function = code.co_flags & inspect.CO_OPTIMIZED
    pending = [code] if is_function else _inner(code)
    while pending:
        found = dis.get_instructions(inner := pending.pop())
        names |= {name for one in found if "FAST" not in one.opname for _, name in _accesses(one)}
        pending += [] if is_function else _inner(inner)
    return names


def _inner(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if type(constant) is CodeType]
