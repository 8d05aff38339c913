"""All that is known of one nest: an outermost loop, together with the loops inside it."""

from collections import Counter
from dataclasses import dataclass, field, replace

from unleak.device_memory import Measure, split_row
from unleak.findings import DeviceLevels, Finding, HostAccount, Loop, Severity, WatchedLoop
from unleak.heap.shape import HOST
from unleak.host_memory import CHARGED, FRAGMENTS, RESIDENT
from unleak.judge.history import all_histories
from unleak.judge.history import field as field_of
from unleak.judge.undecided import Undecided
from unleak.protocol import Draft, Growth, LoopState, Moment, Proof, Summary
from unleak.series import Point, estimate
from unleak.thresholds.growth import LARGE_GAIN


@dataclass
class NestRecord:
    summaries: list[Summary] = field(default_factory=list)
    counted: dict[int, LoopState] = field(default_factory=dict)  # apart from the snapshots
    growths: list[Growth] = field(default_factory=list)
    undecided: list[Undecided] = field(default_factory=list)
    drafts: dict[int, Draft] = field(default_factory=dict)
    explained_at: dict[int, tuple[float, Moment]] = field(default_factory=dict)  # with the gain at the time
    used: dict[int, int] = field(default_factory=dict)  # the bytes of each growth that one backward was seen to use
    proofs: dict[int, tuple[Proof, Counter[int]]] = field(default_factory=dict)  # with each loop's step then
    tried_at: dict[int, float] = field(default_factory=dict)  # the gain at the latest attempt at a proof
    announced: dict[int, Finding] = field(default_factory=dict)
    notes: list[Finding] = field(default_factory=list)
    has_run_out: bool = False  # of memory, while it was running

    @property
    def moment(self) -> Moment:
        return self.summaries[-1].moment

    @property
    def importance(self) -> tuple[int, float]:
        return self.moment.work, self.moment.idle_machine_seconds

    @property
    def unseen_gain(self) -> int:
        return max(self.state(key).unseen_gain for key in self.moment.loops)

    def state(self, key: int) -> LoopState:
        states = filter(None, (self.counted.get(key), self.moment.loops[key]))
        return max(states, key=lambda state: (state.iterations, state.has_ended, state.is_checked))

    def loop(self, key: int) -> Loop:
        return loop_of(self.state(key))

    def period(self, loop: Loop) -> float:
        """Seconds for each step of one of its loops."""
        key = next(key for key in self.moment.loops if self.loop(key) == loop)
        steps = self.moment.loops[key].iterations  # a later window may have seen only the loops inside it
        moments = (summary.moment for summary in self.summaries if key in summary.moment.loops)
        seconds = next(moment.seconds for moment in moments if moment.loops[key].iterations == steps)
        return seconds / max(steps - 1, 1)

    def pinning(self, holes: Growth) -> Growth | None:
        """The holder whose items lie between these free blocks, as long as it gains more."""
        return next((holder for holder in holes.beside if holder.key == self.drafts[holes.key].pinned_by), None)

    def gained_since(self, growth: Growth) -> int:
        """What its sites have gained by the latest snapshot, which another loop may have taken.

        Items that the first walk skipped and the latest did not have only moved out of the unknown row.
        """
        first, last = self.summaries[0], self.summaries[-1]
        moved = max(first.unexplained.get(RESIDENT, 0) - last.unexplained.get(RESIDENT, 0), 0)
        return sum(field_of(last, key) - field_of(first, key) for key in growth.members) - moved

    def accounts(self, key: int) -> tuple[HostAccount, ...]:
        """At the first snapshot and at the last of one of its loops."""
        seen = [(s.account, s.moment.loops[key].iterations) for s in self.summaries if key in s.moment.loops]
        return tuple(replace(account, step=step) for account, step in (seen[0], seen[-1]) if account)

    def steps_in(self, finding: Finding) -> float:
        """The inner steps in one of the finding's, if it is about plain data."""
        if finding.severity is Severity.LEAK or finding.loop is None:
            return 1
        return max(self.state(key).iterations for key in self.moment.loops) / max(finding.loop.steps, 1)

    def is_in_its_function(self, finding: Finding) -> bool:
        """Whether the finding's steps are the calls of the function that contains its blamed line."""
        blame, states = finding.blame, (self.state(key) for key in self.moment.loops)
        return blame is not None and any(
            state.is_call and state.location.file == blame.file and state.location.line <= blame.line <= state.last_line
            for state in states
            if loop_of(state) == finding.loop
        )

    def judged_loops(self) -> list[int]:
        """The loops that have had enough snapshots. The first has the most iterations per pass, and is the step."""
        judged = [history for history in all_histories(self.summaries) if history.is_long_enough]
        return [h.loop for h in sorted(judged, key=lambda history: (-history.state.steps_per_pass, history.depth))]


def footprint(summary: Summary) -> list[int]:
    """The bytes that the walk found, and then the other rows. The host's free blocks move all the time."""
    return [summary.walked_bytes, *(nbytes for name, nbytes in summary.unexplained.items() if name != FRAGMENTS)]


def loop_of(state: LoopState) -> Loop:
    return Loop(state.location, state.iterations, state.gaps > 0, state.is_call, state.function)


def watched(state: LoopState, unseen_gain: int = 0) -> WatchedLoop:
    """The memory at the ends of a loop's steps, with its trend: on the host, and on each GPU."""
    apart = dict(state.levels_apart)
    on_host, charged = apart.pop(HOST, state.levels), apart.pop(CHARGED, ())
    shown = (name for name in apart if split_row(name)[1] != Measure.FRAGMENTS)
    devices = tuple(DeviceLevels(*split_row(name), apart[name], *_bound_and_rate(apart[name])) for name in shown)
    (bound, rate), total = _bound_and_rate(on_host), estimate([Point(*reading) for reading in charged])
    if bound is not None and len(charged) > 1:
        bound = max(bound, int(total.high + unseen_gain / state.iterations) + 1)
        rate = max(rate, round(total.rate) if total.steady_gain >= LARGE_GAIN else 0)
    return WatchedLoop(loop_of(state), on_host, bound, rate, devices, charged)


def _bound_and_rate(levels: tuple[tuple[int, int], ...]) -> tuple[int | None, int]:
    trend = estimate([Point(*reading) for reading in levels])
    return int(trend.high) + 1 if len(levels) > 1 else None, round(trend.rate)
