"""The walk: visits everything that the program's variables reach, once, and keeps the references between it all.

It goes breadth first, and asks each object's `Shape` for its size and its references. It leaves two things behind:

- `sites`, the tree of reference paths. Each object is counted under the first path that reaches it. Indices and keys
  are folded, so `history[*].loss` is one path however long the list is. A leak is a path that keeps growing.
- The table of references: for each object, the one through which it was first reached (`holder`), and all the others
  that refer to it (`referrers`). Chains, second holders and cuts are queries on that table. It stores no labels, to
  save memory: `edges` reads them from the object again, for the few references that a report shows.
"""

import contextlib
import itertools
import operator
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from unleak.heap import passive
from unleak.heap.authors import Author, Authors
from unleak.heap.buffers import Buffers
from unleak.heap.python_shapes import all_edges, python_shape
from unleak.heap.roots import Root, RootShape, module_namespaces
from unleak.heap.shape import INTERNAL, LOAN, Buffer, Edge, Opaque, Role, Shape, named_edges
from unleak.heap.sites import Reference, Site, Skipped, site_at
from unleak.heap.skips import Skips

# Numbers and short strings get no path of their own. Their bytes go to whatever holds them.
_NUMBER_SIZES = {id(int): 32, id(float): 24, id(complex): 32, id(bool): 0, id(type(None)): 0}
_SHORT_STRING = 1024
_STRING_HEADER = 49
_MANY, _BATCH = 64, 20_000  # objects: the fewest that are read in bulk, and the most that are read at once
_flat = itertools.chain.from_iterable


class _Ours(Opaque):
    """The shape of unleak's own objects, which the walk does not enter."""


_Found = dict[tuple[str, Shape], list[object]]  # newly reached objects, by the label of the reference and their shape


class Heap:
    """The objects that have been walked. It keeps them alive, so that their ids stay valid."""

    def __init__(self, authors: Authors, framework_shape: Callable[[type], Shape | None]) -> None:
        self.authors = authors
        self.roots: list[Root] = []
        self.sites: dict[int, Site] = {}
        self.nodes: list[object] = []  # of the frameworks' graphs
        self.enter_libraries = False
        self.skips = Skips({})
        self.skipped: dict[int, Skipped] = {}  # by the container's id
        self._framework_shape = framework_shape
        self._shapes: dict[int, Shape] = {id(Root): RootShape(Root)}
        # By id. A module's globals count as visited from the start, since they are entered only as roots.
        self._holders: dict[int, object] = {id(space): None for space in module_namespaces()}
        self._shared: list[object] = []  # source, target, source, ...: references to what was reached before
        self._sharers: dict[int, list[object]] = {}  # the same by the target's id, moved here by the first query
        self._class_authors: dict[int, Author] = {}
        self._namespaces: list[object] = []
        self._queue: deque[tuple[Site, list[object]]] = deque()
        self._graphs: dict[tuple[Site, str], list[tuple[object, object]]] = {}
        self.buffers = Buffers()
        self._borrowed: list[tuple[Site, object, Buffer]] = []

    def __contains__(self, obj: object) -> bool:
        return id(obj) in self._holders

    def find(self, address: int) -> object:
        """The walked object with this id, or None."""
        return passive.at(address) if self._holders.get(address) is not None else None

    def holder(self, obj: object) -> object:
        """The object or root through which `obj` was first reached."""
        return self._holders.get(id(obj))

    def referrers(self, obj: object) -> list[object]:
        """Every walked object or root that refers to `obj`, starting with its holder."""
        for source, target in zip(self._shared[::2], self._shared[1::2], strict=True):
            self._sharers.setdefault(id(target), []).append(source)
        self._shared.clear()
        if (holder := self.holder(obj)) is None:
            return []
        return list({id(source): source for source in (holder, *self._sharers.get(id(obj), ()))}.values())

    def route(self, obj: object) -> list[Reference]:
        """The references by which the walk first reached `obj` from a root."""
        path = [obj]
        while (holder := self.holder(path[-1])) is not None:
            path.append(holder)
        return self.along(path[::-1])

    def along(self, path: list[object]) -> list[Reference]:
        """The reference from each object of `path` to the next."""
        return list(itertools.starmap(self.reference, itertools.pairwise(path)))

    def reference(self, source: object, target: object) -> Reference:
        label = next((label for label, found in self.edges(source) if found is target), INTERNAL)
        return Reference(source, label, target)

    @property
    def is_sampled(self) -> bool:
        return any(skipped.items > skipped.static for skipped in self.skipped.values())

    def ids(self) -> Collection[int]:
        """Those of the walked objects, in the order in which they were reached."""
        return self._holders.keys()

    def shape(self, obj: object) -> Shape:
        cls = type(obj)
        shape = self._shapes.get(id(cls))
        if shape is None:
            ours = self.authors.of_class(cls) is Author.UNLEAK
            shape = self._shapes[id(cls)] = self._framework_shape(cls) or (_Ours(cls) if ours else python_shape(cls))
        return shape

    def is_unleaks(self, obj: object) -> bool:
        return type(self.shape(obj)) is _Ours

    def is_boundary(self, obj: object) -> bool:
        """Whether the walk stops at `obj`: a number, or a library's class, which would lead into the whole library."""
        cls = type(obj)
        if id(cls) in _NUMBER_SIZES:
            return True
        if not issubclass(cls, type):
            return False
        author = self._class_authors.get(id(obj))
        if author is None:
            author = self._class_authors[id(obj)] = self.authors.of_class(obj)  # type: ignore[arg-type]
        return author is Author.UNLEAK or (author is not Author.USER and not self.enter_libraries)

    def edges(self, obj: object) -> list[Edge]:
        """Reads the references of `obj`, each with its label."""
        try:
            shape = self.shape(obj)
            loans = [(LOAN, lender) for lender in self.buffers.lenders(shape, shape.buffer(obj))]
            return all_edges(shape, obj, self._skipped_in(obj)) + loans
        except Exception as error:  # an object that cannot be read is a leaf
            if self.authors.program_frames(error):
                raise
            return []

    def targets(self, obj: object, *roles: Role) -> list[object]:
        """The objects that `obj` refers to. With `roles`, only those that have one of them."""
        return [target for _, target in self.edges(obj) if not roles or self.shape(target).role in roles]

    def meet(self, young: Iterable[object]) -> None:
        """Before a walk: note the arrays that another framework may be keeping alive, through DLPack."""
        for obj in young:
            if (shape := self.shape(obj)).role is Role.ARRAY:
                with contextlib.suppress(RuntimeError, KeyError):  # it has no data
                    self.buffers.offer(shape, obj)

    def walk(self, tiers: Iterable[list[Root]]) -> None:
        """Visits all that the roots reach, one tier after the other.

        Autograd graphs come last, so that a tensor which a variable also holds is never blamed on a graph.
        """
        for tier in tiers:
            self.roots += tier
            for root in tier:
                site = site_at(self.sites, None, root.anchor.name, root.name, Role.ROOT)
                self._holders[id(root)] = None
                self._queue.append((site, [root]))
            self._drain()
        loans = 0
        while self._graphs or loans < len(self._borrowed):
            entries = sorted(self._graphs.items(), key=lambda entry: self._claim_order(entry[1]))
            self._graphs = {}
            for (site, label), pairs in entries:
                self._walk_graph(site, label, pairs)
            self._drain()
            if not self._graphs:
                pending, loans = self._borrowed[loans:], len(self._borrowed)
                self._follow_loans(pending)
        self.buffers.seal()
        for site, _, buffer in self._borrowed:
            self._claim(site, buffer)
        self._borrowed.clear()

    def release(self) -> None:
        """Lets go of every object now. Sites form cycles, which would otherwise keep them until a collection."""
        for site in self.sites.values():
            site.objects.clear()
            site.children.clear()
        for table in (self._holders, self._shared, self._sharers, self.skipped):
            table.clear()
        for objects in (self.roots, self.nodes, self._namespaces):
            objects.clear()
        self.buffers = Buffers()

    def _drain(self) -> None:
        """The main loop: visits the objects of one site, and queues what they refer to under its child sites."""
        while self._queue:
            site, objects = self._queue.popleft()
            site.objects += objects
            found: _Found = {}
            if site.role is Role.CONTAINER and self.skips.applies_at(site.key):
                objects = self._visit_large(site, objects, found)
            for start in range(0, len(objects), _BATCH):
                batch = objects[start : start + _BATCH]
                if not self._visit_in_bulk(site, batch, found):
                    for obj in batch:
                        self._visit(site, obj, found, None)
            self._enqueue(site, found)

    def _visit_large(self, site: Site, containers: list[object], found: _Found) -> list[object]:
        """Visits the containers that have items to skip, and returns the others."""
        lengths = dict(zip(map(id, containers), map(self.shape(containers[0]).length, containers), strict=True))
        static = self.skips.at(site.key, lengths)
        counts, scale = self.skips.with_sampling(lengths, static)
        site.item_scale = scale or site.item_scale
        if not counts:
            return containers
        for obj in containers:
            if count := counts.get(id(obj)):
                self.skipped[id(obj)] = Skipped(site.key, obj, count, static.get(id(obj), 0))
                self._visit(site, obj, found, None)
        return [obj for obj in containers if id(obj) not in counts]

    def _skipped_in(self, obj: object) -> int:
        return skipped.items if (skipped := self.skipped.get(id(obj))) else 0

    def _visit_in_bulk(self, site: Site, objects: list[object], found: _Found) -> bool:
        """Does what `_visit` would for many objects of one class, but faster. False if they do not allow that."""
        shape = self.shape(objects[0])
        is_many = len(objects) >= _MANY or (shape.role is Role.CONTAINER and shape.length(objects[0]) >= _MANY)
        try:
            bulk = shape.in_bulk(objects) if is_many else None
        except RuntimeError:  # another thread has changed one
            return False
        if bulk is None or not self._holders.keys().isdisjoint(map(id, bulk.namespaces)):
            return False
        site.overhead += bulk.size
        site.length += bulk.length
        self._holders.update(zip(map(id, bulk.namespaces), objects, strict=False))
        self._namespaces += bulk.namespaces
        for label, sources, targets in bulk.columns:
            holders = None
            for is_chosen, alike in _by_class(targets):
                if (size := _NUMBER_SIZES.get(id(type(alike[0])))) is not None:
                    site.overhead += size * len(alike)
                    continue
                holders = holders or list(sources)
                chosen = holders if is_chosen is None else list(itertools.compress(holders, is_chosen))
                self._follow_alike(site, label, chosen, alike, found)
        return True

    def _follow_alike(self, site: Site, label: str, sources: list[object], targets: list[Any], found: _Found) -> None:
        """Does what `_follow` would for each source and its target. The targets are of one class."""
        example = targets[0]
        shape = self.shape(example)
        if type(example) is str and max(map(len, targets)) < _SHORT_STRING:
            site.overhead += sum(map(len, targets)) + _STRING_HEADER * len(targets)
        elif type(example) is str or issubclass(type(example), type) or shape.role is Role.NODE:
            for source, target in zip(sources, targets, strict=True):
                self._follow(site, source, [(label, target)], found, None)
        else:
            before = len(self._holders)
            deque(map(self._holders.setdefault, map(id, targets), sources), maxlen=0)
            if (count := len(self._holders) - before) < len(targets):
                is_shared = map(operator.is_not, map(self._holders.get, map(id, targets)), sources)
                self._shared += _flat(itertools.compress(zip(sources, targets, strict=True), is_shared))
            if count:
                if count < len(targets):
                    by_id = dict(zip(map(id, targets), targets, strict=True))
                    targets = [by_id[key] for key in itertools.islice(reversed(self._holders), count)][::-1]
                found.setdefault((label, shape), []).extend(targets)

    def _claim_order(self, pairs: list[tuple[object, object]]) -> tuple[int, int]:
        """Graphs overlap. Shared nodes count for a container of many graphs, or else for the newest graph."""
        newest = pairs[-1][1]
        return -len(pairs), -(self.shape(newest).birth(newest) or 0)

    def _walk_graph(self, parent: Site, label: str, pairs: list[tuple[object, object]]) -> None:
        """All the nodes below the given ones share one site, so a graph that gets deeper is one path that grows."""
        site = site_at(self.sites, parent, label, "graph", Role.NODE)
        found: _Found = {}
        for holder, entry in pairs:
            if id(entry) in self._holders:
                self._shared += holder, entry
                continue
            self._holders[id(entry)] = holder
            nodes = [entry]
            for node in nodes:  # grows as it goes
                self._visit(site, node, found, nodes)
            site.objects += nodes
            site.length += 1
            self.nodes += nodes
        self._enqueue(site, found)

    def _visit(self, site: Site, obj: object, found: _Found, nodes: list[object] | None) -> None:
        shape = self.shape(obj)
        try:
            self._weigh(site, shape, obj)
            namespace = shape.namespace(obj)
            if namespace is not None and id(namespace) not in self._holders:
                self._holders[id(namespace)] = obj
                self._namespaces.append(namespace)
                if namespace:
                    site.overhead += dict.__sizeof__(namespace)
                    self._follow(site, obj, named_edges(namespace), found, nodes)
            elif namespace:  # reached before as a plain dict, as through `vars(obj)`
                self._shared += _flat((obj, value) for value in list(dict.values(namespace)) if is_followed(value))
            skipped = self.skipped and self._skipped_in(obj)
            self._follow(site, obj, shape.edges_after(obj, skipped) if skipped else shape.edges(obj), found, nodes)
        except Exception as error:  # an object that cannot be read is a leaf
            if self.authors.program_frames(error):
                raise

    def _weigh(self, site: Site, shape: Shape, obj: object) -> None:
        size, length = shape.size(obj), shape.length(obj)
        if skipped := self.skipped and self._skipped_in(obj):  # leave out the slots of skipped items too
            size = size * max(length - skipped, 0) // max(length, 1)
        site.overhead += size
        site.length += length
        site.shown += shape.shown(obj)
        buffer = shape.buffer(obj)
        if buffer is None:
            return
        if buffer.borrowed:
            self._borrowed.append((site, obj, buffer))
        else:
            self._claim(site, buffer)

    def _follow(
        self, site: Site, obj: object, edges: Iterable[Edge], found: _Found, nodes: list[object] | None
    ) -> None:
        """Records the references of `obj`. New targets go to `found`, or to `nodes` while in a graph."""
        holders, shapes = self._holders, self._shapes
        for label, target in edges:
            cls = type(target)
            size = _NUMBER_SIZES.get(id(cls))
            if size is not None:
                site.overhead += size
                continue
            if id(target) in holders:
                if holders[id(target)] is not obj:
                    self._shared += obj, target
                continue
            if type(target) is str and len(target) < _SHORT_STRING:
                site.overhead += len(target) + _STRING_HEADER
                continue
            if issubclass(cls, type) and self.is_boundary(target):
                continue
            shape = shapes.get(id(cls)) or self.shape(target)
            if shape.role is not Role.NODE:
                found.setdefault((label, shape), []).append(target)
            elif nodes is not None:
                nodes.append(target)
            else:
                self._graphs.setdefault((site, label), []).append((obj, target))
                continue
            holders[id(target)] = obj

    def _enqueue(self, parent: Site, found: _Found) -> None:
        for (label, shape), objects in found.items():
            self._queue.append((site_at(self.sites, parent, label, shape.name, shape.role), objects))

    def _claim(self, site: Site, buffer: Buffer) -> None:
        if self.buffers.claim(buffer):
            site.buffers[buffer.device] = site.buffers.get(buffer.device, 0) + buffer.nbytes

    def _follow_loans(self, borrowed: list[tuple[Site, object, Buffer]]) -> None:
        found: dict[Site, _Found] = {}
        for site, obj, buffer in borrowed:
            loans = [(LOAN, lender) for lender in self.buffers.lenders(self.shape(obj), buffer)]
            self._follow(site, obj, loans, found.setdefault(site, {}), None)
        for site, lenders in found.items():
            self._enqueue(site, lenders)
        self._drain()


def _by_class(objects: list[object]) -> Iterator[tuple[list[bool] | None, list[object]]]:
    """The objects of each class, with a mask of their positions. There is no mask if all are of one class."""
    classes = list(map(type, objects))
    if classes and all(map(operator.is_, classes, itertools.repeat(classes[0]))):
        yield None, objects
        return
    for cls in dict(zip(map(id, classes), classes, strict=True)).values():
        mask = list(map(operator.is_, classes, itertools.repeat(cls)))
        yield mask, list(itertools.compress(objects, mask))


def is_followed(obj: object) -> bool:
    return id(type(obj)) not in _NUMBER_SIZES and not (type(obj) is str and len(obj) < _SHORT_STRING)


def inline_size(obj: object) -> int | None:
    """The bytes that a number or a short string adds to whatever holds it. None for any other object."""
    if type(obj) is str and len(obj) < _SHORT_STRING:
        return len(obj) + _STRING_HEADER
    return _NUMBER_SIZES.get(id(type(obj)))
