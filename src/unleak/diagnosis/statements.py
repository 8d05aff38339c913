"""What a statement stores, and where, as far as its syntax tells."""

import ast
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from unleak.diagnosis import source

_ADDING_METHODS = frozenset(
    ("append", "appendleft", "add", "extend", "extendleft", "insert", "setdefault", "update", "__setitem__", "__iadd__")
)
_LONGEST_QUOTE = 40


class Into(Enum):
    VARIABLE = auto()
    ATTRIBUTE = auto()
    ITEMS = auto()


class Store(NamedTuple):
    into: Into
    target: ast.expr  # the variable, the attribute, or the container
    value: ast.expr | None

    @property
    def name(self) -> str | None:
        return last_name(self.target)

    @property
    def addend(self) -> ast.expr | None:
        """`x` for `total = total + x`, as for `total += x`. Otherwise the whole value."""
        if isinstance(self.value, ast.BinOp) and isinstance(self.value.op, ast.Add):
            for old, new in ((self.value.left, self.value.right), (self.value.right, self.value.left)):
                if last_name(old) == self.name:
                    return new
        return self.value


class Statement:
    """The simple statements on one line, and the header of a compound one."""

    def __init__(self, nodes: list[ast.stmt]) -> None:
        self.line = nodes[0].lineno
        children = (child for node in nodes for child in ast.iter_child_nodes(node))
        headers = [child for child in children if isinstance(child, ast.expr | ast.withitem)]
        self.parts = [*reversed(nodes), *(part for header in headers for part in ast.walk(header))]
        self.calls = [part for part in self.parts if isinstance(part, ast.Call)]
        self.stores = [store for part in self.parts for store in _stores(part)]

    def reads_and_writes(self, name: str | None) -> bool:
        """Given that it stores into the variable or attribute `name`."""
        mentions = sum(isinstance(part, ast.Name | ast.Attribute) and last_name(part) == name for part in self.parts)
        return mentions > 1 or isinstance(self.parts[0], ast.AugAssign)


class Statements:
    """The statements of any file, by line."""

    def __init__(self) -> None:
        self._nodes: dict[str, dict[int, list[ast.stmt]]] = {}
        self._statements: dict[ast.stmt, Statement] = {}

    def at(self, file: str, line: int) -> Statement | None:
        if file not in self._nodes:
            self._nodes[file] = {}
            self._index(source.parse(file), self._nodes[file])
        nodes = self._nodes[file].get(line)
        if nodes and nodes[0] not in self._statements:
            self._statements[nodes[0]] = Statement(nodes)
        return self._statements[nodes[0]] if nodes else None

    def all_in(self, file: str) -> set[Statement]:
        self.at(file, 0)
        return {statement for line in self._nodes[file] if (statement := self.at(file, line))}

    def _index(self, parent: ast.AST, nodes: dict[int, list[ast.stmt]]) -> None:
        for child in ast.iter_child_nodes(parent):
            if isinstance(child, ast.stmt):
                before = nodes.get(child.lineno, [])
                together = before if before and before[0].lineno == child.lineno else []
                together.append(child)
                nodes.update(dict.fromkeys(range(child.lineno, (child.end_lineno or child.lineno) + 1), together))
            if not isinstance(child, ast.expr):
                self._index(child, nodes)


def last_name(expression: ast.expr) -> str | None:
    """`history` for `self.history`, `history[key]` and `history.setdefault(key, [])`."""
    match expression:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Subscript(value=inner) | ast.Call(func=ast.Attribute(value=inner)):
            return last_name(inner)
    return None


def first_name(expression: ast.expr) -> str | None:
    """`logits` for `logits[0].detach()`."""
    match expression:
        case ast.Name(id=name):
            return name
        case ast.Subscript(value=inner) | ast.Attribute(value=inner) | ast.Call(func=ast.Attribute(value=inner)):
            return first_name(inner)
    return None


def arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def leaves(expression: ast.expr) -> list[ast.expr]:
    """The members of a tuple, list or dict display, or else the expression itself."""
    match expression:
        case ast.Tuple(elts=members) | ast.List(elts=members) | ast.Dict(values=members):
            return [leaf for part in members for leaf in leaves(part)]
        case ast.IfExp(body=one, orelse=other):
            return leaves(one) + leaves(other)
        case ast.Starred(value=inner):
            return leaves(inner)
        case ast.Call():  # perhaps a record that is built from its arguments
            return [expression, *(leaf for argument in arguments(expression) for leaf in leaves(argument))]
    return [expression]


def member(expression: ast.expr | None, via: str) -> ast.expr | None:
    """The part of a display or a constructor call that ends up at `via`, which is `[0]`, `['key']` or `.name`."""
    parts: dict[str, ast.expr] = {}
    match expression:
        case ast.Tuple(elts=members) | ast.List(elts=members):
            parts = {f"[{index}]": part for index, part in enumerate(members)}
        case ast.Dict(keys=keys, values=members):
            parts = {f"[{ast.unparse(key)}]": part for key, part in zip(keys, members, strict=True) if key}
        case ast.Call(keywords=keywords):
            parts = {form: keyword.value for keyword in keywords for form in (f".{keyword.arg}", f"[{keyword.arg!r}]")}
    return parts.get(via)


def added_item(expression: ast.expr | None) -> ast.expr | None:
    """`x` for `x`, for `[x]` as given to `extend`, and for `items + [x]`."""
    match expression:
        case ast.List(elts=[*_, last]) | ast.Tuple(elts=[*_, last]):
            return None if isinstance(last, ast.Starred) else last
        case ast.BinOp(op=ast.Add(), right=ast.List() | ast.Tuple() as display):
            return added_item(display)
        case ast.ListComp(elt=item) | ast.GeneratorExp(elt=item):
            return item
    return expression


def quote(expression: ast.expr | None) -> str | None:
    """The expression in a form that a method call can be appended to, unless it is too long to read."""
    if expression is None:
        return None
    text = ast.unparse(expression)
    if not isinstance(expression, ast.Name | ast.Attribute | ast.Subscript | ast.Call):
        text = f"({text})"
    return text if len(text) <= _LONGEST_QUOTE else None


def _stores(node: ast.AST) -> Iterator[Store]:
    match node:
        case ast.Assign(targets=targets, value=value):
            for target in targets:
                yield from _assignment(target, value)
        case ast.AnnAssign(target=target, value=ast.expr() as value) | ast.NamedExpr(target=target, value=value):
            yield from _assignment(target, value)
        case ast.AugAssign(target=target, value=value):
            yield from _assignment(target, value)
            yield Store(Into.ITEMS, target, value)
        case ast.For(target=target):
            yield from _assignment(target, None)
        case ast.Call(func=ast.Attribute(value=container, attr=method)) if method in _ADDING_METHODS:
            yield Store(Into.ITEMS, container, next(reversed(arguments(node)), None))


def _assignment(target: ast.expr, value: ast.expr | None) -> Iterator[Store]:
    match target:
        case ast.Name():
            yield Store(Into.VARIABLE, target, value)
        case ast.Attribute():
            yield Store(Into.ATTRIBUTE, target, value)
        case ast.Subscript(value=container):
            yield Store(Into.ITEMS, container, value)
        case ast.Tuple(elts=members) | ast.List(elts=members):
            values = value.elts if isinstance(value, ast.Tuple) and len(value.elts) == len(members) else None
            for index, part in enumerate(members):
                yield from _assignment(part, values[index] if values else None)
