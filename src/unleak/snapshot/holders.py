"""Answers `unleak.top` and `unleak.why`: which variables hold the most memory, and which hold one object."""

import itertools
from collections.abc import Iterator

from unleak.findings import Holder
from unleak.heap import notebooks, passive
from unleak.heap.graph import Search
from unleak.heap.roots import Anchor, Root
from unleak.heap.shape import HOST, Role
from unleak.heap.sites import Reference, Site
from unleak.heap.walk import Heap
from unleak.protocol import Totals
from unleak.snapshot import samples
from unleak.snapshot.chains import Chains, heaviest_route, leading_expression, payload
from unleak.snapshot.contents import Snapshot, site_totals
from unleak.snapshot.cycles import shortest_loop

_SMALLEST = 10_000
_MOST_OF = 0.8
_MOST_ABOVE = 2_000
_CYCLES = {
    Anchor.WAITING_CYCLE: "`gc.collect()` frees it.",
    Anchor.HIDDEN_CYCLE: "`gc.collect()` cannot free it, but `unleak.collect()` may.",
}


def largest_holders(snapshot: Snapshot, count: int) -> tuple[Holder, ...]:
    """The `count` largest. Memory that several variables share counts for the first of them."""
    heap, totals = snapshot.heap, site_totals(snapshot.heap)
    sites: list[Site] = []
    for top in (site for site in heap.sites.values() if site.parent is None):
        sites += [top] if top.root.anchor in _CYCLES else _below(top)
    sites = [site for site in sites if totals[site.key].total >= _SMALLEST and _is_worth_naming(site, totals)]
    # GPU memory comes first, since it runs out first.
    sites.sort(key=lambda site: ((each := totals[site.key]).total - each.on_host, each.total), reverse=True)
    return tuple(_holder(snapshot, _narrowed(site, totals), totals[site.key]) for site in sites[:count])


def orphans_chain(snapshot: Snapshot, obj: object) -> tuple[Holder, ...]:
    """For an object that the program's roots do not reach: the library, the cycle or the native code that holds it."""
    heap = snapshot.heap
    if library := snapshot.from_library(obj):
        return (_along(library, library.route(obj), []),)
    route = heap.route(obj)
    if route and type(root := route[0].source) is Root and root.anchor in _CYCLES:
        return (_cycle(snapshot, root, route[0].target),)
    return (_along(heap, route, []),) if len(route) > 1 else ()


def programs_chains(heap: Heap, obj: object, count: int) -> tuple[Holder, ...]:
    """A chain from each variable, and one for each further way in which the program could write the object."""
    if heap.holder(obj) is None:
        return ()
    routes = list(itertools.islice(_routes(heap, obj), 100 * count))
    routes = [route for route in routes if not _is_shells(route)] or [min(routes, key=len)]
    distinct: dict[object, list[Reference]] = {}
    for route in routes:
        variable = _key(route[0])
        is_plain = sum(not ref.label.startswith("._") for ref in leading_expression(heap, route[1:])) == len(route) - 1
        distinct.setdefault(Chains(heap).expression(route) if is_plain else variable, route)
        distinct.setdefault(variable, route)
    unique = {id(route): route for route in distinct.values()}
    return tuple(_along(heap, route, []) for route in list(unique.values())[:count])


def _below(site: Site) -> list[Site]:
    return [child for child in site.children.values() if child.parent is site]


def _is_worth_naming(site: Site, totals: dict[int, Totals]) -> bool:
    """Libraries have much bookkeeping, and only their arrays can be the program's."""
    root = site.root
    is_programs = root.anchor in (Anchor.GLOBAL, Anchor.LOCAL) and root.library is None
    return is_programs or sum(totals[site.key].buffers.values()) >= _SMALLEST


def _narrowed(site: Site, totals: dict[int, Totals]) -> Site:
    """`trainer.history` rather than `trainer`, if that is nearly all of it."""
    while site.role in (Role.PLAIN, Role.CONTAINER) and site.parent and not site.root.kept_by:
        child = max(_below(site), key=lambda child: totals[child.key].total, default=None)
        if child is None or len(child.objects) > 1 or totals[child.key].total < _MOST_OF * totals[site.key].total:
            break
        if child.role is Role.NODE or not child.label.startswith((".", "[")):
            break
        site = child
    return site


def _holder(snapshot: Snapshot, site: Site, totals: Totals) -> Holder:
    heap, root = snapshot.heap, site.root
    devices = {HOST: totals.on_host} | {d: n for d, n in totals.buffers.items() if d != HOST}
    if root.anchor in _CYCLES:
        return _cycle(snapshot, root, root.edges[0][1], devices)
    ways = ((obj, heaviest_route(heap, obj)) for obj in site.objects[-100:])
    obj, way = max(ways, key=lambda pair: payload(heap, pair[1][-1].target if pair[1] else pair[0]))
    if root.anchor is Anchor.ELSEWHERE and (library := snapshot.from_library(obj)):
        sample = samples.in_library(library, obj)
        return _along(library, sample.route, sample.kept, devices)
    return _along(heap, heap.route(obj), way, devices)


def _along(heap: Heap, route: list[Reference], below: list[Reference], devices: dict[str, int] | None = None) -> Holder:
    root = route[0].source
    assert isinstance(root, Root)
    if not below:  # show the whole way, of which only the start has a name
        named = 1 + len(leading_expression(heap, route[1:]))
        route, below = route[:named], route[named:]
    chains = Chains(heap)
    links, _ = chains.from_root(route, below)
    return Holder(chains.expression(route), tuple(links), devices=devices or {}, hint=root.hint)


def _cycle(snapshot: Snapshot, root: Root, entry: object, devices: dict[str, int] | None = None) -> Holder:
    heap = snapshot.heap
    loop = shortest_loop(heap, snapshot.orphans.references_within(entry), root.anchor is Anchor.HIDDEN_CYCLE)
    name = f"<{len(root.edges):,} cycles>" if devices and len(root.edges) > 1 else "<cycle>"
    links = Chains(heap).around(loop)
    return Holder(name, tuple(links), cycle=True, devices=devices or {}, hint=_CYCLES[root.anchor])


def _routes(heap: Heap, obj: object) -> Iterator[list[Reference]]:
    """The walk's own route to `obj`, then one through each reference above `obj` that no earlier route has shown."""
    first = heap.route(obj)
    yield first
    shown = set(map(_key, first))
    above = Search([obj], heap.referrers, most=_MOST_ABOVE)
    for ref in (ref for target in above for ref in _references_to(heap, target)):
        is_within_graph = all(heap.shape(end).role is Role.NODE for end in (ref.source, ref.target))
        if _key(ref) in shown or is_within_graph:
            continue
        labelled = ref if ref.label else heap.reference(ref.source, ref.target)
        route = [*heap.route(ref.source), labelled, *heap.along(above.path(ref.target)[::-1])]
        if len({id(part.target) for part in route}) == len(route):  # it does not go round a cycle
            shown.update(map(_key, route))
            yield route


def _references_to(heap: Heap, target: object) -> Iterator[Reference]:
    """One from each variable, and one from each object. The latter has no label, which may be slow to look up."""
    for source in heap.referrers(target):
        labels = [name for name, value in source.edges if value is target] if type(source) is Root else [""]
        yield from (Reference(source, label, target) for label in labels)


def _key(ref: Reference) -> tuple[int, str, int]:
    return id(ref.source), ref.label if type(ref.source) is Root else "", id(ref.target)


def _is_shells(route: list[Reference]) -> bool:
    """Whether the route is one of IPython's many internal ones, which go away with the variable that users see."""
    root = route[0].source
    packages = [passive.module_name(type(ref.source)).partition(".")[0] for ref in route]
    return (type(root) is Root and root.library in notebooks.PACKAGES) or any(p in notebooks.PACKAGES for p in packages)
