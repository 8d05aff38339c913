"""What a statement stores, and where, as far as its syntax tells."""

import ast
from collections.abc import Iterator
from enum import Enum, auto
from types import CodeType, GeneratorType
from typing import NamedTuple

from unleak.journal import source

_ADDING_METHODS = frozenset(
    ("append", "appendleft", "add", "extend", "extendleft", "insert", "setdefault", "update", "__setitem__", "__iadd__")
)
_ADDING_FUNCTIONS = ("heappush", "insort", "insort_left", "insort_right")
_CONTAINERS = ("list", "dict", "set", "deque", "defaultdict", "OrderedDict")
_BUILDS: dict[type, type] = {ast.ListComp: list, ast.SetComp: set, ast.DictComp: dict, ast.GeneratorExp: GeneratorType}
_LONGEST_QUOTE = 40

Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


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
        """`x` for `total = total + x`, as for `total += x`, and the like with `-`. Otherwise the whole value."""
        if isinstance(self.value, ast.BinOp) and isinstance(self.value.op, ast.Add | ast.Sub):
            for old, new in ((self.value.left, self.value.right), (self.value.right, self.value.left)):
                if last_name(old) == self.name:
                    return new
        return self.value

    @property
    def addend_of_item(self) -> ast.expr | None:
        """`x` for `totals = [total + x]`. None unless the value is a container with its item written out."""
        item = added_item(self.value)
        return None if item is self.value else self._replace(value=item).addend


class Statement:
    """The simple statements on one line, and the header of a compound one."""

    def __init__(self, nodes: list[ast.stmt]) -> None:
        self.line = nodes[0].lineno
        children = (child for node in nodes for child in ast.iter_child_nodes(node))
        headers = [child for child in children if isinstance(child, ast.expr | ast.withitem)]
        self.parts = [*reversed(nodes), *(part for header in headers for part in ast.walk(header))]
        self.calls = [part for part in self.parts if isinstance(part, ast.Call)]
        self.called = {last_name(call.func) for call in self.calls}
        self.arguments = [argument for call in self.calls for argument in arguments(call)]
        self.stores = [store for part in self.parts for store in _stores(part)]

    def calls_of(self, function: str) -> list[ast.Call]:
        return [call for call in self.calls if last_name(call.func) == function]

    def additions_to(self, name: str) -> list[Store]:
        """Its stores into a container of this name."""
        return [store for store in self.stores if store.into is Into.ITEMS and store.name == name]

    def reads_and_writes(self, name: str | None) -> bool:
        """Whether it also reads the variable or attribute `name`, given that it stores into it."""
        mentions = sum(isinstance(part, ast.Name | ast.Attribute) and last_name(part) == name for part in self.parts)
        return mentions > 1 or isinstance(self.parts[0], ast.AugAssign)

    def merged_class(self, value: ast.expr | None) -> type | None:
        """`list` if it adds each item of `value` by `extend` or `+=`, and `dict` if by `update` or `|=`."""
        for cls, method, operator in ((list, "extend", ast.Add), (dict, "update", ast.BitOr)):
            updates = (part for part in self.parts if isinstance(part, ast.AugAssign) and isinstance(part.op, operator))
            calls = (call for call in self.calls if (last_name(call.func) or "").startswith(method))
            if any(update.value is value for update in updates) or any(value in call.args for call in calls):
                return cls
        return None

    def comprehension(self, cls: type) -> Comprehension | None:
        """The outermost one that builds a list, a set, a dict or a generator, as `cls` says."""
        found = (part for part in self.parts if isinstance(part, Comprehension))
        return next((part for part in found if _BUILDS[type(part)] is cls), None)

    def comprehension_name(self, cls: type) -> str | None:
        """The variable that the comprehension is assigned to, or else a short form such as `[... for x in data]`."""
        if (found := self.comprehension(cls)) is None:
            return None
        targets = (store.target for store in self.stores if store.value is found)
        loop = f"... for {ast.unparse(found.generators[0].target)} in {quote(found.generators[0].iter) or '...'}"
        return quote(next(targets, None)) or (f"[{loop}]" if cls is list else f"{{{loop}}}")

    @property
    def results(self) -> list[ast.expr]:
        """What it returns or yields."""
        return [part.value for part in self.parts if isinstance(part, ast.Return | ast.Yield) and part.value]

    @property
    def has_variable_key(self) -> bool:
        """Whether it looks an item up by a variable."""
        keys = [part.slice for part in self.parts if isinstance(part, ast.Subscript)]
        keys += [key for call in self.calls_of("setdefault") for key in call.args[:1]]
        return any(not isinstance(key, ast.Constant) for key in keys)

    def empties(self, name: str) -> bool:
        """Whether it calls `clear` on the attribute `name` itself, or gives it a new value that has nothing in it."""
        methods = [call.func for call in self.calls if isinstance(call.func, ast.Attribute)]
        values = [store.value for store in self.stores if store.into is Into.ATTRIBUTE and store.name == name]
        cleared = [m.value.attr for m in methods if m.attr == "clear" and isinstance(m.value, ast.Attribute)]
        return name in cleared or any(map(_is_empty, values))

    def computes_with(self, name: str | None) -> bool:
        """Whether it stores or returns a value that it makes from the variable or attribute `name`."""
        values = [store.value for store in self.stores if store.name != name]
        values += [part.value for part in self.parts if isinstance(part, ast.Return)]
        parts = (part for value in values if value for part in ast.walk(value))
        return any(isinstance(part, ast.Name | ast.Attribute) and last_name(part) == name for part in parts)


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

    def of(self, code: CodeType) -> set[Statement]:
        return {statement for _, _, line in code.co_lines() if line and (statement := self.at(code.co_filename, line))}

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
    """`x` for `x`, for `[x]` as given to `extend`, for `items + [x]`, and for the like with a dict."""
    match expression:
        case ast.List(elts=[*_, last]) | ast.Tuple(elts=[*_, last]):
            return None if isinstance(last, ast.Starred) else last
        case ast.Dict(keys=[*_, key], values=[*_, last]):
            return last if key else None
        case ast.BinOp(op=ast.Add() | ast.BitOr(), right=ast.List() | ast.Tuple() | ast.Dict() as display):
            return added_item(display)
        case ast.ListComp(elt=item) | ast.SetComp(elt=item) | ast.GeneratorExp(elt=item) | ast.DictComp(value=item):
            return item
    return expression


def has_call(expression: ast.expr) -> bool:
    """A fix must not repeat such an expression, since the call would run twice."""
    return any(isinstance(part, ast.Call) for part in ast.walk(expression))


def quote(expression: ast.expr | None) -> str | None:
    """The expression in a form that a method call can be appended to, unless it is too long to read."""
    if expression is None:
        return None
    text = ast.unparse(expression)
    if not isinstance(expression, ast.Name | ast.Attribute | ast.Subscript | ast.Call):
        text = f"({text})"
    return text if len(text) <= _LONGEST_QUOTE else None


def _is_empty(value: ast.expr | None) -> bool:
    match value:
        case ast.List(elts=[]) | ast.Dict(keys=[]):
            return True
        case ast.Call(func=function):
            return last_name(function) in _CONTAINERS and all(
                isinstance(a, ast.Name) and a.id in _CONTAINERS for a in value.args
            )
    return False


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
        case ast.Call(func=function, args=[container, item]) if last_name(function) in _ADDING_FUNCTIONS:
            yield Store(Into.ITEMS, container, item)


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
