"""What following one thread has cost. Tracing is priced by its events, so that a busy machine changes nothing."""

import time

from unleak.agent.loops import Costs

TICK_EVENTS, MUTE_EVENTS = 8, 3  # that each costs as much as
_EVENT_SECONDS = 1.2e-6  # one callback, with the slowing of the code around it
_CALLBACK_SECONDS = 0.4e-6  # the least that it can be
_WASTED_EVENT_SECONDS = 0.3e-6


class Account:
    """All are seconds."""

    def __init__(self) -> None:
        self.nest = Costs()  # those of the nest that the thread is in
        self.window = 0.0  # of tracing in the current window
        self.paused = 0.0  # for snapshots and collections
        self.ticking = 0.0  # at the ends of steps, apart from those pauses
        self._charged_events = self._charged_pauses = 0.0

    def charge(self, events: int, wasted_events: int, is_counting: bool) -> float:
        """Add the new events to the nest's costs. Returns all that is new, with the pauses."""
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
        return self.unpaused_time() - self.ticking - events * _CALLBACK_SECONDS
