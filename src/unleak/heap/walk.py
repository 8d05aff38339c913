"""Walks the heap and files every object under the path that first reached it."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, final

from unleak.heap import passive
from unleak.heap.authors import Author, Authors
from unleak.heap.buffers import Ledger
from unleak.heap.python_shapes import all_edges, python_shape
from unleak.heap.roots import Root, RootShape, module_namespaces
from unleak.heap.shape import INTERNAL, LOAN, Buffer, Edge, Opaque, Role, Shape, named_edges

# Numbers and short strings get no path of their own. Their bytes go to whatever holds them.
_NUMBER_SIZES = {id(int): 32, id(float): 24, id(complex): 32, id(bool): 0, id(type(None)): 0}
_SHORT_STRING = 1024
_STRING_HEADER = 49
_MANY, _BATCH = 64, 20_000


@final
@dataclass(eq=False, slots=True)
class Site:
    """All the objects at one path. Indices, keys and runs of graph nodes are folded, so a path can grow."""

    parent: "Site | None"
    label: str
    name: str
    role: Role
    key: int  # the same for the same path in every snapshot of a process
    objects: list[object] = field(default_factory=list)
    overhead: int = 0
    buffers: dict[str, int] = field(default_factory=dict)  # bytes by device
    shown: int = 0
    length: int = 0
    children: dict[tuple[str, str], "Site"] = field(default_factory=dict)

    def lineage(self) -> Iterator["Site"]:
        site: Site | None = self
        while site is not None:
            yield site
            site = site.parent

    @property
    def root(self) -> Root:
        root = list(self.lineage())[-1].objects[0]
        assert isinstance(root, Root)
        return root


class Step(NamedTuple):
    """One reference on the way to an object."""

    source: object
    label: str
    target: object


class _Ours(Opaque):
    """unleak's own objects."""


_Found = dict[tuple[str, Shape], list[object]]


class Heap:
    """The objects reached so far, as a tree. It keeps them alive, so that their ids stay valid."""

    def __init__(self, authors: Authors, framework_shape: Callable[[type], Shape | None]) -> None:
        self.authors = authors
        self.sites: dict[int, Site] = {}
        self.nodes: list[object] = []
        self.enter_libraries = False
        self._framework_shape = framework_shape
        self._shapes: dict[int, Shape] = {id(Root): RootShape(Root)}
        self._holders: dict[int, object] = {id(space): None for space in module_namespaces()}
        self._class_authors: dict[int, Author] = {}
        self._namespaces: list[object] = []
        self._queue: deque[tuple[Site, list[object]]] = deque()
        self._graphs: dict[tuple[Site, str], list[tuple[object, object]]] = {}
        self._ledger = Ledger()
        self._borrowed: list[tuple[Site, object, Buffer]] = []

    def __contains__(self, obj: object) -> bool:
        return id(obj) in self._holders

    def find(self, address: int) -> object:
        """The walked object with this id, or None."""
        return passive.at(address) if self._holders.get(address) is not None else None

    def holder(self, obj: object) -> object:
        return self._holders.get(id(obj))

    def leave_out(self, objects: Iterable[object]) -> None:
        """Before a walk: it will not enter these."""
        self._holders.update(dict.fromkeys(map(id, objects)))

    def mark(self) -> int:
        return len(self._holders)

    def ids_until(self, mark: int) -> set[int]:
        """The ids of the objects that had been reached when `mark` was taken."""
        return set(itertools.islice(self._holders, mark))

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
        """Numbers, and a library's classes: every instance refers to those, and they lead everywhere."""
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
        try:
            shape = self.shape(obj)
            loans = [(LOAN, lender) for lender in self._ledger.lenders(shape, shape.buffer(obj))]
            return all_edges(shape, obj) + loans
        except Exception as error:  # an object that cannot be read is a leaf
            if self.authors.program_frames(error):
                raise
            return []

    def meet(self, young: Iterable[object]) -> None:
        """Before a walk: note the arrays that only another framework's use of their memory may keep alive."""
        for obj in young:
            if (shape := self.shape(obj)).role is Role.ARRAY:
                with contextlib.suppress(RuntimeError, KeyError):  # it has no data
                    self._ledger.offer(shape, obj)

    def walk(self, tiers: Iterable[list[Root]]) -> None:
        """Add what the roots reach. Graphs come last: what Python code can see is never blamed on a graph."""
        for tier in tiers:
            for root in tier:
                site = self._site(None, root.anchor.name, root.name, Role.ROOT)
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
        self._ledger.seal()
        for site, _, buffer in self._borrowed:
            self._claim(site, buffer)
        self._borrowed.clear()

    def release(self) -> None:
        """Let go of every object now. Sites refer to each other, and would wait for the collector."""
        for site in self.sites.values():
            site.objects.clear()
            site.children.clear()
        for kept in (self._holders, self._namespaces, self.nodes):
            kept.clear()
        self._ledger = Ledger()

    def route(self, obj: object) -> list[Step]:
        """The references from a root to `obj`."""
        steps = []
        while (holder := self.holder(obj)) is not None:
            steps.append(self.step(holder, obj))
            obj = holder
        return steps[::-1]

    def step(self, source: object, target: object) -> Step:
        return Step(source, next((label for label, found in self.edges(source) if found is target), INTERNAL), target)

    def _drain(self) -> None:
        while self._queue:
            site, objects = self._queue.popleft()
            site.objects += objects
            found: _Found = {}
            for start in range(0, len(objects), _BATCH):
                batch = objects[start : start + _BATCH]
                if not self._visit_in_bulk(site, batch, found):
                    for obj in batch:
                        self._visit(site, obj, found, None)
            self._enqueue(site, found)

    def _visit_in_bulk(self, site: Site, objects: list[object], found: _Found) -> bool:
        """The same as `_visit` for each, where that would take long. They are of one class."""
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
            classes = list(map(id, map(type, targets)))
            is_uniform = bool(classes) and classes.count(classes[0]) == len(classes)
            distinct = {classes[0]: targets[0]} if is_uniform else dict(zip(classes, targets, strict=True))
            holders = list(sources) if distinct.keys() - _NUMBER_SIZES.keys() else []
            for key, example in distinct.items():
                if key in _NUMBER_SIZES:
                    site.overhead += _NUMBER_SIZES[key] * classes.count(key)
                elif len(distinct) == 1:
                    self._follow_alike(site, label, example, holders, targets, found)
                else:
                    chosen = list(map(key.__eq__, classes))
                    alike = (list(itertools.compress(column, chosen)) for column in (holders, targets))
                    self._follow_alike(site, label, example, next(alike), next(alike), found)
        return True

    def _follow_alike(
        self, site: Site, label: str, example: Any, sources: list[object], targets: list[Any], found: _Found
    ) -> None:
        shape = self.shape(example)
        if type(example) is str and max(map(len, targets)) < _SHORT_STRING:
            site.overhead += sum(map(len, targets)) + _STRING_HEADER * len(targets)
        elif type(example) is str or issubclass(type(example), type) or shape.role is Role.NODE:
            for source, target in zip(sources, targets, strict=True):
                self._follow(site, source, [(label, target)], found, None)
        else:
            before = len(self._holders)
            deque(map(self._holders.setdefault, map(id, targets), sources), maxlen=0)
            if count := len(self._holders) - before:
                if count < len(targets):
                    by_id = dict(zip(map(id, targets), targets, strict=True))
                    targets = [by_id[key] for key in itertools.islice(reversed(self._holders), count)][::-1]
                found.setdefault((label, shape), []).extend(targets)

    def _claim_order(self, pairs: list[tuple[object, object]]) -> tuple[int, int]:
        """Graphs overlap. A collection of them claims first, then the newest, which reaches the most."""
        newest = pairs[-1][1]
        return -len(pairs), -(self.shape(newest).birth(newest) or 0)

    def _walk_graph(self, parent: Site, label: str, pairs: list[tuple[object, object]]) -> None:
        site = self._site(parent, label, "graph", Role.NODE)
        found: _Found = {}
        for holder, entry in pairs:
            if id(entry) in self._holders:
                continue
            self._holders[id(entry)] = holder
            nodes = [entry]
            for node in nodes:  # grows as it goes
                self._visit(site, node, found, nodes)
            site.objects += nodes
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
            self._follow(site, obj, shape.edges(obj), found, nodes)
        except Exception as error:  # as in `edges`
            if self.authors.program_frames(error):
                raise

    def _weigh(self, site: Site, shape: Shape, obj: object) -> None:
        site.overhead += shape.size(obj)
        site.length += shape.length(obj)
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
        holders, shapes = self._holders, self._shapes
        for label, target in edges:
            cls = type(target)
            size = _NUMBER_SIZES.get(id(cls))
            if size is not None:
                site.overhead += size
                continue
            if id(target) in holders:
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
            self._queue.append((self._site(parent, label, shape.name, shape.role), objects))

    def _site(self, parent: Site | None, label: str, name: str, role: Role) -> Site:
        if parent is not None and (known := parent.children.get((label, name))):
            return known
        key = hash((parent.key if parent else 0, label, name))
        site = self.sites.get(key) or (parent and _repetition(parent, label, name))
        if site is None:
            site = self.sites[key] = Site(parent, label, name, role, key)
        if parent is not None:
            parent.children[label, name] = site
        return site

    def _claim(self, site: Site, buffer: Buffer) -> None:
        if self._ledger.claim(buffer):
            site.buffers[buffer.device] = site.buffers.get(buffer.device, 0) + buffer.nbytes

    def _follow_loans(self, borrowed: list[tuple[Site, object, Buffer]]) -> None:
        found: dict[Site, _Found] = {}
        for site, obj, buffer in borrowed:
            loans = [(LOAN, lender) for lender in self._ledger.lenders(self.shape(obj), buffer)]
            self._follow(site, obj, loans, found.setdefault(site, {}), None)
        for site, lenders in found.items():
            self._enqueue(site, lenders)
        self._drain()


def is_followed(obj: object) -> bool:
    return id(type(obj)) not in _NUMBER_SIZES and not (type(obj) is str and len(obj) < _SHORT_STRING)


def _repetition(parent: Site, label: str, name: str) -> Site | None:
    """A path that has taken the same step twice goes round in a circle, so that a linked list is one site."""
    alike = [site for site in parent.lineage() if site.label == label and site.name == name]
    return alike[0] if len(alike) >= 2 else None
