"""Which meters are read after each of the user's lines: malloc's, and that of any other row once it has risen."""

import functools
import time
from collections.abc import Mapping

from unleak.agent.account import Credit
from unleak.agent.levels import Levels
from unleak.device_memory import Measure, Portion, row, split_row
from unleak.heap.shape import HOST
from unleak.host_memory import OUTSIDE, SEGMENTS
from unleak.journal.gains import LineGains
from unleak.journal.lines import Line
from unleak.process.meters import Meters
from unleak.thresholds.judging import MAJOR_GAIN
from unleak.thresholds.pacing import LEAST_GROWTH, RISE_BYTES


class LineMeters:
    def __init__(self, meters: Meters) -> None:
        self.gains = {HOST: LineGains(meters.allocated, Credit.METERING_LINES)}  # and by the other rows
        self._devices = meters.devices
        self._meters = meters
        self._least: dict[str, int] = {}  # of each of the host's rows so far
        self._step = 0

    def read(self, thread: int, line: Line | None) -> None:
        for gains in self.gains.values():
            if gains.reader == thread:
                gains.read(line)

    def pause(self, thread: int) -> None:
        for gains in self.gains.values():
            gains.pause(thread)

    def resume(self, thread: int, nest: int, levels: Levels | None) -> None:
        """Between steps."""
        if levels and (risen := [name for name in self._risen(levels) if name not in self.gains]):
            self.gains = self.gains | {name: self._new_gains(*split_row(name)) for name in risen}  # others may read it
        for gains in self.gains.values():
            gains.resume(thread, nest)

    def _risen(self, levels: Levels) -> list[str]:
        """The meters are read once for each reading of `levels`, which the pacer has found affordable."""
        if levels.step == self._step:
            return []
        self._step, on_host = levels.step, {OUTSIDE: self._meters.outside(), SEGMENTS: self._meters.segments.latest}
        self._least = {name: min(nbytes, self._least.get(name, nbytes)) for name, nbytes in on_host.items()}
        risen = [name for name, nbytes in on_host.items() if nbytes - self._least[name] >= MAJOR_GAIN]
        return risen + _risen_rows(levels.apart)

    def _new_gains(self, device: str, part: str) -> LineGains:
        """Most are priced in CPU time, since on a busy machine waiting for a core would use up the credit."""
        if part == Portion.SEGMENTS:
            return LineGains(self._meters.segments.recount, Credit.COUNTING, time.thread_time)
        if device == HOST:
            return LineGains(self._meters.outside, Credit.METERING_LINES, time.thread_time)
        reading = functools.partial(self._reading, device, part)
        if part == Portion.OUTSIDE:  # asking the driver may block, and the credit must last for whole steps
            return LineGains(reading, Credit.COUNTING)
        return LineGains(reading, Credit.METERING_LINES, time.thread_time)

    def _reading(self, device: str, part: str) -> int:
        uses = self._devices.read_with_driver() if part == Portion.OUTSIDE else self._devices.read()
        if (use := uses.get(device)) is None:
            return 0
        return use.reserved if part == Portion.CACHE else use.parts().get(Portion(part), 0)


def _risen_rows(apart: Mapping[str, Levels]) -> list[str]:
    """The rows whose meters stand higher than a few readings ago."""
    risen = []
    for device in {split_row(name)[0] for name in apart} - {HOST}:
        allocated, reserved, driver = (
            apart[name].latest[-1] - apart[name].latest[0] if (name := row(device, measure)) in apart else 0
            for measure in (Measure.ALLOCATED, Measure.RESERVED, Measure.DRIVER)
        )
        rises = {
            Portion.IN_USE: allocated >= RISE_BYTES,
            Portion.CACHE: reserved - allocated >= LEAST_GROWTH,
            Portion.OUTSIDE: driver - reserved >= LEAST_GROWTH,
        }
        risen += [row(device, part) for part, has_risen in rises.items() if has_risen]
    return risen
