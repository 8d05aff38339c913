"""When a loop's next snapshots are due. `pacer.py` keeps this up to date."""

from dataclasses import dataclass
from enum import Enum, auto

from unleak.thresholds import pacing


class Standing(Enum):
    ORDINARY = auto()
    IDLE = auto()  # it neither computes nor allocates, so it gets no snapshots until its memory grows
    OUTER = auto()  # a loop inside it had a snapshot during its first step, as in a loop over epochs


@dataclass(slots=True)
class Schedule:
    standing: Standing = Standing.ORDINARY
    due: int = pacing.FIRST_STEP  # the step of the next regular snapshot
    last: int = 0  # the step of the latest snapshot
    burst: int = pacing.BURST_SNAPSHOTS  # snapshots that are still to come at short gaps
    gap: int = pacing.BURST_GAP
    extras: int = pacing.BURST_SNAPSHOTS  # that a change in memory's growth may still add before the one that is due
    trial_readings: int = pacing.TRIAL_READINGS  # that a worker's loop still gets, whatever they cost
    alert_ends: int = 0  # the step up to which memory is read at every step
    own_passes: int = pacing.FIRST_STEP  # after these the loop around it has warmed up, and sets the pace

    @property
    def is_outer(self) -> bool:
        return self.standing is _OUTER

    @property
    def is_idle(self) -> bool:
        return self.standing is _IDLE


_IDLE, _OUTER = Standing.IDLE, Standing.OUTER  # globals are quicker to read
