"""The statements that have run, and the live objects that their expressions may have meant."""

import ast
from dataclasses import dataclass
from types import CodeType, MethodType

from unleak.heap import passive
from unleak.heap.shape import ITEM, Role, attribute_label
from unleak.heap.walk import Heap
from unleak.journal.lines import Journal, Line
from unleak.snapshot.statements import Statement, Statements, leaves

_MOST_MEMBERS = 256


@dataclass(eq=False)
class Run:
    """A statement that has run, and the ids that its variables had."""

    statement: Statement
    lines: list[Line]
    ids: dict[str, set[int]]

    @property
    def code(self) -> CodeType:
        return self.lines[0].code

    @property
    def order(self) -> int:
        return max(line.order for line in self.lines)

    @property
    def repeats(self) -> bool:
        return any(line.runs > 1 for line in self.lines)


def journalled_runs(journal: Journal, statements: Statements) -> list[Run]:
    runs: dict[tuple[Statement, CodeType], Run] = {}
    for line in journal.lines():
        if statement := statements.at(line.code.co_filename, line.number):
            run = runs.setdefault((statement, line.code), Run(statement, [], {}))
            run.lines.append(line)
            for name, ids in line.ids().items():
                run.ids.setdefault(name, set()).update(ids)
    return list(runs.values())


class Meanings:
    """Looks expressions up in a walked heap. None of them is evaluated."""

    def __init__(self, heap: Heap) -> None:
        self._heap = heap

    def passed(self, run: Run, expression: ast.expr | None, values: list[object]) -> ast.expr | None:
        """The part of `expression` that names the innermost of `values`."""
        parts = leaves(expression) if expression else []
        return next((part for value in reversed(values) for part in parts if self.names(run, part, value)), None)

    def names(self, run: Run, expression: ast.expr, obj: object) -> bool:
        is_method = type(obj) is MethodType and isinstance(expression, ast.Attribute)  # each lookup makes a new one
        if is_method and passive.function_name(obj.__func__) == expression.attr:  # type: ignore[attr-defined]
            return self.names(run, expression.value, obj.__self__)  # type: ignore[attr-defined]
        return self._is_item_of_many(run, expression, obj) or any(o is obj for o in self.resolve(run, expression))

    def resolve(self, run: Run, expression: ast.expr) -> list[object]:
        """The live objects that `expression` may have meant. A subscript may mean any item."""
        match expression:
            case ast.Name(id=name):
                return [obj for address in run.ids.get(name, ()) if (obj := self._heap.find(address)) is not None]
            case ast.Attribute(value=inner, attr=name):
                owners = self.resolve(run, inner)
                return self._follow(owners + [type(owner) for owner in owners], attribute_label(name))
            case ast.Subscript(value=inner, slice=ast.Constant(value=str(key))):
                owners = self.resolve(run, inner)
                fields = [owner for owner in owners if self._heap.shape(owner).role is Role.ARRAY]  # are part of it
                return [dict.get(o, key) for o in owners if issubclass(type(o), dict)] + fields  # type: ignore[call-overload]
            case ast.Subscript(value=inner) | ast.Call(func=ast.Attribute(value=inner, attr="setdefault" | "get")):
                return self._follow(self.resolve(run, inner), ITEM, attribute_label("0"), ".get()")
        return []

    def _is_item_of_many(self, run: Run, expression: ast.expr, obj: object) -> bool:
        """Whether `obj` is, or is in, any item of a container that has too many for `resolve`."""
        holder = self._heap.holder(obj)
        match expression:
            case ast.Attribute(value=inner, attr=name):
                is_it = self._is_item_of_many(run, inner, holder)
                return is_it and self._heap.reference(holder, obj).label == attribute_label(name)
            case ast.Subscript(value=inner, slice=ast.Constant(value=str(key))):
                return type(holder) is dict and self._is_item_of_many(run, inner, holder) and holder.get(key) is obj
            case ast.Subscript(value=inner) if self._heap.shape(holder).length(holder) > _MOST_MEMBERS:
                return self.names(run, inner, holder)
            case ast.Subscript(value=inner):
                return self._is_item_of_many(run, inner, holder)
        return False

    def _follow(self, owners: list[object], *labels: str) -> list[object]:
        found = [target for owner in owners for label, target in self._heap.edges(owner) if label in labels]
        if labels[0].startswith("."):  # the walk does not enter modules
            found += [passive.attributes(owner).get(labels[0][1:]) for owner in owners]
        return [target for target in found[-_MOST_MEMBERS:] if target is not None]
