"""Adds untraceable growth, which is in native memory or in orphans, to the leak most likely to own it."""

from collections import Counter
from dataclasses import replace

from unleak.device_memory import Portion
from unleak.findings import Kind, Severity
from unleak.heap.shape import HOST
from unleak.host_memory import FRAGMENTS, OUTSIDE, RESIDENT, SEGMENTS
from unleak.judge.nests import NestRecord
from unleak.kinds import Trait
from unleak.protocol import Growth
from unleak.thresholds import judging as thresholds
from unleak.thresholds.diagnosis import SMALLEST_PAYLOAD
from unleak.thresholds.growth import LARGE_GAIN, MOST


def attributed(nest: NestRecord) -> list[Growth]:
    """The explained growths, with the untraceable growth added to its owner."""
    shares = [(growth, nest.drafts[growth.key].real_share) for growth in nest.growths if growth.key in nest.drafts]
    explained = [growth if share == 1 else _scaled(growth, share) for growth, share in shares if share]
    explained = _with_orphans_owned(nest, explained) or _with_native_owned(nest, explained) or explained
    return [growth for growth in explained if not _is_overhead(nest, growth, explained)]


def _with_orphans_owned(nest: NestRecord, explained: list[Growth]) -> list[Growth]:
    orphans = [growth for growth in nest.growths if growth.is_orphan]
    for owner in explained:
        others = [orphan for orphan in orphans if orphan.key != owner.key]
        is_absorbing = nest.drafts[owner.key].absorbs_orphans
        if extra := (_rate(nest, owner, others) if is_absorbing else _freed_with_it(nest, owner, others)):
            return [_plus(g, extra, others) if g is owner else g for g in explained if g is owner or not g.is_orphan]
    return []


def _with_native_owned(nest: NestRecord, explained: list[Growth]) -> list[Growth]:
    """What a holder hides is on its own devices, and on the host only if it has none."""
    owner = next((g for g in explained if not g.is_metered and nest.drafts[g.key].hides_memory), None)
    if owner is None:
        return []
    devices = owner.devices.keys() - {HOST} or {HOST}
    native = [growth for growth in nest.growths if growth.is_metered and growth.is_orphan and growth.device in devices]
    others = [growth for growth in explained if all(growth.key != hidden.key for hidden in native)]
    return [_plus(g, _rate(nest, g, native), native) if g is owner else g for g in others]


def _is_overhead(nest: NestRecord, growth: Growth, explained: list[Growth]) -> bool:
    """Whether it has no holder to name, and is small beside the rest in the same memory."""
    others = [other for other in explained if other is not growth]
    if growth.device != HOST:
        return _is_devices_overhead(nest, growth, others)
    if growth.row in (FRAGMENTS, SEGMENTS):
        # Holes that no holder is seen to pin may be any other leak's.
        return growth.row == FRAGMENTS and not nest.pinning(growth) and growth.trend.gain < _gain_on(HOST, others)
    others = [other for other in others if other.row != FRAGMENTS]
    finding = nest.drafts[growth.key].finding
    is_nameless = growth.is_metered or (finding.kind is Kind.NATIVE_GROWTH and finding.blame is None)
    gain = growth.trend.rate * growth.trend.steps
    # Buffers that a queue of kernels has yet to write are not resident. They become so at the queue's own pace.
    is_unwritten = growth.is_metered and nest.summaries[-1].unexplained.get(RESIDENT, 0) < 0
    if is_unwritten and gain < sum(other.history[-1][1] * _share_on(HOST, other) for other in others):
        return True
    # Allocators and extensions add to any leak. A thread has a stack, and much native state if it uses a GPU.
    has_threads = any(nest.drafts[other.key].finding.kind is Kind.STRANDED_THREAD for other in others)
    share = 1 if has_threads else thresholds.BOOKKEEPING_SHARE
    estimated = sum(other.trend.gain * _estimated_share(nest, other) for other in others)
    rest = estimated + share * (sum(other.trend.gain for other in others) - estimated)
    is_certain = growth.row == OUTSIDE and gain >= LARGE_GAIN and not has_threads
    return is_nameless and gain < MOST * rest and growth is not explained[0] and not is_certain


def _estimated_share(nest: NestRecord, growth: Growth) -> float:
    """Of a growth: what is on the host and may have more behind it than the walk sees. Large plain items do not."""
    finding = nest.drafts[growth.key].finding
    if growth.row:
        return 0.0
    if finding.kind not in (Kind.STORED_DATA, Kind.PINNED_BASE) or finding.library or growth.is_orphan:
        return _share_on(HOST, growth)
    objects_per_byte = sum(gain.objects for gain in growth.gains.values()) / max(growth.trend.gain, 1)
    items_per_byte = growth.items_per_step / growth.trend.rate  # numbers count as part of their container
    return min(_share_on(HOST, growth), SMALLEST_PAYLOAD * max(objects_per_byte, items_per_byte))


def _is_devices_overhead(nest: NestRecord, growth: Growth, others: list[Growth]) -> bool:
    """A GPU's counters are exact, so only free blocks and what a graph saves out of sight come with another leak."""
    gain, held = growth.trend.rate * growth.trend.steps, [other for other in others if other.part != Portion.CACHE]
    if growth.part == Portion.IN_USE:
        graphs = [other for other in others if Trait.GRAPH in nest.drafts[other.key].finding.kind.traits]
        return gain < MOST * _gain_on(growth.device, graphs)
    is_private = growth.part == Portion.CACHE and nest.drafts[growth.key].finding.severity is Severity.LEAK
    if is_private or growth.part == Portion.OUTSIDE:  # the allocator cannot reuse either for the other leak
        return False
    rest, use = _gain_on(growth.device, held), nest.moment.on_devices[growth.device]
    return rest > 0 and gain < max(rest, thresholds.CARD_SHARE * use.capacity)


def _gain_on(device: str, growths: list[Growth]) -> float:
    return sum(growth.trend.gain * _share_on(device, growth) for growth in growths)


def _share_on(device: str, growth: Growth) -> float:
    total = sum(growth.devices.values())
    return growth.devices.get(device, 0) / total if total else float(device == HOST)


def _freed_with_it(nest: NestRecord, growth: Growth, orphans: list[Growth]) -> float:
    """How much of the orphans' rate a cut of this holder has freed too, if that is most of it."""
    if growth.key not in nest.proofs:
        return 0
    proof, rate = nest.proofs[growth.key][0], _rate(nest, growth, [_as_proved(nest, orphan) for orphan in orphans])
    surplus = (proof.freed / max(proof.expected, 1) - 1) * growth.trend.rate
    if proof.diagnosis and not orphans:  # total memory was too unsteady to show the rest of this cache
        return max(surplus, 0) if not growth.is_metered else 0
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


def _plus(growth: Growth, extra: float, sources: list[Growth]) -> Growth:
    """`extra` is split between the devices as its `sources` are."""
    weights = sum((Counter(source.devices) for source in sources), Counter[str]()) or Counter({HOST: 1})
    devices = growth.devices | {
        device: growth.devices.get(device, 0) + round(extra * weight / weights.total())
        for device, weight in weights.items()
    }
    start = growth.history[0 if growth.is_metered else growth.trend.start][0]
    history = tuple((step, held + round(extra * max(step - start, 0))) for step, held in growth.history)
    rate, low, high = (value + extra for value in (growth.trend.rate, growth.trend.low, growth.trend.high))
    trend = growth.trend._replace(rate=rate, low=low, high=high)
    return replace(growth, trend=trend, devices=devices, history=history)
