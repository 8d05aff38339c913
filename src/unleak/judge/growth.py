"""Compares the snapshots of one nest of loops, and finds the reference paths at which memory accumulates."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from unleak.heap.roots import Anchor
from unleak.heap.shape import HOST, Role
from unleak.host_memory import FRAGMENTS
from unleak.judge.history import LoopHistory, all_histories, field, growing, is_enough, is_unbroken, keeps_up
from unleak.judge.unexplained import unexplained_growth
from unleak.protocol import Gain, Growth, LoopState, Summary
from unleak.series import Answer, Point, Trend, estimate
from unleak.thresholds import growth as thresholds
from unleak.thresholds.series import ENOUGH_RISES, ESTIMATE_FACTOR


def find_growth(summaries: list[Summary]) -> list[Growth]:
    """Each growing path once, largest first, with its rate in the steps of the loop that makes it grow."""
    histories = all_histories(summaries)
    repeated = [h for h in histories if h.outer_steps or h.state.passes > 1 or h.after_calls]
    best: dict[int, tuple[tuple[bool, bool, float, int], Growth]] = {}
    for history in (*histories, *(LoopHistory(summaries, h.loop, in_first_pass=True) for h in repeated)):
        for growth in _growths(history) if history.is_long_enough else ():
            is_rare = 0 < growth.items_per_step < thresholds.MOST
            every_step = growth.trend.share >= thresholds.EVERY_STEP_SHARE and not is_rare
            rank = (not growth.is_temporary, every_step, history.state.steps_per_pass, -history.depth)
            if growth.key not in best or rank > best[growth.key][0]:
                best[growth.key] = rank, growth
    lasting = [growth for _, growth in best.values() if not growth.is_temporary]
    # One loop may see a list gain graphs, where another sees only that the graphs gain nodes.
    found = [g for _, g in best.values() if not any(g.key in o.gains and o.key not in o.members for o in lasting)]
    holders = tuple(growth for growth in found if not (growth.is_metered or growth.is_temporary))
    found = [replace(growth, beside=holders) if growth.row == FRAGMENTS else growth for growth in found]
    return sorted(found, key=lambda growth: (growth.is_temporary, -growth.trend.gain))


def per_pass(growth: Growth, loops: dict[int, LoopState]) -> Growth:
    """Convert growth of one item for each pass of a loop to the outer loop's steps, even if that had few snapshots."""
    outer, steps = loops[growth.loop].parent, loops[growth.loop].steps_per_pass
    fewest, most = 1 / ESTIMATE_FACTOR, ESTIMATE_FACTOR  # since the steps of a pass may be an estimate
    is_about_one = growth.items_per_step < thresholds.MOST and fewest <= growth.items_per_step * steps <= most
    if outer is None or growth.rises_within_pass or not is_about_one:
        return growth
    scale = 1 / growth.items_per_step
    return replace(
        growth,
        loop=outer,
        trend=growth.trend.scaled(scale),
        items_per_step=1.0,
        devices={device: round(rate * scale) for device, rate in growth.devices.items()},
        history=tuple({int(step / scale): held for step, held in growth.history}.items()),
    )


def is_made_anew(history: LoopHistory, members: set[int], summaries: list[Summary] | None = None) -> bool:
    """Whether all the graphs here are the latest step's. They may be larger than the last, but do not pile up.

    The step is one of the loop itself, unless `summaries` are given that a loop around it took.
    """
    summaries = summaries or [summary for summary in history.summaries if summary.moment.pacer == history.loop]
    for summary in reversed(summaries):
        if (began := summary.moment.step_began) is not None:
            witnesses = [witness for site in history.subtree(summary, members).values() for witness in site.witnesses]
            return bool(witnesses) and all(role is Role.NODE and number >= began for role, number in witnesses)
    return False


def is_sawtooth(sizes: list[Point], levels: list[Point]) -> bool:
    """Whether the frequent readings of total memory show a sawtooth, which in a few snapshots can look like a ramp."""
    dense = _dense_trend(sizes, levels)
    return dense is not None and dense.answer is Answer.FLAT


def _dense_trend(sizes: list[Point], levels: list[Point]) -> Trend | None:
    """The trend of total memory, which is read far more often. None unless `sizes` go up and down, and dominate it."""
    is_monotone = all(a.value <= b.value for a, b in itertools.pairwise(sizes))
    if len(levels) < thresholds.DENSE_FACTOR * len(sizes) or is_monotone:
        return None
    seen = [level for level in levels if sizes[0].step <= level.step <= sizes[-1].step]
    own, whole = (max(point.value for point in s) - min(point.value for point in s) for s in (sizes, seen or sizes))
    return estimate(levels) if own >= thresholds.MOST * whole else None


def _growths(history: LoopHistory) -> Iterator[Growth]:
    holders: dict[int, list[int]] = defaultdict(list)
    settled: set[int] = set()  # paths that grow. What lies below them is part of that growth
    for key in history.changed_sites():
        site, ancestors = history.latest(key), history.ancestors(key)
        if not settled.isdisjoint(ancestors):
            continue
        if site.role is not Role.NODE and site.parent is not None and history.grows(key, "objects"):
            holders[site.parent].append(key)
            settled.add(key)
        elif _gains_graphs(history, key, ancestors):
            holders[ancestors[1]].append(ancestors[0])
            settled.add(ancestors[0])
        elif history.grows(key, "own", "length") and not _is_reshuffled(history, key, ancestors):
            holders[key].append(key)
            if site.role is Role.NODE:
                settled.add(key)
    garbage = _garbage(history)
    found = [
        growth
        for key, members in holders.items()
        if garbage.keys().isdisjoint([key, *history.ancestors(key)])
        for growth in _growth(history, key, members, growing)
    ]
    yield from found
    if not history.in_first_pass:
        yield from () if any(growth.is_orphan for growth in found) else _moved_orphans(history, is_alone=not found)
        for key, cycles in garbage.items():
            yield from _growth(history, key, sorted(cycles), _piling_up)
        yield from unexplained_growth(history)


def _moved_orphans(history: LoopHistory, is_alone: bool) -> Iterator[Growth]:
    """Find orphans that grow while changing their path, as they do when a collection makes their old holder visible."""
    last = history.summaries[-1]
    root = next((k for k, site in last.sites.items() if site.parent is None and site.label == Anchor.ELSEWHERE.name), 0)
    if (trend := _confirmed_by_meter(history.series(root, "total"), history.levels, is_alone)) is None:
        return
    large = {k: s for k, s in history.subtree(last, {root}).items() if s.total >= thresholds.MOST * trend.gain}
    many = [key for key, site in large.items() if site.objects > ENOUGH_RISES]
    # Those whose number is the same as before are the holders that have moved. Those that gain little were a jump.
    gaining = [key for key in many if field(history.summaries[-2], key, "objects") < large[key].objects]
    sizes = {key: history.series(key, "total") for key in gaining}
    member = next((key for key in gaining if keeps_up(sizes[key][-2], sizes[key][-1], trend)), None)
    if member is not None and (holder := large[member].parent) is not None:
        gains = {k: Gain(*(getattr(s, f) for f in Gain._fields)) for k, s in history.subtree(last, {member}).items()}
        points = history.points(history.summaries, lambda s: field(s, member if member in s.sites else root))
        if own := growing(points):  # its gain is without the holder's own size, but its rate has the jump of the move
            trend = own.scaled(trend.rate / own.rate)
        items, held = large[member].objects / history.step(last), tuple((int(p.step), int(p.value)) for p in points)
        devices = _devices(history.summaries[trend.start], last, [root], trend)
        yield Growth(holder, (member,), history.loop, trend, items, gains, devices, held, is_orphan=True)


def _confirmed_by_meter(orphans: list[Point], levels: list[Point], is_alone: bool) -> Trend | None:
    """The growth of all orphans. Their size jumps when old objects are taken for new, so total memory caps its rate.

    Such jumps can also make a steady rise seem to level off. Where nothing else grows (`is_alone`), it is therefore
    enough that the orphans keep up with total memory.
    """
    trend = growing(orphans, thresholds.LEAST_ORPHAN_RATE)
    if trend and is_unbroken(orphans, trend) and (metered := growing(levels, thresholds.MOST * trend.rate)):
        return trend.scaled(min(metered.rate / trend.rate, 1))
    metered = growing(levels, thresholds.LEAST_ORPHAN_RATE) if is_alone else None
    return metered._replace(start=0) if metered and is_unbroken(orphans, metered) else None


def _gains_graphs(history: LoopHistory, key: int, ancestors: list[int]) -> bool:
    """Whether ever more arrays have a graph each. Arrays without one may come and go beside them, and hide that."""
    roles = [history.latest(site).role for site in (key, *ancestors)]
    return roles[:2] == [Role.NODE, Role.ARRAY] and Role.NODE not in roles[2:] and history.grows(key, "length")


def _is_reshuffled(history: LoopHistory, key: int, ancestors: list[int]) -> bool:
    """A graph behind another can gain nodes that were reached by another way before, or gain one for each of
    many holders. Neither is a chain of steps."""
    site, graphs = history.latest(key), [above for above in ancestors if history.latest(above).role is Role.NODE]
    if site.role is not Role.NODE or not graphs:
        return False
    is_one_for_each = site.objects < ENOUGH_RISES * history.latest(ancestors[0]).objects
    return is_one_for_each or not history.grows(graphs[-1], "total")


def _garbage(history: LoopHistory) -> dict[int, set[int]]:
    """Each kind of collectable cycle that holds buffers, whether or not any is waiting just now."""
    members: dict[int, set[int]] = defaultdict(set)
    for summary in history.summaries[-4:]:
        for key, site in summary.sites.items():
            root = summary.sites.get(site.parent or 0)
            if root and root.label == Anchor.WAITING_CYCLE.name and root.role is Role.ROOT:
                is_large = sum(site.buffers.values()) >= thresholds.LEAST_GARBAGE
                members[site.parent or 0].update([key] if is_large else [])
    return members


def _piling_up(points: list[Point]) -> Trend | None:
    """For garbage, which the collector removes now and then: it counts if many steps' worth waits at once."""
    if trend := growing(points):
        return trend
    slopes = [(b.value - a.value) / (b.step - a.step) for a, b in itertools.pairwise(points) if b.value > a.value]
    if len(slopes) < ENOUGH_RISES:
        return None
    rate, peak = statistics.median_high(slopes), max(point.value for point in points)  # a collection lowers a slope
    steps, share = points[-1].step - points[0].step, len(slopes) / (len(points) - 1)
    return Trend(rate, 0, steps, peak, share, low=rate, high=rate) if peak >= thresholds.PILED_STEPS * rate else None


def _by_count(sizes: list[Point], counts: list[Point], counting: Trend) -> Trend | None:
    """For items that come steadily but vary much in size. None if the latest are far smaller than the first."""
    gain, items = (series[-1].value - series[counting.start].value for series in (sizes, counts))
    gains = zip(*([b.value - a.value for a, b in itertools.pairwise(s)] for s in (sizes, counts)), strict=True)
    latest = [size / count for size, count in gains if count > 0][-2:]
    is_kept_up = gain > 0 < items and min(latest, default=0) >= thresholds.LEAST_ITEM_SHARE * gain / items
    return counting.scaled(gain / items)._replace(gain=gain) if is_kept_up else None


def _growth(
    history: LoopHistory, key: int, members: list[int], test: Callable[[list[Point]], Trend | None]
) -> Iterator[Growth]:
    if not members:
        return
    summaries = history.comparable(key)
    items = [member for member in members if member != key]
    is_graph = history.latest(key).role is Role.NODE

    def size(summary: Summary) -> int:
        own = summary.sites[key].own if key in members and key in summary.sites and not is_graph else 0
        return own + sum(field(summary, member) for member in (members if is_graph else items))

    def count(summary: Summary) -> int:
        if items or is_graph:
            return max(field(summary, member, "objects") for member in items or members)
        return field(summary, key, "length")

    points, counts = history.points(summaries, size), history.points(summaries, count)
    counting, trend = test(counts), test(points)
    if counting and items and test is growing and (by_count := _by_count(points, counts, counting)):
        # Where steps were missed, a few small items in each burst can be counted, but not measured.
        is_overstated = trend and points[0].gaps != points[-1].gaps and trend.rate > ESTIMATE_FACTOR * by_count.rate
        trend = by_count if is_overstated or not trend else trend
    if counting and not items and not is_graph:  # only the container itself grows, and by jumps
        gain = points[-1].value - points[counting.start].value
        trend = counting.scaled(gain / (counting.gain or counting.steps * counting.rate))._replace(gain=gain)
    is_orphan = history.latest([key, *history.ancestors(key)][-1]).label == Anchor.ELSEWHERE.name
    least_rate = thresholds.LEAST_ORPHAN_RATE if is_orphan and not is_graph else thresholds.LEAST_RATE
    if summaries[-1].skips and any(history.latest(member).buffers for member in members):
        least_rate = thresholds.LEAST_RATE  # such orphans may be the program's own, in items that were skipped
    if trend is None or not is_enough(trend, least_rate):
        return
    if is_orphan and not is_graph and not is_unbroken(points, trend):  # a jump may be old objects taken for new
        return
    if test is growing and (
        _ends_with_each_pass(history, set(members), trend, size) or is_made_anew(history, set(members))
    ):
        return
    if test is growing and (dense := _dense_trend(points, history.levels)):
        if dense.answer is Answer.FLAT:
            return
        if dense.answer is Answer.GROWS and trend.low <= dense.rate <= trend.high:
            counting = counting and counting.scaled(dense.rate / trend.rate)
            trend = trend._replace(rate=dense.rate)
    within = [b.value > a.value for a, b in history.within_passes(points)]
    if history.state.parent and within and not any(within):
        trend = trend._replace(share=0.0)  # it grows only between passes, however many of the intervals span one
    first, last = summaries[trend.start], max(summaries, key=size)
    then, now = (history.subtree(summary, set(members)) for summary in (first, last))
    outer = history.state.parent or history.loop
    passes = [summary.moment.loops[outer].iterations for summary in (first, summaries[-1])]
    yield Growth(
        key,
        tuple(members),
        history.loop,
        trend,
        counting.rate if counting else 0.0,
        {k: Gain(*(getattr(now[k], f) - getattr(then.get(k), f, 0) for f in Gain._fields)) for k in now},
        _devices(first, last, items or members, trend),
        tuple((int(point.step), int(point.value)) for point in points),
        passes[1] > passes[0],
        is_orphan,
        any(b.value > a.value for a, b in history.within_passes(counts)),
        history.in_first_pass and not _outlives_calls(history, size, points[-1].value),
        max((site.witnesses for site in now.values()), key=len, default=()),
    )


def _outlives_calls(history: LoopHistory, size: Callable[[Summary], int], held: float) -> bool:
    """Whether what the only run of a function's calls has built up was still there after it."""
    after = history.after_calls
    return history.state.passes == 1 and after is not None and size(after) >= held


def _ends_with_each_pass(history: LoopHistory, members: set[int], trend: Trend, size: Callable[[Summary], int]) -> bool:
    """Whether each pass frees what it built up. Only the snapshots at the ends of passes can tell."""
    start = history.step(history.summaries[trend.start])
    ends = [summary for summary in history.outer_steps if history.step(summary) >= start]
    if len(ends) < 2:
        return False
    expected = trend.rate * (history.step(ends[-1]) - history.step(ends[0]))
    return size(ends[-1]) - size(ends[0]) < thresholds.UNBROKEN_PACE * expected or is_made_anew(history, members, ends)


def _devices(first: Summary, last: Summary, members: list[int], trend: Trend) -> dict[str, int]:
    """The rate, split by device. All that is not a buffer on an accelerator is on the host."""
    gained: dict[str, int] = defaultdict(int)
    for summary, sign in ((first, -1), (last, 1)):
        for site in (summary.sites[member] for member in members if member in summary.sites):
            for device, nbytes in site.buffers.items():
                gained[device] += sign * nbytes
    rates = {device: round(trend.rate * n / trend.gain) for device, n in gained.items() if device != HOST and n > 0}
    return {HOST: max(0, round(trend.rate) - sum(rates.values())), **rates}
