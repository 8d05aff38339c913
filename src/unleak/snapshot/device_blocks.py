"""Matches the blocks of a GPU's allocator to the arrays that the walk has found."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from unleak import frameworks
from unleak.device_memory import Segment
from unleak.findings import Holder
from unleak.heap.sites import Site
from unleak.heap.walk import Heap
from unleak.snapshot import samples
from unleak.snapshot.blame import Blamer
from unleak.snapshot.chains import Chains
from unleak.thresholds.growth import MOST
from unleak.thresholds.proof import OTHER_HOLDER_SHARE
from unleak.thresholds.series import ENOUGH_RISES

_MOST_HOLDERS = 3


def pinning(heap: Heap, blamer: Blamer, device: str) -> list[Holder]:
    """What holds the blocks that keep free memory from going back to the driver. Each has that memory as its bytes.

    A segment's free bytes are shared out equally, since any one of its blocks would keep it.
    """
    segments = [segment for segment in frameworks.segments(device) if segment.free and segment.blocks]
    shares = {address: each.free / len(each.blocks) for each in segments for address in each.blocks}
    by_site: dict[Site, dict[int, object]] = defaultdict(dict)
    for site, obj, address in _buffers(heap, device) if shares else ():
        if address in shares:
            by_site[site][address] = obj
    free = Counter({site: round(sum(map(shares.__getitem__, blocks))) for site, blocks in by_site.items()})
    least = OTHER_HOLDER_SHARE * sum(shares.values())
    return [
        _holder(heap, blamer, list(by_site[site].values())[-1], {device: nbytes})
        for site, nbytes in free.most_common(_MOST_HOLDERS)
        if nbytes >= least
    ]


def _holder(heap: Heap, blamer: Blamer, newest: object, devices: dict[str, int]) -> Holder:
    sample, chains = samples.in_library(heap, newest), Chains(heap, blamer.made_at)
    links, _ = chains.from_root(sample.route, sample.kept)
    blame = blamer.for_growth(sample.route, sample.kept) or blamer.for_assignment(sample.route)
    return Holder(chains.expression(sample.route), tuple(links), devices=devices, blame=blame and blame.location)


def has_workspace_for_each_stream(heap: Heap, device: str, gain: float) -> bool:
    """Whether most of `gain` is in blocks that no array has, and that are spread over many streams."""
    held, unheld = {address for _, _, address in _buffers(heap, device)}, Counter[int]()
    for segment in frameworks.segments(device):
        unheld[segment.stream] += sum(size for at, size in segment.blocks.items() if at not in held)
    beyond_largest = sorted((+unheld).values())[:-1]
    return len(beyond_largest) >= ENOUGH_RISES and sum(beyond_largest) >= MOST * gain


def is_mostly_private(segments: Sequence[Segment]) -> bool:
    """Of the free memory, whether it is in the pools of captured graphs and the like."""
    return sum(each.free for each in segments if each.is_private) > MOST * sum(each.free for each in segments)


def _buffers(heap: Heap, device: str) -> Iterator[tuple[Site, object, int]]:
    for site in (site for site in heap.sites.values() if device in site.buffers):
        for obj in site.objects:
            if (buffer := heap.shape(obj).buffer(obj)) and buffer.device == device:
                yield site, obj, buffer.address
