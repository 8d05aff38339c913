"""Stand-ins for the clock and the meters, which play back what a test gives them."""

from dataclasses import dataclass

from unleak.host_memory import CHARGED


@dataclass
class Clock:
    now: float = 1_000.0

    def monotonic(self):
        return self.now

    thread_time = monotonic


@dataclass
class Meters:
    """Each reading takes `cost` seconds of the clock."""

    clock: Clock
    level: int = 100_000_000
    resident: int = 300_000_000
    free: int = 8_000_000_000
    cost: float = 0.0
    readings: int = 0
    is_exact: bool = True

    def refresh(self, with_free):
        pass

    def allocated(self):
        self.clock.now += self.cost
        self.readings += 1
        return self.level

    in_use = allocated

    def step_level(self):
        return self.allocated(), {CHARGED: self.resident}

    def drifting(self):
        return self.resident
