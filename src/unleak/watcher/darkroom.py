"""What a snapshot does once it has been taken: walk the heap, explain what has grown, and prove it."""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from types import FrameType

from unleak import frameworks
from unleak.diagnosis.explain import Draft, Evidence, Explainer
from unleak.diagnosis.growth import Growth
from unleak.diagnosis.proof import Proof, Prover
from unleak.diagnosis.snapshot import Snapshot, Summary
from unleak.frameworks.reader import Activity
from unleak.heap import frames
from unleak.heap.roots import Root, program_roots
from unleak.heap.shape import HOST
from unleak.heap.young import Marker
from unleak.watcher import meters
from unleak.watcher.channel import Stream
from unleak.watcher.copies import FailedCopy, describe_failure
from unleak.watcher.laboratory import Laboratory

_MOST_BLOCKS, _MOST_BLOCKS_WHILE_PAUSED = 100_000_000, 10_000_000  # an object is one to three blocks
_LIBRARY_BLOCKS = 3_000_000  # about what the frameworks' own objects take, which are not walked
_BYTES_PER_BLOCK = 150  # that a walk takes, with the pages that it makes a copy duplicate


def roots(copied: dict[int, FrameType] | None, subjects: Sequence[Root]) -> Iterator[list[Root]]:
    """`copied` has the innermost frame of each thread, in a copy. Elsewhere the other threads go on running."""
    if copied:
        threads = sorted(copied, key=lambda thread: thread != threading.get_ident())  # the loop's own names first
        return program_roots(frameworks.AUTHORS, [copied[thread] for thread in threads], [], subjects)
    return program_roots(frameworks.AUTHORS, [sys._getframe(1)], _other_threads(), subjects)


def develop(stream: Stream, evidence: Evidence, marker: Marker, copied: dict[int, FrameType] | None) -> None:
    readings = meters.readings(in_copy=copied is not None)
    wants_laboratory = stream.receive()  # our turn
    if limit := _too_large(evidence.moment.free_memory[HOST], copied is not None):
        stream.send(Summary(evidence.moment, {}, readings, frozenset([limit]), is_walked=False))
        return
    laboratory = Laboratory(copied) if copied and wants_laboratory else None
    young = marker.younger(alone=copied is not None)
    since_laboratory = Marker()
    readers = frameworks.Readers()
    try:
        with readers.reading(forked=copied is not None):
            snapshot = Snapshot(readers, young, roots(copied, evidence.subjects))
            stream.send(snapshot.summary(evidence.moment, readings))
            explainer = Explainer(snapshot, evidence)
            growths, wants_notes = stream.receive()
            drafts = [_explain(explainer, growth) for growth in growths]
            stream.send((drafts, explainer.notes() if wants_notes else []))
            growths = stream.receive()
            proofs: list[Proof | str | None] = [None if copied else "the process could not be forked"] * len(growths)
            if laboratory:
                prover = Prover(snapshot, explainer, since_laboratory, laboratory.run)
                proofs = [_prove(prover, growth) for growth in growths]
                laboratory.close()
            stream.send(proofs)
            if copied:
                os._exit(0)  # before anything is freed: a walked graph may be too deep for that
    except Exception as error:
        if frameworks.AUTHORS.program_frames(error):
            raise
        stream.send(FailedCopy(describe_failure(error)))
    finally:
        young.clear()  # it may have this very frame


def _too_large(free_memory: int, is_copy: bool) -> str:
    """Why the heap must not be walked, if it must not."""
    blocks, most = sys.getallocatedblocks(), _MOST_BLOCKS if is_copy else _MOST_BLOCKS_WHILE_PAUSED
    if blocks > most:
        return f"Python's heap has over {most:,} blocks, too many to walk, so only the meters were read."
    if (blocks - _LIBRARY_BLOCKS) * _BYTES_PER_BLOCK > free_memory:
        return "There was too little free memory to walk Python's heap, so only the meters were read."
    return ""


def _prove(prover: Prover, growth: Growth) -> Proof | str | None:
    try:
        return prover.prove(growth)
    except FailedCopy as error:
        return str(error)
    except Exception as error:
        return describe_failure(error)


def _explain(explainer: Explainer, growth: Growth) -> Draft | str | None:
    try:
        return explainer.explain(growth)
    except Exception as error:  # the other growths can still be explained
        return describe_failure(error)


def backward_is_running() -> bool:
    """Another thread's backward frees saved tensors without the GIL, so they cannot be read safely."""
    running = (frame for top in _other_threads() for frame in frames.stack(top))
    calls = ((frame.f_globals.get("__name__", ""), frame.f_code) for frame in running)
    return any(frameworks.activity(*call) is Activity.BACKWARD for call in calls)


def _other_threads() -> list[FrameType]:
    return [top for thread, top in sys._current_frames().items() if thread != threading.get_ident()]
