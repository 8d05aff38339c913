"""The peak on one device, and what it is made of."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from unleak.journal import source
from unleak.peak.results import Peak, TimelinePoint
from unleak.peak.timeline import Stretch, Timeline
from unleak.peak_data import Block, Hold, Part
from unleak.report import words
from unleak.thresholds import peak as thresholds


class DevicePeak:
    def __init__(self, timeline: Timeline, device: str) -> None:
        self.timeline, self.device = timeline, device
        self.levels = timeline.levels(Stretch(b.born, b.freed, b.nbytes) for b in timeline.on(device))
        self.bytes = max(self.levels)
        self.time = timeline.start + self.levels.index(self.bytes)
        self.blocks = [block for block in timeline.on(device) if block.born <= self.time < block.freed]

    def described(self) -> Peak:
        timeline = self.timeline
        stretches = defaultdict(list)
        saved_by, variables = Counter[str](), Counter[str]()
        for block in timeline.on(self.device):
            for part, stretch in self._parts(block):
                stretches[part].append(stretch)
                if stretch.start <= self.time < stretch.end and part is Part.SAVED:
                    saved_by[self._saver(block)] += block.nbytes
                elif stretch.start <= self.time < stretch.end and part is Part.VARIABLES:
                    variables[self._variable(block)] += block.nbytes
        levels = [timeline.levels(stretches[part]) for part in Part]
        mark = timeline.mark_at(self.time)
        return Peak(
            self.device,
            self.bytes,
            source.locate(*mark.stack[-1]) if mark.stack else None,
            timeline.phase_at(self.time),
            mark.module,
            {part.value: own[self.time - timeline.start] for part, own in zip(Part, levels, strict=True)},
            dict(saved_by.most_common()),
            dict(variables.most_common()),
            tuple(self._points(levels)),
        )

    def _holds(self, block: Block) -> Iterator[tuple[int, Hold]]:
        sightings = self.timeline.sightings.get(block, {})
        return ((census, hold) for census, sighted in sightings.items() for hold in sighted.holds)

    def _parts(self, block: Block) -> Iterator[tuple[Part, Stretch]]:
        roles = {sighted.part for sighted in self.timeline.sightings.get(block, {}).values()}
        if role := next((part for part in Part if part in roles), None):
            yield role, Stretch(block.born, block.freed, block.nbytes)
            return
        ends = [self.timeline.held_until(census, hold) for census, hold in self._holds(block) if hold.node >= 0]
        released = min(max([block.born, *ends]), block.freed)
        is_variable = any(hold.node < 0 for _, hold in self._holds(block))
        yield Part.SAVED, Stretch(block.born, released, block.nbytes)
        yield Part.VARIABLES if is_variable else Part.TEMPORARIES, Stretch(released, block.freed, block.nbytes)

    def _saver(self, block: Block) -> str:
        found = self.timeline.maker(min(hold.node for _, hold in self._holds(block) if hold.node >= 0))
        if not found or not (found[0].module or found[0].stack):
            return "saved before this step"
        return found[0].module or words.place(source.locate(*found[0].stack[-1]))

    def _variable(self, block: Block) -> str:
        """The name of the variable that refers to the block, preferably the user's own at the time of the peak."""
        now = self.timeline.census_at(self.time)
        direct = ((census, hold.variable) for census, hold in self._holds(block) if hold.node < 0)
        return min(direct, key=lambda found: (not found[1].last_use, abs(found[0] - now), found[1].name))[1].name

    def _points(self, levels: list[list[int]]) -> Iterator[TimelinePoint]:
        """The chart of the step that has the peak. Each point is the highest of the events that it covers."""
        timeline = self.timeline
        step = next(index for index, end in enumerate(timeline.ends[1:]) if self.time <= end)
        first, last = (time - timeline.start for time in timeline.ends[step : step + 2])
        width = (last - first) // thresholds.TIMELINE_POINTS + 1
        for start in range(first, last + 1, width) if last > first else ():
            index = max(range(start, min(start + width, last + 1)), key=self.levels.__getitem__)
            time = timeline.start + index
            yield TimelinePoint(tuple(own[index] for own in levels), timeline.phase_at(time), time == self.time)
