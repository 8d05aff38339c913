"""One look at the whole heap, to answer a question about it now."""

import functools
import gc
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import FrameType
from typing import TypeVar

from unleak import frameworks
from unleak.findings import Holder, OutOfMemory
from unleak.frameworks import AUTHORS, Readers, exhaustion
from unleak.heap import interpreter, passive, tracked
from unleak.heap.authors import Author
from unleak.heap.other_threads import is_alone
from unleak.heap.roots import Root, frame_root
from unleak.journal.lines import Journal, Origins
from unleak.process import copies, meters
from unleak.process.channel import FailedCopy
from unleak.snapshot.blame import Blamer
from unleak.snapshot.contents import Snapshot
from unleak.snapshot.device_blocks import pinning
from unleak.snapshot.holders import largest_holders
from unleak.snapshot.main import backward_is_running, roots, too_large

T = TypeVar("T")

_HOLDERS_AT_EXHAUSTION, _HOLDERS_NOW = 6, 20


def refuse_unsupported() -> None:
    if refusal := interpreter.UNSUPPORTED or frameworks.refusal():
        raise RuntimeError(refusal)


def ask(question: Callable[[Snapshot], T], subjects: Sequence[Root] = (), with_garbage: bool = False) -> T:
    """The answer must be plain data. Looking for garbage means searching all that the libraries hold."""
    refuse_unsupported()
    answer = functools.partial(_answer, question, subjects, with_garbage)
    try:
        return copies.compute_with_retries(answer)
    except copies.LostCopy as error:
        if not (isinstance(error, copies.NoCopy) or is_alone()):  # what stopped the copies would stop the program
            raise RuntimeError(
                f"{copies.LOST}, because another thread was changing its memory at the fork. Try again"
            ) from None
    if backward_is_running():
        raise RuntimeError("the process cannot be forked, and another thread is running backward. Try again")
    with passive.collector_off():
        return answer(None)


def holders_now(is_cancelled: Callable[[], bool]) -> tuple[Holder, ...]:
    """Only in a copy, since the program must not be paused."""
    if limit := too_large(meters.free_memory(), is_copy=True):
        raise FailedCopy(limit.partition(", so")[0])
    answer = functools.partial(_answer, lambda snapshot: largest_holders(snapshot, _HOLDERS_NOW), (), True)
    return copies.compute_with_retries(answer, is_cancelled)


def out_of_memory(error: BaseException) -> OutOfMemory | None:
    """The figures of the failed allocation, if running out of memory was the error or led to it."""
    return next(filter(None, map(exhaustion.figures_of, _with_causes(error))), None)


def at_exhaustion(
    error: BaseException, figures: OutOfMemory, journal: Journal
) -> tuple[tuple[Holder, ...], OutOfMemory]:
    """What held the most memory, and `figures` with the holders that pinned segments."""
    tracebacks = map(BaseException.__dict__["__traceback__"].__get__, _with_causes(error))
    stack = dict.fromkeys(frame for entry in tracebacks for frame, _ in traceback.walk_tb(entry))
    subjects = [frame_root(AUTHORS, frame) for frame in stack if AUTHORS.of_frame(frame) is not Author.UNLEAK]
    subjects.sort(key=lambda root: root.library is not None)

    def question(snapshot: Snapshot) -> tuple[tuple[Holder, ...], OutOfMemory]:
        blamer = Blamer(snapshot.heap, journal, Origins())
        pinned_by = tuple(pinning(snapshot.heap, blamer, figures.device))
        return largest_holders(snapshot, _HOLDERS_AT_EXHAUSTION), replace(figures, pinned_by=pinned_by)

    return ask(question, subjects, with_garbage=True)


def _answer(
    question: Callable[[Snapshot], T], subjects: Sequence[Root], with_garbage: bool, copied: dict[int, FrameType] | None
) -> T:
    readers = Readers()
    with readers.reading(forked=copied is not None):
        orphans = _everything() if with_garbage else []
        snapshot = Snapshot(readers, orphans, roots(copied, subjects))
        if copied:
            interpreter.retain(id(snapshot))  # a walked graph may be too deep to free
        return question(snapshot)


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        cause, context = (BaseException.__dict__[name].__get__(error) for name in ("__cause__", "__context__"))
        error = context if cause is None else cause


def _everything() -> list[object]:
    everything = gc.get_objects() if is_alone() else tracked.with_tuples(tracked.all_but_tuples())
    return [obj for obj in everything if type(obj) is not FrameType or AUTHORS.of_frame(obj) is not Author.UNLEAK]
