"""Keeps the snapshots' summaries and explanations, and turns them into a report."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from unleak.diagnosis import advice
from unleak.diagnosis.children import ChildGrowth
from unleak.diagnosis.explain import Draft
from unleak.diagnosis.fingerprints import with_fingerprint
from unleak.diagnosis.growth import NATIVE, Growth, all_series, find_growth, per_pass
from unleak.diagnosis.proof import Proof
from unleak.diagnosis.proved import with_proof
from unleak.diagnosis.snapshot import Moment, Summary
from unleak.diagnosis.trend import ENOUGH_RISES
from unleak.findings import Finding, Kind, Loop, Report, Severity, Verdict
from unleak.heap.shape import HOST

_MOST_SUMMARIES = 28
_NOTES_AT = 4
_MOST_NESTS = 12
_MOST_SUSPECTS = 12
_MOST_FINDINGS = 6
_LEAST_DATA_RATE = 1_024  # logging a few numbers at every step is no finding
_ALWAYS_WRONG = (
    Kind.KEPT_GRAPH,
    Kind.GROWING_GRAPH,
    Kind.PENDING_EXPRESSION,
    Kind.KEPT_TAPE,
    Kind.PILED_HOOKS,
    Kind.HIDDEN_CYCLE,
)
_LEAST_RISE = 1_000
_LARGE = 100_000_000


@dataclass
class _Nest:
    summaries: list[Summary] = field(default_factory=list)
    growths: list[Growth] = field(default_factory=list)
    drafts: dict[int, Draft] = field(default_factory=dict)
    explained_at: dict[int, tuple[float, Moment]] = field(default_factory=dict)  # with the gain at the time
    proofs: dict[int, tuple[Proof, Counter[int]]] = field(default_factory=dict)  # with each loop's step then
    tried_at: dict[int, float] = field(default_factory=dict)  # the gain at the latest attempt at a proof
    announced: dict[int, Finding] = field(default_factory=dict)
    notes: list[Finding] = field(default_factory=list)

    @property
    def moment(self) -> Moment:
        return self.summaries[-1].moment

    @property
    def importance(self) -> tuple[int, float]:
        return self.moment.work, self.moment.seconds

    def loop(self, key: int) -> Loop:
        state = self.moment.loops[key]
        return Loop(state.location, state.iterations)

    def steps_in(self, finding: Finding) -> float:
        """A few kilobytes of data for each epoch are as harmless as a few bytes for each of its steps."""
        if finding.severity is Severity.LEAK or finding.loop is None:
            return 1
        return max(loop.iterations for loop in self.moment.loops.values()) / max(finding.loop.steps, 1)

    def step_loop(self) -> Loop | None:
        """The loop with the most iterations per pass, of those that have been seen for long enough."""
        judged = [series for series in all_series(self.summaries) if series.is_long_enough]
        best = max(judged, key=lambda series: (series.state.steps_per_pass, -series.depth), default=None)
        return best and self.loop(best.loop)


class Assessment:
    """Its memory is bounded, however long the program runs."""

    def __init__(self, accepted: Collection[str]) -> None:
        """`accepted` has the fingerprints of the findings that are to be mere notes."""
        self.free_memory: dict[str, int] = {}
        self._accepted = accepted
        self.limits: set[str] = set()
        self._nests: dict[int, _Nest] = {}

    @property
    def has_growth(self) -> bool:
        """Whether a later look is needed, to see if some growth goes on or levels off."""
        return any(self._findings(nest) for nest in self._nests.values())

    def has_certain_leak(self, nest: int) -> bool:
        known = self._nests.get(nest)
        return known is not None and any(growth.key in known.announced for growth in known.growths)

    def add(self, summary: Summary) -> list[Growth]:
        """Take in a snapshot, and return what it should explain while it still exists."""
        self.limits |= summary.limits
        self.free_memory = summary.moment.free_memory
        nest = self._nests.setdefault(summary.moment.nest, _Nest())
        if nest.summaries and nest.summaries[-1].is_walked != summary.is_walked:  # the two do not compare
            if nest.growths:
                return []
            nest.summaries.clear()
        nest.summaries.append(summary)
        if len(nest.summaries) > _MOST_SUMMARIES:
            del nest.summaries[_MOST_SUMMARIES // 2]
        if len(self._nests) > _MOST_NESTS:
            others = [key for key, other in self._nests.items() if other is not nest]
            del self._nests[
                min(others, key=lambda key: (bool(self._findings(self._nests[key])), self._nests[key].importance))
            ]
        # Once --collect frees the cycles they no longer grow, but their cause is still there.
        cycles = [g for g in nest.growths if summary.moment.collections and _is_cycle(nest.drafts.get(g.key))]
        nest.growths = cycles + [g for g in find_growth(nest.summaries) if all(g.key != c.key for c in cycles)]
        if not summary.is_walked:
            nest.drafts[NATIVE] = Draft(Finding(Severity.GROWTH, Kind.NATIVE_GROWTH, *advice.unwalked_growth()))
            return []
        suspects = sorted(nest.growths, key=lambda growth: growth.is_stray)[:_MOST_SUSPECTS]
        return [growth for growth in suspects if _needs_explaining(nest, growth)]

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
        return bool(known.growths) or any(new > old + _LEAST_RISE for old, new in zip(before, after, strict=False))

    def to_prove(self, moment: Moment) -> list[Growth]:
        """Each finding at once, again as it grows, and at the end of its loop."""
        nest = self._nests[moment.nest]
        factor = 1.1 if moment.closing else 4
        raw = {growth.key: growth for growth in nest.growths}
        due = [raw[g.key] for g, f in self._findings(nest) if f.severity is not Severity.NOTE]
        is_current = [g for g in due if g.history[-1][0] == moment.loops[g.loop].iterations and g.history[-1][1] > 0]
        due = [g for g in is_current if g.trend.gain >= factor * nest.tried_at.get(g.key, 0)][:_MOST_FINDINGS]
        nest.tried_at.update({growth.key: growth.trend.gain for growth in due})
        return due

    def proved(self, moment: Moment, growth: Growth, proof: Proof) -> None:
        steps = Counter({key: loop.iterations for key, loop in moment.loops.items()})
        self._nests[moment.nest].proofs[growth.key] = proof, steps

    def wants_notes(self, moment: Moment) -> bool:
        """Once, when warm-up is over."""
        return len(self._nests[moment.nest].summaries) == _NOTES_AT

    def noted(self, moment: Moment, notes: list[Finding]) -> None:
        self._nests[moment.nest].notes += notes

    def newly_certain(self) -> list[Finding]:
        """Leaks that have gone on for too long to be a span of backpropagation or a buffer that fills."""
        fresh = []
        for nest in self._nests.values():
            for growth, finding in self._findings(nest):
                enough_steps = 40 if growth.outlives_loop else 500
                is_urgent = steps_left([finding], self.free_memory)[0] <= 4 * growth.trend.steps
                is_certain = growth.trend.steps >= enough_steps or is_urgent
                if growth.key in nest.announced:
                    nest.announced[growth.key] = finding  # for its latest words
                elif finding.severity is Severity.LEAK and is_certain:
                    if _cause(finding) not in map(_cause, nest.announced.values()):
                        fresh.append(finding)
                    nest.announced[growth.key] = finding
        return fresh

    def report(self, children: Collection[ChildGrowth]) -> Report | None:
        """None if no loop was seen for long enough."""
        judged = [nest for nest in self._nests.values() if nest.step_loop()]
        if not judged:
            return None
        main = max(judged, key=lambda nest: nest.importance)
        found = [f for nest in judged for growth, f in self._findings(nest) if _matters(nest, main, growth, f)]
        notes = [note for nest in judged for note in self._released(nest)]
        if not any(finding.severity is Severity.LEAK for finding in found):  # or the state is part of the leak
            notes += [note for nest in judged for note in nest.notes]
        loop = main.step_loop()
        assert loop
        period = main.moment.seconds / loop.steps
        found += [with_fingerprint(child.finding(loop, period), self._accepted) for child in children]
        findings = _distinct(found + notes)
        report = Report(Verdict.CLEAN, tuple(findings), loop=loop, limits=tuple(sorted(self.limits)))
        if findings and findings[0].severity is not Severity.NOTE:
            report = replace(report, verdict=Verdict(findings[0].severity.value), loop=findings[0].loop)
            growing = [f for f in findings if f.severity is not Severity.NOTE and f.loop == report.loop]
            steps, device = steps_left(growing, self.free_memory)
            if steps < math.inf and findings[0].kind is not Kind.WAITING_CYCLE:
                report = replace(report, steps_left=int(steps), runs_out_on=device)
        return report

    def unexplained(self) -> bool:
        """Whether something grew that no snapshot managed to explain."""
        growths = ((nest, growth) for nest in self._nests.values() for growth in nest.growths[:_MOST_SUSPECTS])
        return any(g.key not in nest.drafts and g.trend.rate >= _LEAST_DATA_RATE for nest, g in growths)

    def _findings(self, nest: _Nest) -> list[tuple[Growth, Finding]]:
        findings = [(growth, self._finish(nest, growth, nest.drafts[growth.key])) for growth in _attributed(nest)]
        return [
            (growth, with_fingerprint(finding, self._accepted))
            for growth, finding in findings
            if finding.kind in _ALWAYS_WRONG or finding.bytes_per_step >= _LEAST_DATA_RATE * nest.steps_in(finding)
        ]

    def _finish(self, nest: _Nest, growth: Growth, draft: Draft) -> Finding:
        measured, growth = growth, per_pass(growth, nest.moment.loops)
        chain = list(draft.finding.chain)
        if draft.growing_link is not None and growth.items_per_step:
            link = chain[draft.growing_link]
            remark = ", ".join(filter(None, (_pace(growth.items_per_step, draft.unit), link.remark)))
            chain[draft.growing_link] = replace(link, remark=remark)
        finding = replace(
            draft.finding,
            chain=tuple(chain),
            bytes_per_step=round(growth.trend.rate),
            devices=growth.devices,
            loop=nest.loop(growth.loop),
            history=growth.history,
        )
        if growth.key in nest.proofs:
            proof, steps = nest.proofs[growth.key]
            step = steps[growth.loop] if growth is measured else int(steps[measured.loop] * measured.items_per_step)
            finding = with_proof(finding, proof, step)
        if draft.room is None or not growth.items_per_step:
            return finding
        full_size = draft.room * growth.trend.rate / growth.items_per_step
        explanation = (
            f"{finding.explanation} It stops growing at {draft.room:,} items, about {full_size / 1e6:,.1f} MB."
        )
        steps_to_fill = draft.room / growth.items_per_step
        if finding.severity is Severity.LEAK:
            is_harmful = full_size >= _LARGE
        else:
            is_harmful = steps_to_fill >= steps_left([finding], self.free_memory)[0]
        return replace(finding, explanation=explanation, severity=finding.severity if is_harmful else Severity.NOTE)

    def _released(self, nest: _Nest) -> list[Finding]:
        """What was announced as a leak and then went away is owed a word."""
        standing = {growth.key for growth, _ in self._findings(nest)}
        return [
            replace(finding, severity=Severity.NOTE, explanation=f"{finding.explanation} It later stopped growing.")
            for key, finding in nest.announced.items()
            if key not in standing
        ]


def steps_left(findings: list[Finding], free_memory: dict[str, int]) -> tuple[float, str]:
    """On the device that fills up first."""
    rates = sum((Counter(finding.devices) for finding in findings), Counter[str]())
    left = [(free / rates[device], device) for device, free in free_memory.items() if rates[device]]
    return min(left, default=(math.inf, HOST))


def _footprint(summary: Summary) -> list[int]:
    return [sum(site.total for site in summary.sites.values() if site.parent is None), *summary.unexplained.values()]


def _is_cycle(draft: Draft | None) -> bool:
    return draft is not None and draft.finding.cycle


def _attributed(nest: _Nest) -> list[Growth]:
    """The explained growths, with what only the meters show given to the one that probably holds it."""
    explained = [growth for growth in nest.growths if growth.key in nest.drafts]
    strays = [growth for growth in nest.growths if growth.is_stray]
    absorbers = (g for g in explained if nest.drafts[g.key].absorbs_strays or _took_with_it(nest, g, strays))
    if host := next(absorbers, None):
        return [_plus(g, strays) if g is host else g for g in explained if not g.is_stray]
    native = [growth for growth in strays if growth.key == NATIVE]
    visible = [growth for growth in explained if growth.key != NATIVE]
    if host := next((growth for growth in visible if nest.drafts[growth.key].hides_memory), None):
        return [_plus(growth, native) if growth is host else growth for growth in visible]
    is_overhead = native and native[0].trend.rate * native[0].trend.steps < 0.5 * sum(
        growth.trend.gain for growth in visible
    )
    return visible if is_overhead else explained


def _took_with_it(nest: _Nest, growth: Growth, strays: list[Growth]) -> bool:
    """Whether cutting this holder also freed what seemed to have none."""
    if growth.is_stray or not strays or growth.key not in nest.proofs:
        return False
    proof, stray_rate = nest.proofs[growth.key][0], sum(stray.trend.rate for stray in strays)
    return (
        stray_rate >= 0.5 * growth.trend.rate
        and proof.freed / proof.expected >= 1 + 0.6 * stray_rate / growth.trend.rate
    )


def _needs_explaining(nest: _Nest, growth: Growth) -> bool:
    """Once, and again when more is known: it has grown tenfold, or doubled and had no line, or was seen better."""
    if growth.is_stray and any(draft.absorbs_strays for draft in nest.drafts.values()):
        return False
    if growth.key not in nest.explained_at:
        return True
    (gain, then), now = nest.explained_at[growth.key], nest.moment
    has_line = nest.drafts[growth.key].finding.blame or growth.key == NATIVE
    if has_line and not now.is_well_traced:
        return False
    is_seen_better = now.is_well_traced > then.is_well_traced or now.runs_backward > then.runs_backward
    return is_seen_better or growth.trend.gain >= (10 if has_line else 2) * gain


def _matters(nest: _Nest, main: _Nest, growth: Growth, finding: Finding) -> bool:
    """Loops that only set things up are meant to store data, and a small leak in one has ended with it."""
    if nest is main:
        return True
    is_major = growth.trend.gain >= 1_000_000 or nest.moment.seconds >= 0.2 * main.moment.seconds
    is_data = finding.severity is not Severity.LEAK or (finding.kind is Kind.NATIVE_GROWTH and not nest.moment.work)
    return is_major and not is_data


def _cause(finding: Finding) -> object:
    return finding.severity, finding.known_leak or finding.blame or finding.kind


def _distinct(findings: list[Finding]) -> list[Finding]:
    """One finding for each cause, the gravest and largest first."""
    causes: dict[object, Finding] = {}
    for finding in sorted(findings, key=lambda f: (list(Severity).index(f.severity), -f.bytes_per_step)):
        cause = _cause(finding)
        first = causes.setdefault(cause, finding)
        if first is not finding and first.loop == finding.loop:
            devices = {d: first.devices.get(d, 0) + finding.devices.get(d, 0) for d in first.devices | finding.devices}
            causes[cause] = replace(
                first, bytes_per_step=first.bytes_per_step + finding.bytes_per_step, devices=devices
            )
    return sorted(causes.values(), key=lambda f: (list(Severity).index(f.severity), -f.bytes_per_step))[:_MOST_FINDINGS]


def _plus(growth: Growth, others: list[Growth]) -> Growth:
    extra = sum(other.trend.rate for other in others if other.loop == growth.loop)
    devices = growth.devices | {HOST: growth.devices[HOST] + round(extra)}
    start = growth.history[growth.trend.start][0]
    history = tuple((step, held + round(extra * max(step - start, 0))) for step, held in growth.history)
    return replace(
        growth, trend=growth.trend._replace(rate=growth.trend.rate + extra), devices=devices, history=history
    )


def _pace(items_per_step: float, unit: str) -> str:
    if items_per_step < 0.75:
        return f"+1 {unit} every {max(2, round(1 / items_per_step)):,} steps"
    count = round(items_per_step)
    return f"+{count:,} {unit}{'s' if count > 1 else ''} per step"
