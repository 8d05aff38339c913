"""Lets the garbage collector free an object that refers to itself, although its `__dict__` is held."""

import gc
import sys
import weakref
from collections import Counter
from typing import Any

from ._holds import Collection, ContainerHold, ObjectHold, hold, holds, lock, run_quietly, sweep
from ._shapes import Shape, parts_of, walk

_FULL = 2


def follow_collections() -> None:
    if _on_collection not in gc.callbacks:
        gc.callbacks.append(_on_collection)


def _on_collection(phase: str, info: dict[str, int]) -> None:
    Collection.running = phase == "start"
    if lock._is_owned():  # type: ignore[attr-defined]
        return  # this collection interrupts a change to the holds
    if Collection.running:
        if info["generation"] == _FULL:
            run_quietly(_release_cycles)
    elif Collection.found_dead or info["generation"] == _FULL:
        Collection.found_dead = False
        run_quietly(sweep)


def _release_cycles() -> None:
    sweep()
    garbage = [(hold(value, owned), value) for value, owned in _reachable_only_from_holds()]
    # Every item is looked up before any container is swapped for its copy, so that shared items stay shared.
    containers = [(held, held.hold_items()) for held, _ in garbage if type(held) is ContainerHold]
    for held, value in garbage:
        if type(held) is ObjectHold:
            held.abandon(value)
    for held, items in containers:
        # The handle of a hook reaches its table weakly, so that table has to stay the same object.
        held.take_apart(items, in_place=weakref.getweakrefcount(held.peek()) > 0)
    for held, _ in containers:
        held.settle_items()


def _reachable_only_from_holds() -> list[tuple[Any, bool]]:
    """The collector's own test: a value is in use if it has more references than the group accounts for."""
    values: dict[int, Any] = {}
    roots = (
        (held.peek(), type(held) is ContainerHold and held.owned)
        for held in list(holds.values())
        if type(held) in (ObjectHold, ContainerHold)
    )
    owned = {id(value): flag for value, shape, flag in walk(roots, values) if shape is not Shape.TENSOR}
    edges = {key: [id(part) for part in parts_of(values[key]) if id(part) in owned] for key in owned}
    known = Counter(part for parts in edges.values() for part in parts)
    known.update(key for key in owned if type(holds.get(key)) is ContainerHold)
    counts = list(map(sys.getrefcount, values.values()))  # in one step, so that no other thread runs between
    in_use = [key for key, count in zip(values, counts, strict=True) if count - 2 > known[key]]
    while in_use:
        in_use.extend(edges.pop(in_use.pop(), ()))
    return [(values[key], owned[key]) for key in edges]
