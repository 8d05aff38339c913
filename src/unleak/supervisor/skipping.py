"""Passes on, from one snapshot of a nest to the next, which items their walks skip."""

from collections import deque
from collections.abc import Collection

from unleak.heap.skips import SkipCounts
from unleak.protocol import Moment, Summary

_MOST_NESTS = 32
_MOST_READINGS = 32


class Skipping:
    def __init__(self) -> None:
        self._counts: dict[int, SkipCounts] = {}
        self._uncounted: dict[int, deque[tuple[Moment, int]]] = {}

    def counts(self, nest: int) -> SkipCounts | None:
        """None until one of the nest's walks has chosen them."""
        return self._counts.get(nest)

    def uncounted(self, nest: int) -> list[tuple[Moment, int]]:
        return list(self._uncounted.get(nest, ()))

    def add(self, summary: Summary) -> None:
        nest = summary.moment.nest
        self._counts.setdefault(nest, summary.skips)
        readings = self._uncounted[nest] = self._uncounted.pop(nest, deque(maxlen=_MOST_READINGS))  # the latest last
        if summary.uncounted is not None:
            readings.append((summary.moment, summary.uncounted))
        if len(self._uncounted) > _MOST_NESTS:
            oldest = next(iter(self._uncounted))
            del self._uncounted[oldest], self._counts[oldest]

    def end(self, nest: int, sites: Collection[int]) -> None:
        self._counts[nest] = {site: counts for site, counts in self._counts[nest].items() if site not in sites}
