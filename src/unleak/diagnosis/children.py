"""Growth in a child process, such as a DataLoader worker. Only its meter is seen, never its heap."""

from dataclasses import dataclass

from unleak.diagnosis.trend import Point, is_unbroken, steady
from unleak.findings import Finding, Kind, Link, Loop, Severity
from unleak.heap.shape import HOST

_LEAST_GAIN = 16_000_000  # resident memory drifts
_INTERVALS = 6


@dataclass(frozen=True)
class ChildGrowth:
    pid: int
    name: str
    bytes_per_second: float
    gain: float

    def finding(self, loop: Loop, seconds_per_step: float) -> Finding:
        rate = round(self.bytes_per_second * seconds_per_step)
        return Finding(
            Severity.GROWTH,
            Kind.CHILD_GROWTH,
            "A child process, such as a DataLoader worker, keeps growing. unleak cannot look inside it, so this may "
            "be a leak, a cache that fills, or a fragmenting heap.",
            "Do its work in the main process for one run (`num_workers=0`), and unleak will name the line.",
            chain=(Link("<child process>", self.name, f"process {self.pid}", round(self.gain)),),
            bytes_per_step=rate,
            devices={HOST: rate},
            loop=loop,
        )


def child_growth(pid: int, name: str, readings: list[Point]) -> ChildGrowth | None:
    """`readings` are resident bytes against seconds. The first third of them may be warm-up."""
    readings = readings[len(readings) // 3 :]
    if len(readings) <= _INTERVALS:
        return None
    points = [readings[round(index * (len(readings) - 1) / _INTERVALS)] for index in range(_INTERVALS + 1)]
    # Workers idle once the last batch is under way, and let go of everything as they end.
    for seen in (points, points[:-1]):
        if (trend := steady(seen)) and trend.gain >= _LEAST_GAIN and trend.share > 0.75 and is_unbroken(seen, trend):
            return ChildGrowth(pid, name, trend.rate, trend.gain)
    return None
