"""Finds a holder that only C code refers to, by going up through the referrers of an object that it keeps."""

import gc

from unleak.heap import passive
from unleak.heap.roots import Anchor, Root
from unleak.heap.walk import Heap

_MOST_LEVELS, _MOST_REFERRERS = 8, 50


def missed_root(heap: Heap, orphan: object, young_ids: set[int]) -> Root | None:
    """An old object above `orphan` to which nothing refers that Python can see. Only C code can be keeping it alive."""
    level, seen = [orphan], {id(orphan)}
    for _ in range(_MOST_LEVELS):
        referrers = gc.get_referrers(*level)
        newest = list(map(id, gc.get_objects(0)))
        first = next((index for index, key in enumerate(newest) if key in young_ids), 0)
        recent = set(newest[first:])  # unleak's own lists are among these
        above = [obj for obj in referrers if id(obj) not in recent and obj not in heap][:_MOST_REFERRERS]
        explained = set(map(id, gc.get_referents(*above)))
        if any(issubclass(type(obj), type) for obj in above):  # a class that an extension makes, and keeps
            break
        for obj in level:
            if obj is not orphan and id(obj) not in explained:
                edge = (f"<{passive.class_name(type(obj))}>", obj)
                return Root(Anchor.GLOBAL, "C", [edge], kept_by="the interpreter or an extension")
        level = [obj for obj in above if id(obj) not in seen]
        seen.update(map(id, level))
        if not level:
            break
    return None
