"""Finds every array in a stored record that needs a fix, and the expression to change for each.

In `history.append((loss, spread))` both values share a graph, so detaching only one of them would free nothing.
"""

import ast
from collections.abc import Callable
from typing import NamedTuple

from unleak.edits import Replacement
from unleak.frameworks import BACKWARD_CALLS
from unleak.heap.shape import ITEM, Role
from unleak.heap.sites import Reference
from unleak.heap.walk import Heap
from unleak.snapshot import records, samples
from unleak.snapshot.blame import Blame, Blamer
from unleak.snapshot.runs import Run
from unleak.snapshot.spelling import Bundle, StoredPart
from unleak.snapshot.statements import Comprehension, added_item, has_call, quote

_DEEPEST = 4


class Place(NamedTuple):
    run: Run
    expression: ast.expr


class PartFinder:
    """`array` is the one that the report shows. Another counts if it too keeps a graph, or the base of a view."""

    def __init__(self, heap: Heap, blamer: Blamer, blame: Blame, array: object) -> None:
        self._heap, self._blamer, self._blame = heap, blamer, blame
        self._wording = heap.shape(array).wording
        self._is_graph = self._has_graph(array)
        self._known: dict[tuple[int, int], tuple[object, dict[str, object]]] = {}  # the record keeps its id taken

    def find(self, item: object, blame: Blame) -> list[StoredPart] | None:
        """The fixes for an item that the line of `blame` has stored. None unless each array got one."""
        return self._parts(self._stored_as(item, blame), item, "", 0)

    def in_siblings(self, holder: object) -> list[StoredPart]:
        """The fixes for containers beside `holder`, such as the other lists of one dict, which other lines may fill."""
        found: list[StoredPart] = []
        for other in samples.siblings(self._heap, holder):
            shape = self._heap.shape(other)
            last = [item for label, item in shape.edges_after(other, shape.length(other) - 1) if label == ITEM]
            if last and (self._must_change(item := last[-1]) or self._members(item, 0)):
                blame = self._blamer.for_reference(Reference(other, ITEM, item), [item])
                found += (self.find(item, blame) or []) if blame else []
        return found

    def names(self, record: object, depth: int = 0) -> list[str]:
        """How the program reaches the arrays that need a fix from the record, such as `.loss` or `[0]['y']`."""
        members = self._members(record, depth)
        return [via + rest for via, value in members.items() for rest in self.names(value, depth + 1) or [""]]

    def _has_graph(self, array: object) -> bool:
        return bool(self._heap.targets(array, Role.NODE))

    def _is_array(self, obj: object) -> bool:
        shape = self._heap.shape(obj)
        return shape.role is Role.ARRAY and shape.wording == self._wording

    def _must_change(self, obj: object) -> bool:
        return self._is_array(obj) and (self._has_graph(obj) if self._is_graph else samples.pins_base(self._heap, obj))

    def _members(self, record: object, depth: int) -> dict[str, object]:
        """The members that are or contain an array to fix. Shared objects, such as a model, are not searched."""

        def leads_to_one(obj: object) -> bool:
            is_own = self._heap.holder(obj) is record or _is_plain(obj)
            return self._must_change(obj) or (is_own and depth < _DEEPEST and bool(self._members(obj, depth + 1)))

        if (key := (id(record), depth)) not in self._known:
            members = records.members(self._heap, record)
            self._known[key] = record, {via: value for via, value in members.items() if leads_to_one(value)}
        return self._known[key][1]

    def _stored_as(self, item: object, blame: Blame) -> Place | None:
        """The blamed line's expression for `item`: either the value that it stores, or an item of that value."""
        run, value = blame.run, blame.value
        if run is None or value is None:
            return None
        vias = self._members(item, 0)
        for expression in filter(None, (value, added_item(value))):
            is_written = any(records.written_member(expression, type(item), via) for via in vias)
            if is_written or self._blamer.history.names(run, expression, item):
                return Place(run, expression)
        is_computed = isinstance(value, ast.Call | ast.BinOp | ast.UnaryOp) and added_item(value) is value
        return Place(run, value) if blame.direct and is_computed and not run.statement.merged_class(value) else None

    def _parts(self, place: Place | None, obj: object, name: str, depth: int) -> list[StoredPart] | None:
        """Fix each array where the record is written out. Failing that, store a copy, or fix the lines that fill it."""
        members, cls = self._members(obj, depth), type(obj)
        if place and isinstance(choice := place.expression, ast.IfExp):  # a constant is neither an array nor a record
            ways = [Place(place.run, way) for way in (choice.body, choice.orelse) if not isinstance(way, ast.Constant)]
            each = [self._parts(way, obj, name, depth) for way in ways]
            return [part for parts in each for part in parts or ()] if all(each) else None
        if not members:
            return self._whole(place, [obj], name, depth) if place else None
        written = {via: records.written_member(place.expression, cls, via) for via in members} if place else {}
        if place and not any(written.values()) and (copied := self._copied(place, obj, name, depth)):
            return copied
        found: list[StoredPart] = []
        for via, value in members.items():
            expression = written.get(via)
            inner = Place(place.run, expression) if place and expression else self._entry(cls, via, value)
            if (parts := self._parts(inner, value, name + via, depth + 1)) is None:
                return None
            found += parts
        return found

    def _copied(self, place: Place, record: object, name: str, depth: int) -> list[StoredPart] | None:
        if unpacked := records.unpacked(place.expression, type(record)):
            given = records.members(self._heap, record)
            place, record = Place(place.run, unpacked[0]), given if unpacked[1] is dict else tuple(given.values())
            return self._whole(place, [record], name, depth) if self._bundle(record, depth) else None
        bundle, item = self._bundle(record, depth), added_item(place.expression)
        if bundle and not bundle.is_mixed and item and isinstance(place.expression, Comprehension):
            return self._whole(Place(place.run, item), list(self._members(record, depth).values()), name, depth + 1)
        # The fix for a plain container is a comprehension, which evaluates the expression only once.
        return self._whole(place, [record], name, depth) if bundle or not has_call(place.expression) else None

    def _whole(self, place: Place, objects: list[object], name: str, depth: int) -> list[StoredPart] | None:
        """One change to the expression, which stands for each of `objects`."""
        as_array = self._form(objects, depth, self._array_form)
        as_number = self._form(objects, depth, self._number_form)
        if not (as_array and as_number):
            return None
        node, file, blamed = place.expression, place.run.code.co_filename, self._blame.location
        extent = (node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0)
        line = 0 if place.run is self._blame.run else node.lineno
        parts = Replacement(file, extent, as_number), Replacement(file, extent, as_array)
        return [StoredPart(name, quote(node), *parts, line, is_in_other_file=file != blamed.file)]

    def _array_form(self, arrays: list[object]) -> str:
        form = self._wording.detach if self._is_graph else "{}"
        is_view = not self._is_graph or any(samples.pins_base(self._heap, array) for array in arrays)
        return self._wording.copy.format(form) if is_view else form

    def _number_form(self, arrays: list[object]) -> str:
        are_scalars = all(self._heap.shape(array).is_scalar(array) for array in arrays)
        return self._wording.number if are_scalars else self._array_form(arrays)

    def _bundle(self, record: object, depth: int) -> Bundle | None:
        """For a plain container whose arrays are its own items."""
        if not (_is_plain(record) and all(map(self._is_array, self._members(record, depth).values()))):
            return None
        is_mixed = not all(map(self._is_array, records.members(self._heap, record).values()))
        return Bundle(type(record), is_mixed) if self._wording.is_array or not is_mixed else None

    def _form(self, objects: list[object], depth: int, of_arrays: Callable[[list[object]], str]) -> str | None:
        """Code for a copy of `{}` that keeps no extra memory. The program may still need the original."""
        record, cls = objects[0], type(objects[0])
        if self._is_array(record):
            return of_arrays(objects)
        if bundle := self._bundle(record, depth):
            arrays = list(filter(self._is_array, records.members(self._heap, record).values()))
            return bundle.for_each(of_arrays(arrays), self._wording)
        values: dict[str, str] = {}
        for via, value in self._members(record, depth).items():
            if via.startswith("[*") or (form := self._form([value], depth + 1, of_arrays)) is None:
                return None
            values[via] = form.replace("{}", "{}" + via)
        if cls is dict:
            return "{**{}, " + ", ".join(f"{via[1:-1]}: {value}" for via, value in values.items()) + "}"
        keywords = {via.strip(".[']"): value for via, value in values.items()}
        listed = ", ".join(f"{keyword}={value}" for keyword, value in keywords.items())
        if records.is_named_tuple(cls):
            return f"{{}}._replace({listed})"
        is_replaceable = keywords.keys() <= records.dataclass_fields(cls)
        return f"dataclasses.replace({{}}, {listed})" if is_replaceable else None

    def _entry(self, cls: type, via: str, value: object) -> Place | None:
        """Where the program puts `value` into its record, unless a backward after that may need its graph."""
        runs = self._blamer.history.repeated
        places = [Place(run, entry) for run in runs for entry in records.entries(run.statement, cls, via)]
        origin = self._blamer.origin(value)
        seen = [
            place
            for place in places
            if self._blamer.history.names(*place, value) or (origin is not None and origin.run is place.run)
        ]
        found = max(seen or places, key=lambda place: place.run.order, default=None)
        if found is None or (not seen and len(places) > 1):
            return None
        later = {name for run in runs if run.order > found.run.order for name in run.statement.called}
        is_needed = self._is_graph and not later.isdisjoint(BACKWARD_CALLS)
        return None if is_needed and found.run is not self._blame.run else found


def _is_plain(obj: object) -> bool:
    return type(obj) is tuple or type(obj) is list or type(obj) is dict
