"""The lines that could be to blame for a reference, each with its evidence, and the ranking that picks one."""

import ast
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from types import CodeType, FunctionType
from typing import NamedTuple, final

from unleak.findings import Location
from unleak.frameworks import ACCUMULATING_CALLS, RECORDING_ARGUMENTS
from unleak.heap.python_shapes import CAPTURED, LOCAL, TEMPORARY
from unleak.heap.roots import Anchor, Root
from unleak.heap.shape import ITEM, KEY, Role, attribute_label
from unleak.heap.sites import Reference
from unleak.journal import source
from unleak.snapshot.runs import History, Run
from unleak.snapshot.statements import Into, Store, arguments, last_name, quote


@final
@dataclass(frozen=True)
class Blame:
    """The line that the user should change."""

    location: Location
    run: Run | None = None  # None if the line was not seen to run
    value: ast.expr | None = None  # what the line stores, or passes to a call
    direct: bool = False  # the line itself stores it, not a library that it calls

    @classmethod
    def of(cls, run: Run, value: ast.expr | None = None, direct: bool = False) -> "Blame":
        return cls(source.locate(run.code.co_filename, run.statement.line), run, value, direct)

    @property
    def order(self) -> int:
        return self.run.order if self.run else 0

    @property
    def quoted(self) -> str | None:
        return quote(self.value)


class Clue(IntEnum):
    """What ties a line to a growing container, from the weakest tie to the strongest."""

    MAKES_VALUE = auto()  # it computes or returns a value that is kept
    USES_OWNER = auto()  # it calls an object on the path to the container, or a method of one
    PASSES_VALUE = auto()  # it passes a kept value to some call
    USES_HOLDER = auto()  # it calls or creates the compiled object that the container is part of
    UNSEEN_STORE = auto()  # it adds to a container of that name, but was not seen to run
    ASSIGNS_HOLDER = auto()  # it assigns the container to its variable
    CALLS_LIBRARY = auto()  # it calls library code that adds to a container of that name
    CALLS_FUNCTION = auto()  # it calls the very function that fills the container, or whose coroutines are kept
    REBUILDS_HOLDER = auto()  # it makes a larger container from the old one, as `items = items + [x]` does
    STORES = auto()  # it makes the reference from the container to a kept value
    BUILDS_HOLDER = auto()  # it is the comprehension that is still building the container


class CandidateLine(NamedTuple):
    blame: Blame
    clue: Clue
    match: int = 0  # how closely it names the objects in question. 0 if it names none
    made_value: bool = False  # it also computed a kept value
    times: int = 0  # how often it was seen to store
    is_explicit: bool = False  # it names the function in question, and does not only reach it through a library


def best(candidates: Iterable[CandidateLine]) -> Blame | None:
    """The line with the strongest evidence. Of equally likely lines in a loop, the one that ran last."""

    def rank(candidate: CandidateLine) -> tuple[int, ...]:
        blame, clue, match, made_value, times, is_explicit = candidate
        is_constant = blame.direct and isinstance(blame.value, ast.Constant)
        repeats = blame.run is not None and blame.run.repeats
        return clue, blame.direct, match, made_value, not is_constant, times, repeats, is_explicit, blame.order

    winner = max(candidates, key=rank, default=None)
    return winner.blame if winner else None


class Candidates:
    """Each method lists the lines that have one kind of evidence. `values` are kept objects, outermost first."""

    def __init__(self, history: History) -> None:
        self._history, self._heap = history, history.heap

    def making(self, ref: Reference, values: Sequence[object], clue: Clue) -> Iterable[CandidateLine]:
        """The lines that could have made this one reference."""
        shape = self._heap.shape(ref.source)
        if ref.label in (ITEM, KEY):
            return self.adding_to(ref.source, values, clue)
        if ref.label.startswith(CAPTURED):
            return [CandidateLine(blame, clue)] if (blame := self._closure(ref.source)) else []
        if name_of(ref):
            stores = [self._store(run, store, values, clue) for run, store in self._assignments(ref)]
            return [*stores, *self._running_backward(clue)] if ref.label == shape.gradient_label else stores
        is_saved = shape.role is Role.NODE and self._heap.shape(ref.target).role is Role.ARRAY
        return self.using([ref.source], clue) if is_saved else []

    def adding_to(self, container: object, values: Sequence[object], clue: Clue) -> Iterator[CandidateLine]:
        if self._heap.shape(container).role in (Role.CONTAINER, Role.ARRAY):
            for run, store in self._history.stores(Into.ITEMS):
                if self._history.names(run, store.target, container):
                    yield self._store(run, store, values, clue)

    def rebuilding(self, ref: Reference, values: Sequence[object]) -> Iterator[CandidateLine]:
        for run, store in self._assignments(ref):
            if run.statement.reads_and_writes(name_of(ref)):
                yield self._store(run, store, values, Clue.REBUILDS_HOLDER)

    def building(self, ref: Reference) -> Iterator[CandidateLine]:
        """A comprehension keeps its unfinished result in a temporary of its frame."""
        root = ref.source
        if ref.label == TEMPORARY and type(root) is Root and root.frame and not root.library:
            file = root.frame.f_code.co_filename
            statement = self._history.statements.at(file, root.frame.f_lineno)
            if statement and (found := statement.comprehension(type(ref.target))):
                run = next((run for run in self._history.runs if run.statement is statement), None)
                yield CandidateLine(
                    Blame(source.locate(file, statement.line), run, found, direct=True), Clue.BUILDS_HOLDER
                )

    def unseen_store(self, name: str) -> Iterator[CandidateLine]:
        """Tracing is intermittent and can miss a rare line, so the only line that adds to this name also counts."""
        seen = {run.statement for run in self._history.repeated}
        found = [
            Blame(source.locate(file, statement.line), value=store.value, direct=True)
            for file, statement in self._history.written
            for store in statement.additions_to(name)
            if statement not in seen
        ]
        if len(found) == 1:
            yield CandidateLine(found[0], Clue.UNSEEN_STORE)

    def calling_library(
        self, is_wanted: Callable[[CodeType], bool], values: Sequence[object]
    ) -> Iterator[CandidateLine]:
        """The lines on whose behalf the wanted library code has run."""
        for run in self._history.callers(is_wanted):
            yield from self.passing(values, [run], Clue.CALLS_LIBRARY)
            mentions_value = any(id(value) in ids for ids in run.ids.values() for value in values)
            yield CandidateLine(Blame.of(run), Clue.CALLS_LIBRARY, match=mentions_value)

    def calling(self, function: str, values: Sequence[object], clue: Clue) -> Iterator[CandidateLine]:
        """The lines that call a function, themselves or through a library. It may be compiled, so its name is used."""
        *_, name = names = function.split(".")

        def may_call(code: CodeType) -> bool:
            return all(part in code.co_names for part in names)

        runs = [run for run in self._history.runs if name in run.statement.called]
        runs = [run for run in runs if may_call(run.code)] or runs
        yield from self.passing(values, runs, clue)
        yield from (CandidateLine(Blame.of(run), clue, is_explicit=True) for run in runs)
        yield from (CandidateLine(Blame.of(run), clue) for run in self._history.callers(may_call) if run.repeats)
        written = [(file, statement.line) for file, statement in self._history.written if name in statement.called]
        if len(written) == 1:
            yield CandidateLine(Blame(source.locate(*written[0])), clue)

    def passing(self, values: Sequence[object], runs: list[Run], clue: Clue) -> Iterator[CandidateLine]:
        """Those of `runs` that pass one of `values` to a call. An outer value is a closer match than an inner one."""
        # A path may lead through thousands of graph nodes, which the program has no names for.
        values = [*values[:1], *(value for value in values[1:] if self._heap.shape(value).role is not Role.NODE)]
        for run in (run for run in runs if run.repeats):
            for argument, (depth, value) in itertools.product(run.statement.arguments, enumerate(values)):
                if self._history.passed(run, argument, [value]):
                    yield CandidateLine(Blame.of(run, argument), clue, match=1 + len(values) - depth)

    def passing_new(self, value: object) -> Iterator[CandidateLine]:
        """The lines that create an object of this class as an argument, so that no variable ever names it."""
        name = self._heap.shape(value).name
        for run in self._history.repeated:
            for argument in run.statement.arguments:
                if isinstance(argument, ast.Call) and last_name(argument.func) == name:
                    yield CandidateLine(Blame.of(run, argument), Clue.PASSES_VALUE)

    def using(self, objects: Sequence[object], clue: Clue) -> Iterator[CandidateLine]:
        """The lines that call one of `objects` or a method of it. An earlier object is a closer match."""
        for run in self._history.repeated:
            for call in run.statement.calls:
                receiver = call.func.value if isinstance(call.func, ast.Attribute) else call.func
                for index, obj in enumerate(objects):
                    if self._history.names(run, receiver, obj):
                        yield CandidateLine(
                            Blame.of(run, next(iter(arguments(call)), None)), clue, len(objects) - index
                        )

    def filling_compiled(self, owner: object) -> Iterator[CandidateLine]:
        """A compiled object fills its own container when a method is called, or else by itself once it exists."""
        yield from self.using([owner], Clue.USES_HOLDER)
        makers = (run for run in self._history.runs if self._heap.shape(owner).name in run.statement.called)
        yield from (CandidateLine(Blame.of(run), Clue.USES_HOLDER) for run in makers)

    def _store(self, run: Run, store: Store, values: Sequence[object], clue: Clue) -> CandidateLine:
        return CandidateLine(
            Blame.of(run, store.value, direct=True),
            clue,
            match=self._history.passed(run, store.value, values) is not None,
            made_value=any(self._history.birth_line(value) in run.lines for value in values),
            times=max(line.runs for line in run.lines),
        )

    def _assignments(self, ref: Reference) -> Iterator[tuple[Run, Store]]:
        """Those to the attribute or variable that `ref` goes through."""
        owner, name = ref.source, name_of(ref)
        if name and ref.label.startswith("."):
            for run, store in self._history.stores(Into.ATTRIBUTE):
                if isinstance(store.target, ast.Attribute) and attribute_label(store.target.attr) == ref.label:
                    seen = self._history.resolve(run, store.target.value)
                    if not seen or any(type(other) is type(owner) for other in seen):
                        yield run, store
        elif name:
            function = owner.name if type(owner) is Root and owner.anchor is Anchor.LOCAL else None
            for run, store in self._history.stores(Into.VARIABLE):
                is_local = name in run.code.co_varnames + run.code.co_cellvars
                if store.name == name and (function in (None, run.code.co_name) or not is_local):
                    yield run, store

    def _running_backward(self, clue: Clue) -> Iterator[CandidateLine]:
        """Backward is what stores a gradient. A call that asks for the gradient's own graph is the closest match."""
        for function in ACCUMULATING_CALLS:
            yield from self.calling(function, (), clue)
            for run in self._history.runs:
                keywords = (each for call in run.statement.calls_of(function) for each in call.keywords)
                if any(each.arg in RECORDING_ARGUMENTS and getattr(each.value, "value", True) for each in keywords):
                    yield CandidateLine(Blame.of(run), clue, match=1)

    def _closure(self, function: object) -> Blame | None:
        """The first call that was given the function, or else its definition. None for a library's function."""
        assert isinstance(function, FunctionType)
        code = function.__code__
        defining = [run for run in self._history.runs if any(const is code for const in run.code.co_consts)]
        for run in defining:
            for argument in run.statement.arguments:
                is_lambda = isinstance(argument, ast.Lambda) and argument.lineno == code.co_firstlineno
                if is_lambda or (isinstance(argument, ast.Name) and argument.id == code.co_name):
                    return Blame.of(run, direct=True)
        return Blame(source.locate(code.co_filename, code.co_firstlineno), direct=True) if defining else None


def name_of(ref: Reference) -> str | None:
    """The variable or attribute that a reference goes through."""
    name = ref.label.removeprefix(LOCAL).removeprefix(".")
    return name if name.replace("*", "0").isidentifier() and (name != ref.label or type(ref.source) is Root) else None
