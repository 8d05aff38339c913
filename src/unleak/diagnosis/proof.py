"""Tests a diagnosis: chooses what to cut, has it cut in another copy of the process, and reads the result."""

import bisect
import functools
import gc
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from unleak.diagnosis.chains import Chains, payload
from unleak.diagnosis.explain import Basis, Explainer
from unleak.diagnosis.growth import Growth
from unleak.diagnosis.samples import Sample
from unleak.diagnosis.snapshot import Snapshot, site_totals
from unleak.findings import Holder
from unleak.heap import passive
from unleak.heap.roots import Anchor, Root
from unleak.heap.shape import Role, Shape
from unleak.heap.walk import Heap, Site, Step
from unleak.heap.young import Marker

ENOUGH = 0.8  # of the size that the walk found
_MOST_TARGETS = 200
_MOST_WALKS = 6
_MOST_CANDIDATES = 40
_SECONDS = 20.0


@dataclass(frozen=True)
class Cut:
    """Objects are given by id, and must be older than the copy in which the cut is made."""

    dropped: tuple[int, ...] = ()  # containers are emptied, and anything else loses every reference to it
    holders: tuple[int, ...] = ()  # of the dropped ones, since the collector does not list them all
    broken: tuple[int, ...] = ()  # members of cycles, which let go of what they refer to
    clears_caches: bool = False


@dataclass(frozen=True)
class Trial:
    """The cuts are made one after the other. With `collects`, Python's collector runs after each."""

    cuts: Sequence[Cut]
    collects: bool = False
    counts_garbage: bool = False  # what the collector could have freed without any cut


@dataclass(frozen=True)
class Proof:
    action: str  # what was done, as the subject of a sentence
    freed: int
    expected: int
    other_holders: tuple[Holder, ...] = ()
    freed_with_others: int = 0
    hidden_holder: Holder | None = None  # found by the experiment alone


class Prover:
    def __init__(
        self, snapshot: Snapshot, explainer: Explainer, since_copy: Marker, run: Callable[[Trial], list[int]]
    ) -> None:
        """`run` gives the bytes freed so far after each cut, in a copy that lacks all that came `since_copy`."""
        self._snapshot = snapshot
        self._explainer = explainer
        self._since_copy = since_copy
        self._run = run
        self._deadline = time.monotonic() + _SECONDS
        self._made: set[int] = set()  # the tracked objects that walks have made

    def _note_what_walks_made(self) -> None:
        self._made = set(map(id, self._since_copy.younger(alone=True)))

    def prove(self, growth: Growth) -> Proof | None:
        basis, expected = self._explainer.basis(growth), growth.history[-1][1]
        self._note_what_walks_made()
        if basis.cycles:
            return self._cycles(basis, expected)
        if basis.is_cache_of:
            (freed,) = self._run(Trial([Cut(clears_caches=True)], collects=True))
            return Proof(f"Clearing the caches of {basis.is_cache_of}", freed, expected)
        if basis.sample and basis.sample.root.anchor in (Anchor.GLOBAL, Anchor.LOCAL):
            return self._held(basis.sample, growth, expected)
        return self._hidden_holder(round(growth.trend.gain))

    def _cycles(self, basis: Basis, expected: int) -> Proof:
        if basis.closing is None:
            (freed,) = self._run(Trial([Cut()], collects=True, counts_garbage=True))
            return Proof("Running `gc.collect()`", freed, expected)
        closing = basis.closing
        references = [step for entry in basis.cycles for step in self._snapshot.orphans.references_within(entry)]
        older = [s for s in references if gc.is_tracked(s.source) and id(s.source) not in self._made]
        blamed = {id(s.source) for s in older if s.label == closing.label and type(s.source) is type(closing.source)}
        (freed,) = self._run(Trial([Cut(broken=tuple(blamed))], collects=True)) if blamed else [0]
        if freed >= ENOUGH * expected:
            return Proof("Cutting that reference in each cycle", freed, expected)
        (freed,) = self._run(Trial([Cut(broken=tuple({id(step.source) for step in older}))], collects=True))
        return Proof("Breaking these cycles", freed, expected)

    def _held(self, sample: Sample, growth: Growth, expected: int) -> Proof | None:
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
        target = route[-1].target
        site = _site_of(heap, target)
        targets = site.objects if site and (is_cut_short or site.key == growth.key) else [target]
        name = Chains(heap, lambda _: None).expression(route)
        first = self._cut(heap, targets)
        (freed,) = self._run(Trial([first]))
        action = f"{'Emptying' if _can_be_emptied(heap, target) else 'Dropping'} `{name}`"
        proof = Proof(f"{action} and its like" if is_cut_short and len(targets) > 1 else action, freed, expected)
        if freed >= ENOUGH * expected:
            return proof
        rivals = list(self._rivals(growth, targets, expected))
        others = [(cut, holder) for cut, holder in rivals if holder and not _is_part(name, holder.name)]
        passing = [cut for cut, holder in rivals if not holder or _is_part(name, holder.name)]
        amounts = self._run(Trial([_joined([first, *passing]), *(cut for cut, _ in others)], collects=True))
        if passing and amounts[0] > freed + 0.1 * expected:
            proof = replace(proof, action=f"{proof.action} and the latest step's other results")
        proof = replace(proof, freed=max(freed, amounts[0]))
        if amounts[-1] - proof.freed < (1 - ENOUGH) * expected:
            return proof
        return replace(proof, other_holders=tuple(holder for _, holder in others), freed_with_others=amounts[-1])

    def _rivals(self, growth: Growth, targets: list[object], expected: int) -> Iterator[tuple[Cut, Holder | None]]:
        """What else reaches the same memory. Those that the next step overwrites come without a `Holder`."""
        first = self._snapshot.heap
        kept = [obj for key in growth.gains if key in first.sites for obj in first.sites[key].objects]
        weights = {id(obj): payload(first, obj) or first.shape(obj).size(obj) for obj in kept}
        blocked = list(targets)
        for _ in range(_MOST_WALKS):
            if time.monotonic() > self._deadline:
                return
            heap = self._snapshot.without(blocked)
            self._note_what_walks_made()
            shares: Counter[Site] = Counter()
            for site in heap.sites.values():
                if weight := sum(weights.get(id(obj), 0) for obj in site.objects):
                    shares[_keeper(site)] += weight
            keepers = [site for site, weight in shares.items() if weight >= 0.05 * expected and site.parent]
            if not keepers:
                return
            for site in keepers:
                blocked += site.objects
                if route := self._older_part(heap, heap.route(site.objects[-1])):
                    older = _site_of(heap, route[-1].target) or site
                    yield self._cut(heap, older.objects), self._holder(heap, site, route, weights)

    def _holder(self, heap: Heap, site: Site, route: list[Step], weights: dict[int, int]) -> Holder | None:
        blamer, obj = self._explainer.blamer(heap), route[-1].target
        below: list[Step] = []
        items = [Step(obj, *edge) for edge in heap.edges(obj) if heap.holder(edge[1]) is obj]
        if site.role is Role.ARRAY or (items and all(self._explainer.is_of_latest_step(item.target) for item in items)):
            blame = blamer.for_update(route) if blamer.feeds_itself(route) else None
            if blame is None:
                return None
        else:
            if len(items) < 3:
                return None
            below = [next((item for item in reversed(items) if id(item.target) in weights), items[-1])]
            blame = blamer.for_growth(route, below)
        chains = Chains(heap, blamer.made_at)
        links, _ = chains.from_root(route, below)
        return Holder(chains.expression(route), tuple(links), blame=blame and blame.location)

    def _hidden_holder(self, expected: int) -> Proof | None:
        """Drops each of the program's objects that has a compiled inside, to see which takes the growth with it."""
        heap, totals = self._snapshot.heap, site_totals(self._snapshot.heap)
        sites = [s for s in heap.sites.values() if s.parent and _is_named(s) and _is_compiled(heap, s.objects[0])]
        sites = [site for site in sites if self._is_older(heap, site.objects[0])][:_MOST_CANDIDATES]
        sites.reverse()  # inner objects first, so that an outer one is not credited with them

        @functools.cache
        def freed_by(count: int) -> int:
            """Beyond what the walk saw there, when the first `count` are dropped together."""
            cut = _joined([self._cut(heap, site.objects) for site in sites[:count]])
            (freed,) = self._run(Trial([cut], collects=True)) if count else [0]
            return freed - sum(totals[site.key].total for site in sites[:count])

        if freed_by(len(sites)) < 0.5 * expected:
            return None
        index = bisect.bisect_left(range(len(sites)), True, key=lambda last: freed_by(last + 1) >= 0.5 * expected)
        site = sites[index]
        freed = freed_by(index + 1) - freed_by(index)
        blamer = self._explainer.blamer(heap)
        route = heap.route(site.objects[0])
        chains = Chains(heap, blamer.made_at)
        blame = blamer.for_use(route)
        holder = Holder(chains.expression(route), tuple(chains.from_root(route, [])[0]), blame=blame and blame.location)
        return Proof(f"Dropping `{holder.name}`", freed, expected, hidden_holder=holder)

    def _cut(self, heap: Heap, targets: Sequence[object]) -> Cut:
        targets = [obj for obj in targets[-_MOST_TARGETS:] if self._is_older(heap, obj)]
        holders = [holder for holder in map(heap.holder, targets) if self._is_older(heap, holder)]
        return Cut(tuple(map(id, targets)), tuple(map(id, holders)))

    def _older_part(self, heap: Heap, route: list[Step]) -> list[Step]:
        """A framework may hand the walk a copy of what it holds. Then the cut has to be made further up."""
        while route and not self._is_older(heap, route[-1].target):
            route = route[:-1]
        return route

    def _is_older(self, heap: Heap, obj: object) -> bool:
        if type(obj) is Root or id(obj) in self._made:
            return False
        holder = heap.holder(obj)
        if gc.is_tracked(obj) or type(holder) is Root:
            return True
        return holder is not None and self._is_older(heap, holder) and heap.shape(holder).collector_sees(holder, obj)


def _joined(cuts: list[Cut]) -> Cut:
    return Cut(sum((cut.dropped for cut in cuts), ()), sum((cut.holders for cut in cuts), ()))


def _site_of(heap: Heap, obj: object) -> Site | None:
    """None for an object's namespace, which is a part of that object."""
    return next((site for site in heap.sites.values() if id(obj) in map(id, site.objects)), None)


def _is_part(expression: str, whole: str) -> bool:
    return expression == whole or expression.startswith((f"{whole}.", f"{whole}["))


def _keeper(site: Site) -> Site:
    """On the way to `site`, the last one before objects multiply or a graph begins, or else the variable."""
    path = list(site.lineage())[-2::-1] or [site]
    pairs = itertools.pairwise(path)
    return next((above for above, below in pairs if len(below.objects) >= 3 or below.role is Role.NODE), path[0])


def _can_be_emptied(heap: Heap, obj: object) -> bool:
    return heap.shape(obj).role in (Role.CONTAINER, Role.CACHE) and not issubclass(type(obj), tuple)


def _is_named(site: Site) -> bool:
    return site.root.anchor in (Anchor.GLOBAL, Anchor.LOCAL)


def _is_compiled(heap: Heap, obj: object) -> bool:
    """Whether its class comes from an extension module, and no reader knows what it holds."""
    classes = [base for base in passive.bases(type(obj)) if passive.module_name(base) != "builtins"]
    return type(heap.shape(obj)) is Shape and not all(map(passive.is_python_class, classes))
