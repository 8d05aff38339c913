"""Decides which items of large containers a walk skips, so that a static data set costs nothing to snapshot.

A loop's first walk notes how long each large container is. Every later walk skips that many items, and enters
only those after them. Skipped items count as nothing: an estimate from a sample would add noise to every growth.

A loop that only loads data may add millions of items itself. There the newest few stand for all that it has added.
"""

# For the key of a site, and the id of a container there: how many of its first items are skipped.
SkipCounts = dict[int, dict[int, int]]

LARGE = 20_000  # items at one path. Fewer are walked in a few hundredths of a second
_LONG = 1_000  # items in one container
MOST_ADDED, SAMPLE = 30_000, 3_000  # items in one container: beyond the first number, only so many are walked


class Skips:
    """The items that one walk skips."""

    def __init__(self, counts: SkipCounts | None, may_sample: bool = False) -> None:
        """`counts` is None for a loop's first walk, which chooses them."""
        self.may_sample = may_sample
        self.counts: SkipCounts = {} if counts is None else counts
        self._chooses = counts is None
        self._spare: dict[int, int] = {}

    def applies_at(self, site: int) -> bool:
        return self._chooses or self.may_sample or site in self.counts

    def at(self, site: int, lengths: dict[int, int]) -> dict[int, int]:
        """How many items to skip in each of a site's containers, given their lengths. Both are by id."""
        if self._chooses:
            if chosen := _chosen(lengths):
                self.counts.setdefault(site, {}).update(chosen)
            return chosen
        if not (known := self.counts.get(site)):
            return {}
        skipped = {key: min(known[key], length) for key, length in lengths.items() if key in known}
        # What one container has lost, another of its size may have gained: a data set is often sorted into a new list.
        spare = self._spare.get(site, sum(known.values())) - sum(skipped.values())
        shortest = min(known.values()) / 2
        for key, length in lengths.items():
            if spare > 0 and length >= shortest:
                more = min(spare, length - skipped.get(key, 0))
                skipped[key] = skipped.get(key, 0) + more
                spare -= more
        self._spare[site] = spare
        return {key: count for key, count in skipped.items() if count}

    def with_sampling(self, lengths: dict[int, int], static: dict[int, int]) -> tuple[dict[int, int], float | None]:
        """Also skips all but a sample of very many added items. Then it says how many each sampled one stands for."""
        if not self.may_sample or max(lengths.values()) <= MOST_ADDED:
            return static, None
        added = {key: length - static.get(key, 0) for key, length in lengths.items()}
        counts = static | {key: lengths[key] - SAMPLE for key, count in added.items() if count > MOST_ADDED}
        if counts == static:
            return static, None
        return counts, sum(added.values()) / (sum(lengths.values()) - sum(counts.values()))


def count_skipped(counts: SkipCounts) -> int:
    return sum(sum(containers.values()) for containers in counts.values())


def _chosen(lengths: dict[int, int]) -> dict[int, int]:
    """The containers to skip. Many short ones count together, but a few beside a long one are walked as state."""
    total = sum(lengths.values())
    if total < LARGE:
        return {}
    long = {key: length for key, length in lengths.items() if length >= _LONG}
    return long if total - sum(long.values()) < LARGE else {key: length for key, length in lengths.items() if length}
