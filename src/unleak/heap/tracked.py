"""Lists the objects that Python's collector tracks, while other threads run.

`gc.get_objects()` also gives the tuple that another thread is filling, as in `tuple(x for x in xs)`. That thread gets a
SystemError if it comes to resize the tuple while a list holds it. So the whole list lives only within one call into C.
"""

import functools
import gc
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import cast


def classes() -> list[type]:
    """The classes that have a tracked instance."""
    found = list(map(type, lazily(None)))
    return list(dict(zip(map(id, found), found, strict=True)).values())


def of_classes(is_wanted: Callable[[int], bool], generation: int | None = None) -> list[object]:
    """`is_wanted` is given the id of a class, and must run only C."""
    everything: list[object] = []
    wanted = itertools.compress(everything, map(is_wanted, map(id, map(type, everything))))
    steps: list[Callable[[], object]] = [
        functools.partial(everything.extend, lazily(generation)),
        functools.partial(list, wanted),
        everything.clear,
    ]
    _, found, _ = map(operator.call, steps)
    return cast(list[object], found)


def all_but_tuples(generation: int | None = None) -> list[object]:
    return of_classes(id(tuple).__ne__, generation)


def with_tuples(objects: list[object]) -> list[object]:
    """Adds the tuples that `objects` refer to. Those are complete, and so safe to hold."""
    found: dict[int, object] = {}
    level = objects
    while level:
        new = {id(obj): obj for obj in gc.get_referents(*level) if type(obj) is tuple and id(obj) not in found}
        level = list(filter(gc.is_tracked, new.values()))
        found |= {id(obj): obj for obj in level}
    return [*objects, *found.values()]


def lazily(generation: int | None) -> Iterator[object]:
    """For a consumer that runs only C, and keeps none."""
    return itertools.chain.from_iterable(map(gc.get_objects, [generation]))
