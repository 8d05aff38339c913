"""A file's statements, as the units before or after which a line can be added."""

import ast
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

from unleak.journal import source

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Module)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


@dataclass(eq=False)
class Unit:
    """A statement, together with any that begin on its first line."""

    node: ast.AST
    first: int
    last: int
    parent: "Unit | None" = None
    siblings: list["Unit"] = field(default_factory=list)  # its block, with itself
    children: list["Unit"] = field(default_factory=list)

    @property
    def is_scope(self) -> bool:
        return isinstance(self.node, _SCOPES)

    @property
    def is_loop(self) -> bool:
        return isinstance(self.node, _LOOPS)

    @property
    def is_in_finally(self) -> bool:
        return any(unit.parent and unit.node in getattr(unit.parent.node, "finalbody", ()) for unit in self.around())

    def covers(self, line: int) -> bool:
        return self.first <= line <= self.last

    def around(self) -> Iterator["Unit"]:
        """Itself, and then those that contain it, within its function."""
        unit: Unit | None = self
        while unit is not None and (unit is self or not unit.is_scope):
            yield unit
            unit = unit.parent

    def following(self) -> list["Unit"]:
        return self.siblings[self.siblings.index(self) + 1 :]

    def inside(self) -> Iterator["Unit"]:
        """Those that run as a part of it."""
        for child in self.children:
            yield child
            yield from () if child.is_scope else child.inside()


def at(file: str, line: int) -> Unit | None:
    return _by_line(file).get(line)


@functools.lru_cache(maxsize=512)
def _by_line(file: str) -> dict[int, Unit]:
    found: dict[int, Unit] = {}

    def add(parent: Unit, node: ast.AST) -> None:
        for _, value in ast.iter_fields(node):
            block: list[Unit] = []
            for child in value if isinstance(value, list) else ():
                if isinstance(child, ast.ExceptHandler | ast.match_case):
                    add(parent, child)
                elif not isinstance(child, ast.stmt) or child.lineno == parent.first:
                    continue
                elif _is_elif(node, child):
                    add(parent, child)
                elif not (block and block[-1].covers(child.lineno)):
                    unit = Unit(child, child.lineno, child.end_lineno or child.lineno, parent, block)
                    block.append(unit)
                    parent.children.append(unit)
                    found.update(dict.fromkeys(range(unit.first, unit.last + 1), unit))
                    add(unit, child)

    tree = source.parse(file)
    add(Unit(tree, 0, 0), tree)
    return found


def _is_elif(parent: ast.AST, child: ast.stmt) -> bool:
    return isinstance(parent, ast.If) and isinstance(child, ast.If) and child.col_offset == parent.col_offset
