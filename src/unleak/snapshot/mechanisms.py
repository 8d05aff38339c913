"""Tells apart the ways in which a holder that the program can reach keeps memory."""

import weakref
from collections import deque
from collections.abc import Callable
from types import FunctionType
from typing import Any

from unleak.findings import Advice, Kind
from unleak.heap import passive
from unleak.heap.python_shapes import CAPTURED
from unleak.heap.roots import EXIT_HANDLERS, SIGNAL_HANDLERS
from unleak.heap.shape import ITEM, KEY, Role
from unleak.heap.sites import Site
from unleak.protocol import Gain
from unleak.snapshot import advice
from unleak.snapshot.blame import Blame, Blamer
from unleak.snapshot.samples import Sample
from unleak.snapshot.spelling import Case
from unleak.thresholds import diagnosis as thresholds

Gains = list[tuple[Site, Gain]]

_MOST_PARTS = 16
_referent: Callable[[Any], object] = weakref.ref.__call__
_callback: Callable[[object], object] = vars(weakref.ref)["__callback__"].__get__


def classify(sample: Sample, gains: Gains, case: Case, blamer: Blamer, blame: Blame | None) -> tuple[Kind, Advice]:
    roles = {site.role for site, gain in gains if gain.objects >= 2}
    if sample.root.name == EXIT_HANDLERS and len(sample.route) == 1:
        return Kind.EXIT_HANDLERS, advice.exit_handlers()
    if (weak := _defeated_weakref(sample)) is not None:
        referent = sample.heap.shape(_referent(weak)).name
        return Kind.KEPT_REFERENT, advice.kept_referent(case, referent, type(_callback(weak)) is weakref.finalize)
    if sample.first(Role.TAPE, sample.route) is not None:
        return Kind.KEPT_TAPE, advice.reused_tape(case)
    is_hook = sample.kept and _is_hook(sample.kept[0].target) and Role.TAPE not in roles
    if is_hook and sample.root.name == SIGNAL_HANDLERS:
        return Kind.PILED_HOOKS, advice.chained_handlers()
    holder = sample.route[-1].target
    is_alone = sample.heap.shape(holder).role is Role.CONTAINER and sample.heap.shape(holder).length(holder) < 2
    is_queue = type(holder) is deque  # of tasks, each of which is called once
    if is_hook and not (is_alone or is_queue or (blame and blame.direct)):
        return Kind.PILED_HOOKS, advice.piled_hooks(case)
    if Role.FRAME in roles:
        is_error = any(site.name == "traceback" for site, _ in gains)
        return Kind.STORED_EXCEPTION, (advice.stored_exception if is_error else advice.stored_frames)(case)
    if Role.NODE in roles:
        return _graph(sample, gains, case, blamer)
    if Role.TAPE in roles:
        return Kind.KEPT_TAPE, advice.kept_tape(case)
    if _pins_base(gains):
        return Kind.PINNED_BASE, advice.pinned_base(case)
    is_wrapper = type(holder) is FunctionType and is_hook and sample.kept[0].label.startswith(CAPTURED)
    return Kind.STORED_DATA, advice.nested_wrappers() if is_wrapper else advice.stored_data(case)


def _defeated_weakref(sample: Sample) -> object:
    """A weak reference whose callback would remove an entry of the holder, which keeps the referent alive."""
    heap, holder = sample.heap, sample.route[-1].target
    edges = heap.edges(holder)
    columns = ([target for label, target in edges if label == wanted] for wanted in (KEY, ITEM))
    entries = [column[len(column) // 2] for column in columns if column]  # the program still has the newest
    for obj in entries + [part for entry in entries for _, part in heap.edges(entry)[:_MOST_PARTS]]:
        if issubclass(type(obj), weakref.ref) and _callback(obj) is not None:
            to_referent, to_weakref = ([id(ref.source) for ref in heap.route(end)] for end in (_referent(obj), obj))
            if id(holder) in to_referent and id(_referent(obj)) not in to_weakref:
                return obj
    return None


def weak_key(sample: Sample) -> object:
    """What one of the holder's keys refers to weakly, if anything."""
    keys = [target for label, target in sample.heap.edges(sample.route[-1].target) if label == KEY]
    return _referent(keys[len(keys) // 2]) if keys and issubclass(type(keys[len(keys) // 2]), weakref.ref) else None


def _graph(sample: Sample, gains: Gains, case: Case, blamer: Blamer) -> tuple[Kind, Advice]:
    heap = sample.heap
    if (node := sample.first(Role.NODE)) is not None and heap.shape(node).wording.evaluate:
        return Kind.PENDING_EXPRESSION, advice.kept_expression(case, heap.shape(node).wording)
    for ref in sample.kept if case.runs_backward else ():
        shape = heap.shape(ref.source)
        if shape.role is Role.NODE and shape.namespace(ref.source) and ref.label.startswith("."):
            store = blamer.for_reference(ref, [ref.target])
            place = f" (line {store.location.line})" if store else ""
            return Kind.CTX_STATE, advice.node_state(case, shape.wording, shape.spell(*ref), place)
    in_graphs = [(site, gain) for site, gain in gains if any(above.role is Role.NODE for above in site.lineage())]
    saves_tensors = any(site.buffers and gain.own > 0 for site, gain in in_graphs)
    data = sum(gain.own for site, gain in gains if site.buffers) - sum(g.own for site, g in in_graphs if site.buffers)
    return Kind.KEPT_GRAPH, advice.kept_graph(case, saves_tensors, data > sum(gain.own for _, gain in gains) / 2)


def _pins_base(gains: Gains) -> bool:
    shown = sum(gain.shown for site, gain in gains if not _is_base(site))
    held = sum(gain.own for site, gain in gains if site.buffers)
    overhead = sum(gain.own for site, gain in gains if not site.buffers)
    return shown > 0 and held > thresholds.VIEW_FACTOR * shown and held - shown > overhead


def _is_base(site: Site) -> bool:
    """An array that another array leads to is its base, unless it is its gradient."""
    return any(above.role is Role.ARRAY for above in site.lineage() if above is not site) and "grad" not in site.label


def _is_hook(obj: object) -> bool:
    """Something to call. Weak references, classes, tuples and modules with a `forward` may be too, but are data."""
    if issubclass(type(obj), (weakref.ref, type, tuple)):
        return False
    members = [passive.class_namespace(base) for base in passive.bases(type(obj))]
    return any("__call__" in found for found in members) and not any("forward" in found for found in members)
