"""Given a place where memory accumulates, works out the mechanism, the chain and the line to change."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import FunctionType

from unleak.findings import Advice, Finding
from unleak.frameworks import FRAMEWORK_PACKAGES
from unleak.heap import passive
from unleak.heap.authors import Author
from unleak.heap.roots import Anchor, Root
from unleak.heap.shape import HOST, Role
from unleak.heap.sites import Reference, Site
from unleak.heap.walk import Heap
from unleak.journal import source
from unleak.journal.gains import LineGains
from unleak.journal.lines import Journal, Origins
from unleak.kinds import Kind, Trait
from unleak.protocol import NATIVE, Draft, Growth, LoopState, Moment
from unleak.snapshot import advice, samples
from unleak.snapshot.blame import BACKWARD_CALLS, Blame, Blamer
from unleak.snapshot.bounds import shown_bound
from unleak.snapshot.carriers import find_carrier
from unleak.snapshot.cases import case_of, holding_library
from unleak.snapshot.chains import Chains, heaviest_route, payload
from unleak.snapshot.contents import Snapshot, site_totals
from unleak.snapshot.cures import own_cure
from unleak.snapshot.cycles import explain_cycle
from unleak.snapshot.mechanisms import Gains, classify, weak_key
from unleak.snapshot.notes import spent_state
from unleak.snapshot.piled_frames import explain_frames
from unleak.snapshot.recognise import recognise
from unleak.snapshot.samples import Sample
from unleak.snapshot.skipped import SkippedItems
from unleak.snapshot.spelling import Case
from unleak.thresholds import diagnosis as thresholds
from unleak.thresholds.series import ENOUGH_RISES

_MOST_SUSPECTS = 3


@dataclass(frozen=True)
class Basis:
    """The part of the heap that an explanation rests on, for its proof. All empty if there is no visible holder."""

    sample: Sample | None = None
    cycles: Sequence[object] = ()  # a member of each
    closing: Reference | None = None  # of one of them, if the collector cannot free it
    emptied_by: str = ""  # a function, for a holder that Python cannot see into
    frames: Site | None = None  # that pile up
    gained: Sequence[object] = ()  # by items that the walk had skipped
    is_known: bool = False  # so there is no holder to search for


@dataclass(frozen=True)
class Evidence:
    """What the tracer knew when the snapshot was taken."""

    moment: Moment
    journal: Journal
    origins: Origins
    marks: Sequence[int]
    subjects: Sequence[Root] = ()  # what the program has handed to unleak to be watched
    gains: LineGains | None = None
    recount: Callable[[], dict[int, LoopState]] = dict  # other threads may have ended more steps before the fork


class Explainer:
    def __init__(self, snapshot: Snapshot, evidence: Evidence, skipped: SkippedItems) -> None:
        self._snapshot = snapshot
        self._skipped = skipped
        self._heap = snapshot.heap
        self._evidence = evidence
        self._blamers: dict[Heap, Blamer] = {}
        self._orphans_are_explained = False
        self._bases: dict[int, Basis] = {}
        self._basis = Basis()  # of the explanation that is being made

    def explain(self, growth: Growth) -> Draft | None:
        """None if the place is empty just now, as a cycle's is after a collection. Give it orphans last."""
        self._basis = Basis()
        draft = gained = None
        if not (growth.is_orphan and self._orphans_are_explained):
            gained = self._skipped.gained(growth, self._is_stored_directly)
            draft = self._held(gained.sample, growth) if gained else self._explain(growth)
        is_known = bool(draft and draft.finding.known_leak)
        self._bases[growth.key] = replace(self._basis, gained=gained.objects if gained else (), is_known=is_known)
        site = self._heap.sites.get(growth.key)
        is_global = site is None or site.root.anchor is Anchor.GLOBAL
        draft = draft and replace(draft, real_share=self._skipped.real_share(growth, gained), is_global=is_global)
        draft = draft and replace(draft, is_library_call=site is not None and site.root.is_library_call)
        is_awaited = draft and growth.witnesses and self.blamer(self._heap).has_yet_to_call(BACKWARD_CALLS)
        return replace(draft, awaits_backward=True) if draft and is_awaited else draft

    def _is_stored_directly(self, sample: Sample) -> bool:
        blame = self.blamer(sample.heap).for_growth(sample.route, sample.kept)
        return blame is not None and blame.direct

    def basis(self, growth: Growth) -> Basis:
        if growth.key not in self._bases:
            self.explain(growth)
        return self._bases[growth.key]

    def _explain(self, growth: Growth) -> Draft | None:
        if growth.key == NATIVE:
            return self._unexplained(growth)
        site = self._heap.sites.get(growth.key)
        if site is None or (site.parent is None and growth.members == (site.key,)):  # frames with only numbers
            return None
        root = site.root
        if root.anchor in (Anchor.WAITING_CYCLE, Anchor.HIDDEN_CYCLE):
            return self._cycle(root, growth)
        if site.role is Role.NODE:
            return self._growing_graph(site)
        if finding := self._heap.shape(site.objects[0]).diagnose(site.objects[0]):
            self._orphans_are_explained, self._basis = True, Basis(emptied_by=root.emptied_by)
            blame = finding.blame and source.locate(finding.blame.file, finding.blame.line)
            room = self._heap.shape(site.objects[0]).capacity(site.objects[0])
            return Draft(replace(finding, blame=blame), 1, "executable", room=room, absorbs_orphans=True)
        sample = samples.of_site(self._heap, site, growth)
        if site.parent is None and root.frame:
            self._basis = Basis(frames=site)
            return explain_frames(site, sample.held_by(sample.kept[0].target), self.blamer(self._heap))
        if root.anchor is not Anchor.ELSEWHERE:
            return self._held(sample, growth)
        orphan = sample.references[0].target
        item = sample.kept[0].target if sample.route and sample.kept and growth.members != (site.key,) else None
        if item is not None and (heap := self._snapshot.from_library(item)):  # its holder is among the orphans too
            return self._held(samples.in_library(heap, item), growth)
        if heap := self._snapshot.from_library(orphan):
            return self._held(samples.in_library(heap, orphan), growth)
        is_container = len(sample.route) > 1 or item is not None  # it gains items, whatever holds it
        if not is_container:
            return self._native(sample.held_by(orphan))
        draft = self._held(sample, growth)
        return draft if site.parent else replace(draft, growing_link=None)  # orphans were counted, and not its items

    def library_holders(self, growth: Growth) -> Iterator[tuple[Sample, Finding]]:
        """Those that have gained objects too small to count, which may own the memory that only the meters show."""
        gained = growth.gained_orphans
        sites = [site for site in self._heap.sites.values() if gained.get(site.key, 0) >= ENOUGH_RISES]
        weights = site_totals(self._heap)
        for site in sorted(sites, key=lambda site: -weights[site.key].total)[:_MOST_SUSPECTS]:
            orphan = site.objects[len(site.objects) // 2]
            heap = self._snapshot.from_library(orphan)
            # A library that has no more of them than were there anyway may have gained none.
            if heap and sum(obj in heap for obj in site.objects) > len(site.objects) - gained[site.key]:
                inner, outer = (samples.in_library(heap, orphan, which) for which in (-1, 0))
                for sample in (inner, outer) if len(outer.route) < len(inner.route) else (inner,):
                    yield sample, self._held(sample, growth).finding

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
        authors = {type(ref.source): self._heap.authors.of_class(type(ref.source)) for ref in references}
        libraries = [passive.module_name(cls) for cls, author in authors.items() if author is Author.LIBRARY]
        is_programs = Author.USER in authors.values() or any(map(self._is_recorded, references))
        if is_hidden or is_programs or not libraries or finding.known_leak:
            return Draft(finding)
        # Such objects often own native memory, as a figure does its canvas.
        return Draft(
            replace(finding, library=libraries[0].partition(".")[0]), hides_memory=True, is_librarys_garbage=True
        )

    def _is_recorded(self, ref: Reference) -> bool:
        return self._heap.shape(ref.source).role in (Role.NODE, Role.TAPE, Role.FRAME)

    def _held(self, sample: Sample, growth: Growth) -> Draft:
        heap, blamer = sample.heap, self.blamer(sample.heap)
        if (cache := sample.first(Role.CACHE, sample.route)) is not None:
            return self._cache(sample.held_by(cache))
        blame = blamer.for_growth(sample.route, sample.kept)
        case = self._case(sample, blame)
        kind, words = classify(sample, self._gains(heap, growth), case, blamer, blame)
        if Trait.CLEARABLE in kind.traits and (cure := own_cure(heap, sample.route)):
            fix, edits = (f"{words.fix} {cure[0]}", words.edits + cure[1]) if kind is Kind.KEPT_GRAPH else cure
            words = Advice(words.explanation, fix, edits)
        draft = self._draft(sample, kind, words, blame, case.library)
        holder = sample.route[-1].target
        room = heap.shape(holder).capacity(holder)
        if room is None and blame and blame.direct:
            roots = [sample.root, *(site.root for site in heap.sites.values() if site.parent is None)]
            room = shown_bound(sample.route, blame.location.file, roots)
        length = heap.shape(holder).length(holder)
        if room is None and type(holder) is list and length and holder[-1] is None and growth.key not in growth.members:
            room = length  # its places were made in advance
        is_state = draft.finding.kind is Kind.STORED_DATA and self._is_state(sample, growth, blame)
        key = weak_key(sample) if case.library else None
        if (
            key is not None
            and key in self._heap
            and Sample(self._heap, self._heap.route(key), []).root.anchor is Anchor.WAITING_CYCLE
        ):
            draft = replace(draft, is_librarys_garbage=True)  # the entry goes when its key is collected
        if sample.root.anchor is not Anchor.ELSEWHERE:  # orphans share a path only by their class
            draft = replace(draft, has_siblings=bool(samples.siblings(heap, holder)))
        return replace(draft, room=room if room and length <= room + 1 else None, is_state=is_state)

    def _gains(self, heap: Heap, growth: Growth) -> Gains:
        """Those that `heap` reaches. Orphans of all classes grow side by side, whoever holds them."""
        sites = self._heap.sites
        members = [sites[key] for key in growth.members if key in sites] if growth.is_orphan else []
        others = {site.key for site in members if not any(obj in heap for obj in site.objects)}
        gains = [(sites[key], gain) for key, gain in growth.gains.items() if key in sites]
        return [(site, gain) for site, gain in gains if others.isdisjoint(a.key for a in site.lineage())] or gains

    def _is_state(self, sample: Sample, growth: Growth, blame: Blame | None) -> bool:
        """A library's variable within one call, or an array that is replaced by a larger one and then worked on."""
        root, holder = sample.root, sample.route[-1].target
        if root.anchor is Anchor.LOCAL and root.library and sample.route[0].label != "self":
            return True
        is_resized = growth.members == (growth.key,) and sample.heap.shape(holder).role is Role.ARRAY
        return is_resized and not (
            blame and blame.direct and self.blamer(sample.heap).only_extends(blame, sample.route)
        )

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
                library, blame = (
                    holding_library(sample, None),
                    self.blamer(heap).for_call(lambda called: called is code),
                )
        draft = self._draft(sample, Kind.UNBOUNDED_CACHE, advice.unbounded_cache(name, keyed_on_self), blame, library)
        return replace(draft, room=heap.shape(cache).capacity(cache))

    def _growing_graph(self, graph: Site) -> Draft:
        heap, evidence = self._heap, self._evidence
        carrier = find_carrier(heap, graph, self.blamer(heap), evidence.origins, evidence.marks)
        if samples.through(heap, carrier.array).root.anchor is Anchor.ELSEWHERE:
            heap = self._snapshot.from_library(carrier.array) or heap
        route = heap.route(carrier.array)
        sample = Sample(heap, route, [heap.reference(carrier.array, carrier.node), *heaviest_route(heap, carrier.node)])
        blame = self.blamer(heap).for_update(route)
        case = self._case(sample, blame)
        if (wording := heap.shape(carrier.node).wording).evaluate:
            kind, words = Kind.PENDING_EXPRESSION, advice.growing_expression(case, wording)
        else:
            others = [
                self._case(Sample(heap, heap.route(other), []), None) for other in carrier.others if other in heap
            ]
            kind, words = Kind.GROWING_GRAPH, advice.growing_graph(case, carrier, others)
        draft = self._draft(sample, kind, words, blame, None if case.library in FRAMEWORK_PACKAGES else case.library)
        return replace(draft, growing_link=(draft.growing_link or 0) + 1, unit="node")

    def _native(self, sample: Sample) -> Draft:
        """Python objects that only native code refers to."""
        blame = self.blamer(sample.heap).for_handover([ref.target for ref in sample.references])
        words = advice.native_growth(sample.heap.shape(sample.route[0].target).name)
        return replace(self._draft(sample, Kind.NATIVE_GROWTH, words, blame, None), growing_link=None)

    def _unexplained(self, growth: Growth) -> Draft:
        """Arrays and strings are not tracked, so a library's old container can gain them unnoticed."""
        for container in self._snapshot.libraries.containers():
            items, least = (
                container.values() if type(container) is dict else container,
                thresholds.CONTAINER_SHARE * growth.trend.gain,
            )
            item = next(iter(items) if type(items) is set else reversed(items))
            if payload(self._heap, item) * len(items) < least or item in self._heap:
                continue
            alike = {id(other): other for other in items if type(other) is type(item)}.values()
            explains_it = len(alike) >= 3 and sum(payload(self._heap, other) for other in alike) >= least
            if explains_it and (heap := self._snapshot.from_library(container)):
                return self._held(samples.through(heap, item), growth)
        line = self._evidence.gains.keeping_line() if self._evidence.gains and growth.devices[HOST] else None
        words = advice.unexplained_growth(has_line=line is not None)
        finding = Finding.of(Kind.NATIVE_GROWTH, words, line.location if line else None)
        return Draft(recognise(finding, self._heap, [], self.blamer(self._heap), line))

    def _case(self, sample: Sample, blame: Blame | None) -> Case:
        return case_of(sample, blame, self.blamer(sample.heap), self._evidence.moment)

    def _draft(self, sample: Sample, kind: Kind, words: Advice, blame: Blame | None, library: str | None) -> Draft:
        heap, blamer = sample.heap, self.blamer(sample.heap)
        self._basis = Basis(sample, emptied_by=sample.root.emptied_by if len(sample.route) == 1 else "")
        links, holder_link = Chains(heap, blamer.made_at).from_root(sample.route, sample.kept)
        if (
            blame
            and sample.first(Role.NODE) is None
            and not any(link.made_at for link in links)
            and len(links) > holder_link + 1
        ):
            links[-1] = replace(links[-1], made_at=blamer.definition(blame))
        finding = Finding.of(kind, words, blame and blame.location, chain=tuple(links), library=library)
        nodes = heap.nodes[-2000:] if sample.first(Role.NODE) is not None else ()
        hides_memory = any(heap.shape(node).hides_memory(node) for node in nodes)
        return Draft(recognise(finding, heap, sample.references, blamer), holder_link, hides_memory=hides_memory)
