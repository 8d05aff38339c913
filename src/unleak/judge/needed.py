"""Growth is no leak if the program needs the memory, or limits it. It is then only a note, and only if it is large."""

from dataclasses import replace

from unleak.findings import Finding, Kind, Severity
from unleak.heap.shape import HOST
from unleak.judge.history import is_in_feed
from unleak.judge.nests import NestRecord
from unleak.kinds import Trait
from unleak.protocol import Draft, Growth, LoopState
from unleak.series import Answer
from unleak.sizes import size
from unleak.thresholds import judging as thresholds
from unleak.thresholds.growth import LARGE_GAIN, MOST

_SMALLER_GRAPHS = "Nothing leaks. To lower the peak, run backward on shorter spans, or use checkpointing."


def weigh(finding: Finding, growth: Growth, nest: NestRecord, steps_left: float, has_finished: bool) -> Finding | None:
    """The finding with its final severity, or None to drop it. `has_finished` says that the program has ended."""
    draft, state = nest.drafts[growth.key], nest.state(growth.loop)
    held = max(nbytes for _, nbytes in growth.history)
    if finding.kind is Kind.FRAGMENTATION:
        return _fragments(finding, growth, nest, held)
    if held <= thresholds.USED_FACTOR * nest.used.get(growth.key, 0):
        explanation = f"builds up {size(held)} that a later backward uses."
        return _note(replace(finding, explanation=explanation, fix=_SMALLER_GRAPHS), held)
    if _could_be_in_flight(growth) and _holds_steps_under_way(finding, growth.key, nest):
        return None
    if growth.is_temporary:
        finding = _with(finding, f"It reaches {size(held)} before it is freed, after the loop.")
        is_checked = state.is_checked or (state.is_call and not draft.awaits_backward)  # no snapshot is taken mid-line
        is_unused = Trait.GRAPH in finding.kind.traits and is_checked and bool(growth.witnesses)
        return finding if is_unused and held >= thresholds.MAJOR_GAIN else _note(finding, held)
    if draft.is_state and not nest.has_run_out and (has_finished or _ends_in_time(growth, draft, state, steps_left)):
        return _note(_with(finding, f"Each step works on this value, and it reached {size(held)}."), held)
    if draft.is_librarys_record and held < LARGE_GAIN and (has_finished or state.has_ended):
        return None
    if draft.is_collected_soon and held < LARGE_GAIN:
        where = f" in {finding.library}" if finding.library else ""
        explanation = f"Each step leaves reference cycles{where}, which Python's collector frees in time."
        fix = "Nothing leaks. Calling `gc.collect()` afterwards would lower the peak."
        return _note(replace(finding, explanation=explanation, fix=fix), held)
    return _bounded(finding, growth, draft, steps_left) if _obeys_bound(growth, draft, nest) else finding


def _ends_in_time(growth: Growth, draft: Draft, state: LoopState, steps_left: float) -> bool:
    """Whether the loop is over before memory runs out, in a program that has not run to its end."""
    if state.parent and growth.outlives_loop:
        return False
    return state.has_ended if draft.last_step is None else draft.last_step - state.iterations < steps_left


def _fragments(finding: Finding, growth: Growth, nest: NestRecord, held: int) -> Finding | None:
    """They often end by themselves, once the largest batch has been seen. Not so behind items that keep coming."""
    if growth.device != HOST:
        is_large = held >= thresholds.CARD_SHARE * nest.moment.on_devices[growth.device].capacity
        return finding if is_large else _note(finding, held)
    if nest.pinning(growth):
        return finding
    # A ring goes on making holes for several turns after it has filled, until they are about as large as itself.
    filled = nest.summaries[-1].walked_bytes - nest.summaries[0].walked_bytes
    if MOST * held < filled and not nest.has_run_out:
        return _note(finding, held)
    if growth.trend.answer is not Answer.GROWS:
        return None
    return finding if held >= thresholds.LARGE_BOUND else _note(finding, held)


def _obeys_bound(growth: Growth, draft: Draft, nest: NestRecord) -> bool:
    """A holder may pass its bound by one step's items, which the next step trims."""
    sites = (summary.sites[growth.key] for summary in reversed(nest.summaries) if growth.key in summary.sites)
    site = next(sites, None)
    return not site or site.length / max(site.objects, 1) <= (draft.room or 0) + growth.items_per_step + 1


def _holds_steps_under_way(finding: Finding, key: int, nest: NestRecord) -> bool:
    draft, moment, is_data = nest.drafts[key], nest.moment, finding.kind is Kind.STORED_DATA
    is_pools_data = moment.in_worker_thread and draft.is_library_call and is_data
    is_read_ahead = is_data and is_in_feed(nest.summaries, key)
    return is_read_ahead or ((moment.is_concurrent or is_pools_data) and not draft.is_global)


def _could_be_in_flight(growth: Growth) -> bool:
    """The number of steps that are under way at a snapshot varies, and by chance may rise a few times in a row."""
    items = growth.items_per_step * growth.trend.steps
    return 0 < items < thresholds.MOST_IN_FLIGHT and growth.items_per_step < MOST


def _bounded(finding: Finding, growth: Growth, draft: Draft, steps_left: float) -> Finding:
    if draft.room is None or not growth.items_per_step:
        return finding
    steps_to_fill = draft.room / growth.items_per_step
    full_size = steps_to_fill * growth.trend.rate
    finding = _with(finding, f"It stops growing at {draft.room:,} items, about {full_size / 1e6:,.1f} MB.")
    is_harmful = (
        full_size >= thresholds.LARGE_BOUND if finding.severity is Severity.LEAK else steps_to_fill >= steps_left
    )
    return finding if is_harmful else replace(finding, severity=Severity.NOTE)


def _with(finding: Finding, sentence: str) -> Finding:
    return replace(finding, explanation=f"{finding.explanation} {sentence}")


def _note(finding: Finding, held: int) -> Finding | None:
    return replace(finding, severity=Severity.NOTE) if held >= thresholds.LEAST_NOTED else None
