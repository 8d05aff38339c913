"""Keeps a deep graph safe to free after it has been walked in the program's own process.

Looking at a node gives it a Python wrapper for life, and PyTorch frees such nodes by recursion, which overflows
the stack on a long chain. A pin is a second reference from a node to its children. It stops the recursion there,
and hands the children to a flat loop. The node owned them anyway, so nothing is freed any later.
"""

import threading
from typing import Any

PIN_KEY = "unleak.pin"
_SPACING = 256

_freeing = threading.local()


class Pin:
    __slots__ = ("children",)

    def __init__(self, children: tuple[Any, ...]) -> None:
        self.children = children

    def __del__(self, state: threading.local = _freeing) -> None:  # a default, because globals go first at exit
        queue = getattr(state, "queue", None)
        if queue is not None:
            queue += self.children
            return
        queue = state.queue = list(self.children)
        self.children = ()
        while queue:
            queue.pop()
        state.queue = None


def pin_deep_graphs(nodes: list[Any]) -> set[int]:
    """Pin every edge along which the height of the graph passes a multiple of the spacing.

    The result has the ids of the nodes that have a pin.
    """
    pinned = set()
    heights: dict[int, int] = {}
    pending = list(nodes)
    while pending:
        node = pending[-1]
        if id(node) in heights:
            pending.pop()
            continue
        children = _children(node)
        if unmeasured := [child for child in children if id(child) not in heights]:
            pending += unmeasured
            continue
        height = heights[id(node)] = 1 + max((heights[id(child)] for child in children), default=0)
        below = [child for child in children if heights[id(child)] // _SPACING < height // _SPACING]
        if below:
            pinned.add(id(node))
            if PIN_KEY not in node.metadata:
                node.metadata[PIN_KEY] = Pin(tuple(below))
    return pinned


def _children(node: Any) -> list[Any]:
    try:
        return [child for child, _ in node.next_functions if child is not None]
    except RuntimeError:  # in older versions a `ctx` can outlive its node
        return []
