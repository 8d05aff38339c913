"""Explains growth in a row of a GPU's account: memory that is in no array that the walk has found."""

from collections.abc import Sequence

from unleak import frameworks
from unleak.device_memory import DeviceUse, Portion
from unleak.findings import Advice, Finding, Holder, Kind, Location, Severity
from unleak.heap.walk import Heap
from unleak.journal.lines import Line
from unleak.protocol import Growth
from unleak.snapshot import device_blocks
from unleak.snapshot.blame import Blamer

_STREAM_CLASS = "Stream"
_WHOLE_CARD = " The driver gives only the whole card's figure here, so make sure that no other process is growing."


def explain_row(heap: Heap, blamer: Blamer, growth: Growth, use: DeviceUse, line: Line | None) -> Finding:
    """`line` is where the row's meter rises and stays up, if there is such a line. The judge adds the figures."""
    device, place = growth.device, line.location if line else None
    if growth.part == Portion.FRAGMENTS:
        return fragmentation(device, device_blocks.pinning(heap, blamer, device))
    if growth.part == Portion.CACHE:
        return _cache(device, place)
    if growth.part == Portion.OUTSIDE:
        return _outside(device, use, place)
    if device_blocks.has_workspace_for_each_stream(heap, device, growth.trend.gain):
        return _streams(blamer, device, place)
    return _unheld(device, place)


def _subject(place: Location | None) -> str:
    return "" if place else "The program "


def _unheld(device: str, place: Location | None) -> Finding:
    words = Advice(
        f"{_subject(place)}takes memory on {device} from the framework's allocator, and it stays in use, although no "
        "Python object, array or graph holds it. It belongs to native code, such as a compiled extension.",
        f"Free what {'this call' if place else 'that code'} allocates, or make the call once, before the loop. If the "
        "shapes of your inputs keep changing, try fixed shapes: some libraries keep a workspace for each.",
    )
    return Finding.of(Kind.NATIVE_GROWTH, words, place)


def _streams(blamer: Blamer, device: str, place: Location | None) -> Finding:
    maker = blamer.for_function(_STREAM_CLASS)
    blame = maker.location if maker else place
    where = f", which `{place.source}` allocates" if place and place != blame else ""
    words = Advice(
        f"{_subject(blame)}uses a new stream at every step. The framework keeps a workspace on {device} for each "
        f"stream{where}. That ends only once it has handed out all its streams.",
        "Make the stream once, before the loop.",
    )
    return Finding.of(Kind.NATIVE_GROWTH, words, blame)


def _outside(device: str, use: DeviceUse, place: Location | None) -> Finding:
    words = Advice(
        f"{_subject(place)}takes memory on {device} straight from the driver, and never gives it back. It is outside "
        "the framework's allocator, and so belongs to another library, such as a compiled extension, CuPy, cuFFT or "
        f"NCCL.{_WHOLE_CARD * use.is_whole_card}",
        f"Free what {'this call' if place else 'that library'} allocates, or create its buffers, plans and "
        "communicators once, before the loop. Emptying the framework's cache will not help.",
    )
    return Finding.of(Kind.DRIVER_GROWTH, words, place)


def _cache(device: str, place: Location | None) -> Finding:
    if device_blocks.is_mostly_private(frameworks.segments(device)):
        words = Advice(
            f"{_subject(place)}makes the allocator reserve more on {device} for the private pools of captured graphs "
            "or memory pools, which nothing else can use.",
            "Capture each graph once and replay it, let graphs share one pool, or drop those that you no longer need.",
        )
        return Finding.of(Kind.ALLOCATOR_CACHE, words, place, severity=Severity.LEAK)
    words = Advice(
        f"{_subject(place)}asks for blocks that fit none of the free ones, so the allocator's cache on {device} keeps "
        "growing. The allocator gives back what it can before it runs out, but until then no other process has it.",
        f"Nothing leaks. To use less, pad the inputs to a few fixed shapes. {frameworks.AGAINST_FRAGMENTS}",
    )
    return Finding.of(Kind.ALLOCATOR_CACHE, words, place)


def fragmentation(device: str, pinned_by: Sequence[Holder]) -> Finding:
    """`pinned_by` has the holders of the blocks that pin the most free memory."""
    pieces = "The free pieces between them can neither serve a large array nor go back to the driver."
    fix = (
        "Allocate the long-lived arrays once, before the loop, and copy into them. Or pad the inputs to a few fixed "
        f"shapes. {frameworks.AGAINST_FRAGMENTS}"
    )
    if not pinned_by:
        explanation = f"Long-lived blocks that no Python object holds are spread over the memory of {device}. {pieces}"
        return Finding.of(Kind.FRAGMENTATION, Advice(explanation, fix))
    first, *others = pinned_by
    also = f", as do those of {' and '.join(f'`{other.name}`' for other in others)}" if others else ""
    explanation = (
        f"keeps long-lived blocks among short-lived ones, which fragments the memory of {device}. The blocks of "
        f"`{first.name}` pin the allocator's segments{also}. {pieces}"
    )
    return Finding.of(Kind.FRAGMENTATION, Advice(explanation, fix), first.blame, chain=first.chain)
