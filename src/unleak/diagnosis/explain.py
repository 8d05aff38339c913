"""Given a place where memory accumulates, works out the mechanism, the chain and the line to change."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

from unleak.diagnosis import advice, samples, source
from unleak.diagnosis.advice import Advice, Case
from unleak.diagnosis.blame import Blame, Blamer
from unleak.diagnosis.carriers import find_carrier
from unleak.diagnosis.chains import Chains, heaviest_route, payload
from unleak.diagnosis.cycles import explain_cycle
from unleak.diagnosis.growth import NATIVE, Growth
from unleak.diagnosis.journal import Journal, Origins
from unleak.diagnosis.mechanisms import classify
from unleak.diagnosis.notes import spent_state
from unleak.diagnosis.recognise import recognise
from unleak.diagnosis.samples import Sample
from unleak.diagnosis.snapshot import Moment, Snapshot
from unleak.findings import Finding, Kind, Severity
from unleak.frameworks import FRAMEWORK_PACKAGES
from unleak.heap import passive
from unleak.heap.authors import Author
from unleak.heap.roots import Anchor, Root
from unleak.heap.shape import ITEM, Role
from unleak.heap.walk import Heap, Site, Step


@dataclass(frozen=True)
class Draft:
    """A finding that still lacks its rate, which later snapshots keep refining."""

    finding: Finding
    growing_link: int | None = None
    unit: str = "item"  # of what that link gains
    room: int | None = None  # how many items the holder takes before it drops old ones
    hides_memory: bool = False  # what only the meters show is probably its
    absorbs_strays: bool = False  # and so is all that piles up outside the program's reach


@dataclass(frozen=True)
class Basis:
    """The part of the heap that an explanation rests on, for its proof. All empty if there is no visible holder."""

    sample: Sample | None = None
    cycles: Sequence[object] = ()  # a member of each
    closing: Step | None = None  # of one of them, if the collector cannot free it
    is_cache_of: str | None = None  # a framework


@dataclass(frozen=True)
class Evidence:
    """What the tracer knew when the snapshot was taken."""

    moment: Moment
    journal: Journal
    origins: Origins
    marks: Sequence[int]
    subjects: Sequence[Root] = ()  # what the program has handed to unleak to be watched


class Explainer:
    def __init__(self, snapshot: Snapshot, evidence: Evidence) -> None:
        self._snapshot = snapshot
        self._heap = snapshot.heap
        self._evidence = evidence
        self._blamers: dict[Heap, Blamer] = {}
        self._strays_are_explained = False
        self._bases: dict[int, Basis] = {}
        self._basis = Basis()  # of the explanation that is being made

    def explain(self, growth: Growth) -> Draft | None:
        """None if the place is empty just now, as a cycle's is after a collection. Give it strays last."""
        self._basis = Basis()
        draft = None if growth.is_stray and self._strays_are_explained else self._explain(growth)
        self._bases[growth.key] = self._basis
        return draft

    def basis(self, growth: Growth) -> Basis:
        if growth.key not in self._bases:
            self.explain(growth)
        return self._bases[growth.key]

    def _explain(self, growth: Growth) -> Draft | None:
        if growth.key == NATIVE:
            return self._unexplained(growth)
        site = self._heap.sites.get(growth.key)
        if site is None:
            return None
        root = site.root
        if root.anchor in (Anchor.WAITING_CYCLE, Anchor.HIDDEN_CYCLE):
            return self._cycle(root, growth)
        if site.role is Role.NODE:
            return self._growing_graph(site)
        if finding := self._heap.shape(site.objects[0]).diagnose(site.objects[0]):
            self._strays_are_explained, self._basis = True, Basis(is_cache_of=finding.library)
            blame = finding.blame and source.locate(finding.blame.file, finding.blame.line)
            return Draft(replace(finding, blame=blame), 1, "executable", absorbs_strays=True)
        sample = samples.of_site(self._heap, site, growth)
        if root.anchor is not Anchor.ELSEWHERE:
            return self._held(sample, growth)
        orphan = sample.steps[0].target
        heap = self._snapshot.from_library(orphan)
        return self._held(samples.in_library(heap, orphan), growth) if heap else self._native(sample.held_by(orphan))

    def is_of_latest_step(self, obj: object) -> bool:
        marks, birth = self._evidence.marks, self._heap.shape(obj).birth(obj)
        return len(marks) >= 2 and birth is not None and birth >= marks[-2]

    def notes(self) -> list[Finding]:
        return list(spent_state(self._heap, self.blamer(self._heap)))

    def blamer(self, heap: Heap) -> Blamer:
        if heap not in self._blamers:
            self._blamers[heap] = Blamer(heap, self._evidence.journal, self._evidence.origins)
        return self._blamers[heap]

    def _cycle(self, root: Root, growth: Growth) -> Draft:
        orphans, entry = self._snapshot.orphans, root.edges[len(root.edges) // 2][1]
        if orphans.is_held_from_outside(entry) and (heap := self._snapshot.from_library(entry)):
            return self._held(samples.in_library(heap, entry), growth)
        references, is_hidden = orphans.references_within(entry), root.anchor is Anchor.HIDDEN_CYCLE
        finding, closing = explain_cycle(self._heap, self.blamer(self._heap), references, is_hidden)
        self._basis = Basis(cycles=[member for _, member in root.edges], closing=closing if is_hidden else None)
        return Draft(finding)

    def _held(self, sample: Sample, growth: Growth) -> Draft:
        heap, blamer = sample.heap, self.blamer(sample.heap)
        if (cache := sample.first(Role.CACHE, sample.route)) is not None:
            return self._cache(sample.held_by(cache))
        blame = blamer.for_growth(sample.route, sample.kept)
        case = self._case(sample, blame)
        gains = [(self._heap.sites[key], gain) for key, gain in growth.gains.items() if key in self._heap.sites]
        draft = self._draft(sample, *classify(sample, gains, case, blamer, blame), blame, case.library)
        holder = sample.route[-1].target
        return replace(draft, room=heap.shape(holder).capacity(holder))

    def _cache(self, sample: Sample) -> Draft:
        heap, cache = sample.heap, sample.route[-1].target
        function = passive.attributes(cache).get("__wrapped__")
        name, keyed_on_self, blame, library = "the function", False, None, None
        if type(function) is FunctionType:
            code = function.__code__
            name = code.co_name
            keyed_on_self = len(sample.route) > 1 and code.co_varnames[:1] == ("self",)
            if heap.authors.of_code(code.co_filename, function.__globals__) is Author.USER:
                blame = Blame(source.locate(code.co_filename, code.co_firstlineno))
            else:
                library, blame = _library(sample, None), self.blamer(heap).for_call(lambda called: called is code)
        draft = self._draft(sample, Kind.UNBOUNDED_CACHE, advice.unbounded_cache(name, keyed_on_self), blame, library)
        return replace(draft, room=heap.shape(cache).capacity(cache))

    def _growing_graph(self, graph: Site) -> Draft:
        heap, evidence = self._heap, self._evidence
        carrier = find_carrier(heap, graph, self.blamer(heap), evidence.origins, evidence.marks)
        if samples.through(heap, carrier.array).root.anchor is Anchor.ELSEWHERE:
            heap = self._snapshot.from_library(carrier.array) or heap
        route = heap.route(carrier.array)
        sample = Sample(heap, route, [heap.step(carrier.array, carrier.node), *heaviest_route(heap, carrier.node)])
        blame = self.blamer(heap).for_update(route)
        case = self._case(sample, blame)
        if (dialect := heap.shape(carrier.node).dialect).evaluate:
            kind, words = Kind.PENDING_EXPRESSION, advice.growing_expression(case, dialect)
        else:
            kind, words = Kind.GROWING_GRAPH, advice.growing_graph(case, carrier.operations)
        draft = self._draft(sample, kind, words, blame, None if case.library in FRAMEWORK_PACKAGES else case.library)
        return replace(draft, growing_link=(draft.growing_link or 0) + 1, unit="node")

    def _native(self, sample: Sample) -> Draft:
        """Python objects that only native code refers to."""
        blame = self.blamer(sample.heap).for_handover([step.target for step in sample.steps])
        words = advice.native_growth(sample.heap.shape(sample.route[0].target).name)
        return replace(self._draft(sample, Kind.NATIVE_GROWTH, words, blame, None), growing_link=None)

    def _unexplained(self, growth: Growth) -> Draft:
        """Arrays and strings are not tracked, so a library's old container can gain them unnoticed."""
        for container in self._snapshot.libraries.containers():
            item = next(reversed(container.values()) if type(container) is dict else iter(container))
            explains_it = payload(self._heap, item) * len(container) >= 0.7 * growth.trend.gain
            if explains_it and item not in self._heap and (heap := self._snapshot.from_library(container)):
                return self._held(samples.through(heap, item), growth)
        finding = Finding(Severity.LEAK, Kind.NATIVE_GROWTH, *advice.native_growth(None))
        return Draft(recognise(finding, self._heap, [], self.blamer(self._heap)))

    def _case(self, sample: Sample, blame: Blame | None) -> Case:
        heap, moment = sample.heap, self._evidence.moment
        array = sample.first(Role.ARRAY, sample.route[-1:] + sample.kept)
        tape = sample.first(Role.TAPE, sample.steps)
        value = next((index for index, step in enumerate(sample.kept) if step.target is array), -1)
        is_whole_item = tape is not None or sample.first(Role.FRAME) is not None
        way = sample.kept[: 1 if is_whole_item else value + 1]
        bundle = _bundle(heap, sample.route[-1]) if sample.route[-1].target is array else None
        return Case(
            Chains(heap, lambda _: None).expression(sample.route[:-1] if bundle else sample.route),
            blame and self.blamer(heap).name_for(blame, way),
            heap.shape(tape if array is None else array).dialect,
            array is not None and heap.shape(array).is_scalar(array),
            moment.runs_backward,
            moment.in_worker_thread,
            _library(sample, blame),
            bundle,
        )

    def _draft(self, sample: Sample, kind: Kind, words: Advice, blame: Blame | None, library: str | None) -> Draft:
        heap, blamer = sample.heap, self.blamer(sample.heap)
        self._basis = Basis(sample)
        links, holder_link = Chains(heap, blamer.made_at).from_root(sample.route, sample.kept)
        if (
            blame
            and sample.first(Role.NODE) is None
            and not any(link.made_at for link in links)
            and len(links) > holder_link + 1
        ):
            links[-1] = replace(links[-1], made_at=blamer.definition(blame))
        severity = Severity.GROWTH if kind is Kind.STORED_DATA else Severity.LEAK
        finding = Finding(severity, kind, *words, blame and blame.location, tuple(links), library=library)
        nodes = heap.nodes[-2000:] if sample.first(Role.NODE) is not None else ()
        hides_memory = any(heap.shape(node).hides_memory(node) for node in nodes)
        return Draft(recognise(finding, heap, sample.steps, blamer), holder_link, hides_memory=hides_memory)


def _bundle(heap: Heap, step: Step) -> type | None:
    """The class of the container that has this array beside others like it, which all need the same cure."""
    cls = type(step.source)
    if cls is tuple:
        return cls
    items = [item for label, item in heap.edges(step.source) if label == ITEM] if cls is list or cls is dict else []
    return cls if len(items) > 1 and all(heap.shape(item).birth(item) is not None for item in items) else None


def _library(sample: Sample, blame: Blame | None) -> str | None:
    """The library whose object or global is the holder, unless the program stores into it itself."""
    if blame and blame.direct:
        return None
    owner: Any = next((step.source for step in reversed(sample.route) if step.label.startswith(".")), None)
    if owner is None:
        return sample.root.library
    cls = owner if issubclass(type(owner), type) else type(owner)
    return None if sample.heap.authors.of_class(cls) is Author.USER else passive.module_name(cls).partition(".")[0]
