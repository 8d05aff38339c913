"""Limits how long `unleak attach` may pause a job in all, and saves that time for the snapshots that matter."""

from collections.abc import Callable

from unleak.process.meters import Meters
from unleak.thresholds import attach as thresholds
from unleak.thresholds.pacing import LEAST_GROWTH

_SPENT = "unleak stopped taking snapshots, since more would have paused the job for over a second in all."
_NO_ROOM = "unleak skipped some snapshots, since there was too little free memory for a forked copy of the job."


class PauseLimit:
    """It counts processor time, so that a busy machine gets the same snapshots as an idle one."""

    def __init__(self, meters: Meters, give_up: Callable[[str], None]) -> None:
        self._meters = meters
        self._give_up = give_up
        self._left = thresholds.MOST_PAUSE
        self._latest = 0.0
        self._peak = 0  # of the memory in use at the snapshots

    def allows(self, is_unique: bool, room: float) -> bool:
        is_saving = self._left < thresholds.SAVED_SHARE * thresholds.MOST_PAUSE
        if is_saving and not is_unique and self._meters.step_level()[0] < self._peak + LEAST_GROWTH:
            return False
        if self._left < self._latest:
            self._give_up(_SPENT)
        elif room < thresholds.LEAST_ROOM_SHARE * self._meters.resident:
            self._give_up(_NO_ROOM)
        else:
            return True
        return False

    def charge(self, fork_seconds: float) -> None:
        self._latest = fork_seconds + thresholds.ISOLATION_SECONDS
        self._left -= self._latest
        self._peak = max(self._peak, self._meters.step_level()[0])
