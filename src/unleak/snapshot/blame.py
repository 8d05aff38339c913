"""Finds the user's line behind a reference, by matching what the lines name against the heap."""

import ast
import functools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from types import CodeType, CoroutineType, FunctionType, GeneratorType
from typing import final

from unleak.findings import Location
from unleak.frameworks import ACCUMULATING_CALLS, BACKWARD_CALLS, RECORDING_ARGUMENTS
from unleak.heap import frames
from unleak.heap.authors import Author
from unleak.heap.python_shapes import CAPTURED, LOCAL, TEMPORARY
from unleak.heap.roots import Anchor, Root
from unleak.heap.shape import INTERNAL, ITEM, KEY, Role, attribute_label
from unleak.heap.sites import Reference
from unleak.heap.walk import Heap
from unleak.journal import source
from unleak.journal.lines import Journal, Origins
from unleak.snapshot.runs import Meanings, Run, journalled_runs
from unleak.snapshot.statements import (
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

__all__ = ["BACKWARD_CALLS"]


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
        self.meanings = Meanings(heap)

    def for_growth(self, route: list[Reference], kept: list[Reference]) -> Blame | None:
        """Who adds to the object at the end of `route`. `kept` leads from there into one of the additions."""
        holder = route[-1].target
        values = [ref.target for ref in kept]
        names = [name for ref in route if (name := name_of(ref))]
        root = route[0].source
        attempts: list[Callable[[], Blame | None]] = [
            lambda: self._comprehension(route),
            lambda: self.for_reference(kept[0], values) if kept else None,
            lambda: self._item_store(holder, values),
            lambda: self._rebuild(route[-1], values),
            lambda: self.for_function(root.filled_by, values) if type(root) is Root and root.filled_by else None,
            lambda: self._coroutine_call(values),
            lambda: self._library_store(names[-1], values) if names else None,
            lambda: self.for_reference(route[-1], values),
            lambda: self._unseen_store(names[-1]) if names else None,
            lambda: self._inside_compiled(route[-1]),
            lambda: self._handover(values),
            lambda: self._made_as_argument(values[0]) if values else None,
            lambda: self._call_on([ref.target for ref in reversed(route)]),
            lambda: self._handed_on(next(filter(None, map(self.origin, values)), None)),
        ]
        return next(filter(None, (attempt() for attempt in attempts)), None)

    def for_reference(self, ref: Reference, values: list[object]) -> Blame | None:
        """The line that makes this one reference, where the program makes it itself."""
        if ref.label in (ITEM, KEY):
            return self._item_store(ref.source, values)
        if ref.label.startswith(CAPTURED):
            return self._closure(ref.source)
        if name := name_of(ref):
            blame = self._best(self._named_stores(ref, name), values)
            is_by_backward = blame is None and ref.label == self._heap.shape(ref.source).gradient_label
            return self._recording_backward() if is_by_backward else blame
        if self._heap.shape(ref.source).role is Role.NODE and self._heap.shape(ref.target).role is Role.ARRAY:
            return self._call_on([ref.source])
        return None

    def _recording_backward(self) -> Blame | None:
        """Of several calls, the one that asks for a graph of the gradient."""

        def records(call: ast.Call) -> bool:
            given = (keyword.value for keyword in call.keywords if keyword.arg in RECORDING_ARGUMENTS)
            return last_name(call.func) in ACCUMULATING_CALLS and any(getattr(value, "value", True) for value in given)

        runs = [run for run in self.runs if any(map(records, run.statement.calls))]
        return _latest(runs) or next(filter(None, map(self.for_function, ACCUMULATING_CALLS)), None)

    def for_update(self, route: list[Reference]) -> Blame | None:
        """Who gives the array at the end of `route` its new graph at every step."""
        array = route[-1].target
        origin = self.origin(array)
        names = [name_of(ref) or ref.label.removeprefix(CAPTURED) for ref in route]
        if origin and origin.run:
            for store in origin.run.statement.stores:
                is_own = store.name in (names if store.into is Into.ITEMS else names[-1:])
                # What a variable named before it got an unrelated value may have died, and left the array its id.
                is_update = store.into is not Into.VARIABLE or origin.run.statement.reads_and_writes(store.name)
                if is_own or (is_update and self.meanings.names(origin.run, store.target, array)):
                    return _blame(origin.run, store.addend, direct=True)
                if store.name in names:
                    return _blame(origin.run, store.addend_of_item, direct=True)
        if blame := self.for_reference(route[-1], [array]):
            return blame
        if len(route) > 1 and (blame := self.for_reference(route[-2], [array])):
            stores = (store for store in blame.run.statement.stores if store.value is blame.value) if blame.run else ()
            return replace(blame, value=next((store.addend_of_item for store in stores), None))
        generator = origin and origin.run and origin.run.statement.comprehension(GeneratorType)
        if origin and generator and not any(map(name_of, route)):  # such as `sum` takes its items from
            return replace(origin, value=added_item(generator))
        return origin

    def feeds_itself(self, route: list[Reference]) -> bool:
        """Whether the line that updates the value at the end of `route` also reads it."""
        blame = self.for_update(route)
        name = next(filter(None, map(name_of, reversed(route))), None)
        return blame is not None and blame.run is not None and blame.run.statement.reads_and_writes(name)

    def only_extends(self, blame: Blame, route: list[Reference]) -> bool:
        """Whether the blamed line makes the value at the end of `route` from itself, and no other computes with it."""
        name = next(filter(None, map(name_of, reversed(route))), None)
        if blame.run is None or not blame.run.statement.reads_and_writes(name):
            return False
        others = (run.statement for run in self.runs if run.repeats and run is not blame.run)
        return len(blame.run.statement.stores) == 1 and not any(other.computes_with(name) for other in others)

    def has_yet_to_call(self, names: Collection[str]) -> bool:
        """Whether the program's files call a function of one of these names, on a line that has not been seen to run,
        is still running, or is in a function that such a running line is about to call."""
        stack = {(id(frame.f_code), frame.f_lineno) for frame in frames.stack(sys._getframe(1))}
        running = [run for run in self.runs if any((id(run.code), line.number) in stack for line in run.lines)]
        coming = {last_name(call.func) for run in running for call in run.statement.calls}
        coming -= {run.code.co_name for run in running}
        due = {run.statement for run in self.runs if run in running or run.code.co_name in coming}
        files, past = {run.code.co_filename for run in self.runs}, {run.statement for run in self.runs} - due
        others = (statement for file in files for statement in self._statements.all_in(file) - past)
        return any(last_name(call.func) in names for statement in others for call in statement.calls)

    def for_handover(self, values: list[object]) -> Blame | None:
        """The last line that passed one of `values` to a call, or else the line that made it."""
        return self._handover(values) or next(filter(None, map(self.origin, values)), None)

    def for_use(self, route: list[Reference]) -> Blame | None:
        """The last line that called a method of the object at the end of `route`, or passed it to a call."""
        objects = [ref.target for ref in reversed(route)]
        return self._call_on(objects[:1]) or self._handover(objects[:1]) or self._call_on(objects[1:])

    def for_call(self, is_wanted: Callable[[CodeType], bool], values: Sequence[object] = ()) -> Blame | None:
        """The line on whose behalf some library code last ran, and best one that names one of `values`."""
        callers = self._callers(is_wanted)
        naming = [run for run in callers if any(id(value) in ids for ids in run.ids.values() for value in values)]
        return self._handover(list(values), callers) or _latest(naming or callers)

    def for_function(self, function: str, values: Sequence[object] = ()) -> Blame | None:
        """The line that calls a function of this name, itself or through a library. The function may be compiled."""
        names = function.split(".")

        def may_call(code: CodeType) -> bool:
            return all(name in code.co_names for name in names)

        def calls(statement: Statement) -> bool:
            return any(last_name(call.func) == names[-1] for call in statement.calls)

        runs = [run for run in self.runs if calls(run.statement)]
        runs = [run for run in runs if may_call(run.code)] or runs
        if blame := self._handover(list(values), runs) or _latest([run for run in runs if run.repeats]):
            return blame
        files = sorted({run.code.co_filename for run in self.runs})
        unseen = [(file, s.line) for file in files for s in self._statements.all_in(file) if calls(s)]
        only = Blame(source.locate(*unseen[0])) if len(unseen) == 1 else None
        return _latest([run for run in self._callers(may_call) if run.repeats] or runs) or only

    def origin(self, obj: object) -> Blame | None:
        """The line that made a graph node, or the array that it computed."""
        line = self._origins.line(self._heap.shape(obj).birth(obj))
        if line is None:
            return None
        run = next((run for run in self.runs if line in run.lines), None)
        return Blame(line.location, line.order, run)

    def made_at(self, obj: object) -> Location | None:
        shape = self._heap.shape(obj)
        if line := self._origins.line(shape.birth(obj)):
            return line.location
        sites = (site for site in shape.call_sites(obj) if self._heap.authors.of_code(site[0], {}) is Author.USER)
        return next((source.locate(*site) for site in sites), None)

    def name_for(self, blame: Blame, way: list[Reference]) -> str | None:
        """How the blamed line writes the object at the end of `way`, which leads into what the line stores."""
        if not way:
            return blame.quoted
        expression = blame.value if len(way) > 1 else added_item(blame.value)
        for ref in way[1:]:
            expression = member(expression, self._heap.shape(ref.source).spell(*ref))
        return quote((blame.run and self.meanings.passed(blame.run, blame.value, [way[-1].target])) or expression)

    def definition(self, blame: Blame) -> Location | None:
        """Where the value that the blamed line stores was computed, for values that have no graph to tell."""
        if blame.run is None or blame.value is None:
            return None
        name = first_name(blame.value)
        assignments = [
            run
            for run in self.runs
            if run.code is blame.run.code and run.repeats and run.order <= blame.order
            if any(store.into is Into.VARIABLE and store.name == name for store in run.statement.stores)
        ]
        if assignments:
            return _blame(max(assignments, key=lambda run: run.order), None).location
        return blame.location if name is None and isinstance(blame.value, ast.Call | ast.BinOp) else None

    @functools.cached_property
    def runs(self) -> list[Run]:
        return journalled_runs(self._journal, self._statements)

    def _stores(self, into: Into) -> Iterator[tuple[Run, Store]]:
        return ((run, s) for run in self.runs if run.repeats for s in run.statement.stores if s.into is into)

    def _item_store(self, container: object, values: list[object]) -> Blame | None:
        if self._heap.shape(container).role not in (Role.CONTAINER, Role.ARRAY):
            return None
        return self._best(
            ((r, s) for r, s in self._stores(Into.ITEMS) if self.meanings.names(r, s.target, container)), values
        )

    def _named_stores(self, ref: Reference, name: str) -> Iterator[tuple[Run, Store]]:
        owner = ref.source
        if ref.label.startswith("."):
            for run, store in self._stores(Into.ATTRIBUTE):
                assert isinstance(store.target, ast.Attribute)
                if attribute_label(store.target.attr) == ref.label:
                    seen = self.meanings.resolve(run, store.target.value)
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
            passed = self.meanings.passed(run, store.value, values)
            is_constant = isinstance(store.value, ast.Constant)
            rank = (
                passed is not None,
                not births.isdisjoint(run.lines),
                not is_constant,
                max(x.runs for x in run.lines),
            )
            ranked.append(((*rank, run.order), _blame(run, store.value, direct=True)))
        return max(ranked, key=lambda pair: pair[0])[1] if ranked else None

    def _rebuild(self, ref: Reference, values: list[object]) -> Blame | None:
        """The line that makes a larger holder out of the old one. A library's namesake is then a coincidence."""
        name = name_of(ref)
        stores = self._named_stores(ref, name) if name else ()
        return self._best(((run, store) for run, store in stores if run.statement.reads_and_writes(name)), values)

    def _coroutine_call(self, values: list[object]) -> Blame | None:
        """The line that began a coroutine of the program's. What keeps it is only where it happens to wait."""
        codes = [value.cr_code for value in values if type(value) is CoroutineType]
        own = [code for code in codes if any(run.code is code for run in self.runs)]
        return self.for_function(own[0].co_name) if own else None

    def _library_store(self, name: str, values: list[object]) -> Blame | None:
        """The user's call into library code that adds to a container of this name."""
        return self.for_call(lambda code: self._adds_to(code, name), values)

    def _unseen_store(self, name: str) -> Blame | None:
        """The only line in the program's files that adds to a container of this name, if no window saw it run."""
        seen = {run.statement for run in self.runs if run.repeats}
        found = [
            (file, statement, store)
            for file in {run.code.co_filename for run in self.runs}
            for statement in self._statements.all_in(file)
            for store in statement.stores
            if store.into is Into.ITEMS and store.name == name and statement not in seen
        ]
        if len(found) != 1:
            return None
        ((file, statement, store),) = found
        return Blame(source.locate(file, statement.line), value=store.value, direct=True)

    def _inside_compiled(self, ref: Reference) -> Blame | None:
        """A compiled object fills its own container when a method is called, or else of its own accord."""
        if ref.label != INTERNAL:
            return None
        name = self._heap.shape(ref.source).name
        makers = [run for run in self.runs if any(last_name(call.func) == name for call in run.statement.calls)]
        return self._call_on([ref.source]) or _latest(makers)

    def _callers(self, is_wanted: Callable[[CodeType], bool]) -> list[Run]:
        return [run for run in self.runs if any(is_wanted(code) for line in run.lines for code in line.calls.values())]

    def _adds_to(self, code: CodeType, name: str) -> bool:
        if name not in code.co_names:
            return False
        statements = (self._statements.at(code.co_filename, line) for _, _, line in code.co_lines() if line)
        return any(s.into is Into.ITEMS and s.name == name for found in statements if found for s in found.stores)

    def _handover(self, values: list[object], runs: list[Run] | None = None) -> Blame | None:
        """The last call that was given one of `values` as an argument."""
        for value in values:
            for run in sorted(self.runs if runs is None else runs, key=lambda run: -run.order):
                for argument in (argument for call in run.statement.calls for argument in arguments(call)):
                    if run.repeats and self.meanings.passed(run, argument, [value]):
                        return _blame(run, argument)
        return None

    def _comprehension(self, route: list[Reference]) -> Blame | None:
        """The one that is building the holder."""
        root = route[0].source
        if len(route) > 1 or route[0].label != TEMPORARY or type(root) is not Root or root.frame is None:
            return None
        file = root.frame.f_code.co_filename
        statement = self._statements.at(file, root.frame.f_lineno)
        if not (statement and not root.library and (found := statement.comprehension(type(route[0].target)))):
            return None
        run = next((run for run in self.runs if run.statement is statement), None)
        return Blame(source.locate(file, statement.line), run.order if run else 0, run, found, direct=True)

    def _handed_on(self, origin: Blame | None) -> Blame | None:
        """The line that returns or yields what `origin` made. The lines in between may still need its graph."""
        if origin is None or origin.run is None:
            return origin
        names = {store.name for store in origin.run.statement.stores if store.into is Into.VARIABLE}
        for run in (run for run in self.runs if run.code is origin.run.code and run.repeats):
            for result in run.statement.results:
                if any(isinstance(leaf, ast.Name) and leaf.id in names for leaf in leaves(result)):
                    return _blame(run, result)
        return origin

    def _made_as_argument(self, value: object) -> Blame | None:
        """The last call among whose arguments the program makes an object of this class."""
        name = self._heap.shape(value).name
        for run in sorted(self.runs, key=lambda run: -run.order):
            for argument in (argument for call in run.statement.calls for argument in arguments(call)):
                if run.repeats and isinstance(argument, ast.Call) and last_name(argument.func) == name:
                    return _blame(run, argument)
        return None

    def _call_on(self, receivers: list[object]) -> Blame | None:
        """The last call of one of `receivers` or of its methods, for the first that has one."""
        for receiver in receivers:
            for run in sorted(self.runs, key=lambda run: -run.order):
                for call in run.statement.calls if run.repeats else ():
                    owner = call.func.value if isinstance(call.func, ast.Attribute) else call.func
                    if self.meanings.names(run, owner, receiver):
                        return _blame(run, next(iter(arguments(call)), None))
        return None

    def _closure(self, function: object) -> Blame | None:
        """The call that was handed the function, or else its definition, if that is the user's."""
        assert isinstance(function, FunctionType)
        code = function.__code__
        defined = [run for run in self.runs if any(const is code for const in run.code.co_consts)]
        for run in defined:
            for argument in (argument for call in run.statement.calls for argument in arguments(call)):
                is_lambda = isinstance(argument, ast.Lambda) and argument.lineno == code.co_firstlineno
                if is_lambda or (isinstance(argument, ast.Name) and argument.id == code.co_name):
                    return _blame(run, None, direct=True)
        return Blame(source.locate(code.co_filename, code.co_firstlineno), direct=True) if defined else None


def name_of(ref: Reference) -> str | None:
    """The variable or attribute that a reference goes through."""
    name = ref.label.removeprefix(LOCAL).removeprefix(".")
    return name if name.replace("*", "0").isidentifier() and (name != ref.label or type(ref.source) is Root) else None


def _latest(runs: list[Run]) -> Blame | None:
    return _blame(max(runs, key=lambda run: (run.repeats, run.order)), None) if runs else None


def _blame(run: Run, value: ast.expr | None, direct: bool = False) -> Blame:
    return Blame(source.locate(run.code.co_filename, run.statement.line), run.order, run, value, direct)
