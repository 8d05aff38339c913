"""Turns a path through native blocks into the few links that a person reads."""

import os
import re
from dataclasses import replace

from unleak.findings import Link
from unleak.heap.shape import INTERNAL
from unleak.native import symbols
from unleak.native.blocks import LiveBlocks
from unleak.native.debugger import PathNames
from unleak.native.events import Fate
from unleak.native.holders import Holding, HoldingFinder
from unleak.native.roots import NativeRoot, Storage
from unleak.snapshot.chains import shortened

_MOST_LINKS = 10
_ROOTLESS = {
    Fate.LOST: Link("<lost>", "nothing points to this memory"),
    Fate.HELD_BY_PYTHON: Link("<unnamed>", "Python object"),
}
# What `thread_local!` and `lazy_static!` put around a variable.
_MACRO_PARTS = re.compile(
    r"^<(\S+) as core::ops::deref::Deref>::deref::.*|^(.*?)::(?:\{\{?constant|__getit|__init)\b.*"
)


def links(holding: Holding, names: PathNames, finder: HoldingFinder, blocks: LiveBlocks) -> tuple[Link, ...]:
    def link(place: int, blocks_named: str = "block", nbytes: int = 0) -> Link:
        block, made = holding.path[place], finder.made(holding.path[place])
        if made.is_python_code:
            return Link(INTERNAL, "Python objects")
        frame = made.calls[0].frame()
        what = f"{blocks_named} made in {symbols.short_function(frame.function) or frame.module}"
        fields, kind = names.hops[place] if 0 < place < len(names.hops) else ("", "")
        if "." not in fields:  # the insides of a standard container
            return Link(INTERNAL, what, "", nbytes or blocks.sizes[block], frame.location)
        return Link(fields, f"{symbols.short_type(kind)}: {what}", "", nbytes or blocks.sizes[block], frame.location)

    if holding.fate is Fate.CYCLE:
        members = [link(place) for place in range(len(holding.path))]
        return replace(members[0], via=""), *shortened([*members[1:], members[0]], _MOST_LINKS - 1)
    sites = list(map(finder.site, holding.path))
    places: list[int] = []
    for place, site in enumerate(sites):
        earlier = [sites[shown] for shown in places]
        places = places[: earlier.index(site) + 1] if site in earlier else [*places, place]
    *between, last = map(link, places)
    if holding.count > 1:
        count = f"about {float(f'{holding.count:.2g}'):,.0f}" if holding.is_estimated else f"{holding.count:,}"
        last = link(places[-1], f"{count} blocks", holding.bytes)
    head = _head(holding.root, names) if holding.root else _ROOTLESS[holding.fate]
    return head, *shortened([*between, last], _MOST_LINKS - 1)


def variable(root: NativeRoot) -> str:
    """As the symbol table has it."""
    return symbols.readable_variable(root.symbol()[0])


def holder(chain: tuple[Link, ...]) -> str:
    """The variable at its head, with the fields that follow."""
    if not chain[0].via or chain[0].via.startswith("<"):
        return ""
    fields = (link.via for link in chain[1:] if link.via != INTERNAL)
    return re.sub(r"^(?:static|thread-local) ", "", chain[0].via) + "".join(fields)


def _head(root: NativeRoot, names: PathNames) -> Link:
    fields, kind = names.hops[0] if names.hops else ("", "")
    storage, module, kind = root.area.storage, root.area.module, symbols.short_type(kind)
    if storage is Storage.MAPPED:
        return Link("<mapped memory>", "not from `malloc`")
    if storage is Storage.STACK:
        frame = symbols.short_function(symbols.readable([names.frame])[0])
        place = f"local of {frame}" if frame else f"on the stack of thread {root.area.thread}"
        return Link(names.variable + fields, kind, place) if kind else Link("<unnamed>", place)
    if module is None:
        return Link("<unnamed>", "thread-local, as from `pthread_setspecific`")
    file = os.path.basename(module.path)
    if name := _MACRO_PARTS.sub(r"\1\2", variable(root)):
        return Link(f"{storage.value} {name}{fields}", kind or f"in {file}")
    offset = root.address - (module.base if storage is Storage.STATIC else root.area.start)
    return Link("<unnamed>", f"{storage.value} at {file}+{offset:#x}")
