"""Turns a growth, which is a reference path whose memory keeps rising, into the draft of a finding.

The `Explainer` finds the holder (the object that keeps more every step) and one example of what it keeps.
`blame` then finds the line, `mechanisms` the kind, and `advice` the text. The judge adds the rate later.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any, NamedTuple

from unleak.findings import Advice, Finding
from unleak.frameworks import BACKWARD_CALLS, FRAMEWORK_PACKAGES
from unleak.heap import passive
from unleak.heap.authors import Author
from unleak.heap.roots import Anchor, Root
from unleak.heap.shape import HOST, Role
from unleak.heap.sites import Reference, Site
from unleak.heap.walk import Heap
from unleak.host_memory import FRAGMENTS, OUTSIDE, SEGMENTS
from unleak.journal import source
from unleak.journal.gains import LineGains
from unleak.journal.lines import Journal, Origins
from unleak.kinds import Kind, Trait
from unleak.protocol import Draft, Growth, LoopState, Moment
from unleak.snapshot import advice, host_growth, samples
from unleak.snapshot.blame import Blame, Blamer
from unleak.snapshot.bounds import shown_bound
from unleak.snapshot.carriers import find_carrier
from unleak.snapshot.cases import case_of, holding_library
from unleak.snapshot.chains import Chains, heaviest_route, payload
from unleak.snapshot.contents import Snapshot, site_totals
from unleak.snapshot.cures import own_cure
from unleak.snapshot.cycles import explain_cycle, in_library
from unleak.snapshot.device_growth import explain_row
from unleak.snapshot.mechanisms import Gains, Suspect, classify, weak_key
from unleak.snapshot.notes import spent_state
from unleak.snapshot.piled_frames import explain_frames
from unleak.snapshot.pins import pinned_bytes
from unleak.snapshot.recognise import recognise
from unleak.snapshot.samples import Sample
from unleak.snapshot.skipped import SkippedItems
from unleak.snapshot.spelling import Case
from unleak.snapshot.working_state import is_librarys_record, is_working_state, last_step
from unleak.thresholds import diagnosis as thresholds
from unleak.thresholds.series import ENOUGH_RISES

_MOST_SUSPECTS = 3
_ON_HOST = {
    "": (Kind.NATIVE_GROWTH, advice.unexplained_growth),
    OUTSIDE: (Kind.NATIVE_GROWTH, host_growth.outside),
    SEGMENTS: (Kind.SHARED_SEGMENTS, host_growth.segments),
}


@dataclass(frozen=True)
class Basis:
    """The objects that an explanation is about, which its proof will cut. All empty if no holder is visible."""

    sample: Sample | None = None
    cycles: Sequence[object] = ()  # one member of each
    closing: Reference | None = None  # the reference that closes one of them, if the collector cannot free it
    emptied_by: str = ""  # the function that empties a holder which Python cannot look into
    frames: Site | None = None  # stack frames that accumulate
    gained: Sequence[object] = ()  # new objects, found under items that the walk had skipped
    is_known: bool = False  # it matches a known library leak, so the proof need not search for a holder


@dataclass(frozen=True)
class Evidence:
    """What the tracer knew when the snapshot was taken."""

    moment: Moment
    journal: Journal
    origins: Origins
    marks: Sequence[int]
    subjects: Sequence[Root] = ()  # objects that the program asked unleak to watch
    gains: Mapping[str, LineGains] = field(default_factory=dict)  # for the host, and for rows of a GPU
    recount: Callable[[], dict[int, LoopState]] = dict  # other threads may have ended more steps before the fork
    is_decisive: bool = False  # the verdict rests on this snapshot, and no later one could stand in for it
    is_worth_a_wait: bool = False  # the program rather waits for a place among the snapshots than goes without it


class _Explanation(NamedTuple):
    draft: Draft
    basis: Basis = Basis()

    def with_draft(self, **changes: Any) -> "_Explanation":
        return self._replace(draft=replace(self.draft, **changes))


class Explainer:
    def __init__(self, snapshot: Snapshot, evidence: Evidence, skipped: SkippedItems, heaps: Sequence[range]) -> None:
        """`heaps` are malloc's, where they can be read."""
        self._heaps = heaps
        self._snapshot = snapshot
        self._skipped = skipped
        self._heap = snapshot.heap
        self._evidence = evidence
        self._blamers: dict[Heap, Blamer] = {}
        self._orphans_are_explained = False
        self._bases: dict[int, Basis] = {}

    def explain(self, growth: Growth) -> Draft | None:
        """None if nothing is there right now, as when the collector has just freed a cycle.

        Pass orphans (objects that no variable leads to) last, because another explanation may account for them.
        """
        self._bases[growth.key] = Basis()
        if growth.is_orphan and self._orphans_are_explained:
            return None
        if growth.row == FRAGMENTS:
            return self._fragments(growth)
        if growth.is_metered and not growth.is_orphan:  # free blocks, segments or the driver's: no object holds those
            return Draft(self._in_no_array(growth))
        gained = self._skipped.gained(growth, self._is_stored_directly)
        found = self._held(gained.sample, growth) if gained else self._explain(growth)
        if found is None:
            return None
        draft, site = found.draft, self._heap.sites.get(growth.key)
        self._orphans_are_explained |= draft.absorbs_orphans
        is_known = bool(draft.finding.known_leak)
        self._bases[growth.key] = replace(found.basis, gained=gained.objects if gained else (), is_known=is_known)
        return replace(
            draft,
            last_step=last_step(self._evidence.moment.loops[growth.loop]) if draft.is_state else None,
            real_share=self._skipped.real_share(growth, gained),
            is_global=site is None or site.root.anchor is Anchor.GLOBAL,
            is_library_call=site is not None and site.root.is_library_call,
            awaits_backward=bool(growth.witnesses) and self.blamer(self._heap).has_yet_to_call(BACKWARD_CALLS),
        )

    def basis(self, growth: Growth) -> Basis:
        if growth.key not in self._bases:
            self.explain(growth)
        return self._bases[growth.key]

    def library_holders(self, growth: Growth) -> Iterator[tuple[Sample, Finding]]:
        """Library containers that gained objects too small to report, which may own growth that has no holder."""
        gained = growth.gained_orphans
        sites = [site for site in self._heap.sites.values() if gained.get(site.key, 0) >= ENOUGH_RISES]
        weights = site_totals(self._heap)
        for site in sorted(sites, key=lambda site: -weights[site.key].total)[:_MOST_SUSPECTS]:
            orphan = site.objects[len(site.objects) // 2]
            heap = self._snapshot.from_library(orphan)
            # If the library has no more of them than existed before the growth, it may have gained none.
            if heap and sum(obj in heap for obj in site.objects) > len(site.objects) - gained[site.key]:
                inner, outer = (samples.in_library(heap, orphan, which) for which in (-1, 0))
                for sample in (inner, outer) if len(outer.route) < len(inner.route) else (inner,):
                    yield sample, self._held(sample, growth).draft.finding

    def is_of_latest_step(self, obj: object) -> bool:
        marks, birth = self._evidence.marks, self._heap.shape(obj).birth(obj)
        return len(marks) >= 2 and birth is not None and birth >= marks[-2]

    def notes(self) -> list[Finding]:
        return list(spent_state(self._heap, self.blamer(self._heap)))

    def blamer(self, heap: Heap) -> Blamer:
        if heap not in self._blamers:
            self._blamers[heap] = Blamer(heap, self._evidence.journal, self._evidence.origins)
        return self._blamers[heap]

    def _is_stored_directly(self, sample: Sample) -> bool:
        blame = self.blamer(sample.heap).for_growth(sample.route, sample.kept)
        return blame is not None and blame.direct

    def _explain(self, growth: Growth) -> _Explanation | None:
        """Choose the explanation by what grows: native memory, cycles, one graph, a cache, frames or a container."""
        if growth.is_metered:
            return self._unexplained(growth)
        site = self._heap.sites.get(growth.key)
        if site is None or (site.parent is None and growth.members == (site.key,)):  # frames that hold only numbers
            return None
        root = site.root
        if root.anchor in (Anchor.WAITING_CYCLE, Anchor.HIDDEN_CYCLE):
            return self._cycle(root, growth)
        if site.role is Role.NODE:
            return self._growing_graph(site)
        shape = self._heap.shape(site.objects[0])
        if finding := shape.diagnose(site.objects[0]):  # a compiler's cache, which its framework's reader explains
            finding = replace(finding, blame=finding.blame and source.locate(finding.blame.file, finding.blame.line))
            draft = Draft(finding, 1, "executable", room=shape.capacity(site.objects[0]), absorbs_orphans=True)
            return _Explanation(draft, Basis(emptied_by=root.emptied_by))
        sample = samples.of_site(self._heap, site, growth)
        if site.parent is None and root.frame:
            draft = explain_frames(site, sample.held_by(sample.kept[0].target), self.blamer(self._heap))
            return _Explanation(draft, Basis(frames=site))
        return self._orphans(site, sample, growth) if root.anchor is Anchor.ELSEWHERE else self._held(sample, growth)

    def _orphans(self, site: Site, sample: Sample, growth: Growth) -> _Explanation:
        """No variable of the program leads to these objects, so a library or native code holds them."""
        orphan = sample.references[0].target
        items = [sample.kept[0].target] if sample.route and sample.kept and growth.members != (site.key,) else []
        if found := self._held_by_library([*items, orphan], growth):
            return found
        if items or len(sample.route) > 1:  # a container gains items, and that explains the growth whoever holds it
            found = self._held(sample, growth)
            return found if site.parent else found.with_draft(growing_link=None)  # orphans were counted, not items
        sample = sample.held_by(orphan)
        blame = self.blamer(sample.heap).for_handover([ref.target for ref in sample.references])
        words = advice.native_growth(sample.heap.shape(orphan).name)
        return self._explanation(sample, Kind.NATIVE_GROWTH, words, blame, None).with_draft(growing_link=None)

    def _held_by_library(self, candidates: Sequence[object], growth: Growth) -> _Explanation | None:
        """Explain the growth from the first of these objects that a library's globals lead to."""
        for obj in candidates:
            if heap := self._snapshot.from_library(obj):
                return self._held(samples.in_library(heap, obj), growth)
        return None

    def _cycle(self, root: Root, growth: Growth) -> _Explanation:
        heap, orphans, entry = self._heap, self._snapshot.orphans, root.edges[len(root.edges) // 2][1]
        if orphans.is_held_from_outside(entry) and (found := self._held_by_library([entry], growth)):
            return found
        references, is_hidden = orphans.references_within(entry), root.anchor is Anchor.HIDDEN_CYCLE
        finding, closing = explain_cycle(heap, self.blamer(heap), references, is_hidden)
        basis = Basis(cycles=[member for _, member in root.edges], closing=closing if is_hidden else None)
        authors = {type(ref.source): heap.authors.of_class(type(ref.source)) for ref in references}
        libraries = [passive.module_name(cls) for cls, author in authors.items() if author is Author.LIBRARY]
        has_record = any(heap.shape(ref.source).role in (Role.NODE, Role.TAPE, Role.FRAME) for ref in references)
        if is_hidden or has_record or finding.known_leak:
            return _Explanation(Draft(finding), basis)
        if libraries and Author.USER not in authors.values():
            finding = in_library(finding, libraries[0].partition(".")[0], self.blamer(heap), references)
        # Many objects bring on the next collection by themselves. They often own native memory, as a figure does.
        objects = sum(gain.objects for gain in growth.gains.values())
        is_collected_soon = objects >= thresholds.COLLECTED_OBJECTS * growth.trend.gain / growth.trend.rate
        draft = Draft(finding, hides_memory=bool(finding.library), is_collected_soon=is_collected_soon)
        return _Explanation(draft, basis)

    def _held(self, sample: Sample, growth: Growth) -> _Explanation:
        """The usual case: `sample` leads from a variable to a holder that gains items."""
        heap, blamer = sample.heap, self.blamer(sample.heap)
        if (cache := sample.first(Role.CACHE, sample.route)) is not None:
            return self._cache(sample.held_by(cache))
        blame = blamer.for_growth(sample.route, sample.kept)
        suspect = Suspect(sample, self._gains(heap, growth), self._case(sample, blame), blame, blamer)
        kind, words = classify(suspect)
        if Trait.CLEARABLE in kind.traits and (cure := own_cure(heap, sample.route)):
            words = advice.with_cleanup(words, *cure, is_second_choice=Trait.GRAPH in kind.traits)
        found = self._explanation(sample, kind, words, blame, suspect.case.library)
        is_orphan = sample.root.anchor is Anchor.ELSEWHERE  # orphans share a reference path only by their class
        is_data = found.draft.finding.kind is Kind.STORED_DATA
        return found.with_draft(
            room=_room(suspect, growth),
            is_state=is_data and is_working_state(suspect, growth),
            is_librarys_record=is_data and is_librarys_record(suspect),
            is_collected_soon=bool(suspect.case.library) and self._is_garbage(weak_key(sample)),
            has_siblings=not is_orphan and bool(samples.siblings(heap, suspect.holder)),
        )

    def _is_garbage(self, obj: object) -> bool:
        """Whether the next collection will free `obj`, and so remove any entry that has it as a weak key."""
        if obj is None or obj not in self._heap:
            return False
        return Sample(self._heap, self._heap.route(obj), []).root.anchor is Anchor.WAITING_CYCLE

    def _gains(self, heap: Heap, growth: Growth) -> Gains:
        """The gains that `heap` reaches. Orphans of all classes count as one growth, whoever holds them."""
        sites = self._heap.sites
        members = [sites[key] for key in growth.members if key in sites] if growth.is_orphan else []
        others = {site.key for site in members if not any(obj in heap for obj in site.objects)}
        gains = [(sites[key], gain) for key, gain in growth.gains.items() if key in sites]
        return [(site, gain) for site, gain in gains if others.isdisjoint(a.key for a in site.lineage())] or gains

    def _cache(self, sample: Sample) -> _Explanation:
        """A `functools` cache. Blame its decorator, or the program's call if a library owns the function."""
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
                library = holding_library(sample, None)
                blame = self.blamer(heap).for_call(lambda called: called is code)
        words = advice.unbounded_cache(name, keyed_on_self)
        found = self._explanation(sample, Kind.UNBOUNDED_CACHE, words, blame, library)
        return found.with_draft(room=heap.shape(cache).capacity(cache))

    def _growing_graph(self, graph: Site) -> _Explanation:
        """One graph gains nodes every step. Its carrier is the array that takes it from one step to the next."""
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
            routes = (heap.route(other) for other in carrier.others if other in heap)
            others = [self._case(Sample(heap, route, []), None) for route in routes]
            kind, words = Kind.GROWING_GRAPH, advice.growing_graph(case, carrier, others)
        library = None if case.library in FRAMEWORK_PACKAGES else case.library
        found = self._explanation(sample, kind, words, blame, library)
        return found.with_draft(growing_link=(found.draft.growing_link or 0) + 1, unit="node")

    def _unexplained(self, growth: Growth) -> _Explanation:
        """Allocated memory grows, and the walk found no holder.

        The collector does not track arrays and strings, so a library's old container can gain them unnoticed.
        Look for one whose items add up to the growth, before blaming native code.
        """
        least = thresholds.CONTAINER_SHARE * growth.trend.gain
        for container in self._snapshot.libraries.containers():
            items = container.values() if type(container) is dict else container
            item = next(iter(items) if type(items) is set else reversed(items))
            if payload(self._heap, item) * len(items) < least or item in self._heap:
                continue
            alike = {id(other): other for other in items if type(other) is type(item)}.values()
            explains_it = len(alike) >= ENOUGH_RISES and sum(payload(self._heap, other) for other in alike) >= least
            if explains_it and (heap := self._snapshot.from_library(container)):
                return self._held(samples.through(heap, item), growth)
        return _Explanation(Draft(self._in_no_array(growth)))

    def _in_no_array(self, growth: Growth) -> Finding:
        """Blame the line after which the meter rises and stays up."""
        heap, blamer, gains = self._heap, self.blamer(self._heap), self._evidence.gains.get(growth.row or HOST)
        line = gains.keeping_line(growth.meter_share) if gains else None
        if growth.device != HOST:
            finding = explain_row(heap, blamer, growth, self._evidence.moment.on_devices[growth.device], line)
        else:
            kind, words = _ON_HOST[growth.row]
            finding = Finding.of(kind, words(line is not None), line.location if line else None)
        return recognise(finding, heap, [], blamer, line) if growth.is_orphan else finding

    def _fragments(self, growth: Growth) -> Draft:
        """Blame the holder whose new items lie between the free blocks of malloc's heap."""
        heap, blamer = self._heap, self.blamer(self._heap)
        visible = [holder for holder in growth.beside if holder.key in heap.sites and heap.sites[holder.key].parent]
        pinned = sorted((pinned_bytes(heap, h, self._heaps), index) for index, h in enumerate(visible))
        holders = [visible[at] for nbytes, at in pinned[::-1] if nbytes >= thresholds.PINNED_SHARE * growth.trend.gain]
        if not holders:
            return Draft(Finding.of(Kind.FRAGMENTATION, host_growth.UNPINNED))
        sample, *others = (samples.of_site(heap, heap.sites[each.key], each) for each in holders[:_MOST_SUSPECTS])
        blame = blamer.for_growth(sample.route, sample.kept)
        case = self._case(sample, blame)
        words = host_growth.fragmentation(case, [Chains(heap).expression(other.route) for other in others])
        draft = self._explanation(sample, Kind.FRAGMENTATION, words, blame, case.library).draft
        return replace(draft, pinned_by=holders[0].key, hides_memory=False)

    def _case(self, sample: Sample, blame: Blame | None) -> Case:
        return case_of(sample, blame, self.blamer(sample.heap), self._evidence.moment)

    def _explanation(
        self, sample: Sample, kind: Kind, words: Advice, blame: Blame | None, library: str | None
    ) -> _Explanation:
        """Add the chain of references to the advice, and use a known library leak's text if one matches."""
        heap, blamer = sample.heap, self.blamer(sample.heap)
        has_graph = sample.first(Role.NODE) is not None
        links, holder_link = Chains(heap, blamer.made_at).from_root(sample.route, sample.kept)
        if blame and not has_graph and links[holder_link + 1 :] and not any(link.made_at for link in links):
            links[-1] = replace(links[-1], made_at=blamer.definition(blame))  # only graph nodes record their line
        finding = Finding.of(kind, words, blame and blame.location, chain=tuple(links), library=library)
        hides_memory = has_graph and any(heap.shape(node).hides_memory(node) for node in heap.nodes[-2000:])
        draft = Draft(recognise(finding, heap, sample.references, blamer), holder_link, hides_memory=hides_memory)
        return _Explanation(draft, Basis(sample, emptied_by=sample.root.emptied_by if len(sample.route) == 1 else ""))


def _room(suspect: Suspect, growth: Growth) -> int | None:
    """The most items that the holder will ever have, if its type, the source or its preallocated slots show that."""
    sample, blame, holder = suspect.sample, suspect.blame, suspect.holder
    shape = sample.heap.shape(holder)
    room, length = shape.capacity(holder), shape.length(holder)
    if room is None and blame and blame.direct:
        roots = [sample.root, *(site.root for site in sample.heap.sites.values() if site.parent is None)]
        room = shown_bound(sample.route, blame.location.file, roots)
    if room is None and type(holder) is list and length and holder[-1] is None and growth.key not in growth.members:
        room = length
    return room if room and length <= room + 1 else None
