"""Tests a diagnosis: chooses the references to remove, and has a forked copy measure what removing them frees."""

import bisect
import functools
import gc
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from unleak.device_memory import Portion
from unleak.findings import Finding, Holder, Kind, Link, Severity
from unleak.frameworks import device_bytes_in_copy, loaded
from unleak.frameworks.known import HIDDEN_CACHES
from unleak.heap import passive
from unleak.heap.roots import Anchor, Root
from unleak.heap.shape import HOST, INTERNAL, Role, Shape
from unleak.heap.sites import Reference, Site
from unleak.heap.walk import Heap
from unleak.heap.young import Marker
from unleak.process import allocators
from unleak.process.meters import NO_EXACT_METER
from unleak.proof.trials import NEEDS_DRIVER
from unleak.protocol import Cut, Failure, Growth, Proof, Trial
from unleak.snapshot.chains import Chains
from unleak.snapshot.contents import Snapshot, site_totals
from unleak.snapshot.explain import Basis, Explainer
from unleak.snapshot.samples import Sample
from unleak.snapshot.sharing import FEWEST_ITEMS, OtherHolders
from unleak.thresholds import proof as thresholds
from unleak.thresholds.growth import MOST

_MOST_TARGETS = 200
_MOST_THREADS = 60
_MOST_CANDIDATES = 40
_SECONDS = 20.0


class Prover:
    def __init__(
        self, snapshot: Snapshot, explainer: Explainer, since_copy: Marker, run: Callable[[Trial], Sequence[int]]
    ) -> None:
        """`run` gives the total bytes freed after each cut. Its copy lacks the objects made after `since_copy`."""
        self._snapshot = snapshot
        self._explainer = explainer
        self._since_copy = since_copy
        self._run_trial = run
        self._deadline = time.monotonic() + _SECONDS
        self._made: set[int] = set()  # the tracked objects that walks have made

    def _note_what_walks_made(self) -> None:
        self._made = set(map(id, self._since_copy.younger(alone=True)))

    def prove(self, growth: Growth) -> Proof | Failure | None:
        """A `Failure` says why the memory cannot be measured, so that this is not taken for a wrong diagnosis."""
        if allocators.meter() is None:
            return Failure(NO_EXACT_METER)
        if growth.is_metered and not growth.is_orphan:
            return Failure(NEEDS_DRIVER) if growth.part == Portion.OUTSIDE else None
        self._note_what_walks_made()
        devices = {device for device, rate in growth.devices.items() if rate and device != HOST}
        if devices - device_bytes_in_copy().keys() and not self._sparing.counted:
            return Failure(NEEDS_DRIVER)
        proof = self._prove(growth)
        is_doubtful = proof and max(proof.freed, proof.freed_with_others) < MOST * proof.expected
        # The growth may also have another framework's arrays, or objects that had to be spared.
        return Failure(NEEDS_DRIVER) if is_doubtful and self._has_uncounted(growth) else proof

    @functools.cached_property
    def _sparing(self) -> Trial:
        """A trial without cuts, which lists what only a GPU's driver can free."""
        heap, readers = self._snapshot.heap, loaded()
        sites = [site for site in heap.sites.values() if site.objects]
        owned = (site for site in sites if any(reader.needs_driver(type(site.objects[0])) for reader in readers))
        spared = [id(obj) for site in owned for obj in site.objects if self._is_older(heap, obj)]
        buffers = (heap.shape(obj).driver_buffer(obj) for site in sites if site.buffers for obj in site.objects)
        return Trial((), spared=spared, counted=list(set(filter(None, buffers))))

    def _has_uncounted(self, growth: Growth) -> bool:
        heap = self._snapshot.heap
        sites = [heap.sites[key] for key in growth.gains if key in heap.sites]
        examples = (site.objects[0] for site in sites if site.buffers.keys() - {HOST})
        has_spared = not set(self._sparing.spared).isdisjoint(id(obj) for site in sites for obj in site.objects[:1])
        return has_spared or any(heap.shape(obj).driver_buffer(obj) is None for obj in examples)

    def _run(self, trial: Trial) -> Sequence[int]:
        return self._run_trial(replace(trial, spared=self._sparing.spared, counted=self._sparing.counted))

    def _prove(self, growth: Growth) -> Proof | None:
        basis, expected = self._explainer.basis(growth), growth.history[-1][1]
        self._note_what_walks_made()
        if basis.cycles:
            return self._cycles(basis, expected)
        if basis.emptied_by:
            return self._call(basis.emptied_by, expected)
        if basis.frames:
            return self._frames(basis.frames, growth, expected)
        if basis.sample and basis.gained:
            return self._gained(basis.sample, basis.gained, expected)
        if basis.sample and (basis.sample.root.anchor is not Anchor.ELSEWHERE or len(basis.sample.route) > 1):
            return self._held(basis.sample, growth, expected)
        if basis.is_known:
            return None
        gain = round(growth.trend.gain)
        if not growth.is_metered:
            return self._hidden_cache(expected) or self._hidden_holder(gain)
        return self._hidden_cache(gain) or self._library_holder(growth, gain) or self._hidden_holder(gain)

    def _call(self, function: str, expected: int) -> Proof:
        (freed,) = self._run(Trial([Cut(call=function)], collects=True))
        return Proof(f"Calling `{function}()`", freed, expected)

    def _frames(self, site: Site, growth: Growth, expected: int) -> Proof:
        """Drops the local variables that have grown, in every frame of the newest threads."""
        heap = self._snapshot.heap
        threads = list(dict.fromkeys(root.innermost for root in site.objects if type(root) is Root))
        chosen = threads[-_MOST_THREADS:]
        grown = {id(obj) for key in growth.gains if key in heap.sites for obj in heap.sites[key].objects}
        variables = (value for root in heap.roots if root.innermost in chosen for _, value in root.edges)
        ids = tuple({id(value) for value in variables if id(value) in grown and self._is_older(heap, value)})
        (freed,) = self._run(Trial([Cut(ids, broken=ids)], collects=True))  # C holds a thread's own object
        which = "these calls" if chosen == threads else f"{len(chosen)} of these threads"
        return Proof(f"Dropping the local variables of {which}", freed, expected * len(chosen) // len(threads))

    def _cycles(self, basis: Basis, expected: int) -> Proof:
        if basis.closing is None:
            (freed,) = self._run(Trial([Cut()], collects=True, counts_garbage=True))
            return Proof("Running `gc.collect()`", freed, expected)
        closing = basis.closing
        references = [ref for entry in basis.cycles for ref in self._snapshot.orphans.references_within(entry)]
        older = [s for s in references if gc.is_tracked(s.source) and id(s.source) not in self._made]
        blamed = {id(s.source) for s in older if s.label == closing.label and type(s.source) is type(closing.source)}
        (freed,) = self._run(Trial([Cut(broken=tuple(blamed))], collects=True)) if blamed else [0]
        if freed >= thresholds.PROVED_SHARE * expected:
            return Proof("Removing that reference from each cycle", freed, expected)
        members = self._snapshot.orphans.in_cycles_from(basis.cycles)
        broken = tuple(id(obj) for obj in members if gc.is_tracked(obj) and id(obj) not in self._made)
        (freed,) = self._run(Trial([Cut(broken=broken)], collects=True))
        return Proof("Breaking these cycles", freed, expected)

    def _gained(self, sample: Sample, gained: Sequence[object], expected: int) -> Proof:
        """Removes only what a large container has gained. Emptying it would free static data too."""
        heap = sample.heap
        older = [obj for obj in gained if self._is_older(heap, obj) and self._is_older(heap, heap.holder(obj))]
        cut = Cut(removed=tuple(map(id, older)), holders=tuple({id(heap.holder(obj)) for obj in older}))
        (freed,) = self._run(Trial([cut]))
        if freed < thresholds.PROVED_SHARE * expected:
            (freed,) = self._run(Trial([cut], collects=True))
        large = next((i for i, ref in enumerate(sample.route) if id(ref.target) in self._snapshot.heap.skipped), None)
        name = Chains(heap).expression(sample.route if large is None else sample.route[: large + 1])
        return Proof(f"Removing what the loop added to `{name}`", freed, expected)

    def _held(self, sample: Sample, growth: Growth, expected: int) -> Proof | None:
        """Cuts the blamed holder. If that frees too little, it also cuts whatever else keeps the same memory."""
        heap = sample.heap
        tape = sample.first(Role.TAPE, sample.route)  # its parts hold the same arrays, and are no separate holders
        whole = (sample if tape is None else sample.held_by(tape)).route
        route = self._older_part(heap, whole)
        if not route:
            return None
        is_cut_short = len(route) < len(whole)  # as at a parameter, whose gradient shares its graph with the others'
        is_in_tuple = type(route[-1].source) is tuple and heap.shape(route[-1].target).role is Role.ARRAY
        if is_in_tuple:  # such as an LSTM's state
            route = route[:-1]
            if len(route) == 1 and sample.root.anchor is Anchor.ELSEWHERE:  # the arguments of a call from C
                return None
        target = route[-1].target
        site = _site_of(heap, target)
        targets = site.objects if site and (is_cut_short or site.key == growth.key) else [target]
        name = Chains(heap).expression(route)
        first = self._cut(heap, targets)
        (freed,) = self._run(Trial([first]))
        action = f"{'Emptying' if _can_be_emptied(heap, target) else 'Dropping'} `{name}`"
        if first.shortened:
            action = f"Removing what the loop added to `{name}`"
        proof = Proof(f"{action} and others like it" if is_cut_short and len(targets) > 1 else action, freed, expected)
        if freed >= thresholds.PROVED_SHARE * expected:
            return proof
        found = list(self._other_holders(growth, targets, expected))
        others = [(cut, holder) for cut, holder in found if holder and not _is_part(name, holder.name)]
        passing = [cut for cut, holder in found if not holder or _is_part(name, holder.name)]
        amounts = self._run(Trial([_joined([first, *passing]), *(cut for cut, _ in others)], collects=True))
        if passing and amounts[0] > freed:
            proof = replace(proof, action=f"{proof.action} and other variables that share its memory")
        proof = replace(proof, freed=max(freed, amounts[0]))
        if amounts[-1] - proof.freed < (1 - thresholds.PROVED_SHARE) * expected:
            return proof
        return replace(proof, other_holders=tuple(holder for _, holder in others), freed_with_others=amounts[-1])

    def _other_holders(
        self, growth: Growth, targets: list[object], expected: int
    ) -> Iterator[tuple[Cut, Holder | None]]:
        """What else keeps the same memory. Variables that the next step overwrites come without a `Holder`."""
        heap = self._snapshot.heap
        kept = [obj for key in growth.gains if key in heap.sites for obj in heap.sites[key].objects]
        others = OtherHolders(heap, kept, targets, thresholds.OTHER_HOLDER_SHARE * expected)
        for whole, paths in others:
            if route := self._older_part(heap, whole):
                obj = route[-1].target
                edges = (Reference(obj, label, target) for label, target in heap.edges(obj))
                items = [ref for ref in edges if paths.parent(ref.target) is obj or heap.holder(ref.target) is obj]
                is_array = heap.shape(whole[-1].target).role is Role.ARRAY
                yield self._cut(heap, [obj]), self._holder(route, [] if is_array else items, others)
            if time.monotonic() > self._deadline:
                return

    def _holder(self, route: list[Reference], items: list[Reference], others: OtherHolders) -> Holder | None:
        """The holder at the end of `route`, with its line. None unless it carries memory from step to step."""
        heap = self._snapshot.heap
        blamer = self._explainer.blamer(heap)
        below: list[Reference] = []
        if all(self._explainer.is_of_latest_step(item.target) for item in items):
            blame = blamer.for_update(route) if blamer.feeds_itself(route) else None
            if blame is None:
                return None
        else:
            if len(items) < FEWEST_ITEMS:
                return None
            below = [next((item for item in reversed(items) if others.is_kept(item.target)), items[-1])]
            blame = blamer.for_growth(route, below)
        chains = Chains(heap, blamer.made_at)
        links, _ = chains.from_root(route, below)
        return Holder(chains.expression(route), tuple(links), blame=blame and blame.location)

    def _hidden_cache(self, expected: int) -> Proof | None:
        blamer = self._explainer.blamer(self._snapshot.heap)
        for cache in (cache for cache in HIDDEN_CACHES if cache.library in sys.modules):
            proof = self._call(cache.emptied_by, expected)
            if proof.freed >= MOST * expected:
                blame, chain = blamer.for_function(cache.turned_on_by), (Link("<native>", cache.holder),)
                found = Finding(Severity.LEAK, Kind.UNBOUNDED_CACHE, cache.explanation, cache.fix, chain=chain)
                found = replace(found, blame=blame and blame.location, library=cache.library, known_leak=cache.name)
                return replace(proof, diagnosis=replace(found, edits=cache.edits))
        return None

    def _library_holder(self, growth: Growth, expected: int) -> Proof | None:
        for sample, finding in self._explainer.library_holders(growth):
            self._note_what_walks_made()
            (freed,) = self._run(Trial([self._cut(sample.heap, [sample.route[-1].target])], collects=True))
            if freed >= MOST * expected:
                name = Chains(sample.heap).expression(sample.route)
                return Proof(f"Emptying `{name}`", freed, expected, diagnosis=finding)
        return None

    def _hidden_holder(self, expected: int) -> Proof | None:
        """Drops each of the program's objects that is implemented in compiled code, to see which frees the growth."""
        heap, totals = self._snapshot.heap, site_totals(self._snapshot.heap)
        named = (site for site in heap.sites.values() if site.parent and site.objects and _is_named(site))
        sites = [site for site in named if _is_compiled(heap, site.objects[0])]
        sites = [site for site in sites if self._is_older(heap, site.objects[0])][:_MOST_CANDIDATES]
        sites.reverse()  # inner objects first, so that an outer one is not credited with them

        @functools.cache
        def freed_by(count: int) -> int:
            """Beyond what the walk saw there, when the first `count` are dropped together."""
            cut = _joined([self._cut(heap, site.objects) for site in sites[:count]])
            (freed,) = self._run(Trial([cut], collects=True)) if count else [0]
            return freed - sum(totals[site.key].total for site in sites[:count])

        enough = MOST * expected
        if freed_by(len(sites)) < enough:
            return None
        index = bisect.bisect_left(range(len(sites)), True, key=lambda last: freed_by(last + 1) >= enough)
        site = sites[index]
        freed = freed_by(index + 1) - freed_by(index)
        blamer = self._explainer.blamer(heap)
        route = heap.route(site.objects[0])
        chains = Chains(heap, blamer.made_at)
        blame = blamer.for_use(route)
        holder = Holder(chains.expression(route), tuple(chains.from_root(route, [])[0]), blame=blame and blame.location)
        return Proof(f"Dropping `{holder.name}`", freed, expected, hidden_holder=holder)

    def _cut(self, heap: Heap, targets: Sequence[object]) -> Cut:
        """A large container keeps the items that were skipped, which are no part of any growth."""
        static = {key: heap.skipped[key].static for key in heap.skipped.keys() & map(id, targets)}
        shortened = tuple((key, count) for key, count in static.items() if count)
        targets = [obj for obj in targets[-_MOST_TARGETS:] if not static.get(id(obj)) and self._is_older(heap, obj)]
        holders = {id(holder) for obj in targets for holder in heap.referrers(obj) if self._is_older(heap, holder)}
        return Cut(tuple(map(id, targets)), tuple(holders), shortened=shortened)

    def _older_part(self, heap: Heap, route: list[Reference]) -> list[Reference]:
        """The route as far as it can be cut.

        An object that the walk made, such as a node's wrapper, does not exist where the cut is made. A reference
        inside a compiled object cannot be removed.
        """
        while route and (_is_compiled_reference(heap, route[-1]) or not self._is_older(heap, route[-1].target)):
            route = route[:-1]
        return route

    def _is_older(self, heap: Heap, obj: object) -> bool:
        """Whether `obj` existed before the walk, and so also in the copy where cuts are made."""
        if type(obj) is Root or id(obj) in self._made:
            return False
        holder = heap.holder(obj)
        if gc.is_tracked(obj) or type(holder) is Root:
            return True
        return holder is not None and heap.shape(holder).collector_sees(holder, obj) and self._is_older(heap, holder)


def _joined(cuts: list[Cut]) -> Cut:
    shortened = sum((cut.shortened for cut in cuts), ())
    return Cut(sum((cut.dropped for cut in cuts), ()), sum((cut.holders for cut in cuts), ()), shortened=shortened)


def _site_of(heap: Heap, obj: object) -> Site | None:
    """The site of `obj`. None for a `__dict__`, which counts as part of its object."""
    return next((site for site in heap.sites.values() if id(obj) in map(id, site.objects)), None)


def _is_part(expression: str, whole: str) -> bool:
    return expression == whole or expression.startswith((f"{whole}.", f"{whole}["))


def _can_be_emptied(heap: Heap, obj: object) -> bool:
    return heap.shape(obj).role in (Role.CONTAINER, Role.CACHE) and not issubclass(type(obj), tuple)


def _is_compiled_reference(heap: Heap, ref: Reference) -> bool:
    return ref.label == INTERNAL and type(heap.shape(ref.source)) is Shape is type(heap.shape(ref.target))


def _is_named(site: Site) -> bool:
    return site.root.anchor in (Anchor.GLOBAL, Anchor.LOCAL)


def _is_compiled(heap: Heap, obj: object) -> bool:
    """Whether its class comes from an extension module, and no reader knows what it holds."""
    classes = [base for base in passive.bases(type(obj)) if passive.module_name(base) != "builtins"]
    return type(heap.shape(obj)) is Shape and not all(map(passive.is_python_class, classes))
