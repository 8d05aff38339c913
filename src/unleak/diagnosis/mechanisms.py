"""Tells apart the ways in which a holder that the program can reach keeps memory."""

import weakref

from unleak.diagnosis import advice
from unleak.diagnosis.advice import Advice, Case
from unleak.diagnosis.blame import Blame, Blamer
from unleak.diagnosis.growth import Gain
from unleak.diagnosis.samples import Sample
from unleak.findings import Kind
from unleak.heap import passive
from unleak.heap.shape import Role
from unleak.heap.walk import Site

_VIEW_SLACK = 1.9  # a view pins its base when the base is this many times its size

Gains = list[tuple[Site, Gain]]


def classify(sample: Sample, gains: Gains, case: Case, blamer: Blamer, blame: Blame | None) -> tuple[Kind, Advice]:
    roles = {site.role for site, gain in gains if gain.objects >= 2}
    if sample.first(Role.TAPE, sample.route) is not None:
        return Kind.KEPT_TAPE, advice.reused_tape(case)
    is_hook = sample.kept and _is_hook(sample.kept[0].target) and Role.TAPE not in roles
    if is_hook and not (blame and blame.direct):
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
    return Kind.STORED_DATA, advice.stored_data(case)


def _graph(sample: Sample, gains: Gains, case: Case, blamer: Blamer) -> tuple[Kind, Advice]:
    heap = sample.heap
    if (node := sample.first(Role.NODE)) is not None and heap.shape(node).dialect.evaluate:
        return Kind.PENDING_EXPRESSION, advice.kept_expression(case, heap.shape(node).dialect)
    for step in sample.kept if case.runs_backward else ():
        shape = heap.shape(step.source)
        if shape.role is Role.NODE and shape.namespace(step.source) and step.label.startswith("."):
            store = blamer.for_reference(step, [step.target])
            place = f" (line {store.location.line})" if store else ""
            return Kind.CTX_STATE, advice.ctx_state(case, shape.spell(*step), place)
    in_graphs = [(site, gain) for site, gain in gains if any(above.role is Role.NODE for above in site.lineage())]
    saves_tensors = any(site.buffers and gain.own > 0 for site, gain in in_graphs)
    data = sum(gain.own for site, gain in gains if site.buffers) - sum(g.own for site, g in in_graphs if site.buffers)
    return Kind.KEPT_GRAPH, advice.kept_graph(case, saves_tensors, data > sum(gain.own for _, gain in gains) / 2)


def _pins_base(gains: Gains) -> bool:
    shown = sum(gain.shown for site, gain in gains if not _is_base(site))
    held = sum(gain.own for site, gain in gains if site.buffers)
    overhead = sum(gain.own for site, gain in gains if not site.buffers)
    return shown > 0 and held > _VIEW_SLACK * shown and held - shown > overhead


def _is_base(site: Site) -> bool:
    """An array that another array leads to is its base, unless it is its gradient."""
    return any(above.role is Role.ARRAY for above in site.lineage() if above is not site) and "grad" not in site.label


def _is_hook(obj: object) -> bool:
    """Something to call. Weak references, classes and modules with a `forward` can be called too, but are data."""
    if issubclass(type(obj), (weakref.ref, type)):
        return False
    members = [passive.class_namespace(base) for base in passive.bases(type(obj))]
    return any("__call__" in found for found in members) and not any("forward" in found for found in members)
