"""Keeps what the snapshots of one process have shown, and decides what to explain, prove and announce next."""

import math
from collections import Counter
from collections.abc import Mapping

from unleak.findings import Finding, Kind, Severity
from unleak.judge.events import Criteria, Diagnosed
from unleak.judge.finishing import cause, findings_of
from unleak.judge.growth import find_growth
from unleak.judge.nests import NestRecord, footprint
from unleak.judge.time_left import steps_left
from unleak.judge.undecided import find_undecided
from unleak.protocol import Counted, Draft, Growth, Proof, Summary, Used
from unleak.thresholds import judging as thresholds
from unleak.thresholds.growth import MOST
from unleak.thresholds.series import ENOUGH_RISES

_MOST_SUMMARIES, _LATEST_KEPT = 40, 12
_MOST_NESTS = 12
_MOST_SUSPECTS = 12
_MOST_PROOFS = 6  # in one snapshot
_UNWALKED = Finding(
    Severity.GROWTH,
    Kind.NATIVE_GROWTH,
    "The process's memory grows steadily. unleak measured total memory only, and cannot name the variable.",
    "Run it once with less data in memory, and unleak will name the line.",
)


class Assessment:
    """Its memory is bounded, however long the program runs."""

    def __init__(self, criteria: Criteria) -> None:
        self.criteria = criteria
        self.free_memory: dict[str, int] = {}
        self.limits: set[str] = set()
        self.nests: dict[int, NestRecord] = {}
        self._latest = NestRecord()  # the nest of the latest snapshot
        self._is_provable = False  # that snapshot has kept a copy for proofs

    def findings(self, nest: NestRecord, has_finished: bool = False) -> list[tuple[Growth, Finding]]:
        return findings_of(nest, self.criteria, self.free_memory, has_finished)

    def judged_nests(self) -> list[NestRecord]:
        return [nest for nest in self.nests.values() if nest.judged_loops()]

    def main_nest(self) -> NestRecord:
        return max(self.judged_nests(), key=lambda nest: nest.importance)

    def suspects(self) -> list[tuple[NestRecord, Growth]]:
        return [(nest, growth) for nest in self.nests.values() for growth in nest.growths[:_MOST_SUSPECTS]]

    @property
    def has_growth(self) -> bool:
        """Whether a later snapshot is needed, to see if some growth goes on or levels off."""
        return any(not growth.is_temporary for nest in self.nests.values() for growth, _ in self.findings(nest))

    @property
    def has_graphs(self) -> bool:
        """Whether a backward call could be using anything that has grown."""
        return any(growth.witnesses for _, growth in self.suspects())

    @property
    def has_seen_work(self) -> bool:
        return any(nest.moment.work for nest in self.judged_nests())

    @property
    def is_undecided(self) -> bool:
        return any(nest.undecided for nest in list(self.nests.values())[-1:])

    @property
    def wants_notes(self) -> bool:
        """Notes are asked for once, of the first snapshot that can give a verdict. Warm-up is over by then."""
        return len(self._latest.summaries) == ENOUGH_RISES + 1

    def has_certain_leak(self, nest: int) -> bool:
        known = self.nests.get(nest)
        return known is not None and any(growth.key in known.announced for growth in known.growths)

    def may_want_proofs(self, nest: int) -> bool:
        """Whether the next snapshot of the nest could show growth, and so must keep an untouched copy for proofs."""
        known = self.nests.get(nest)
        if known is None or len(known.summaries) < ENOUGH_RISES:
            return False
        before, after = (footprint(summary) for summary in known.summaries[-2:])
        rises = (new - old for old, new in zip(before, after, strict=False))
        return bool(known.growths) or any(rise >= thresholds.LEAST_DATA_RATE for rise in rises)

    def add(self, summary: Summary) -> list[Growth]:
        """Take in a snapshot, and return the growths that it should explain while it still exists."""
        self.limits |= summary.limits
        self.free_memory = summary.moment.free_memory
        self._is_provable = self.may_want_proofs(summary.moment.nest)
        self._latest = nest = self.nests.setdefault(summary.moment.nest, NestRecord())
        if nest.summaries and nest.summaries[-1].is_walked != summary.is_walked:  # the two do not compare
            if nest.growths:
                return []
            nest.summaries.clear()
        nest.summaries.append(summary)
        self._stay_bounded()
        # Once --collect frees the cycles they no longer grow, but their cause is still there.
        cycles = [g for g in nest.growths if summary.moment.collections and _is_cycle(nest.drafts.get(g.key))]
        nest.growths = cycles + [g for g in find_growth(nest.summaries) if all(g.key != c.key for c in cycles)]
        decided = {key for growth in nest.growths if not growth.is_temporary for key in (growth.key, *growth.members)}
        nest.undecided = find_undecided(nest.summaries, decided, self.criteria.least_data_rate)
        if not summary.is_walked:
            nest.drafts |= {growth.key: Draft(_UNWALKED) for growth in nest.growths}
            return []
        suspects = sorted(nest.growths, key=lambda growth: growth.is_orphan)[:_MOST_SUSPECTS]
        return [growth for growth in suspects if _needs_explaining(nest, growth)]

    def diagnosed(self, answer: Diagnosed) -> list[Growth]:
        """Take in the latest snapshot's explanations, and return the growths that it should prove."""
        nest = self._latest
        nest.notes += answer.notes
        for growth in nest.growths:
            if growth.key in answer.drafts:
                nest.drafts[growth.key] = answer.drafts[growth.key]
                nest.explained_at[growth.key] = growth.trend.gain, nest.moment
        return self._due_for_proof(nest) if self._is_provable else []

    def proved(self, proofs: Mapping[int, Proof]) -> None:
        steps = Counter({key: loop.iterations for key, loop in self._latest.moment.loops.items()})
        self._latest.proofs |= {key: (proof, steps) for key, proof in proofs.items()}

    def note_ending(self, has_run_out: bool) -> None:
        self._latest.has_run_out = has_run_out

    def forget(self) -> None:
        """Drop what was seen before the program began to mark its own steps."""
        self.nests.clear()

    def counted(self, counted: Counted) -> None:
        if nest := self.nests.get(counted.nest):
            nest.counted[counted.loop] = counted.state

    def saw_backward(self, used: Used) -> None:
        for nest, growth in self.suspects():
            if sum(witness in used.witnesses for witness in growth.witnesses) > MOST * len(growth.witnesses):
                nest.used[growth.key] = max(held for _, held in growth.history)

    def newly_certain(self) -> list[Finding]:
        """Leaks that have gone on for too long to be a span of backpropagation, or a buffer that is still filling."""
        fresh = []
        for nest in self.nests.values():
            for growth, finding in self.findings(nest):
                if growth.key in nest.announced:
                    nest.announced[growth.key] = finding  # for its latest words
                elif finding.severity is Severity.LEAK and self._is_certain(nest, growth, finding):
                    if cause(finding) not in map(cause, nest.announced.values()):
                        fresh.append(finding)
                    nest.announced[growth.key] = finding
        return fresh

    def _is_certain(self, nest: NestRecord, growth: Growth, finding: Finding) -> bool:
        enough_steps = thresholds.CERTAIN_STEPS if growth.outlives_loop else thresholds.CERTAIN_STEPS_WITHIN_PASS
        is_long = growth.trend.steps >= enough_steps and not nest.drafts[growth.key].awaits_backward
        is_urgent = steps_left([finding], self.free_memory)[0] <= thresholds.REPEAT_FACTOR * growth.trend.steps
        return is_long or is_urgent or growth.is_temporary

    def _due_for_proof(self, nest: NestRecord) -> list[Growth]:
        """Each finding is proved at once, again as it grows, and at the end of its loop."""
        moment, measured = nest.moment, {growth.key: growth for growth in nest.growths}
        factor = thresholds.PROVE_AGAIN_AT_END if moment.closing else thresholds.REPEAT_FACTOR

        def is_due(growth: Growth) -> bool:
            step, held = growth.history[-1]
            is_current = step == moment.loops[growth.loop].iterations and held > 0 and not growth.is_temporary
            return is_current and growth.trend.gain >= factor * nest.tried_at.get(growth.key, 0)

        found = (measured[growth.key] for growth, f in self.findings(nest) if f.severity is not Severity.NOTE)
        due = list(filter(is_due, found))[:_MOST_PROOFS]
        nest.tried_at.update({growth.key: growth.trend.gain for growth in due})
        return due

    def _stay_bounded(self) -> None:
        summaries = self._latest.summaries
        if len(summaries) > _MOST_SUMMARIES:
            del summaries[_least_telling(summaries)]
        if len(self.nests) > _MOST_NESTS:
            others = {key: nest for key, nest in self.nests.items() if nest is not self._latest}
            del self.nests[min(others, key=lambda key: (bool(self.findings(others[key])), others[key].importance))]


def _least_telling(summaries: list[Summary]) -> int:
    """The index of the summary that is closest in steps to its neighbours. The first few and the latest few stay."""

    def closeness(index: int) -> float:
        loop = summaries[index].moment.pacer
        before, after = (summaries[near].moment.loops.get(loop) for near in (index - 1, index + 1))
        is_between_its_own = {summaries[near].moment.pacer for near in (index - 1, index + 1)} == {loop}
        return after.iterations / max(before.iterations, 1) if before and after and is_between_its_own else math.inf

    return min(range(ENOUGH_RISES + 1, len(summaries) - _LATEST_KEPT), key=closeness)


def _is_cycle(draft: Draft | None) -> bool:
    return draft is not None and draft.finding.cycle


def _needs_explaining(nest: NestRecord, growth: Growth) -> bool:
    """A growth is explained once, and again when more is known: it has grown by much, or was traced better."""
    if growth.is_orphan and any(draft.absorbs_orphans for draft in nest.drafts.values()):
        return False
    if growth.is_temporary:  # only what is too small to matter, or gone by now, has not been explained
        return False
    if growth.key not in nest.explained_at:
        return True
    (gain, then), now = nest.explained_at[growth.key], nest.moment
    has_line = nest.drafts[growth.key].finding.blame
    if (has_line or growth.is_metered) and not now.is_well_traced:
        return False
    is_seen_better = now.is_well_traced > then.is_well_traced or now.runs_backward > then.runs_backward
    factor = thresholds.EXPLAIN_AGAIN if has_line else thresholds.EXPLAIN_AGAIN_WITHOUT_LINE
    return is_seen_better or growth.trend.gain >= factor * gain
