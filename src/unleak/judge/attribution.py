"""Adds untraceable growth, which is in native memory or in orphans, to the leak most likely to own it."""

from dataclasses import replace

from unleak.findings import Kind
from unleak.heap.shape import HOST
from unleak.judge.nests import NestRecord
from unleak.protocol import NATIVE, RESIDENT, Growth
from unleak.thresholds import judging as thresholds
from unleak.thresholds.growth import MOST


def attributed(nest: NestRecord) -> list[Growth]:
    """The explained growths, with the untraceable growth added to its owner."""
    shares = [(growth, nest.drafts[growth.key].real_share) for growth in nest.growths if growth.key in nest.drafts]
    explained = [growth if share == 1 else _scaled(growth, share) for growth, share in shares if share]
    orphans = [growth for growth in nest.growths if growth.is_orphan]
    for owner in explained:
        others = [orphan for orphan in orphans if orphan.key != owner.key]
        is_absorbing = nest.drafts[owner.key].absorbs_orphans
        if extra := (_rate(nest, owner, others) if is_absorbing else _freed_with_it(nest, owner, others)):
            return [_plus(g, extra) if g is owner else g for g in explained if g is owner or not g.is_orphan]
    native = [growth for growth in orphans if growth.key == NATIVE]
    visible = [growth for growth in explained if growth.key != NATIVE]
    if owner_of_native := next((growth for growth in visible if nest.drafts[growth.key].hides_memory), None):
        return [_plus(g, _rate(nest, g, native)) if g is owner_of_native else g for g in visible]
    return [growth for growth in explained if not _is_overhead(nest, growth, explained)]


def _is_overhead(nest: NestRecord, growth: Growth, explained: list[Growth]) -> bool:
    """Whether it has no holder to name, and is small beside the rest. Allocators and extensions add to any leak."""
    finding = nest.drafts[growth.key].finding
    is_nameless = growth.key == NATIVE or (finding.kind is Kind.NATIVE_GROWTH and finding.blame is None)
    rest = sum(other.trend.gain for other in explained if other is not growth)
    gain = growth.trend.rate * growth.trend.steps
    # Buffers that a queue of kernels has yet to write are not resident. They become so at the queue's own pace.
    is_unwritten = growth.key == NATIVE and nest.summaries[-1].unexplained.get(RESIDENT, 0) < 0
    if is_unwritten and gain < sum(other.history[-1][1] for other in explained if other is not growth):
        return True
    return is_nameless and gain < MOST * rest and growth is not explained[0]


def _freed_with_it(nest: NestRecord, growth: Growth, orphans: list[Growth]) -> float:
    """How much of the orphans' rate a cut of this holder has freed too, if that is most of it."""
    if growth.key not in nest.proofs:
        return 0
    proof, rate = nest.proofs[growth.key][0], _rate(nest, growth, [_as_proved(nest, orphan) for orphan in orphans])
    surplus = (proof.freed / max(proof.expected, 1) - 1) * growth.trend.rate
    if proof.diagnosis and not orphans:  # total memory was too unsteady to show the rest of this cache
        return max(surplus, 0) if growth.key != NATIVE else 0
    is_large = rate >= thresholds.ORPHANS_RATE_SHARE * growth.trend.rate
    return min(surplus, rate) if is_large and surplus >= MOST * rate else 0


def _as_proved(nest: NestRecord, growth: Growth) -> Growth:
    """Cap the rate at what the proof freed, since resident memory can rise by much more than its holder keeps."""
    proof, steps = nest.proofs.get(growth.key, (None, None))
    if not (proof and steps and proof.hidden_holder):
        return growth
    return _scaled(growth, min(proof.freed / max(steps[growth.loop], 1) / growth.trend.rate, 1))


def _rate(nest: NestRecord, growth: Growth, others: list[Growth]) -> float:
    """The summed rate of `others`, per step of the loop of `growth`."""
    loops = nest.moment.loops
    return sum(other.trend.rate * loops[other.loop].iterations for other in others) / loops[growth.loop].iterations


def _scaled(growth: Growth, share: float) -> Growth:
    return replace(
        growth,
        trend=growth.trend.scaled(share),
        devices={device: round(rate * share) for device, rate in growth.devices.items()},
        history=tuple((step, round(held * share)) for step, held in growth.history),
    )


def _plus(growth: Growth, extra: float) -> Growth:
    devices = growth.devices | {HOST: growth.devices[HOST] + round(extra)}
    start = growth.history[0 if growth.key == NATIVE else growth.trend.start][0]
    history = tuple((step, held + round(extra * max(step - start, 0))) for step, held in growth.history)
    rate, low, high = (value + extra for value in (growth.trend.rate, growth.trend.low, growth.trend.high))
    trend = growth.trend._replace(rate=rate, low=low, high=high)
    return replace(growth, trend=trend, devices=devices, history=history)
