"""Turns a snapshot's draft into a finding, by adding the rate, the history and the proof."""

from dataclasses import replace

from unleak.device_memory import DeviceUse
from unleak.findings import Finding, Kind, Severity
from unleak.judge.attribution import attributed
from unleak.judge.events import Criteria
from unleak.judge.fingerprints import with_fingerprint
from unleak.judge.growth import per_pass
from unleak.judge.history import for_outer_step, is_enough
from unleak.judge.needed import weigh
from unleak.judge.nests import NestRecord
from unleak.judge.proved import with_proof
from unleak.judge.time_left import steps_left
from unleak.kinds import Trait
from unleak.protocol import Growth
from unleak.sizes import size
from unleak.thresholds.growth import EVERY_STEP_SHARE, LARGE_GAIN
from unleak.thresholds.series import OUTLIER_FACTOR


def findings_of(
    nest: NestRecord, criteria: Criteria, free_memory: dict[str, int], has_finished: bool
) -> list[tuple[Growth, Finding]]:
    """Each explained growth of the nest that is worth reporting, with its finding."""
    findings = []
    for measured in attributed(nest):
        growth = per_pass(measured, nest.moment.loops)
        found = _finished(nest, measured, growth)
        least_rate = for_outer_step(criteria.least_data_rate, nest.steps_in(found))
        is_large = is_enough(growth.trend, least_rate) or nest.gained_since(measured) >= LARGE_GAIN
        finding = weigh(found, growth, nest, steps_left([found], free_memory)[0], has_finished)
        if finding and (is_large or Trait.NEVER_INTENDED in finding.kind.traits):
            findings.append((measured, with_fingerprint(finding, criteria.accepted)))
    return _with_fragments_placed(nest, findings)


def _with_fragments_placed(nest: NestRecord, found: list[tuple[Growth, Finding]]) -> list[tuple[Growth, Finding]]:
    """If the holder that fragments the heap has a finding of its own, the two are one cause, and the graver stands."""
    by_key = {growth.key: (growth, finding) for growth, finding in found}
    for holes, fragmentation in found:
        if (holder := nest.pinning(holes)) is None or (key := holder.key) not in by_key:
            continue
        items, own = by_key[key]
        if own.severity is Severity.LEAK or holes.trend.gain < OUTLIER_FACTOR * items.trend.gain:
            more = f"Its items also fragment malloc's heap, which has added {size(int(holes.trend.gain))} to that."
            by_key[key] = items, replace(own, explanation=f"{own.explanation} {more}")
            del by_key[holes.key]
        elif fragmentation.severity is Severity.LEAK:
            del by_key[key]
    return list(by_key.values())


def cause(finding: Finding) -> object:
    """Equal for findings that one change to the program would cure."""
    is_unheld = finding.kind in (Kind.NATIVE_GROWTH, Kind.FRAGMENTATION) and not (finding.chain or finding.blame)
    memory = max(finding.devices, key=finding.devices.__getitem__, default="") if is_unheld else ""
    return finding.severity, finding.known_leak or finding.blame or finding.kind, memory


def _finished(nest: NestRecord, measured: Growth, growth: Growth) -> Finding:
    """`growth` is `measured`, converted to the steps of the loop in which it leaks."""
    draft = nest.drafts[growth.key]
    chain = list(draft.finding.chain)
    if draft.growing_link is not None and growth.items_per_step:
        link = chain[draft.growing_link]
        pace = _pace(growth.items_per_step, draft.unit) + (" with its siblings" if draft.has_siblings else "")
        chain[draft.growing_link] = replace(link, remark=", ".join(filter(None, (pace, link.remark))))
    finding = replace(
        draft.finding,
        chain=tuple(chain),
        bytes_per_step=round(growth.trend.rate),
        interval=(round(growth.trend.low), round(growth.trend.high)),
        devices=growth.devices,
        loop=nest.loop(growth.loop),
        history=growth.history,
    )
    if growth.row and (use := nest.moment.on_devices.get(growth.device)):
        finding = replace(finding, explanation=f"{finding.explanation} {_three_numbers(use)}")
    if growth.key not in nest.proofs:
        return finding
    proof, steps = nest.proofs[growth.key]
    step = steps[growth.loop] if growth is measured else int(steps[measured.loop] * measured.items_per_step)
    return with_proof(finding, proof, step)


def _three_numbers(use: DeviceUse) -> str:
    counted = "" if use.driver is None else f", and the driver counts {size(use.driver)}"
    return f"At the last snapshot {size(use.allocated)} is allocated and {size(use.reserved)} reserved{counted}."


def _pace(items_per_step: float, unit: str) -> str:
    if items_per_step < EVERY_STEP_SHARE:
        return f"+1 {unit} every {max(2, round(1 / items_per_step)):,} steps"
    count = round(items_per_step)
    return f"+{count:,} {unit}{'s' if count > 1 else ''} per step"
