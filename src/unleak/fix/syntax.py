"""One file's concrete syntax tree: finding the parts around a line, and changing them without touching the rest."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

import libcst as cst
from libcst.codemod import CodemodContext
from libcst.codemod.visitors import AddImportsVisitor
from libcst.metadata import MetadataWrapper, ParentNodeProvider, PositionProvider, QualifiedName, QualifiedNameProvider

from unleak.frameworks.probes import MODULES

N = TypeVar("N", bound=cst.CSTNode)
Statement = cst.SimpleStatementLine | cst.BaseCompoundStatement
Loop = cst.For | cst.While

_MODULES = MODULES | {name: name for name in ("ctypes", "dataclasses", "functools", "gc")}
_MODULE_NAME = re.compile(rf"(?<![\w.])(?:{'|'.join(_MODULES)}|unleak(?:\.\w+)?)(?=\.)")
_ATOMS = (cst.Name, cst.Attribute, cst.Call, cst.Subscript)


class SourceFile:
    def __init__(self, content: bytes) -> None:
        """Raises `cst.ParserSyntaxError`."""
        self._wrapper = MetadataWrapper(cst.parse_module(content))
        self.module = self._wrapper.module
        self._positions = self._wrapper.resolve(PositionProvider)
        self._parents = self._wrapper.resolve(ParentNodeProvider)
        self._missing: set[tuple[str, str | None]] = set()

    def text(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)

    def all(self, kind: type[N], within: cst.CSTNode | None = None) -> list[N]:
        """Outer ones first, and otherwise in the order of the source."""
        return [node for node in walk(within or self.module) if isinstance(node, kind)]

    def around(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        while node in self._parents:
            yield (node := self._parents[node])

    def first_line(self, node: cst.CSTNode) -> int:
        return self._positions[node].start.line

    def at(self, line: int) -> Statement | cst.Decorator | None:
        """The innermost."""
        found = (node for node in walk(self.module) if isinstance(node, Statement | cst.Decorator))
        return next(
            (n for n in reversed(list(found)) if self.first_line(n) <= line <= self._positions[n].end.line), None
        )

    def expression_at(self, extent: tuple[int, int, int, int]) -> cst.BaseExpression | None:
        """`ast` counts columns in bytes, and includes a tuple's parentheses."""
        lines = re.split(r"\r\n|\r|\n", self.module.code)
        for node in self.all(cst.BaseExpression):  # type: ignore[type-abstract]
            is_enclosed = isinstance(node, cst.Tuple | cst.GeneratorExp) and node.lpar
            first, last = (node.lpar[-1], node.rpar[0]) if is_enclosed else (node, node)
            ends = self._positions[first].start, self._positions[last].end
            if extent == tuple(n for end in ends for n in (end.line, len(lines[end.line - 1][: end.column].encode()))):
                return node
        return None

    def function_of(self, node: cst.CSTNode) -> cst.FunctionDef | None:
        return next((outer for outer in self.around(node) if isinstance(outer, cst.FunctionDef)), None)

    def loops_of(self, node: cst.CSTNode) -> list[Loop]:
        """Within its function, innermost first."""
        loops = (outer for outer in self.around(node) if isinstance(outer, Loop))
        return [loop for loop in loops if self.function_of(loop) is self.function_of(node)]

    def references(self, name: str) -> list[cst.CSTNode]:
        """The expressions that mean that qualified name."""
        names = self._wrapper.resolve(QualifiedNameProvider)
        found = (node for node in walk(self.module) if isinstance(node, cst.Name | cst.Attribute))
        return [node for node in found if any(each.name == name for each in _value(names.get(node, ())))]

    def spelled(self, code: str, subject: cst.BaseExpression | str = "") -> str:
        """With modules as this file calls them, and the subject put in."""
        imports = filter(self._is_plain_import, self.all(cst.ImportAlias))
        imported = {alias.evaluated_name: alias.evaluated_alias or alias.evaluated_name for alias in imports}

        def own_name(found: re.Match[str]) -> str:
            name = _MODULES.get(found[0], found[0])
            if name not in imported:
                self._missing.add((name, None if name == found[0] else found[0]))
            return imported.get(name, found[0])

        code = _MODULE_NAME.sub(own_name, code)
        if not isinstance(subject, str):
            is_bare = isinstance(subject, _ATOMS) or subject.lpar or "{}." not in code
            subject = self.text(subject) if is_bare else f"({self.text(subject)})"
        return code.replace("{}", subject)

    def expression(self, code: str) -> cst.BaseExpression:
        return cst.parse_expression(code, self.module.config_for_parsing)

    def statement(self, code: str) -> Statement:
        return cst.parse_statement(code + self.module.default_newline, self.module.config_for_parsing)

    def changed(self, changes: dict[cst.CSTNode, Sequence[cst.CSTNode]]) -> bytes:
        """Each node gives way to those that are listed for it. The modules in all that was `spelled` are imported."""
        context = CodemodContext()
        for name, alias in self._missing:
            AddImportsVisitor.add_needed_import(context, name, asname=alias)
        return AddImportsVisitor(context).transform_module(self.module.visit(_Replacer(changes))).bytes

    def _is_plain_import(self, alias: cst.ImportAlias) -> bool:
        return isinstance(self._parents[alias], cst.Import) and self.function_of(alias) is None


class _Replacer(cst.CSTTransformer):
    def __init__(self, changes: dict[cst.CSTNode, Sequence[cst.CSTNode]]) -> None:
        self._changes = changes

    def on_leave(self, original_node: N, updated_node: N) -> N | cst.RemovalSentinel | cst.FlattenSentinel[N]:
        if original_node not in self._changes:
            return updated_node
        new = [updated_node if node is original_node else node for node in self._changes[original_node]]
        return new[0] if len(new) == 1 else cst.FlattenSentinel(new)  # type: ignore[return-value, arg-type]


def walk(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    pending = [node]
    while pending:
        yield (node := pending.pop())
        pending += reversed(node.children)


def _value(found: Callable[[], Collection[QualifiedName]] | Collection[QualifiedName]) -> Collection[QualifiedName]:
    return found() if callable(found) else found


def last_name(node: cst.CSTNode) -> str:
    """Of a variable or an attribute, or of what a call calls."""
    node = node.func if isinstance(node, cst.Call) else node
    return node.attr.value if isinstance(node, cst.Attribute) else node.value if isinstance(node, cst.Name) else ""
