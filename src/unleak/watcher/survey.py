"""One look at the whole heap, to answer a question about it now."""

import contextlib
import gc
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import TypeVar

from unleak import frameworks
from unleak.diagnosis.holders import largest_holders
from unleak.diagnosis.snapshot import Snapshot
from unleak.findings import Holder
from unleak.frameworks import AUTHORS, Readers
from unleak.heap import passive
from unleak.heap.authors import Author
from unleak.heap.roots import Root, frame_root
from unleak.watcher import copies, darkroom

T = TypeVar("T")

_HOLDERS_AT_EXHAUSTION = 6


def ask(question: Callable[[Snapshot], T], subjects: Sequence[Root] = (), with_garbage: bool = False) -> T:
    """The answer must be plain data. Looking for garbage means searching all that the libraries hold."""

    def answer(copied: dict[int, FrameType] | None) -> T:
        readers = Readers()
        with readers.reading(forked=copied is not None):
            strays = _everything() if with_garbage else []
            snapshot = Snapshot(readers, strays, darkroom.roots(copied, subjects))
            if copied:
                copied_snapshots.append(snapshot)  # a walked graph may be too deep to free
            return question(snapshot)

    copied_snapshots: list[Snapshot] = []
    with contextlib.suppress(copies.LostCopy):
        return copies.compute(answer)
    if darkroom.backward_is_running():
        raise RuntimeError("the process cannot be forked, and another thread is running backward. Try again")
    with passive.collector_off():
        return answer(None)


def holders_at_exhaustion(error: BaseException) -> tuple[Holder, ...]:
    """Nothing, unless running out of memory was the error or led to it."""
    errors = list(_with_causes(error))
    if not any(map(frameworks.is_out_of_memory, errors)):
        return ()
    tracebacks = map(BaseException.__dict__["__traceback__"].__get__, errors)
    stack = dict.fromkeys(frame for entry in tracebacks for frame, _ in traceback.walk_tb(entry))
    roots = [frame_root(AUTHORS, frame) for frame in stack if _author(frame) is not Author.UNLEAK]
    roots.sort(key=lambda root: root.library is not None)
    return ask(lambda snapshot: largest_holders(snapshot, _HOLDERS_AT_EXHAUSTION), roots, with_garbage=True)


def _author(frame: FrameType) -> Author:
    return AUTHORS.of_code(frame.f_code.co_filename, frame.f_globals)


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        cause, context = (BaseException.__dict__[name].__get__(error) for name in ("__cause__", "__context__"))
        error = context if cause is None else cause


def _everything() -> list[object]:
    return [obj for obj in gc.get_objects() if type(obj) is not FrameType or _author(obj) is not Author.UNLEAK]
