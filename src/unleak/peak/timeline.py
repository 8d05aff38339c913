"""Indexes a recording: which variables referred to each block of memory, and the memory in use at every event."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from unleak.peak_data import NEVER, Address, Block, Hold, HoldKind, Mark, PeakRecording, Phase, Sighted
from unleak.thresholds import peak as thresholds

SAVED_KINDS = (HoldKind.SAVED_INPUT, HoldKind.SAVED_RESULT)


class Stretch(NamedTuple):
    """Bytes that are in use from `start` to `end`. A negative number is what an edit would free."""

    start: int
    end: int
    nbytes: int


class Timeline:
    def __init__(self, recording: PeakRecording) -> None:
        self.recording = recording
        self.marks, self.censuses = recording.marks, recording.censuses
        self.blocks = list(recording.blocks)
        self.sightings: dict[Block, dict[int, Sighted]] = defaultdict(dict)  # by the number of the census
        self.runs: dict[int, list[int]] = defaultdict(list)  # when backward passed each node
        for node, time in recording.node_runs:
            self.runs[node].append(time)
        self._mark_times = [mark.time for mark in self.marks]
        self._clocks = [mark.clock for mark in self.marks]
        self._census_times = [census.time for census in self.censuses]
        self._match_censuses()
        self.ends = self._measured_ends()
        self.start, self.end = self.ends[0], self.ends[-1]

    def _measured_ends(self) -> list[int]:
        """The start of the first measured step, and the end of each."""
        ends = self.recording.ends
        if self.recording.failure:
            return [(self._census_times or self._mark_times)[-1]] * 2
        if len(ends) < 2:
            return [self._mark_times[0], self._mark_times[-1]]
        return ends[min(thresholds.WARM_UP_STEPS, len(ends) - 1) - 1 :]

    def _match_censuses(self) -> None:
        """Match what each census saw to the blocks. One that was never logged lives for as long as it is seen."""
        unborn = sorted(self.blocks, key=lambda block: -block.born)
        logged: dict[Address, Block] = {}
        unlogged: dict[tuple[Address, int], Block] = {}
        for number, census in enumerate(self.censuses):
            while unborn and unborn[-1].born <= census.time:
                newest = unborn.pop()
                logged[newest.address] = newest
            alive = {address: block for address, block in logged.items() if block.freed > census.time}
            logged = dict(alive)
            enclosing = None
            for address in sorted({*alive, *census.sighted}):
                sighted = census.sighted.get(address)
                if sighted and address not in alive and not _contains(enclosing, address):
                    block = unlogged.get(key := (address, sighted.nbytes))
                    # Without events, an address that comes back is a new block. With them, it was only out of sight.
                    if block is None or (block.freed < census.time - 1 and not self.recording.has_events):
                        block = unlogged[key] = Block(address, sighted.nbytes, census.time - 1 if number else 0)
                        self.blocks.append(block)
                    block.freed = self.after(number) - 1 if number + 1 < len(self.censuses) else NEVER
                    alive[address] = block
                enclosing = alive.get(address, enclosing)
                if sighted and enclosing:
                    self.sightings[enclosing].setdefault(number, sighted).holds.update(sighted.holds)
            for device, used in census.counted.items():
                seen = sum(block.nbytes for block in alive.values() if block.address[0] == device)
                self.blocks.append(Block((device, 0), max(used - seen, 0), census.time - 1, self.after(number) - 1))

    def after(self, census: int) -> int:
        """The time of the next census."""
        return self._census_times[census + 1] if census + 1 < len(self.censuses) else NEVER

    def censuses_in(self, block: Block) -> range:
        times = self._census_times
        return range(bisect.bisect_left(times, block.born), bisect.bisect_left(times, block.freed))

    def census_at(self, time: int) -> int:
        return bisect.bisect_right(self._census_times, time) - 1

    def mark_at(self, time: int) -> Mark:
        return self.marks[max(bisect.bisect_right(self._mark_times, time) - 1, 0)]

    def marks_between(self, start: int, end: int) -> list[Mark]:
        return self.marks[bisect.bisect_left(self._mark_times, start) : bisect.bisect_right(self._mark_times, end)]

    def phase_at(self, time: int) -> Phase:
        """A line that records a graph is a part of the forward pass, even in an optimizer's closure."""
        mark, later = self.mark_at(time), bisect.bisect_right(self._mark_times, time)
        is_recording = later < len(self.marks) and self._clocks[later] > mark.clock
        return Phase.FORWARD if is_recording and mark.phase is not Phase.BACKWARD else mark.phase or Phase.OTHER

    def maker(self, node: int) -> tuple[Mark, int] | None:
        """The mark under which the node was made, and the time of the next."""
        index = bisect.bisect_right(self._clocks, node)
        return (self.marks[index - 1], self._mark_times[index]) if 0 < index < len(self.marks) else None

    def held_until(self, census: int, hold: Hold) -> int:
        """When the reference ends, as far as this census can tell."""
        start, end = self._census_times[census], self.after(census)
        runs = [time for time in self.runs.get(hold.node, ()) if start < time < end]
        return runs[-1] if runs and hold.kind in SAVED_KINDS and not self.mark_at(runs[-1]).keeps_graph else end

    def on(self, device: str) -> Iterator[Block]:
        return (block for block in self.blocks if block.address[0] == device)

    def highest_before(self, device: str) -> int:
        changes = (change for b in self.on(device) for change in ((b.born, b.nbytes), (b.freed, -b.nbytes)))
        levels = itertools.accumulate(nbytes for time, nbytes in sorted(changes) if time < self.start)
        return max([self.recording.highest.get(device, 0), *levels])

    def levels(self, stretches: Iterable[Stretch]) -> list[int]:
        """The sum of the stretches at each time from `start` to `end`."""
        changes = [0] * (self.end - self.start + 2)
        for start, end, nbytes in stretches:
            if start <= self.end and end > self.start and start < end:
                changes[max(start, self.start) - self.start] += nbytes
                changes[min(end, self.end + 1) - self.start] -= nbytes
        return list(itertools.accumulate(changes[:-1]))


def _contains(block: Block | None, address: Address) -> bool:
    """An array of another framework may show the middle of a block."""
    if block is None or block.address[0] != address[0]:
        return False
    return 0 < block.address[1] <= address[1] < block.address[1] + block.nbytes
