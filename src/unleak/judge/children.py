"""Growth in a child process that no snapshot shows: it has no agent, or it copies its parent's pages."""

from dataclasses import dataclass, field, replace

from unleak.findings import Finding, Kind, Link, Loop, Process, Report, Severity, Verdict
from unleak.heap.shape import HOST
from unleak.judge.verdict import conclude
from unleak.protocol import Copied
from unleak.series import Answer, Point, estimate
from unleak.sizes import size
from unleak.thresholds import children as thresholds

_MOST_READINGS = 64


@dataclass(frozen=True)
class ChildGrowth:
    pid: int
    name: str
    bytes_per_second: float
    gain: float
    host: str = ""

    def report(self) -> Report:
        """The child's own report, in bytes per second, for a job that has no steps."""
        finding = replace(self.finding(None, 0), bytes_per_second=round(self.bytes_per_second), process=self.name)
        process = Process(self.name, self.pid, self.host, Verdict.GROWTH)
        return conclude(Report(findings=(finding,), seconds=self.gain / self.bytes_per_second, processes=(process,)))

    def finding(self, loop: Loop | None, seconds_per_step: float) -> Finding:
        rate = round(self.bytes_per_second * seconds_per_step)
        return Finding(
            Severity.GROWTH,
            Kind.CHILD_GROWTH,
            "A child process keeps growing. unleak could not look inside it, so this may "
            "be a leak, a cache that fills, or a fragmenting heap.",
            "If it is Python, use `unleak run`, keep unleak's folder on its PYTHONPATH, and let it run for longer. "
            "Otherwise run it under `unleak native`.",
            chain=(Link("<child process>", self.name, f"process {self.pid}", round(self.gain)),),
            bytes_per_step=rate,
            devices={HOST: rate},
            loop=loop,
        )


@dataclass
class ChildHistory:
    pid: int
    name: str
    libraries: str  # the size of its loaded code
    snapshots_before: int
    readings: list[Point] = field(default_factory=list)  # resident bytes against seconds

    def add(self, seconds: float, nbytes: int) -> None:
        """Add a reading, and keep the readings few and evenly spaced."""
        readings = self.readings
        if len(readings) > _MOST_READINGS:
            del readings[1::2]
        if len(readings) < 2 or seconds - readings[-1].step >= 0.5 * (readings[1].step - readings[0].step):
            readings.append(Point(seconds, nbytes))

    def growth(self, snapshots: int) -> ChildGrowth | None:
        """None unless the child ran beside the loop. One that the program waited for, such as a compiler, may grow."""
        life = self.readings[-1].step - self.readings[0].step if self.readings else 0
        if snapshots - self.snapshots_before < thresholds.SNAPSHOTS and life < thresholds.SECONDS:
            return None
        warm = self.readings[int(thresholds.WARM_UP_SHARE * len(self.readings)) :]
        for points in (warm, warm[: int((1 - thresholds.ENDING_SHARE) * len(warm))]):
            trend = estimate(points, noise=thresholds.LEAST_GAIN)
            if trend.answer is Answer.GROWS:
                return ChildGrowth(self.pid, self.name, trend.rate, trend.gain)
        return None


def copying_note(copied: Copied) -> Finding:
    return Finding(
        Severity.NOTE,
        Kind.COPIED_PAGES,
        f"This worker's private memory has grown by {size(copied.bytes)}, but nothing leaks. It shares "
        f"`{copied.name}` with its parent, and reading an item changes its reference count, so the system copies that "
        "page of memory. The growth stops once each worker has its own copy.",
        f"Keep `{copied.name}` in an array of numbers or bytes, a tensor or an Arrow table.",
        chain=(Link(copied.name, copied.kind, f"{copied.length:,} items"),),
    )
