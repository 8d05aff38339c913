"""Finds the user's line behind a reference, by matching what the lines name against the heap."""

import ast
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import final

from unleak.diagnosis import source
from unleak.diagnosis.journal import Journal, Line, Origins
from unleak.diagnosis.statements import (
    Into,
    Statement,
    Statements,
    Store,
    added_item,
    arguments,
    first_name,
    last_name,
    leaves,
    member,
    quote,
)
from unleak.findings import Location
from unleak.heap import passive
from unleak.heap.authors import Author
from unleak.heap.python_shapes import CAPTURED, LOCAL
from unleak.heap.roots import Anchor, Root
from unleak.heap.shape import INTERNAL, ITEM, KEY, Role, attribute_label
from unleak.heap.walk import Heap, Step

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


@final
@dataclass(frozen=True)
class Blame:
    location: Location
    order: int = 0
    run: Run | None = None
    value: ast.expr | None = None  # what the line stores or hands over
    direct: bool = False  # the line itself stores it, not a library that it calls

    @property
    def quoted(self) -> str | None:
        return quote(self.value)


class Blamer:
    def __init__(self, heap: Heap, journal: Journal, origins: Origins) -> None:
        self._heap = heap
        self._journal = journal
        self._origins = origins
        self._statements = Statements()

    def for_growth(self, route: list[Step], kept: list[Step]) -> Blame | None:
        """Who adds to the object at the end of `route`. `kept` leads from there into one of the additions."""
        holder = route[-1].target
        values = [step.target for step in kept]
        names = [name for step in route if (name := name_of(step))]
        attempts: list[Callable[[], Blame | None]] = [
            lambda: self.for_reference(kept[0], values) if kept else None,
            lambda: self._item_store(holder, values),
            lambda: self._rebuild(route[-1], values),
            lambda: self._library_store(names[-1], values) if names else None,
            lambda: self.for_reference(route[-1], values),
            lambda: self._unseen_store(names[-1]) if names else None,
            lambda: self._inside_compiled(route[-1]),
            lambda: self._handover(values),
            lambda: self._call_on([step.target for step in reversed(route)]),
            lambda: next(filter(None, map(self.origin, values)), None),
        ]
        return next(filter(None, (attempt() for attempt in attempts)), None)

    def for_reference(self, step: Step, values: list[object]) -> Blame | None:
        """The line that makes this one reference, where the program makes it itself."""
        if step.label in (ITEM, KEY):
            return self._item_store(step.source, values)
        if step.label.startswith(CAPTURED):
            return self._closure(step.source)
        if name := name_of(step):
            return self._best(self._named_stores(step, name), values)
        if self._heap.shape(step.source).role is Role.NODE and self._heap.shape(step.target).role is Role.ARRAY:
            return self._call_on([step.source])
        return None

    def for_update(self, route: list[Step]) -> Blame | None:
        """Who gives the array at the end of `route` its new graph at every step."""
        array = route[-1].target
        origin = self.origin(array)
        names = {name_of(step) or step.label.removeprefix(CAPTURED) for step in route}
        if origin and origin.run:
            for store in origin.run.statement.stores:
                if store.name in names or self._names(origin.run, store.target, array):
                    return _blame(origin.run, store.addend, direct=True)
        stores = (self.for_reference(step, [array]) for step in reversed(route[-2:]))
        return next(filter(None, stores), origin)

    def feeds_itself(self, route: list[Step]) -> bool:
        """Whether the line that updates the value at the end of `route` also reads it."""
        blame = self.for_update(route)
        name = next(filter(None, map(name_of, reversed(route))), None)
        return blame is not None and blame.run is not None and blame.run.statement.reads_and_writes(name)

    def for_handover(self, values: list[object]) -> Blame | None:
        """The last line that passed one of `values` to a call, or else the line that made it."""
        return self._handover(values) or next(filter(None, map(self.origin, values)), None)

    def for_use(self, route: list[Step]) -> Blame | None:
        """The last line that called a method of the object at the end of `route`, or passed it to a call."""
        objects = [step.target for step in reversed(route)]
        return self._call_on(objects[:1]) or self._handover(objects[:1]) or self._call_on(objects[1:])

    def for_call(self, is_wanted: Callable[[CodeType], bool]) -> Blame | None:
        """The line on whose behalf some library code last ran."""
        return _latest(self._callers(is_wanted))

    def origin(self, obj: object) -> Blame | None:
        """The line that made a graph node, or the array that it computed."""
        line = self._origins.line(self._heap.shape(obj).birth(obj))
        if line is None:
            return None
        run = next((run for run in self._runs if line in run.lines), None)
        return Blame(line.location, line.order, run)

    def made_at(self, obj: object) -> Location | None:
        shape = self._heap.shape(obj)
        if line := self._origins.line(shape.birth(obj)):
            return line.location
        sites = (site for site in shape.call_sites(obj) if self._heap.authors.of_code(site[0], {}) is Author.USER)
        return next((source.locate(*site) for site in sites), None)

    def name_for(self, blame: Blame, way: list[Step]) -> str | None:
        """How the blamed line writes the object at the end of `way`, which leads into what the line stores."""
        if not way:
            return blame.quoted
        expression = blame.value if len(way) > 1 else added_item(blame.value)
        for step in way[1:]:
            expression = member(expression, self._heap.shape(step.source).spell(*step))
        return quote((blame.run and self._passed(blame.run, blame.value, [way[-1].target])) or expression)

    def definition(self, blame: Blame) -> Location | None:
        """Where the value that the blamed line stores was computed, for values that have no graph to tell."""
        if blame.run is None or blame.value is None:
            return None
        name = first_name(blame.value)
        assignments = [
            run
            for run in self._runs
            if run.code is blame.run.code and run.repeats and run.order <= blame.order
            if any(store.into is Into.VARIABLE and store.name == name for store in run.statement.stores)
        ]
        if assignments:
            return _blame(max(assignments, key=lambda run: run.order), None).location
        return blame.location if name is None and isinstance(blame.value, ast.Call | ast.BinOp) else None

    @functools.cached_property
    def _runs(self) -> list[Run]:
        runs: dict[tuple[Statement, CodeType], Run] = {}
        for line in self._journal.lines():
            if statement := self._statements.at(line.code.co_filename, line.number):
                run = runs.setdefault((statement, line.code), Run(statement, [], {}))
                run.lines.append(line)
                for name, ids in line.ids().items():
                    run.ids.setdefault(name, set()).update(ids)
        return list(runs.values())

    def _stores(self, into: Into) -> Iterator[tuple[Run, Store]]:
        return ((run, s) for run in self._runs if run.repeats for s in run.statement.stores if s.into is into)

    def _item_store(self, container: object, values: list[object]) -> Blame | None:
        if self._heap.shape(container).role not in (Role.CONTAINER, Role.ARRAY):
            return None
        return self._best(((r, s) for r, s in self._stores(Into.ITEMS) if self._names(r, s.target, container)), values)

    def _named_stores(self, step: Step, name: str) -> Iterator[tuple[Run, Store]]:
        owner = step.source
        if step.label.startswith("."):
            for run, store in self._stores(Into.ATTRIBUTE):
                assert isinstance(store.target, ast.Attribute)
                if attribute_label(store.target.attr) == step.label:
                    seen = self._resolve(run, store.target.value)
                    if not seen or any(type(other) is type(owner) for other in seen):
                        yield run, store
            return
        function = owner.name if type(owner) is Root and owner.anchor is Anchor.LOCAL else None
        for run, store in self._stores(Into.VARIABLE):
            is_local = name in run.code.co_varnames + run.code.co_cellvars
            if store.name == name and (function in (None, run.code.co_name) or not is_local):
                yield run, store

    def _best(self, stores: Iterator[tuple[Run, Store]], values: list[object]) -> Blame | None:
        """Of several lines that store into one place, the one that was seen with the kept value, or that made it."""
        births = {self._origins.line(self._heap.shape(value).birth(value)) for value in values}
        ranked = []
        for run, store in stores:
            passed = self._passed(run, store.value, values)
            is_constant = isinstance(store.value, ast.Constant)
            rank = (
                passed is not None,
                not births.isdisjoint(run.lines),
                not is_constant,
                max(x.runs for x in run.lines),
            )
            ranked.append(((*rank, run.order), _blame(run, store.value, direct=True)))
        return max(ranked, key=lambda pair: pair[0])[1] if ranked else None

    def _rebuild(self, step: Step, values: list[object]) -> Blame | None:
        """The line that makes a larger holder out of the old one. A library's namesake is then a coincidence."""
        name = name_of(step)
        stores = self._named_stores(step, name) if name else ()
        return self._best(((run, store) for run, store in stores if run.statement.reads_and_writes(name)), values)

    def _library_store(self, name: str, values: list[object]) -> Blame | None:
        """The user's call into library code that adds to a container of this name."""
        callers = self._callers(lambda code: self._adds_to(code, name))
        return self._handover(values, callers) or _latest(callers)

    def _unseen_store(self, name: str) -> Blame | None:
        """The only line in the program's files that adds to a container of this name, if no window saw it run."""
        seen = {run.statement for run in self._runs if run.repeats}
        found = [
            (file, statement, store)
            for file in {run.code.co_filename for run in self._runs}
            for statement in self._statements.all_in(file)
            for store in statement.stores
            if store.into is Into.ITEMS and store.name == name and statement not in seen
        ]
        if len(found) != 1:
            return None
        ((file, statement, store),) = found
        return Blame(source.locate(file, statement.line), value=store.value, direct=True)

    def _inside_compiled(self, step: Step) -> Blame | None:
        """A compiled object fills its own container when a method is called, or else of its own accord."""
        if step.label != INTERNAL:
            return None
        name = self._heap.shape(step.source).name
        makers = [run for run in self._runs if any(last_name(call.func) == name for call in run.statement.calls)]
        return self._call_on([step.source]) or _latest(makers)

    def _callers(self, is_wanted: Callable[[CodeType], bool]) -> list[Run]:
        return [run for run in self._runs if any(is_wanted(code) for line in run.lines for code in line.calls.values())]

    def _adds_to(self, code: CodeType, name: str) -> bool:
        if name not in code.co_names:
            return False
        statements = (self._statements.at(code.co_filename, line) for _, _, line in code.co_lines() if line)
        return any(s.into is Into.ITEMS and s.name == name for found in statements if found for s in found.stores)

    def _handover(self, values: list[object], runs: list[Run] | None = None) -> Blame | None:
        """The last call that was given one of `values` as an argument."""
        for value in values:
            for run in sorted(self._runs if runs is None else runs, key=lambda run: -run.order):
                for argument in (argument for call in run.statement.calls for argument in arguments(call)):
                    if run.repeats and self._passed(run, argument, [value]):
                        return _blame(run, argument)
        return None

    def _call_on(self, receivers: list[object]) -> Blame | None:
        """The last call of a method of the first of `receivers` that has one."""
        for receiver in receivers:
            for run in sorted(self._runs, key=lambda run: -run.order):
                for call in run.statement.calls if run.repeats else ():
                    if isinstance(call.func, ast.Attribute) and self._names(run, call.func.value, receiver):
                        return _blame(run, next(iter(arguments(call)), None))
        return None

    def _closure(self, function: object) -> Blame | None:
        """The call that was handed the function, or else its definition, if that is the user's."""
        assert isinstance(function, FunctionType)
        code = function.__code__
        defined = [run for run in self._runs if any(const is code for const in run.code.co_consts)]
        for run in defined:
            for argument in (argument for call in run.statement.calls for argument in arguments(call)):
                is_lambda = isinstance(argument, ast.Lambda) and argument.lineno == code.co_firstlineno
                if is_lambda or (isinstance(argument, ast.Name) and argument.id == code.co_name):
                    return _blame(run, None, direct=True)
        return Blame(source.locate(code.co_filename, code.co_firstlineno), direct=True) if defined else None

    def _passed(self, run: Run, expression: ast.expr | None, values: list[object]) -> ast.expr | None:
        """The part of `expression` that names the innermost of `values`."""
        parts = leaves(expression) if expression else []
        return next((part for value in reversed(values) for part in parts if self._names(run, part, value)), None)

    def _names(self, run: Run, expression: ast.expr, obj: object) -> bool:
        return any(found is obj for found in self._resolve(run, expression))

    def _resolve(self, run: Run, expression: ast.expr) -> list[object]:
        """The live objects that `expression` may have meant. A subscript may mean any item."""
        match expression:
            case ast.Name(id=name):
                return [obj for address in run.ids.get(name, ()) if (obj := self._heap.find(address)) is not None]
            case ast.Attribute(value=inner, attr=name):
                owners = self._resolve(run, inner)
                return self._follow(owners + [type(owner) for owner in owners], attribute_label(name))
            case ast.Subscript(value=inner, slice=ast.Constant(value=str(key))):
                return [dict.get(o, key) for o in self._resolve(run, inner) if issubclass(type(o), dict)]  # type: ignore[call-overload]
            case ast.Subscript(value=inner) | ast.Call(func=ast.Attribute(value=inner, attr="setdefault" | "get")):
                return self._follow(self._resolve(run, inner), ITEM, attribute_label("0"))
        return []

    def _follow(self, owners: list[object], *labels: str) -> list[object]:
        found = [target for owner in owners for label, target in self._heap.edges(owner) if label in labels]
        if labels[0].startswith("."):  # the walk does not enter modules
            found += [passive.attributes(owner).get(labels[0][1:]) for owner in owners]
        return [target for target in found[-_MOST_MEMBERS:] if target is not None]


def name_of(step: Step) -> str | None:
    """The variable or attribute that a step goes through."""
    name = step.label.removeprefix(LOCAL).removeprefix(".")
    return name if name.replace("*", "0").isidentifier() and (name != step.label or type(step.source) is Root) else None


def _latest(runs: list[Run]) -> Blame | None:
    return _blame(max(runs, key=lambda run: (run.repeats, run.order)), None) if runs else None


def _blame(run: Run, value: ast.expr | None, direct: bool = False) -> Blame:
    return Blame(source.locate(run.code.co_filename, run.statement.line), run.order, run, value, direct)
