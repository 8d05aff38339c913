"""Memory that does not grow, but is held for longer than it is needed and so raises the peak."""

from collections.abc import Iterator

from unleak.diagnosis import advice, samples
from unleak.diagnosis.blame import Blamer
from unleak.diagnosis.chains import Chains
from unleak.diagnosis.snapshot import site_totals
from unleak.findings import Finding, Kind, Severity
from unleak.heap.roots import Anchor
from unleak.heap.shape import Role
from unleak.heap.walk import Heap

_LARGE = 1_000_000


def spent_state(heap: Heap, blamer: Blamer) -> Iterator[Finding]:
    """Large attributes of a `ctx` whose backward has run."""
    totals = site_totals(heap)
    for site in list(heap.sites.values()):
        if not (site.parent and site.parent.role is Role.NODE and site.label.startswith(".")):
            continue
        spent = [obj for obj in site.objects if heap.shape(node := heap.holder(obj)).is_spent(node)]
        nbytes = sum(totals[site.key].buffers.values()) * len(spent) // len(site.objects)
        if nbytes < _LARGE:
            continue
        sample = samples.through(heap, spent[-1])
        if sample.root.anchor not in (Anchor.GLOBAL, Anchor.LOCAL):
            continue
        step = sample.kept[0]
        blame = blamer.for_reference(step, [step.target]) or blamer.origin(step.source)
        graph = next(index for index, way in enumerate(sample.steps) if heap.shape(way.target).role is Role.NODE)
        chains = Chains(heap, blamer.made_at)
        links, _ = chains.from_root(sample.steps[:graph], sample.steps[graph:])
        words = advice.spent_state(
            chains.expression(sample.steps[:graph]), heap.shape(step.source).spell(*step), nbytes
        )
        yield Finding(Severity.NOTE, Kind.CTX_STATE, *words, blame and blame.location, tuple(links))
