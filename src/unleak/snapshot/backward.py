"""Finds which graphs and tapes a call of backward is about to use, in a copy forked as that call begins."""

import os
from types import FrameType

from unleak import frameworks
from unleak.heap import frames
from unleak.heap.graph import Search
from unleak.heap.shape import Role
from unleak.heap.sites import Site
from unleak.heap.walk import Heap
from unleak.process.channel import Stream
from unleak.protocol import Used, Walk, Witness

_SAMPLES = 16
_FOLLOWED = {
    Role.CONTAINER: (Role.CONTAINER, Role.ARRAY, Role.TAPE),
    Role.ARRAY: (Role.NODE,),
    Role.NODE: (Role.NODE,),
}


def witnesses(heap: Heap, site: Site) -> tuple[Witness, ...]:
    """A few of a site's nodes or tapes, from first to last."""
    if site.role not in (Role.NODE, Role.TAPE):
        return ()
    sample = (*site.objects[:: len(site.objects) // _SAMPLES + 1], *site.objects[-1:])
    return tuple(filter(None, (_witness(heap, obj) for obj in sample)))


def _witness(heap: Heap, obj: object) -> Witness | None:
    """Identifies a node or a tape across snapshots. A node's `id` would not, as each copy makes its own wrapper."""
    shape = heap.shape(obj)
    if shape.role is Role.TAPE:
        return Witness(Role.TAPE, id(obj))
    birth = shape.birth(obj) if shape.role is Role.NODE else None
    return None if birth is None else Witness(Role.NODE, birth)


def serve_backward(stream: Stream, frame: FrameType) -> None:
    stream.receive(Walk)
    readers = frameworks.Readers()
    with readers.reading(forked=True):
        heap = readers.new_heap()
        arguments: object = [value for _, value in frames.variables(frame)]
        reached = Search([arguments], lambda obj: _toward_graph(heap, obj))
        stream.send(Used(frozenset(filter(None, (_witness(heap, obj) for obj in reached)))))
        os._exit(0)  # before anything is freed: the graph may be too deep for that


def _toward_graph(heap: Heap, obj: object) -> list[object]:
    roles = _FOLLOWED.get(heap.shape(obj).role)
    return heap.targets(obj, *roles) if roles else []
