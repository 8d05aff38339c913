"""Given a place where memory accumulates, works out the mechanism, the chain and the line to change."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import FunctionType

from unleak.diagnosis import advice, source
from unleak.diagnosis.advice import Advice, Case
from unleak.diagnosis.blame import Blame, Blamer
from unleak.diagnosis.carriers import find_carrier
from unleak.diagnosis.chains import Chains, heaviest_route, payload
from unleak.diagnosis.cycles import explain_cycle
from unleak.diagnosis.growth import NATIVE, Growth
from unleak.diagnosis.journal import Journal, Origins
from unleak.diagnosis.snapshot import Moment, Snapshot
from unleak.findings import Finding, Kind, Link, Severity
from unleak.frameworks import FRAMEWORK_PACKAGES
from unleak.heap import passive
from unleak.heap.authors import Author
from unleak.heap.roots import Anchor, Root
from unleak.heap.shape import ITEM, Dialect, Role
from unleak.heap.walk import Heap, Site, Step

_VIEW_SLACK = 1.9  # a view pins its base when the base is this many times its size


@dataclass(frozen=True)
class Draft:
    """A finding that still lacks its rate, which later snapshots keep refining."""

    finding: Finding
    growing_link: int | None = None
    unit: str = "item"  # of what that link gains
    room: int | None = None  # how many items the holder takes before it drops old ones
    hides_memory: bool = False


@dataclass(frozen=True)
class Evidence:
    """What the tracer knew when the snapshot was taken."""

    moment: Moment
    journal: Journal
    origins: Origins
    marks: Sequence[int]


@dataclass(frozen=True)
class _Sample:
    """One way from a root to the holder, and on from there into one of the things that it gained."""

    heap: Heap
    route: list[Step]
    kept: list[Step]

    def first(self, role: Role) -> object:
        return next((step.target for step in self.kept if self.heap.shape(step.target).role is role), None)


class Explainer:
    def __init__(self, snapshot: Snapshot, evidence: Evidence) -> None:
        self._snapshot = snapshot
        self._heap = snapshot.heap
        self._evidence = evidence
        self._blamers: dict[Heap, Blamer] = {}

    def explain(self, growth: Growth) -> Draft | None:
        """None if the place is empty just now, as a cycle's is after a collection."""
        if growth.key == NATIVE:
            return self._unexplained(growth)
        site = self._heap.sites.get(growth.key)
        if site is None:
            return None
        root = list(site.lineage())[-1].objects[0]
        assert isinstance(root, Root)
        if root.anchor in (Anchor.WAITING_CYCLE, Anchor.HIDDEN_CYCLE):
            entry = root.edges[len(root.edges) // 2][1]
            if self._snapshot.orphans.is_held_from_outside(entry) and (sample := self._in_library(entry)):
                return self._held(sample, growth)
            references = self._snapshot.orphans.references_within(entry)
            is_hidden = root.anchor is Anchor.HIDDEN_CYCLE
            return Draft(explain_cycle(self._heap, self._blamer(self._heap), references, is_hidden))
        if site.role is Role.NODE:
            return self._growing_graph(site)
        sample = self._sample(site, growth)
        if root.anchor is Anchor.ELSEWHERE:
            orphan = [*sample.route, *sample.kept][0].target
            return self._held(found, growth) if (found := self._in_library(orphan)) else self._native(sample)
        return self._held(sample, growth)

    def _blamer(self, heap: Heap) -> Blamer:
        if heap not in self._blamers:
            self._blamers[heap] = Blamer(heap, self._evidence.journal, self._evidence.origins)
        return self._blamers[heap]

    def _sample(self, site: Site, growth: Growth) -> _Sample:
        heap = self._heap
        members = [heap.sites[key] for key in growth.members if key != site.key and key in heap.sites]
        if not members:
            holder = max(site.objects, key=lambda obj: (heap.shape(obj).length(obj), payload(heap, obj)))
            route = heap.route(holder)
            if route[-1].label == "storage":
                return _Sample(heap, route[:-1], route[-1:])
            held = [Step(holder, label, target) for label, target in heap.edges(holder) if label == ITEM]
            return _Sample(heap, route, held[-1:])
        largest = max(members, key=lambda member: growth.gains[member.key].total if member.key in growth.gains else 0)
        holders = set(map(id, site.objects))
        items = [item for item in largest.objects if id(heap.holder(item)) in holders] or largest.objects[:1]
        samples = [_through(heap, item) for item in items[:-5:-1]]
        return max(samples, key=lambda s: (s.first(Role.NODE) is not None, payload(heap, s.kept[-1].target)))

    def _in_library(self, orphan: object) -> _Sample | None:
        """The way to an object that the program's own roots do not reach. The holder is the longest container."""
        heap = self._snapshot.from_library(orphan)
        if heap is None:
            return None
        way = heap.route(orphan)
        steps = way + heaviest_route(heap, orphan)
        lengths = [heap.shape(step.target).length(step.target) for step in way[:-1]]
        holder = next((i for i in reversed(range(len(lengths))) if lengths[i] >= 3), max(len(way) - 2, 0))
        return _Sample(heap, steps[: holder + 1], steps[holder + 1 :])

    def _held(self, sample: _Sample, growth: Growth) -> Draft:
        heap, blamer = sample.heap, self._blamer(sample.heap)
        holder = sample.route[-1].target
        cache = next((s.target for s in sample.route if heap.shape(s.target).role is Role.CACHE), None)
        if cache is not None:
            return self._cache(sample, cache)
        blame = blamer.for_growth(sample.route, sample.kept)
        case = self._case(sample, blame)
        kind, words = self._mechanism(sample, growth, case, blame)
        draft = self._draft(sample, kind, words, blame, case.library)
        return replace(draft, room=heap.shape(holder).capacity(holder))

    def _mechanism(self, sample: _Sample, growth: Growth, case: Case, blame: Blame | None) -> tuple[Kind, Advice]:
        heap = sample.heap
        gained = [(self._heap.sites[key], gain) for key, gain in growth.gains.items() if key in self._heap.sites]
        roles = {site.role for site, gain in gained if gain.objects >= 2}
        if sample.kept and _is_hook(sample.kept[0].target) and not (blame and blame.direct):
            return Kind.PILED_HOOKS, advice.piled_hooks(case)
        if Role.FRAME in roles:
            is_error = any(site.name == "traceback" for site, _ in gained)
            return Kind.STORED_EXCEPTION, (advice.stored_exception if is_error else advice.stored_frames)(case)
        if Role.NODE in roles:
            for step in sample.kept if case.runs_backward else ():
                shape = heap.shape(step.source)
                if shape.role is Role.NODE and shape.namespace(step.source) and step.label.startswith("."):
                    store = self._blamer(heap).for_reference(step, [step.target])
                    place = f" (line {store.location.line})" if store else ""
                    attribute = shape.spell(step.source, step.label, step.target)
                    return Kind.CTX_STATE, advice.ctx_state(case, attribute, place)
            saves = any(site.buffers and _is_below(site, Role.NODE) for site, gain in gained if gain.own > 0)
            return Kind.KEPT_GRAPH, advice.kept_graph(case, saves)
        shown = sum(gain.shown for site, gain in gained if site.label not in ("._base", ".base"))
        held = sum(gain.own for site, gain in gained if site.buffers)
        overhead = sum(gain.own for site, gain in gained if not site.buffers)
        if shown and held > _VIEW_SLACK * shown and held - shown > overhead:
            return Kind.PINNED_BASE, advice.pinned_base(case)
        return Kind.STORED_DATA, advice.stored_data(case)

    def _cache(self, sample: _Sample, cache: object) -> Draft:
        heap = sample.heap
        steps = sample.route + sample.kept
        end = next(index for index, step in enumerate(steps) if step.target is cache) + 1
        sample = _Sample(heap, steps[:end], steps[end:])
        function = passive.attributes(cache).get("__wrapped__")
        name, keyed_on_self, blame, library = "the function", False, None, None
        if type(function) is FunctionType:
            code = function.__code__
            name = code.co_name
            keyed_on_self = len(sample.route) > 1 and code.co_varnames[:1] == ("self",)
            if heap.authors.of_code(code.co_filename, function.__globals__) is Author.USER:
                blame = Blame(source.locate(code.co_filename, code.co_firstlineno))
            else:
                library, blame = self._library(sample, None), self._blamer(heap).for_call(lambda called: called is code)
        draft = self._draft(sample, Kind.UNBOUNDED_CACHE, advice.unbounded_cache(name, keyed_on_self), blame, library)
        return replace(draft, room=heap.shape(cache).capacity(cache))

    def _growing_graph(self, graph: Site) -> Draft:
        heap = self._heap
        carrier = find_carrier(heap, graph, self._evidence.origins, self._evidence.marks)
        route = heap.route(carrier.array)
        if _anchor(route) is Anchor.ELSEWHERE and (library_heap := self._snapshot.from_library(carrier.array)):
            heap, route = library_heap, library_heap.route(carrier.array)
        node = next(target for _, target in heap.edges(carrier.array) if heap.shape(target).role is Role.NODE)
        sample = _Sample(heap, route, [heap.step(carrier.array, node), *heaviest_route(heap, node)])
        blame = self._blamer(heap).for_update(route)
        case = self._case(sample, blame)
        library = None if case.library in FRAMEWORK_PACKAGES else case.library
        draft = self._draft(sample, Kind.GROWING_GRAPH, advice.growing_graph(case, carrier.operations), blame, library)
        return replace(draft, growing_link=(draft.growing_link or 0) + 1, unit="node")

    def _native(self, sample: _Sample) -> Draft:
        """Python objects that only native code refers to."""
        steps = sample.route + sample.kept
        sample = _Sample(sample.heap, steps[:1], steps[1:])
        blame = self._blamer(sample.heap).for_handover([step.target for step in steps])
        words = advice.native_growth(sample.heap.shape(steps[0].target).name)
        return replace(self._draft(sample, Kind.NATIVE_GROWTH, words, blame, None), growing_link=None)

    def _unexplained(self, growth: Growth) -> Draft:
        """Arrays and strings are not tracked, so a library's old container can gain them unnoticed."""
        for container in self._snapshot.libraries.containers():
            item = next(reversed(container.values()) if type(container) is dict else iter(container))
            explains_it = payload(self._heap, item) * len(container) >= 0.7 * growth.trend.gain
            if explains_it and item not in self._heap and (heap := self._snapshot.from_library(container)):
                return self._held(_through(heap, item), growth)
        return Draft(Finding(Severity.LEAK, Kind.NATIVE_GROWTH, *advice.native_growth(None)))

    def _case(self, sample: _Sample, blame: Blame | None) -> Case:
        heap, moment = sample.heap, self._evidence.moment
        targets = [step.target for step in sample.route[-1:] + sample.kept]
        array = next((obj for obj in targets if heap.shape(obj).role is Role.ARRAY), None)
        way = sample.kept if sample.first(Role.FRAME) is None else sample.kept[:1]
        way = way[: next((index for index, obj in enumerate(targets) if obj is array), len(way))]
        in_tuple = type(sample.route[-1].source) is tuple
        return Case(
            Chains(heap, lambda _: None).expression(sample.route[:-1] if in_tuple else sample.route),
            blame and self._blamer(heap).name_for(blame, way),
            Dialect() if array is None else heap.shape(array).dialect,
            array is not None and heap.shape(array).is_scalar(array),
            moment.runs_backward,
            moment.in_worker_thread,
            self._library(sample, blame),
            in_tuple,
        )

    def _library(self, sample: _Sample, blame: Blame | None) -> str | None:
        """The library whose object or global is the holder, unless the program stores into it itself."""
        if blame and blame.direct:
            return None
        for step in reversed(sample.route):
            owner = step.source
            if type(owner) is Root:
                return owner.library
            if step.label.startswith("."):
                cls = owner if issubclass(type(owner), type) else type(owner)
                is_users = sample.heap.authors.of_class(cls) is Author.USER  # type: ignore[arg-type]
                return None if is_users else passive.module_name(cls).partition(".")[0]  # type: ignore[arg-type]
        return None

    def _draft(self, sample: _Sample, kind: Kind, words: Advice, blame: Blame | None, library: str | None) -> Draft:
        heap, blamer = sample.heap, self._blamer(sample.heap)
        links, holder_link = Chains(heap, blamer.made_at).from_root(sample.route, sample.kept)
        if blame and not any(link.made_at for link in links) and len(links) > holder_link + 1:
            links[-1] = _made_at(links[-1], blamer, blame)
        severity = Severity.GROWTH if kind is Kind.STORED_DATA else Severity.LEAK
        finding = Finding(severity, kind, *words, blame and blame.location, tuple(links), library=library)
        nodes = heap.nodes[-2000:] if sample.first(Role.NODE) is not None else ()
        return Draft(finding, holder_link, hides_memory=any(heap.shape(node).hides_memory(node) for node in nodes))


def _through(heap: Heap, item: object) -> _Sample:
    route = heap.route(item)
    return _Sample(heap, route[:-1], route[-1:] + heaviest_route(heap, item))


def _made_at(link: Link, blamer: Blamer, blame: Blame) -> Link:
    return replace(link, made_at=blamer.definition(blame))


def _anchor(route: list[Step]) -> Anchor:
    root = route[0].source
    assert isinstance(root, Root)
    return root.anchor


def _is_below(site: Site, role: Role) -> bool:
    return any(ancestor.role is role for ancestor in site.lineage())


def _is_hook(obj: object) -> bool:
    """Something to call. A module can be called too, but has `forward` and is data."""
    members = [passive.class_namespace(base) for base in passive.bases(type(obj))]
    return any("__call__" in found for found in members) and not any("forward" in found for found in members)
