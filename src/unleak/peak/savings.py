"""Finds the dead memory at the peak (allocated, but never used again), and how far freeing it would lower the peak."""

import operator
from collections import defaultdict
from collections.abc import Collection, Iterator

from unleak.findings import Finding, Link, Severity
from unleak.journal import source
from unleak.peak.causes import Cause, causes
from unleak.peak.parts import DevicePeak
from unleak.peak.timeline import Stretch
from unleak.peak_data import NEVER, Block
from unleak.thresholds import peak as thresholds


class Savings:
    def __init__(self, peak: DevicePeak) -> None:
        self._peak, self._timeline = peak, peak.timeline
        self._causes = causes(peak.timeline)

    def findings(self) -> tuple[list[Finding], int]:
        """The findings, and the saving of all their edits together."""
        least = thresholds.LEAST_SHARE * self._peak.bytes
        groups = {group: dead for group, dead in self._groups().items() if sum(b.nbytes for b in dead) >= least}
        found = sorted(
            ((self._finding(group, dead), group) for group, dead in groups.items()),
            key=lambda pair: (-pair[0].saving, -pair[0].dead_bytes),
        )[: thresholds.MOST_LISTED]
        return [finding for finding, _ in found], self._saving({cause for _, group in found for cause in group})

    def _groups(self) -> dict[frozenset[Cause], list[Block]]:
        """The dead blocks, grouped by the fewest causes that must all be fixed. A subset joins the larger group."""
        groups = defaultdict(list)
        for block in self._peak.blocks:
            needed = self._affecting(block, self._causes)
            if needed and self._freed(block, needed) <= self._peak.time:
                for cause in needed[::-1]:
                    others = [other for other in needed if other is not cause]
                    needed = others if self._freed(block, others) <= self._peak.time else needed
                groups[frozenset(needed)].append(block)
        for group in sorted(groups, key=len):
            if larger := next((other for other in groups if group < other), None):
                groups[larger] += groups.pop(group)
        return groups

    def _affecting(self, block: Block, among: Collection[Cause]) -> list[Cause]:
        holds = {hold for sighted in self._timeline.sightings.get(block, {}).values() for hold in sighted.holds}
        return [cause for cause in among if any(cause.ends(block, hold) < NEVER for hold in holds)]

    def _freed(self, block: Block, removed: Collection[Cause]) -> int:
        """When the block would be freed without those causes. If a census missed it, no known edit frees it then."""
        if not removed:
            return block.freed
        timeline, latest = self._timeline, block.born
        for census in timeline.censuses_in(block):
            sighted = timeline.sightings[block].get(census)
            for hold in sighted.holds if sighted else ():
                latest = max(latest, min(timeline.held_until(census, hold), *(c.ends(block, hold) for c in removed)))
            if not (sighted and sighted.holds):
                latest = max(latest, timeline.after(census))
        return min(latest, block.freed)

    def _saving(self, removed: Collection[Cause]) -> int:
        return max(self._peak.bytes - max(map(operator.add, self._peak.levels, self._changes(removed))), 0)

    def _changes(self, removed: Collection[Cause]) -> list[int]:
        def stretches() -> Iterator[Stretch]:
            for block in self._timeline.on(self._peak.device):
                if own := self._affecting(block, removed):
                    cost = max(cause.cost(block) for cause in own)
                    yield Stretch(self._freed(block, own), block.freed, cost - block.nbytes)

        return self._timeline.levels(stretches())

    def _finding(self, group: frozenset[Cause], dead: list[Block]) -> Finding:
        kinds = [cause.kind for cause in self._causes]
        ordered = sorted(group, key=lambda cause: (kinds.index(cause.kind), cause.place))
        first, peak = ordered[0], self._peak
        changes = tuple(change for cause in ordered for change in cause.changes)
        return Finding(
            Severity.NOTE,
            first.kind,
            first.explanation,
            " ".join(dict.fromkeys(cause.fix for cause in ordered)),
            source.locate(*first.place),
            self._chain(first, dead),
            dead_bytes=sum(b.nbytes for b in peak.blocks if self._freed(b, self._affecting(b, group)) <= peak.time),
            saving=self._saving(group),
            changes=changes if all(cause.changes for cause in group) else (),
        )

    def _chain(self, cause: Cause, dead: list[Block]) -> tuple[Link, ...]:
        """The references to the largest block that the cause keeps, preferably from a user's variable at the peak."""
        timeline = self._timeline
        now = timeline.census_at(self._peak.time)
        found = (
            ((block.nbytes, bool(hold.variable.last_use), -abs(census - now), -len(chain)), chain)
            for block in dead
            for census, sighted in timeline.sightings[block].items()
            for hold in sighted.holds
            if (chain := timeline.censuses[census].chains.get((block.address, hold)))
            and cause.ends(block, hold) < NEVER
        )
        return max(found, key=operator.itemgetter(0), default=(None, ()))[1]
