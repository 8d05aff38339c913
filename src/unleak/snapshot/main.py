"""A snapshot's side of the conversation with the supervisor: walk the heap, explain what has grown, and prove it."""

import gc
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import TypeVar

from unleak import frameworks
from unleak.device_memory import rows
from unleak.frameworks.reader import Activity
from unleak.heap import frames
from unleak.heap.authors import Author
from unleak.heap.roots import Root, program_roots
from unleak.heap.shape import HOST
from unleak.heap.skips import Skips, count_skipped
from unleak.heap.young import Marker
from unleak.host_memory import split
from unleak.process import meters, pages
from unleak.process.channel import Stream
from unleak.process.copies import describe_failure
from unleak.proof.trials import NOT_FORKED, Trials
from unleak.protocol import Explain, Explained, Failure, Growth, Moment, Prove, Proved, Summary, Walk
from unleak.snapshot.contents import Snapshot
from unleak.snapshot.explain import Evidence, Explainer
from unleak.snapshot.prover import Prover
from unleak.snapshot.skipped import SkippedItems

T = TypeVar("T")

_MOST_BLOCKS, _MOST_BLOCKS_WHILE_PAUSED = 100_000_000, 10_000_000  # an object is one to three blocks
_LIBRARY_BLOCKS = 3_000_000  # about what the frameworks' own objects take, which are not walked
_BYTES_PER_BLOCK = 150  # that a walk takes, with the pages that it makes a copy duplicate
_MANY_SKIPPED = 100_000  # items, whose pages a proof must not make a copy duplicate by a full collection
_TOTALS_ONLY = "so unleak measured total memory only, and cannot name the variable."


def roots(copied: dict[int, FrameType] | None, subjects: Sequence[Root]) -> Iterator[list[Root]]:
    """Where the walk starts. `copied` has each thread's innermost frame in a forked copy, and is None otherwise."""
    if copied:
        threads = sorted(copied, key=lambda thread: thread != threading.get_ident())  # the loop's own names first
        return program_roots(frameworks.AUTHORS, [copied[thread] for thread in threads], [], subjects)
    # A root refers to its thread's innermost frame. One of unleak's would hold the walk, and so make a cycle of it.
    stack = itertools.dropwhile(_is_unleaks, frames.stack(sys._getframe(1)))
    return program_roots(
        frameworks.AUTHORS, list(itertools.islice(stack, 1)), [*frames.other_tops().values()], subjects
    )


def _is_unleaks(frame: FrameType) -> bool:
    return frameworks.AUTHORS.of_frame(frame) is Author.UNLEAK


def serve(stream: Stream, evidence: Evidence, marker: Marker, copied: dict[int, FrameType] | None) -> None:
    """Answers the supervisor's three requests: `Walk`, `Explain` and `Prove`."""
    use = meters.host_use(evidence.moment.on_host)
    is_exact = bool(copied) and use.allocated is not None and use.small_objects is not None
    turn = stream.receive(Walk)
    evidence.moment.loops.update(evidence.recount() if copied else {})
    if limit := too_large(evidence.moment.free_memory[HOST], copied is not None):
        totals = split(use, evidence.moment.cached_pinned, 0, (), pages.absent)[0]
        totals |= rows(evidence.moment.on_devices, {})
        stream.send(Summary(evidence.moment, {}, totals, frozenset([limit]), is_walked=False))
        return
    # Skipping needs an exact count of allocated memory, to tell an item that was added from one that was replaced.
    counts = {} if turn.skips is None and not is_exact else turn.skips
    may_sample = is_exact and not evidence.moment.work
    collect = marker.collect_younger if count_skipped(counts or {}) >= _MANY_SKIPPED else gc.collect
    trials = Trials(copied, collect) if copied and turn.prepares_proofs else None
    newest = marker.newest() if copied and (counts or may_sample) else None
    young = newest or marker.younger(alone=copied is not None)
    since_trials = Marker()
    readers = frameworks.Readers()
    try:
        with readers.reading(forked=copied is not None):
            snapshot = Snapshot(readers, young, roots(copied, evidence.subjects), Skips(counts, may_sample))
            if newest and not _are_items(snapshot, evidence.moment):
                young = list({id(obj): obj for obj in marker.older_generation() + newest}.values())
                snapshot = Snapshot(readers, young, roots(copied, evidence.subjects), Skips(counts, may_sample))
            stream.send(snapshot.summary(evidence.moment, use, is_exact))
            order = stream.receive(Explain)
            skipped = SkippedItems(snapshot, order.uncounted)
            explainer = Explainer(snapshot, evidence, skipped, use.heaps.spans if use.heaps else ())
            drafts = _for_each(order.growths, explainer.explain)
            stream.send(Explained(drafts, explainer.notes() if order.wants_notes else [], skipped.replaced))
            growths = stream.receive(Prove).growths
            if trials:
                proofs = _for_each(growths, Prover(snapshot, explainer, since_trials, trials.run).prove)
                trials.close()
            else:
                proofs = [None if copied else Failure(NOT_FORKED)] * len(growths)
            stream.send(Proved(proofs))
            if copied:
                os._exit(0)  # before anything is freed: a walked graph may be too deep for that
    except Exception as error:
        if frameworks.AUTHORS.program_frames(error):
            raise
        stream.send(Failure(describe_failure(error)))
    finally:
        young.clear()  # it may have this very frame


def _are_items(snapshot: Snapshot, moment: Moment) -> bool:
    """Whether very many young objects are the items of a large container, and not garbage that must be sorted."""
    # What calls a function again and again, as `list(map(...))` does, keeps the results out of sight.
    is_loading = not moment.work and moment.loops[moment.pacer].is_call
    return is_loading or snapshot.heap.is_sampled or snapshot.has_young_items()


def too_large(free_memory: int, is_copy: bool) -> str:
    """Why the heap must not be walked, if it must not."""
    blocks, most = sys.getallocatedblocks(), _MOST_BLOCKS if is_copy else _MOST_BLOCKS_WHILE_PAUSED
    if blocks > most:
        return f"Python's heap has over {most:,} blocks, too many to inspect, {_TOTALS_ONLY}"
    if (blocks - _LIBRARY_BLOCKS) * _BYTES_PER_BLOCK > free_memory:
        return f"There was too little free memory to inspect Python's heap, {_TOTALS_ONLY}"
    return ""


def _for_each(growths: Sequence[Growth], work: Callable[[Growth], T]) -> list[T | Failure]:
    results: list[T | Failure] = []
    for growth in growths:
        try:
            results.append(work(growth))
        except Exception as error:  # the other growths can still be dealt with
            results.append(Failure(describe_failure(error)))
    return results


def backward_is_running() -> bool:
    """Another thread's backward frees saved tensors without the GIL, so they cannot be read safely."""
    calls = ((frame.f_globals.get("__name__", ""), frame.f_code) for frame in frames.of_other_threads())
    return any(frameworks.activity(*call) is Activity.BACKWARD for call in calls)
