"""What following a thread has cost, and the one budget that limits it.

Tracing is priced by its events and not by a clock, so that a busy machine changes no decision.
"""

import math
import time
from dataclasses import dataclass

from unleak.thresholds import pacing

STEP_EVENTS = 8  # the cost of ending a step, in plain events
_EVENT_SECONDS = 1.2e-6  # one callback, with the slowing of the code around it
_CALLBACK_SECONDS = 0.4e-6  # the least that it can be
_WASTED_EVENT_SECONDS = 0.3e-6


def _credit(priority: int) -> float:
    return pacing.CREDIT / math.pow(pacing.PRIORITY_FACTOR, priority)


class Credit:
    """The seconds that each kind of work may cost beyond the allowance. The less it matters, the sooner it stops."""

    FIRST_VERDICT = _credit(0)  # one window, or counting until a loop over epochs has had its burst
    WINDOWS = _credit(1)  # that only improve an explanation, or check on growth again
    COUNTING = _credit(2)  # the steps of a loop that has had snapshots
    COUNTING_IDLE = _credit(3)  # those of a loop that has had none
    METERING_LINES = _credit(4)
    COUNTING_IN_WORKER = _credit(5)  # workers are many, and their memory is read anyway
    FINDING_STEPS = FIRST_VERDICT + WINDOWS  # of new loops and threads, after a loop of set-up has used a whole window


def is_affordable(spent: float, credit: float, programs_seconds: float) -> bool:
    return spent < credit + pacing.ALLOWANCE * programs_seconds


@dataclass
class Costs:
    """Seconds that following one outermost loop has taken."""

    tracing: float = 0.0  # in windows
    counting: float = 0.0  # between them


class Account:
    """Of one thread, in seconds."""

    def __init__(self) -> None:
        self.nest = Costs()  # those of the outermost loop that the thread is in
        self.window = 0.0  # of tracing in the current window
        self.paused = 0.0  # for snapshots and collections
        self.at_steps = 0.0  # at the ends of steps, apart from those pauses
        self._charged_events = self._charged_pauses = 0.0

    def charge(self, events: int, wasted_events: int, is_counting: bool) -> float:
        """Add the new events to the loop's costs. Returns all that is new, with the pauses."""
        total = events * _EVENT_SECONDS + wasted_events * _WASTED_EVENT_SECONDS
        tracing, pauses = total - self._charged_events, self.paused - self._charged_pauses
        self._charged_events, self._charged_pauses = total, self.paused
        if is_counting:
            self.nest.counting += tracing
        else:
            self.nest.tracing += tracing
            self.window += tracing
        return tracing + pauses

    def unpaused_time(self) -> float:
        return time.perf_counter() - self.paused

    def programs_time(self, events: int) -> float:
        """A clock that stands still while unleak works."""
        return self.unpaused_time() - self.at_steps - events * _CALLBACK_SECONDS
