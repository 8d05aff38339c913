"""Questions about a walked heap that its table of references answers, without another walk."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable

from unleak.heap.graph import Search
from unleak.heap.roots import Anchor
from unleak.heap.walk import Heap, inline_size

_MOST_PARTS = 20_000


def owned_by(heap: Heap, start: object, most: int) -> Search[object]:
    """`start` and the objects that the walk first reached through it, nearest first."""
    return Search([start], lambda obj: (part for part in heap.targets(obj) if heap.holder(part) is obj), most=most)


def owned_bytes(heap: Heap, obj: object) -> int:
    """An estimate of the bytes that the walk counted for `obj` and for what it first reached through `obj`."""
    if (size := inline_size(obj)) is not None:
        return size
    total = 0
    for part in owned_by(heap, obj, _MOST_PARTS):
        with contextlib.suppress(Exception):  # the walk could not read it either
            shape = heap.shape(part)
            total += shape.size(part) + (buffer.nbytes if (buffer := shape.buffer(part)) else 0)
        total += sum(inline_size(target) or 0 for target in heap.targets(part))
    return total


def paths_avoiding(heap: Heap, objects: Iterable[object], avoided: Iterable[object]) -> Search[object]:
    """The paths by which the program's variables would still reach `objects`, if `avoided` were gone.

    It searches backward first, so that the search from the roots visits only what leads to `objects`.
    """
    gone = set(map(id, avoided))
    targets: dict[int, list[object]] = defaultdict(list)

    def sources(obj: object) -> list[object]:
        found = [source for source in heap.referrers(obj) if id(source) not in gone]
        for source in found:
            targets[id(source)].append(obj)
        return found

    Search((obj for obj in objects if id(obj) not in gone), sources)
    paths: Search[object] = Search([], lambda obj: targets.get(id(obj), ()))
    for root in heap.roots:  # one by one, so that a global is preferred to a local, as in the walk
        if root.anchor in (Anchor.GLOBAL, Anchor.LOCAL):
            paths.extend([root])
    return paths
