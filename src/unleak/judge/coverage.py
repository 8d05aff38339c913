"""How much of one process unleak has seen, and what has gone wrong while it watched."""

from collections import Counter, deque

from unleak.judge.events import Diagnosed, Outcome, ProcessEvent, ProofsMade, SeenFromOutside, SnapshotEnded
from unleak.judge.nests import watched
from unleak.protocol import Status
from unleak.thresholds import judging as thresholds

_MOST_FAILURES = 3  # that the report lists
_LOST_AGENT = (
    "The program closed unleak's connection, by closing all its file descriptors or by `exec`, "
    "and was not watched after that."
)


class Coverage:
    def __init__(self) -> None:
        self.status = Status()
        self.outside = SeenFromOutside()
        self.snapshots = Counter[Outcome]()
        self.has_dropped_latest = False
        self._failures: deque[str] = deque(maxlen=_MOST_FAILURES)
        self._proof_failure = ""

    def take(self, event: ProcessEvent) -> None:
        match event:
            case Status():
                self.status = event
            case SeenFromOutside():
                self.outside = event
            case Diagnosed():
                self._failures += event.failures
            case ProofsMade(failures=[*_, latest]):
                self._proof_failure = latest
            case SnapshotEnded():
                self.snapshots[event.outcome] += 1
                self.has_dropped_latest = event.outcome in (Outcome.DROPPED, Outcome.CANCELLED)
                self._failures += filter(None, [event.failure])

    @property
    def has_stopped_watching(self) -> bool:
        """Whether the rest of the run went unwatched, because the agent failed or was cut off."""
        return self.status.has_failed or self.outside.has_lost_agent

    @property
    def failures(self) -> list[str]:
        """Why snapshots have failed."""
        lost, judged = self.snapshots[Outcome.LOST], self.snapshots[Outcome.JUDGED]
        is_often_lost = lost > thresholds.LOST_SHARE * judged
        return [*self._failures, *[f"{lost} of {lost + judged} copies of the process hung or died."] * is_often_lost]

    @property
    def work(self) -> int:
        """How much like the job's real work this process's was, on the scale of `Process.work`."""
        state = self.status.longest_loop
        has_steps = self.snapshots[Outcome.JUDGED] > 0 or (state is not None and state.is_call)
        return self.status.work + 1 if self.status.work else int(has_steps)

    @property
    def needs_verdict(self) -> bool:
        """Whether the process matters to the job's verdict however few its steps were: it grew, or something failed."""
        status, state = self.status, self.status.longest_loop
        gain = watched(state).fastest_rate * state.iterations if state else 0
        has_grown = gain >= thresholds.MAJOR_GAIN or (gain > 0 and self.snapshots[Outcome.DROPPED] > 0)
        return bool(self.has_stopped_watching or status.out_of_memory or status.has_long_step or has_grown)

    def limits(self, lacks_proof: bool = False) -> list[str]:
        """What the report says that unleak could not do."""
        limits = [*self.status.limits, *[_LOST_AGENT] * self.outside.has_lost_agent]
        limits += dict.fromkeys(f"A snapshot failed: {reason}" for reason in self.failures)
        if lacks_proof and self._proof_failure:
            limits.append(f"No proof could be made: {self._proof_failure}.")
        return limits
