"""Finds the program's own names for a holder and for what is stored in it."""

import itertools
from collections import deque
from dataclasses import replace
from typing import Any

from unleak.heap import passive
from unleak.heap.authors import Author
from unleak.heap.shape import ITEM, Role
from unleak.heap.sites import Reference
from unleak.heap.walk import Heap
from unleak.protocol import Moment
from unleak.snapshot import samples
from unleak.snapshot.blame import Blame, Blamer
from unleak.snapshot.chains import Chains
from unleak.snapshot.parts import PartFinder
from unleak.snapshot.samples import Sample
from unleak.snapshot.spelling import Bundle, Case
from unleak.snapshot.statements import added_item, has_call, member, quote

_MOST_ITEMS, _MOST_PARTS, _MOST_NAMES = 256, 12, 6


def case_of(sample: Sample, blame: Blame | None, blamer: Blamer, moment: Moment) -> Case:
    heap = sample.heap
    array = sample.first(Role.ARRAY, sample.route[-1:] + sample.kept)
    tape = sample.first(Role.TAPE, sample.references)
    place = next((index for index, ref in enumerate(sample.kept) if ref.target is array), -1)
    is_whole_item = tape is not None or sample.first(Role.FRAME) is not None
    way = sample.kept[: 1 if is_whole_item else place + 1]
    holder_bundle = _holder_bundle(heap, sample.route[-1]) if sample.route[-1].target is array else None
    value, value_bundle, arrays = blame and _name_for(blamer, blame, way), None, [array]
    if blame and array is not None and not is_whole_item:
        last = (way or sample.route)[-1]
        cls: type | None
        if value is None and len(way) > 1:  # the line may name the container instead
            name, cls = _name_for(blamer, blame, way[:-1]), type(last.source)
        else:
            name, cls = value, _merged_class(blame, last.source, is_new_item=len(way) == 1)
        if (
            name
            and (cls is tuple or cls is list or cls is dict)
            and (bundled := _value_bundle(heap, cls, last.source, array))
        ):
            value, (value_bundle, arrays) = name, bundled
        elif value and len(way) <= 1 and _is_one_of_mixed(sample, blame, array):
            value_bundle = Bundle(None, is_mixed=True)
    case = Case(
        Chains(heap).expression(sample.route[:-1] if holder_bundle else sample.route),
        value,
        heap.shape(tape if array is None else array).wording,
        array is not None and all(heap.shape(each).is_scalar(each) for each in arrays),
        moment.runs_backward,
        moment.in_worker_thread,
        holding_library(sample, blame),
        holder_bundle,
        value_bundle,
        array is not None and samples.pins_base(heap, array),
    )
    if blame is None or array is None or is_whole_item or not way:
        return case
    return _with_parts(case, PartFinder(heap, blamer, blame, array), way, blame)


def _name_for(blamer: Blamer, blame: Blame, way: list[Reference]) -> str | None:
    """How the blamed line writes the object at the end of `way`, which leads into what the line stores."""
    if not way:
        return blame.quoted
    expression = blame.value if len(way) > 1 else added_item(blame.value)
    for ref in way[1:]:
        expression = member(expression, blamer.history.heap.shape(ref.source).spell(*ref))
    return quote((blame.run and blamer.history.passed(blame.run, blame.value, [way[-1].target])) or expression)


def _with_parts(case: Case, finder: PartFinder, way: list[Reference], blame: Blame) -> Case:
    """Name each array of a stored record, if that says more. `way` leads from the holder to the reported array."""
    holder, _, item = way[0]
    own, names = finder.find(item, blame) or [], finder.names(item)
    is_enough = case.value is not None and len(names) <= 1
    found = [*finder.in_siblings(holder), *own] if own else []
    parts = {(part.as_array.file, part.as_array.extent): part for part in found}.values()
    is_better = len(parts) > len(own) or (len(way) > 1 and own and not (is_enough and own[0].line))
    if is_better and len(parts) <= _MOST_PARTS:
        return replace(case, parts=tuple(sorted(parts, key=lambda part: (bool(part.line), part.as_array.extent))))
    return case if is_enough or case.value_bundle else replace(case, members=tuple(names[:_MOST_NAMES]))


def holding_library(sample: Sample, blame: Blame | None) -> str | None:
    """The library whose object or global is the holder, unless the program stores into it itself."""
    if blame and blame.direct:
        return None
    owner: Any = next((ref.source for ref in reversed(sample.route) if ref.label.startswith(".")), None)
    if owner is None:
        return sample.root.library
    cls = owner if issubclass(type(owner), type) else type(owner)
    return None if sample.heap.authors.of_class(cls) is Author.USER else passive.module_name(cls).partition(".")[0]


def _items(heap: Heap, container: object) -> list[object]:
    """The newest items of a container."""
    cls = type(container)
    if issubclass(cls, dict):
        return list(itertools.islice(reversed(dict.values(container)), _MOST_ITEMS))  # type: ignore[arg-type]
    if cls is tuple or cls is list:
        return list(container[-_MOST_ITEMS:])  # type: ignore[index]
    return [item for label, item in heap.edges(container) if label == ITEM][-_MOST_ITEMS:]


def _is_one_of_mixed(sample: Sample, blame: Blame, array: object) -> bool:
    """Whether the line, like `columns[key].append(value)`, also stores what is no array, under other keys."""
    heap, table = sample.heap, sample.route[-1].source
    if not (blame.run and heap.shape(array).wording.is_array and issubclass(type(table), dict)):
        return False
    if blame.value is None or has_call(blame.value) or not blame.run.statement.has_variable_key:
        return False
    entries = _items(heap, table)
    values = [item for entry in entries for item in (_items(heap, entry)[-1:] if type(entry) is list else [entry])]
    return any(heap.shape(value).role is not Role.ARRAY for value in values)


def _holder_bundle(heap: Heap, ref: Reference) -> Bundle | None:
    """The tuple, list or dict that holds this array among others that need the same fix."""
    cls = type(ref.source)
    items = [item for label, item in heap.edges(ref.source) if label == ITEM] if cls is list or cls is dict else []
    are_alike = len(items) > 1 and all(heap.shape(item).birth(item) is not None for item in items)
    return Bundle(cls) if are_alike or cls is tuple else None


def _merged_class(blame: Blame, holder: object, is_new_item: bool) -> type | None:
    """`list` or `dict`, if the holder takes each item of the line's value, as with `extend` or `update`."""
    if blame.run is None or added_item(blame.value) is not blame.value:
        return None
    is_sequence = is_new_item and issubclass(type(holder), list | deque)
    cls = dict if issubclass(type(holder), dict) else list if is_sequence else None
    return cls if blame.run.statement.merged_class(blame.value) is cls else None


def _value_bundle(heap: Heap, cls: type, container: object, array: object) -> tuple[Bundle, list[object]] | None:
    """A `cls` with items like those of `container`, and the arrays among those items."""
    items, wording = _items(heap, container), heap.shape(array).wording
    arrays = [item for item in items if heap.shape(item).role is Role.ARRAY and heap.shape(item).wording == wording]
    is_mixed = len(arrays) < len(items)
    return (Bundle(cls, is_mixed), arrays) if arrays and (wording.is_array or not is_mixed) else None
