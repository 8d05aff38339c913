"""Memory that does not grow, but is held for longer than it is needed and so raises the peak."""

from collections.abc import Iterator

from unleak.findings import Finding, Kind, Severity
from unleak.heap.roots import Anchor
from unleak.heap.shape import Role
from unleak.heap.walk import Heap
from unleak.snapshot import advice, samples
from unleak.snapshot.blame import Blamer
from unleak.snapshot.chains import Chains
from unleak.snapshot.contents import site_totals
from unleak.thresholds import diagnosis as thresholds


def spent_state(heap: Heap, blamer: Blamer) -> Iterator[Finding]:
    """Notes on large attributes of graph nodes that backward has already run through."""
    totals = site_totals(heap)
    for site in list(heap.sites.values()):
        if not (site.parent and site.parent.role is Role.NODE and site.label.startswith(".")):
            continue
        spent = [obj for obj in site.objects if heap.shape(node := heap.holder(obj)).is_spent(node)]
        nbytes = sum(totals[site.key].buffers.values()) * len(spent) // len(site.objects)
        if nbytes < thresholds.LEAST_SPENT_STATE:
            continue
        sample = samples.through(heap, spent[-1])
        if sample.root.anchor not in (Anchor.GLOBAL, Anchor.LOCAL):
            continue
        ref = sample.kept[0]
        blame = blamer.for_reference(ref, [ref.target]) or blamer.origin(ref.source)
        graph = next(index for index, way in enumerate(sample.references) if heap.shape(way.target).role is Role.NODE)
        chains = Chains(heap, blamer.made_at)
        links, _ = chains.from_root(sample.references[:graph], sample.references[graph:])
        holder, node = chains.expression(sample.references[:graph]), heap.shape(ref.source)
        words = advice.spent_state(holder, node.wording, node.spell(*ref), nbytes)
        yield Finding.of(Kind.CTX_STATE, words, blame and blame.location, chain=tuple(links), severity=Severity.NOTE)
