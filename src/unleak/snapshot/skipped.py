"""Tells whether a growth has to do with the items that the walk has skipped, and how much of it is real.

What those items gain shows as orphans, or only in allocated memory. An item that is replaced, or that a walked
container comes to share, looks like growth although allocated memory stays level.
"""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from unleak.heap.queries import owned_bytes, paths_avoiding
from unleak.heap.roots import Anchor
from unleak.heap.shape import ITEM, Role
from unleak.heap.sites import Site
from unleak.heap.skips import count_skipped
from unleak.heap.walk import Heap, is_followed
from unleak.protocol import Growth, Moment
from unleak.snapshot import samples
from unleak.snapshot.contents import Snapshot, site_totals
from unleak.snapshot.samples import Sample
from unleak.thresholds import skipping as thresholds
from unleak.thresholds.diagnosis import CONTAINER_SHARE
from unleak.thresholds.growth import LEAST_ORPHAN_RATE, MOST
from unleak.thresholds.proof import PROVED_SHARE

_PROBES = 200
_MOST_CANDIDATES = 4
_QUICK_ITEMS = 500_000  # to walk fewer takes no longer than to search the libraries


@dataclass(frozen=True)
class Gained:
    """What skipped items have gained, as a full walk shows it."""

    sample: Sample
    objects: list[object]


class SkippedItems:
    def __init__(self, snapshot: Snapshot, uncounted: Sequence[tuple[Moment, int]]) -> None:
        """`uncounted` has, for each of the loop's snapshots, the allocated bytes that the walk did not find."""
        self._snapshot = snapshot
        self._uncounted = uncounted
        self._apparent_rates: dict[int, float] = {}
        self.replaced: set[int] = set()  # the keys of the sites whose skipped items are not static after all

    def gained(self, growth: Growth, has_line: Callable[[Sample], bool]) -> Gained | None:
        """For a growth that no root leads to: None unless skipped items hold it."""
        if not self._snapshot.skips or not self._snapshot.heap.skipped:
            return None
        if growth.is_metered:
            fitting = itertools.islice(self._fitting(growth), _MOST_CANDIDATES)
            return next((gained for gained in fitting if has_line(gained.sample)), None)
        orphans = self._members(growth)
        if not orphans or not self._may_hold(self._snapshot.heap.sites[growth.key], orphans[len(orphans) // 2]):
            return None
        heap = self._snapshot.in_full
        held = [obj for obj in orphans if obj in heap]
        if len(held) < MOST * len(orphans):
            return None
        # Python tracks an old dict only once it is given such an object, and then it looks young itself.
        objects = [gain for obj in held for gain in self._gains_of(obj)]
        return Gained(samples.through(heap, objects[-1]), objects)

    def real_share(self, growth: Growth, gained: Gained | None) -> float:
        """The part of the growth's rate that is new memory."""
        if not self._snapshot.heap.skipped or growth.is_metered:
            return 1.0
        site = self._snapshot.heap.sites.get(growth.key)
        is_slow = growth.trend.rate < LEAST_ORPHAN_RATE and site is not None and site.role is not Role.NODE
        if growth.is_orphan and is_slow and not gained:  # it was looked at only because items are skipped
            return 0.0
        if growth.is_orphan and self._snapshot.heap.is_sampled:  # items outside the sample, which counts for them
            return 0.0
        share = self._metered_share(growth)
        is_in_doubt = share < (PROVED_SHARE if gained else MOST)
        if not is_in_doubt or not (gained or self._is_shared(growth)):
            return 1.0
        if share < MOST and share * growth.trend.rate < thresholds.LEAST_METERED_RATE:
            share = 0.0
            if gained:
                self.replaced.update(filter(None, map(self._skipping_site, gained.objects[-_PROBES:])))
        self._apparent_rates[growth.key] = (1 - share) * growth.trend.rate
        return share

    def _members(self, growth: Growth) -> list[object]:
        """The orphans of the class that has gained most. Other classes may be the libraries' own."""
        sites = self._snapshot.heap.sites
        keys = [key for key in growth.members if key in sites and key in growth.gains]
        return sites[max(keys, key=lambda key: growth.gains[key].total)].objects if keys else []

    def _may_hold(self, site: Site, orphan: object) -> bool:
        """Quick tests, which spare the full walk for garbage and for what a library holds."""
        snapshot = self._snapshot
        if site.root.anchor in (Anchor.WAITING_CYCLE, Anchor.HIDDEN_CYCLE):
            return snapshot.orphans.is_held_from_outside(snapshot.heap.route(orphan)[0].target)
        if site.root.anchor is not Anchor.ELSEWHERE:
            return False
        return count_skipped(snapshot.skips) < _QUICK_ITEMS or id(orphan) not in snapshot.libraries.ids

    def _gains_of(self, obj: object) -> list[object]:
        heap = self._snapshot.in_full
        if type(obj) is dict and (newer := [v for v in dict.values(obj) if self._snapshot.is_young(v)]):
            holder = heap.holder(obj)
            siblings = _spread([item for label, item in heap.edges(holder) if label == ITEM and type(item) is dict])
            if sum(not self._snapshot.is_young(item) for item in siblings) > len(siblings) / 2:
                return [value for value in newer if heap.holder(value) is obj] or [obj]
        return [obj]

    def _metered_share(self, growth: Growth) -> float:
        """The share of the growth that allocated memory confirms. A median, since caches make the readings jump."""
        levels = {m.loops[growth.loop].iterations: level for m, level in self._uncounted if growth.loop in m.loops}
        points = [(step, held, levels[step]) for step, held in growth.history if step in levels]
        settled = sum(rate for key, rate in self._apparent_rates.items() if key != growth.key)
        shares = [
            1 + (later[2] - earlier[2] + settled * (later[0] - earlier[0])) / (later[1] - earlier[1])
            for earlier, later in itertools.pairwise(points)
            if later[1] > earlier[1]
        ]
        return statistics.median(shares) if shares else 1.0

    def _is_shared(self, growth: Growth) -> bool:
        """Whether the growing site has only gained references to what skipped items hold as well."""
        heap = self._snapshot.heap
        site = heap.sites.get(growth.key)
        if site is None or site.root.anchor not in (Anchor.GLOBAL, Anchor.LOCAL):
            return False
        if any(above.key in self._snapshot.skips or above.item_scale > 1 for above in site.lineage()):
            return True  # such as old items that were shuffled to the end, or a sample that is not typical
        gaining = [heap.sites[key] for key, gain in growth.gains.items() if key in heap.sites and gain.own > 0]
        weights = [growth.gains[below.key].own for below in gaining]
        probes = [_spread(below.objects) for below in gaining]
        elsewhere = paths_avoiding(self._snapshot.in_full, itertools.chain.from_iterable(probes), site.objects)
        shared = [statistics.fmean(obj in elsewhere for obj in objects) for objects in probes]
        total = sum(weight * share for weight, share in zip(weights, shared, strict=True))
        return total > MOST * sum(weights)

    def _skipping_site(self, obj: object) -> int | None:
        skipped, heap = self._snapshot.heap.skipped, self._snapshot.in_full
        while obj is not None and id(obj) not in skipped:
            obj = heap.holder(obj)
        return None if obj is None else skipped[id(obj)].site

    def _fitting(self, growth: Growth) -> Iterator[Gained]:
        """Groups of objects below skipped items that are as large as the loop's steps would have made them.

        No earlier walk has seen them, so size is all that tells them from static data.
        """
        heap, totals = self._snapshot.in_full, site_totals(self._snapshot.in_full)
        # From most of the gain that was measured, to a size of which all the loop's steps explain most.
        least, most = CONTAINER_SHARE * growth.trend.gain, growth.trend.rate * growth.history[-1][0] / CONTAINER_SHARE
        groups: list[tuple[float, Site, list[object], list[object]]] = []
        for site in heap.sites.values():
            if totals[site.key].total < least:
                continue
            if site.parent and any(above.key in self._snapshot.skips for above in site.parent.lineage()):
                groups.append((totals[site.key].total, site, [], site.objects))
            if site.role is Role.CONTAINER and any(above.key in self._snapshot.skips for above in site.lineage()):
                groups.append(_extra_items(heap, site))
        fitting = [group for group in groups if least <= group[0] <= most]
        for _, _, holders, objects in sorted(fitting, key=lambda group: len(list(group[1].lineage()))):
            if objects:
                yield Gained(samples.through(heap, objects[-1]), objects)
            else:
                yield Gained(Sample(heap, heap.route(holders[-1]), []), [])


def _extra_items(heap: Heap, site: Site) -> tuple[float, Site, list[object], list[object]]:
    """The items by which some of the site's containers are longer than most: their bytes, holders and objects."""
    shape = heap.shape(site.objects[0])
    lengths = list(map(shape.length, site.objects))
    usual = statistics.median_low(lengths)
    holders = list(itertools.compress(site.objects, map(usual.__lt__, lengths)))
    if len(holders) > len(lengths) * thresholds.MOST_CHANGED:
        return 0, site, [], []
    edges = ((holder, edge) for holder in holders for edge in shape.edges_after(holder, usual))
    extra = [item for holder, (label, item) in edges if label == ITEM and _is_own(heap, holder, item)]
    probes = _spread(extra)
    nbytes = len(extra) * statistics.fmean(owned_bytes(heap, probe) for probe in probes) if probes else 0
    return nbytes, site, holders, [item for item in extra if is_followed(item)]


def _is_own(heap: Heap, holder: object, item: object) -> bool:
    return heap.holder(item) is holder or not is_followed(item)


def _spread(objects: list[object]) -> list[object]:
    return objects[:: max(len(objects) // _PROBES, 1)]
