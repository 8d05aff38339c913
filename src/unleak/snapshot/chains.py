"""Turns a route through the heap into the short chain of references that a report shows."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace

from unleak.findings import Link, Location
from unleak.heap.python_shapes import LOCAL, TEMPORARY
from unleak.heap.queries import owned_by
from unleak.heap.roots import Anchor, Root
from unleak.heap.shape import INTERNAL, ITEM, STORAGE, Role
from unleak.heap.sites import Reference
from unleak.heap.walk import Heap
from unleak.snapshot.statements import Statements
from unleak.thresholds import diagnosis as thresholds

_MOST_LINKS = 12
_MOST_VISITS = 2_000


def heaviest_route(heap: Heap, start: object) -> list[Reference]:
    """From `start` to the largest thing that it alone was found to hold, or else into its graph."""
    owned = owned_by(heap, start, _MOST_VISITS)
    heaviest = max(owned, key=lambda obj: (payload(heap, obj), heap.shape(obj).role is Role.NODE))
    return heap.along(owned.path(heaviest))


def payload(heap: Heap, obj: object) -> int:
    """The bytes of a buffer or a long string. 0 for anything small."""
    shape = heap.shape(obj)
    try:
        buffer = shape.buffer(obj)
        size = buffer.nbytes if buffer else 0 if shape.role is Role.NODE else shape.size(obj)
    except Exception:  # the walk could not read it either
        return 0
    return size if size >= thresholds.SMALLEST_PAYLOAD else 0


class Chains:
    def __init__(self, heap: Heap, made_at: Callable[[object], Location | None] = lambda _: None) -> None:
        self._heap = heap
        self._made_at = made_at

    def from_root(self, route: list[Reference], below: list[Reference]) -> tuple[list[Link], int]:
        """The links of `route`, which ends at the holder, then those of `below`. Also the holder's index."""
        head, rest = self._head(route)
        links = [head, *self._links(rest)]
        if len(links) > _MOST_LINKS // 2:
            links[2:-3] = [_elision(len(links) - 5)]
        tail = self._links(below, fold_first=True)
        if below and not tail:  # only a storage, which is shown as a size
            links[-1] = replace(links[-1], bytes=payload(self._heap, below[-1].target) or None)
        return links + shortened(tail, _MOST_LINKS - len(links)), len(links) - 1

    def around(self, cycle: list[Reference]) -> list[Link]:
        """The object at which the cycle starts, then every link until it is back there."""
        start = cycle[0].source
        first = Link("", self._describe(start), made_at=self._made_at(start))
        return [first, *shortened(self._links(cycle), _MOST_LINKS - 1)]

    def expression(self, route: list[Reference]) -> str:
        """The holder as the program would write it, or the end of that where the path is no expression."""
        head, rest = self._head(route[:-1] if len(route) > 1 and route[-1].label == INTERNAL else route)
        trailing = leading_expression(self._heap, reversed(rest))
        if len(trailing) == len(rest):
            return head.via + "".join(self._spell(ref) for ref in rest)
        base = rest[-len(trailing) - 1]
        name = base.label.rpartition(" ")[2] if " " in base.label else self._heap.shape(base.target).name
        return name + "".join(self._spell(ref) for ref in reversed(trailing))

    def _head(self, route: list[Reference]) -> tuple[Link, list[Reference]]:
        """The root's variable together with the attributes and keys that follow it."""
        root = route[0].source
        assert isinstance(root, Root)
        name, place = route[0].label, root.place
        if name == TEMPORARY and len(route) > 1 and route[1].label.startswith(LOCAL):  # a generator being iterated
            route = route[1:]
            name, place = route[0].label.removeprefix(LOCAL), f"local of {self._describe(route[0].source)}"
        elif name == TEMPORARY and (built := _comprehension_name(root, route[0].target)):
            name, place = built, "result of a running comprehension"
        elif name == TEMPORARY:
            name, place = "<unnamed>", f"temporary value in {root.name}()"
        elif root.anchor not in (Anchor.GLOBAL, Anchor.LOCAL):
            name, place = "<native>", "no Python object refers to it"
        joined = leading_expression(self._heap, route[1:])
        target = (joined or route[:1])[-1].target
        via = name + "".join(self._spell(ref) for ref in joined)
        remark = f"{name} is a {place}" if joined and name.isidentifier() and not root.kept_by else place
        return Link(via, self._describe(target), remark, made_at=self._made_at(target)), route[1 + len(joined) :]

    def _links(self, refs: list[Reference], fold_first: bool = False) -> list[Link]:
        links: list[Link] = []
        run: list[object] = []  # of graph nodes, which share one link
        for index, ref in enumerate(refs):
            shape = self._heap.shape(ref.target)
            size = payload(self._heap, ref.target) or None
            if shape.role is Role.NODE and run:
                run.append(ref.target)
                between = f" … {len(run) - 2} more … " if len(run) > 2 else " → "
                links[-1] = replace(links[-1], object=self._describe(run[0]) + between + self._describe(run[-1]))
                continue
            if ref.label == STORAGE:
                links[-1:] = [replace(link, bytes=size) for link in links[-1:]]
                continue
            made_at = self._made_at(ref.target) if shape.role is Role.ARRAY else None
            if made_at is None and run and shape.role is Role.ARRAY and ref.label.endswith("result"):
                made_at = self._made_at(run[-1])
            via = ITEM if fold_first and index == 0 and ref.label == ITEM else self._spell(ref)
            links.append(Link(via, self._describe(ref.target), bytes=size, made_at=made_at))
            run = [ref.target] if shape.role is Role.NODE else []
        return links

    def _spell(self, ref: Reference) -> str:
        return self._heap.shape(ref.source).spell(ref.source, ref.label, ref.target)

    def _describe(self, obj: object) -> str:
        shape = self._heap.shape(obj)
        try:
            return shape.describe(obj)
        except Exception:  # the class is still worth naming
            return shape.name


def _comprehension_name(root: Root, value: object) -> str | None:
    statement = root.frame and Statements().at(root.frame.f_code.co_filename, root.frame.f_lineno)
    return statement.comprehension_name(type(value)) if statement else None


def leading_expression(heap: Heap, refs: Iterable[Reference]) -> list[Reference]:
    """The first of `refs`, as far as the program could write them as attributes and subscripts."""

    def is_expression(ref: Reference) -> bool:
        return ref.label.startswith((".", "[")) and ref.label != heap.shape(ref.source).graph_label

    return list(itertools.takewhile(is_expression, refs))


def shortened(links: list[Link], most: int) -> list[Link]:
    if len(links) <= most:
        return links
    kept = (most - 1) // 2
    return [*links[: most - 1 - kept], _elision(len(links) - most + 1), *links[-kept:]]


def _elision(count: int) -> Link:
    return Link(INTERNAL, f"… {count} more references …")
