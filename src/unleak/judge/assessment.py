"""Keeps the snapshots' summaries and explanations, and turns them into a report."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from unleak.findings import Finding, Kind, Report, Severity, Verdict
from unleak.heap.shape import HOST
from unleak.judge.attribution import attributed
from unleak.judge.children import ChildGrowth
from unleak.judge.fingerprints import with_fingerprint
from unleak.judge.growth import find_growth, per_pass
from unleak.judge.needed import weigh
from unleak.judge.nests import NestRecord, watched
from unleak.judge.proved import with_proof
from unleak.judge.reruns import doubt_about_reruns
from unleak.judge.undecided import find_undecided
from unleak.protocol import NATIVE, Counted, Draft, Growth, Moment, Proof, Summary, Used
from unleak.sizes import size
from unleak.thresholds import judging as thresholds
from unleak.thresholds.growth import ACCOUNTED_SHARE
from unleak.thresholds.pacing import FEWEST_STEPS
from unleak.thresholds.series import ENOUGH_RISES

_MOST_SUMMARIES, _LATEST_KEPT = 40, 12
_MOST_NESTS = 12
_MOST_SUSPECTS = 12
_MOST_FINDINGS = _MOST_LOOPS = 6
_ALWAYS_WRONG = (
    Kind.KEPT_GRAPH,
    Kind.GROWING_GRAPH,
    Kind.PENDING_EXPRESSION,
    Kind.KEPT_TAPE,
    Kind.PILED_HOOKS,
    Kind.HIDDEN_CYCLE,
)
_UNWALKED = Finding(
    Severity.GROWTH,
    Kind.NATIVE_GROWTH,
    "The process's memory grows steadily. Only its meters were read, so the holder is unknown.",
    "Run it once with less data in memory, and unleak will name the line.",
)


class Assessment:
    """Its memory is bounded, however long the program runs."""

    def __init__(self, accepted: Collection[str], least_data_rate: int = thresholds.LEAST_DATA_RATE) -> None:
        """`accepted` has the fingerprints of the findings that are to be mere notes."""
        self.free_memory: dict[str, int] = {}
        self.is_over = False  # the program has run to its end
        self._accepted = accepted
        self._least_data_rate = least_data_rate
        self.limits: set[str] = set()
        self._nests: dict[int, NestRecord] = {}

    @property
    def has_growth(self) -> bool:
        """Whether a later look is needed, to see if some growth goes on or levels off."""
        return any(not growth.is_temporary for nest in self._nests.values() for growth, _ in self._findings(nest))

    @property
    def has_seen_work(self) -> bool:
        return any(nest.moment.work and nest.judged_loops() for nest in self._nests.values())

    @property
    def has_snapshot_of_work(self) -> bool:
        return any(nest.moment.work for nest in self._nests.values())

    @property
    def is_undecided(self) -> bool:
        return any(nest.undecided for nest in list(self._nests.values())[-1:])

    def has_certain_leak(self, nest: int) -> bool:
        known = self._nests.get(nest)
        return known is not None and any(growth.key in known.announced for growth in known.growths)

    def add(self, summary: Summary) -> list[Growth]:
        """Take in a snapshot, and return what it should explain while it still exists."""
        self.limits |= summary.limits
        self.free_memory = summary.moment.free_memory
        nest = self._nests.setdefault(summary.moment.nest, NestRecord())
        if nest.summaries and nest.summaries[-1].is_walked != summary.is_walked:  # the two do not compare
            if nest.growths:
                return []
            nest.summaries.clear()
        nest.summaries.append(summary)
        if len(nest.summaries) > _MOST_SUMMARIES:
            del nest.summaries[_least_telling(nest.summaries)]
        if len(self._nests) > _MOST_NESTS:
            others = [key for key, other in self._nests.items() if other is not nest]
            del self._nests[
                min(others, key=lambda key: (bool(self._findings(self._nests[key])), self._nests[key].importance))
            ]
        # Once --collect frees the cycles they no longer grow, but their cause is still there.
        cycles = [g for g in nest.growths if summary.moment.collections and _is_cycle(nest.drafts.get(g.key))]
        nest.growths = cycles + [g for g in find_growth(nest.summaries) if all(g.key != c.key for c in cycles)]
        decided = {key for growth in nest.growths if not growth.is_temporary for key in (growth.key, *growth.members)}
        nest.undecided = find_undecided(nest.summaries, decided, self._least_data_rate)
        if not summary.is_walked:
            nest.drafts[NATIVE] = Draft(_UNWALKED)
            return []
        suspects = sorted(nest.growths, key=lambda growth: growth.is_orphan)[:_MOST_SUSPECTS]
        return [growth for growth in suspects if _needs_explaining(nest, growth)]

    def forget(self) -> None:
        """What was seen before the program began to mark its steps."""
        self._nests.clear()

    def counted(self, counted: Counted) -> None:
        if nest := self._nests.get(counted.nest):
            nest.counted[counted.loop] = counted.state

    def saw_backward(self, used: Used) -> None:
        for nest, growth in self._growths():
            if sum(w in used.witnesses for w in growth.witnesses) > thresholds.USED_SHARE * len(growth.witnesses):
                nest.used[growth.key] = max(held for _, held in growth.history)

    @property
    def has_graphs(self) -> bool:
        """Whether a backward could be using anything that has grown."""
        return any(growth.witnesses for _, growth in self._growths())

    def explained(self, moment: Moment, growth: Growth, draft: Draft) -> None:
        nest = self._nests[moment.nest]
        nest.drafts[growth.key] = draft
        nest.explained_at[growth.key] = growth.trend.gain, moment

    def may_want_proofs(self, nest: int) -> bool:
        """Whether the next snapshot of the nest could show growth, and so must keep an untouched copy ready."""
        known = self._nests.get(nest)
        if known is None or len(known.summaries) < ENOUGH_RISES:
            return False
        before, after = (_footprint(summary) for summary in known.summaries[-2:])
        rises = (new - old for old, new in zip(before, after, strict=False))
        return bool(known.growths) or any(rise > thresholds.PROOF_RISE for rise in rises)

    def to_prove(self, moment: Moment) -> list[Growth]:
        """Each finding at once, again as it grows, and at the end of its loop."""
        nest = self._nests[moment.nest]
        factor = thresholds.PROVE_AGAIN_AT_END if moment.closing else thresholds.PROVE_AGAIN
        raw = {growth.key: growth for growth in nest.growths}
        due = [raw[g.key] for g, f in self._findings(nest) if f.severity is not Severity.NOTE]
        due = [growth for growth in due if not growth.is_temporary]
        is_current = [g for g in due if g.history[-1][0] == moment.loops[g.loop].iterations and g.history[-1][1] > 0]
        due = [g for g in is_current if g.trend.gain >= factor * nest.tried_at.get(g.key, 0)][:_MOST_FINDINGS]
        nest.tried_at.update({growth.key: growth.trend.gain for growth in due})
        return due

    def proved(self, moment: Moment, growth: Growth, proof: Proof) -> None:
        steps = Counter({key: loop.iterations for key, loop in moment.loops.items()})
        self._nests[moment.nest].proofs[growth.key] = proof, steps

    def wants_notes(self, moment: Moment) -> bool:
        """Once, when warm-up is over."""
        return len(self._nests[moment.nest].summaries) == thresholds.NOTES_AT

    def noted(self, moment: Moment, notes: Sequence[Finding]) -> None:
        self._nests[moment.nest].notes += notes

    def newly_certain(self) -> list[Finding]:
        """Leaks that have gone on for too long to be a span of backpropagation or a buffer that fills."""
        fresh = []
        for nest in self._nests.values():
            for growth, finding in self._findings(nest):
                enough_steps = (
                    thresholds.CERTAIN_STEPS if growth.outlives_loop else thresholds.CERTAIN_STEPS_WITHIN_PASS
                )
                is_urgent = steps_left([finding], self.free_memory)[0] <= thresholds.URGENT_FACTOR * growth.trend.steps
                is_long = growth.trend.steps >= enough_steps and not nest.drafts[growth.key].awaits_backward
                is_certain = is_long or is_urgent or growth.is_temporary
                if growth.key in nest.announced:
                    nest.announced[growth.key] = finding  # for its latest words
                elif finding.severity is Severity.LEAK and is_certain:
                    if _cause(finding) not in map(_cause, nest.announced.values()):
                        fresh.append(finding)
                    nest.announced[growth.key] = finding
        return fresh

    def report(self, children: Collection[ChildGrowth]) -> Report | None:
        """None if no loop was seen for long enough."""
        judged = [nest for nest in self._nests.values() if nest.judged_loops()]
        if not judged:
            return None
        main = max(judged, key=lambda nest: nest.importance)
        busiest = max(self._nests.values(), key=lambda nest: nest.importance)
        found = [f for nest in judged for growth, f in self._findings(nest) if _matters(nest, main, growth, f)]
        with_line = [_holder(finding) for finding in found if finding.blame and finding.chain]
        found = [finding for finding in found if finding.blame or _holder(finding) not in with_line]
        direct = [finding for finding in found if any(nest.is_in_its_function(finding) for nest in judged)]
        found = [finding for finding in found if finding in direct or _cause(finding) not in map(_cause, direct)]
        notes = [note for nest in judged for note in self._released(nest)]
        if not any(finding.severity is Severity.LEAK for finding in found):  # or the state is part of the leak
            notes += [note for nest in judged for note in nest.notes]
        loop = main.loop(main.judged_loops()[0])
        found += [with_fingerprint(child.finding(loop, main.period(loop)), self._accepted) for child in children]
        findings = _distinct(found + notes)
        loops = [
            nest.state(key) for nest in (main, *(n for n in judged if n is not main)) for key in nest.judged_loops()
        ]
        evidence = tuple(map(watched, loops[:_MOST_LOOPS]))
        report = Report(Verdict.CLEAN, tuple(findings), loop=loop, limits=tuple(sorted(self.limits)), watched=evidence)
        if busiest.moment.work and not main.moment.work and not any(f.severity is Severity.LEAK for f in findings):
            loop = busiest.loop(busiest.moment.pacer)  # the loops that were judged only set things up for it
            reason = f"Too few steps: `{loop.location.source}` ran {loop.steps}. Let it run for {FEWEST_STEPS} or more."
            return Report(Verdict.INCONCLUSIVE, reason=reason, loop=loop, limits=report.limits)
        if findings and findings[0].severity is not Severity.NOTE:
            report = replace(report, verdict=Verdict(findings[0].severity.value), loop=findings[0].loop)
            growing = [f for f in findings if f.severity is not Severity.NOTE and f.loop == report.loop]
            steps, device = steps_left(growing, self.free_memory)
            if steps < math.inf and findings[0].kind is not Kind.WAITING_CYCLE:
                loops_nest = next(
                    nest for nest in judged if any(nest.loop(k) == report.loop for k in nest.moment.loops)
                )
                seconds = int(steps * loops_nest.period(report.loop or loop))
                report = replace(report, steps_left=int(steps), seconds_left=seconds, runs_out_on=device)
        elif reason := self._doubt(main):
            report = replace(report, verdict=Verdict.INCONCLUSIVE, reason=reason)
        return report

    def _doubt(self, main: NestRecord) -> str:
        """Why a run without findings cannot be called clean, if it cannot."""
        for nest, growth in self._growths():
            is_unexplained = not (growth.key in nest.drafts or growth.is_temporary)
            if is_unexplained and growth.trend.rate >= self._least_data_rate:
                return "Memory grows, but the snapshot that should have explained it failed. Run it again."
        for undecided in main.undecided:
            loop, trend = main.loop(undecided.loop), undecided.trend
            subject = f"`{undecided.path}`" if undecided.path else "Memory that no Python object holds"
            steps = max(loop.steps + int(trend.steps), ENOUGH_RISES + 1)
            return (
                f"{subject} gained {size(int(trend.gain))} in the last {int(trend.steps):,} steps of "
                f"`{loop.location.source}`, and it is too soon to tell whether that goes on. "
                f"Let it run for {steps:,} steps or more."
            )
        return doubt_about_reruns(self._nests.values(), self._least_data_rate)

    def _growths(self) -> list[tuple[NestRecord, Growth]]:
        return [(nest, growth) for nest in self._nests.values() for growth in nest.growths[:_MOST_SUSPECTS]]

    def _findings(self, nest: NestRecord) -> list[tuple[Growth, Finding]]:
        findings = []
        for measured in attributed(nest):
            growth = per_pass(measured, nest.moment.loops)
            found = self._finish(nest, measured, growth)
            is_large = found.bytes_per_step >= self._least_data_rate * nest.steps_in(found)
            finding = weigh(found, growth, nest, steps_left([found], self.free_memory)[0], self.is_over)
            if finding and (is_large or finding.kind in _ALWAYS_WRONG):
                findings.append((measured, with_fingerprint(finding, self._accepted)))
        return findings

    def _finish(self, nest: NestRecord, measured: Growth, growth: Growth) -> Finding:
        """`growth` is `measured` in the steps at which it leaks."""
        draft = nest.drafts[growth.key]
        chain = list(draft.finding.chain)
        if draft.growing_link is not None and growth.items_per_step:
            link = chain[draft.growing_link]
            pace = _pace(growth.items_per_step, draft.unit) + (" with its siblings" if draft.has_siblings else "")
            remark = ", ".join(filter(None, (pace, link.remark)))
            chain[draft.growing_link] = replace(link, remark=remark)
        finding = replace(
            draft.finding,
            chain=tuple(chain),
            bytes_per_step=round(growth.trend.rate),
            interval=(round(growth.trend.low), round(growth.trend.high)),
            devices=growth.devices,
            loop=nest.loop(growth.loop),
            history=growth.history,
        )
        if growth.key in nest.proofs:
            proof, steps = nest.proofs[growth.key]
            step = steps[growth.loop] if growth is measured else int(steps[measured.loop] * measured.items_per_step)
            finding = with_proof(finding, proof, step)
        return finding

    def _released(self, nest: NestRecord) -> list[Finding]:
        """What was announced as a leak and then went away is owed a word."""
        standing = {growth.key for growth, _ in self._findings(nest)}
        standing |= {key for growth in nest.growths if growth.key in standing for key in growth.gains}
        return [
            replace(finding, severity=Severity.NOTE, explanation=f"{finding.explanation} It later stopped growing.")
            for key, finding in nest.announced.items()
            if key not in standing and not (standing and finding.kind is Kind.NATIVE_GROWTH)  # now given to a holder
        ]


def steps_left(findings: list[Finding], free_memory: dict[str, int]) -> tuple[float, str]:
    """On the device that fills up first."""
    rates = sum((Counter(finding.devices) for finding in findings), Counter[str]())
    left = [(free / rates[device], device) for device, free in free_memory.items() if rates[device]]
    return min(left, default=(math.inf, HOST))


def _least_telling(summaries: list[Summary]) -> int:
    """The one that is closest to its neighbours, by its own loop's steps. The first few and the latest few stay."""

    def closeness(index: int) -> float:
        loop = summaries[index].moment.pacer
        before, after = (summaries[near].moment.loops.get(loop) for near in (index - 1, index + 1))
        is_between_its_own = {summaries[near].moment.pacer for near in (index - 1, index + 1)} == {loop}
        return after.iterations / max(before.iterations, 1) if before and after and is_between_its_own else math.inf

    return min(range(ENOUGH_RISES + 1, len(summaries) - _LATEST_KEPT), key=closeness)


def _footprint(summary: Summary) -> list[int]:
    return [sum(site.total for site in summary.sites.values() if site.parent is None), *summary.unexplained.values()]


def _is_cycle(draft: Draft | None) -> bool:
    return draft is not None and draft.finding.cycle


def _needs_explaining(nest: NestRecord, growth: Growth) -> bool:
    """Once, and again when more is known: it has grown by much, or was seen better."""
    if growth.is_orphan and any(draft.absorbs_orphans for draft in nest.drafts.values()):
        return False
    if growth.is_temporary:  # only what is too small to matter, or gone by now, has not been explained
        return False
    if growth.key not in nest.explained_at:
        return True
    (gain, then), now = nest.explained_at[growth.key], nest.moment
    has_line = nest.drafts[growth.key].finding.blame or growth.key == NATIVE
    if has_line and not now.is_well_traced:
        return False
    is_seen_better = now.is_well_traced > then.is_well_traced or now.runs_backward > then.runs_backward
    factor = thresholds.EXPLAIN_AGAIN if has_line else thresholds.EXPLAIN_AGAIN_WITHOUT_LINE
    return is_seen_better or growth.trend.gain >= factor * gain


def _matters(nest: NestRecord, main: NestRecord, growth: Growth, finding: Finding) -> bool:
    """Loops that only set things up are meant to store data, and a small leak in one has ended with it."""
    if not (nest.moment.work or _has_gained(nest, growth)):
        return False
    if nest is main or (nest.is_in_its_function(finding) and main.state(main.moment.pacer).is_call):
        return True
    is_alike = bool(nest.moment.work) or not main.moment.work
    least_seconds = thresholds.MAJOR_TIME_SHARE * main.moment.idle_machine_seconds
    is_long = is_alike and nest.moment.idle_machine_seconds >= least_seconds
    if finding.severity is Severity.LEAK and (finding.kind is not Kind.NATIVE_GROWTH or nest.moment.work):
        return is_long or growth.trend.gain >= thresholds.MAJOR_GAIN
    is_later = nest.moment.nest > main.moment.nest  # and so sets nothing up for the main one
    return is_later and (is_long or (bool(nest.moment.work) and growth.trend.gain >= thresholds.MAJOR_DATA))


def _has_gained(nest: NestRecord, growth: Growth) -> bool:
    """Or else objects have only moved there from another place, as the tasks of an event loop do when it closes."""
    for sizes in zip(*map(_footprint, nest.summaries), strict=False):
        if max(map(operator.sub, sizes, itertools.accumulate(sizes, min))) >= ACCOUNTED_SHARE * growth.trend.gain:
            return True
    return False


def _cause(finding: Finding) -> object:
    return finding.severity, finding.known_leak or finding.blame or finding.kind


def _holder(finding: Finding) -> object:
    """Loops in different threads see one holder grow, and only one of them may have run its line."""
    return finding.severity, finding.kind, [(link.via, link.object) for link in finding.chain]


def _distinct(findings: list[Finding]) -> list[Finding]:
    """One finding for each cause, the gravest and largest first."""
    causes: dict[object, Finding] = {}
    for finding in sorted(findings, key=lambda f: (list(Severity).index(f.severity), -f.bytes_per_step)):
        cause = _cause(finding)
        first = causes.setdefault(cause, finding)
        if first is not finding and first.loop == finding.loop:
            devices = {d: first.devices.get(d, 0) + finding.devices.get(d, 0) for d in first.devices | finding.devices}
            one, other = first.interval, finding.interval
            causes[cause] = replace(
                first,
                bytes_per_step=first.bytes_per_step + finding.bytes_per_step,
                devices=devices,
                interval=one and other and (one[0] + other[0], one[1] + other[1]),
            )
    return sorted(causes.values(), key=lambda f: (list(Severity).index(f.severity), -f.bytes_per_step))[:_MOST_FINDINGS]


def _pace(items_per_step: float, unit: str) -> str:
    if items_per_step < 0.75:
        return f"+1 {unit} every {max(2, round(1 / items_per_step)):,} steps"
    count = round(items_per_step)
    return f"+{count:,} {unit}{'s' if count > 1 else ''} per step"
