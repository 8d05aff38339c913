"""The user's statements that have run, and the live objects that their expressions may have meant."""

import ast
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, MethodType

from unleak.heap import passive
from unleak.heap.shape import ITEM, Role, attribute_label
from unleak.heap.walk import Heap
from unleak.journal.lines import Journal, Line, Origins
from unleak.snapshot.statements import Into, Statement, Statements, Store, leaves

_MOST_MEMBERS = 256


@dataclass(eq=False)
class Run:
    """A statement that has run, and the ids that its variables had."""

    statement: Statement
    lines: list[Line] = field(default_factory=list)
    ids: dict[str, set[int]] = field(default_factory=dict)

    @property
    def code(self) -> CodeType:
        return self.lines[0].code

    @property
    def order(self) -> int:
        """Higher for a statement that ran more recently."""
        return max(line.order for line in self.lines)

    @property
    def repeats(self) -> bool:
        return any(line.runs > 1 for line in self.lines)


class History:
    """Joins the tracer's journal of lines with the source and a walked heap. No expression is ever evaluated."""

    def __init__(self, heap: Heap, journal: Journal, origins: Origins) -> None:
        self.heap, self._journal, self._origins = heap, journal, origins
        self.statements = Statements()
        self._resolved: dict[tuple[Run, ast.expr], list[object]] = {}

    @functools.cached_property
    def runs(self) -> list[Run]:
        runs: dict[tuple[Statement, CodeType], Run] = {}
        for line in self._journal.lines():
            if statement := self.statements.at(line.code.co_filename, line.number):
                run = runs.setdefault((statement, line.code), Run(statement))
                run.lines.append(line)
                for name, ids in line.ids().items():
                    run.ids.setdefault(name, set()).update(ids)
        return list(runs.values())

    @functools.cached_property
    def repeated(self) -> list[Run]:
        return [run for run in self.runs if run.repeats]

    @functools.cached_property
    def written(self) -> list[tuple[str, Statement]]:
        """Every statement in the files that have run, with its file, whether or not it was seen to run itself."""
        files = {run.code.co_filename for run in self.runs}
        return [(file, statement) for file in files for statement in self.statements.all_in(file)]

    def stores(self, into: Into) -> Iterator[tuple[Run, Store]]:
        """Those that ran more than once."""
        return ((run, store) for run in self.repeated for store in run.statement.stores if store.into is into)

    def callers(self, is_wanted: Callable[[CodeType], bool]) -> list[Run]:
        """The statements on whose behalf the wanted library code has run."""
        return [run for run in self.runs if any(is_wanted(code) for line in run.lines for code in line.calls.values())]

    def birth_line(self, obj: object) -> Line | None:
        """The line that made a graph node, or the array that the node computed."""
        return self._origins.line(self.heap.shape(obj).birth(obj))

    def passed(self, run: Run, expression: ast.expr | None, values: Sequence[object]) -> ast.expr | None:
        """The part of `expression` that names the innermost of `values`."""
        parts = leaves(expression) if expression else []
        return next((part for value in reversed(values) for part in parts if self.names(run, part, value)), None)

    def names(self, run: Run, expression: ast.expr, obj: object) -> bool:
        """Whether `expression` may have meant `obj` when `run` ran."""
        is_method = type(obj) is MethodType and isinstance(expression, ast.Attribute)  # each lookup makes a new one
        if is_method and passive.function_name(obj.__func__) == expression.attr:  # type: ignore[attr-defined]
            return self.names(run, expression.value, obj.__self__)  # type: ignore[attr-defined]
        return self._is_item_of_many(run, expression, obj) or any(o is obj for o in self.resolve(run, expression))

    def resolve(self, run: Run, expression: ast.expr) -> list[object]:
        """The live objects that `expression` may have meant. A subscript may mean any item."""
        if (key := (run, expression)) not in self._resolved:
            self._resolved[key] = self._look_up(run, expression)
        return self._resolved[key]

    def _look_up(self, run: Run, expression: ast.expr) -> list[object]:
        match expression:
            case ast.Name(id=name):
                return [obj for address in run.ids.get(name, ()) if (obj := self.heap.find(address)) is not None]
            case ast.Attribute(value=inner, attr=name):
                owners = self.resolve(run, inner)
                return self._follow(owners + [type(owner) for owner in owners], attribute_label(name))
            case ast.Subscript(value=inner, slice=ast.Constant(value=str(key))):
                owners = self.resolve(run, inner)
                fields = [owner for owner in owners if self.heap.shape(owner).role is Role.ARRAY]  # of a record array
                return [dict.get(o, key) for o in owners if issubclass(type(o), dict)] + fields  # type: ignore[call-overload]
            case ast.Subscript(value=inner) | ast.Call(func=ast.Attribute(value=inner, attr="setdefault" | "get")):
                return self._follow(self.resolve(run, inner), ITEM, attribute_label("0"), ".get()")
        return []

    def _is_item_of_many(self, run: Run, expression: ast.expr, obj: object) -> bool:
        """Whether `obj` is, or is in, any item of a container that has too many for `resolve`."""
        holder = self.heap.holder(obj)
        match expression:
            case ast.Attribute(value=inner, attr=name):
                is_it = self._is_item_of_many(run, inner, holder)
                return is_it and self.heap.reference(holder, obj).label == attribute_label(name)
            case ast.Subscript(value=inner, slice=ast.Constant(value=str(key))):
                return type(holder) is dict and self._is_item_of_many(run, inner, holder) and holder.get(key) is obj
            case ast.Subscript(value=inner) if self.heap.shape(holder).length(holder) > _MOST_MEMBERS:
                return self.names(run, inner, holder)
            case ast.Subscript(value=inner):
                return self._is_item_of_many(run, inner, holder)
        return False

    def _follow(self, owners: list[object], *labels: str) -> list[object]:
        found = [target for owner in owners for label, target in self.heap.edges(owner) if label in labels]
        if labels[0].startswith("."):  # the walk does not enter modules
            found += [passive.attributes(owner).get(labels[0][1:]) for owner in owners]
        return [target for target in found[-_MOST_MEMBERS:] if target is not None]
