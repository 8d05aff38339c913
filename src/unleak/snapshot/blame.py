"""Answers "which of the user's lines is behind this?" by gathering candidate lines and taking the best."""

import ast
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from types import CodeType, CoroutineType, GeneratorType

from unleak.findings import Location
from unleak.heap import frames
from unleak.heap.authors import Author
from unleak.heap.python_shapes import CAPTURED
from unleak.heap.roots import Root
from unleak.heap.shape import INTERNAL, ITEM, KEY
from unleak.heap.sites import Reference
from unleak.heap.walk import Heap
from unleak.journal import source
from unleak.journal.lines import Journal, Origins
from unleak.snapshot.candidates import Blame, CandidateLine, Candidates, Clue, best, name_of
from unleak.snapshot.runs import History
from unleak.snapshot.statements import Into, added_item, first_name, leaves

__all__ = ["Blame", "Blamer", "name_of"]


class Blamer:
    """A `route` is the references from a root to an object. `values` are kept objects, outermost first."""

    def __init__(self, heap: Heap, journal: Journal, origins: Origins) -> None:
        self._heap = heap
        self.history = History(heap, journal, origins)
        self._lines = Candidates(self.history)

    def for_growth(self, route: list[Reference], kept: list[Reference]) -> Blame | None:
        """The line that adds to the container at the end of `route`. `kept` leads from there into one addition."""
        values = [ref.target for ref in kept]
        # Any store outranks all other clues, and those take longer to gather.
        return best(self._stores(route, kept, values)) or best(self._other_clues(route, values))

    def _stores(self, route: list[Reference], kept: list[Reference], values: list[object]) -> Iterator[CandidateLine]:
        yield from self._lines.building(route[-1])
        yield from self._lines.rebuilding(route[-1], values)
        if kept:
            yield from self._lines.making(kept[0], values, Clue.STORES)
        if not kept or kept[0].label not in (ITEM, KEY):
            yield from self._lines.adding_to(route[-1].target, values, Clue.STORES)

    def _other_clues(self, route: list[Reference], values: list[object]) -> Iterator[CandidateLine]:
        lines, root, last = self._lines, route[0].source, route[-1]
        if type(root) is Root and root.filled_by:
            yield from lines.calling(root.filled_by, values, Clue.CALLS_FUNCTION)
        elif coroutine := self._users_coroutine(values):
            yield from lines.calling(coroutine, (), Clue.CALLS_FUNCTION)
        if name := _innermost_name(route):
            yield from lines.calling_library(lambda code: self._adds_to(code, name), values)
            yield from lines.unseen_store(name)
        if last.label == INTERNAL:
            yield from lines.filling_compiled(last.source)
        if values:
            yield from lines.passing_new(values[0])
        yield from lines.making(last, values, Clue.ASSIGNS_HOLDER)
        yield from lines.passing(values, self.history.runs, Clue.PASSES_VALUE)
        yield from lines.using([ref.target for ref in reversed(route)], Clue.USES_OWNER)
        if origin := self._first_origin(values):
            yield CandidateLine(self._returning(origin), Clue.MAKES_VALUE)

    def for_reference(self, ref: Reference, values: Sequence[object]) -> Blame | None:
        """The line that makes this one reference. None if a library makes it."""
        return best(self._lines.making(ref, values, Clue.STORES))

    def for_assignment(self, route: list[Reference]) -> Blame | None:
        """The line that last set the variable at the start of `route`, even if it ran only once."""
        name, runs = name_of(route[0]), self.history.runs
        setting = (
            run for run in runs for each in run.statement.stores if (each.into, each.name) == (Into.VARIABLE, name)
        )
        return best(CandidateLine(Blame.of(run), Clue.ASSIGNS_HOLDER) for run in setting)

    def for_handover(self, values: Sequence[object]) -> Blame | None:
        """The last line that passed one of `values` to a call, or else the line that made it."""
        return best(self._lines.passing(values, self.history.runs, Clue.PASSES_VALUE)) or self._first_origin(values)

    def for_use(self, route: list[Reference]) -> Blame | None:
        """The last line that called a method of the object at the end of `route`, or passed it to a call."""
        obj, *owners = (ref.target for ref in reversed(route))
        passing = self._lines.passing([obj], self.history.runs, Clue.PASSES_VALUE)
        return best(
            [*self._lines.using([obj], Clue.USES_HOLDER), *passing, *self._lines.using(owners, Clue.USES_OWNER)]
        )

    def for_call(self, is_wanted: Callable[[CodeType], bool], values: Sequence[object] = ()) -> Blame | None:
        """The line on whose behalf some library code last ran, preferably one that names one of `values`."""
        return best(self._lines.calling_library(is_wanted, values))

    def for_function(self, function: str) -> Blame | None:
        """The line that calls a function of this name, itself or through a library."""
        return best(self._lines.calling(function, (), Clue.CALLS_FUNCTION))

    def for_update(self, route: list[Reference]) -> Blame | None:
        """The line that gives the array at the end of `route` its new graph at every step."""
        array = route[-1].target
        origin = self.origin(array)
        run = origin.run if origin else None
        names = [name_of(ref) or ref.label.removeprefix(CAPTURED) for ref in route]
        if run:
            for store in run.statement.stores:
                is_own = store.name in (names if store.into is Into.ITEMS else names[-1:])
                # The variable's earlier value may have died, and the array may have been given its id.
                is_update = store.into is not Into.VARIABLE or run.statement.reads_and_writes(store.name)
                if is_own or (is_update and self.history.names(run, store.target, array)):
                    return Blame.of(run, store.addend, direct=True)
                if store.name in names:
                    return Blame.of(run, store.addend_of_item, direct=True)
        if blame := self.for_reference(route[-1], [array]):
            return blame
        if len(route) > 1 and (blame := self.for_reference(route[-2], [array])):
            stores = (store for store in blame.run.statement.stores if store.value is blame.value) if blame.run else ()
            return replace(blame, value=next((store.addend_of_item for store in stores), None))
        generator = run and run.statement.comprehension(GeneratorType)
        if origin and generator and not _innermost_name(route):  # as in `sum(loss(x) for x in data)`
            return replace(origin, value=added_item(generator))
        return origin

    def feeds_itself(self, route: list[Reference]) -> bool:
        """Whether the line that updates the value at the end of `route` also reads it."""
        blame = self.for_update(route)
        return bool(blame and blame.run and blame.run.statement.reads_and_writes(_innermost_name(route)))

    def only_extends(self, blame: Blame, route: list[Reference]) -> bool:
        """Whether the blamed line makes the value at the end of `route` from itself, and no other computes with it."""
        name = _innermost_name(route)
        if blame.run is None or not blame.run.statement.reads_and_writes(name):
            return False
        others = (run.statement for run in self.history.repeated if run is not blame.run)
        return len(blame.run.statement.stores) == 1 and not any(other.computes_with(name) for other in others)

    def has_yet_to_call(self, names: Collection[str]) -> bool:
        """Whether the program may still call a function with one of these names.

        That is so if such a call is on a line that has not been seen to run, on one that is running now, or in a
        function that a running line is about to call.
        """
        runs, stack = self.history.runs, {(id(each.f_code), each.f_lineno) for each in frames.stack(sys._getframe(1))}
        running = [run for run in runs if any((id(run.code), line.number) in stack for line in run.lines)]
        coming = {name for run in running for name in run.statement.called} - {run.code.co_name for run in running}
        due = {run.statement for run in runs if run in running or run.code.co_name in coming}
        past = {run.statement for run in runs} - due
        return any(not each.called.isdisjoint(names) for _, each in self.history.written if each not in past)

    def origin(self, obj: object) -> Blame | None:
        """The line that made a graph node, or the array that the node computed."""
        line = self.history.birth_line(obj)
        return line and Blame(line.location, next((run for run in self.history.runs if line in run.lines), None))

    def made_at(self, obj: object) -> Location | None:
        if line := self.history.birth_line(obj):
            return line.location
        sites = self._heap.shape(obj).call_sites(obj)
        users = (site for site in sites if self._heap.authors.of_code(site[0], {}) is Author.USER)
        return next((source.locate(*site) for site in users), None)

    def definition(self, blame: Blame) -> Location | None:
        """Where the value that the blamed line stores was computed, for a value that has no graph to tell."""
        if blame.run is None or blame.value is None:
            return None
        name = first_name(blame.value)
        assignments = [
            CandidateLine(Blame.of(run), Clue.MAKES_VALUE)
            for run, store in self.history.stores(Into.VARIABLE)
            if store.name == name and run.code is blame.run.code and run.order <= blame.order
        ]
        if latest := best(assignments):
            return latest.location
        return blame.location if name is None and isinstance(blame.value, ast.Call | ast.BinOp) else None

    def _first_origin(self, values: Sequence[object]) -> Blame | None:
        return next(filter(None, map(self.origin, values)), None)

    def _returning(self, origin: Blame) -> Blame:
        """The line that returns or yields what `origin` made, if any. The lines in between may need its graph."""
        if origin.run:
            names = {store.name for store in origin.run.statement.stores if store.into is Into.VARIABLE}
            for run in (run for run in self.history.repeated if run.code is origin.run.code):
                for result in run.statement.results:
                    if any(isinstance(leaf, ast.Name) and leaf.id in names for leaf in leaves(result)):
                        return Blame.of(run, result)
        return origin

    def _users_coroutine(self, values: list[object]) -> str | None:
        """The name of a kept coroutine of the user's. Its caller is to blame, not the line where it happens to wait."""
        codes = (value.cr_code for value in values if type(value) is CoroutineType)
        return next((code.co_name for code in codes if any(run.code is code for run in self.history.runs)), None)

    def _adds_to(self, code: CodeType, name: str) -> bool:
        return name in code.co_names and any(each.additions_to(name) for each in self.history.statements.of(code))


def _innermost_name(route: list[Reference]) -> str | None:
    return next(filter(None, map(name_of, reversed(route))), None)
