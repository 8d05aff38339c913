"""One reader for each framework. Adding a framework means adding its reader to `READERS`."""

import contextlib
from collections.abc import Callable, Iterator
from types import CodeType, FrameType

from unleak.device_memory import Segment
from unleak.findings import OutOfMemory
from unleak.frameworks.devices import Counters
from unleak.frameworks.drjit import DrJit
from unleak.frameworks.jax import Jax
from unleak.frameworks.launchers import RUNNERS
from unleak.frameworks.numpy_arrays import NumPy
from unleak.frameworks.pytorch import PyTorch
from unleak.frameworks.reader import Activity, Reader
from unleak.frameworks.warp import Warp
from unleak.heap import frames
from unleak.heap.authors import Authors
from unleak.heap.roots import Root
from unleak.heap.shape import HOST, Shape
from unleak.heap.walk import Heap

READERS: tuple[type[Reader], ...] = (PyTorch, Warp, DrJit, Jax, NumPy)
FRAMEWORK_PACKAGES = frozenset(name for reader in READERS for name in (reader.module, *reader.companions))
AUTHORS = Authors(FRAMEWORK_PACKAGES, RUNNERS)

# For reading source code, which does not say which framework a name belongs to. See `Vocabulary`.
_VOCABULARIES = [reader.vocabulary for reader in READERS]
BACKWARD_CALLS = frozenset(name for each in _VOCABULARIES for name in each.backward_calls)
ACCUMULATING_CALLS = tuple(each.accumulating_call for each in _VOCABULARIES if each.accumulating_call)
GRADIENT_ATTRIBUTES = tuple(each.gradient_attribute for each in _VOCABULARIES if each.gradient_attribute)
RECORDING_ARGUMENTS = frozenset(each.recording_argument for each in _VOCABULARIES if each.recording_argument)
AGAINST_FRAGMENTS = " ".join(each.against_fragments for each in _VOCABULARIES if each.against_fragments)


def is_lazy() -> bool:
    return any(reader.is_lazy and reader.is_loaded() for reader in READERS)


def device_counters() -> Counters:
    return Counters(loaded, AUTHORS)


def device_bytes_in_copy() -> dict[str, int]:
    return {device: nbytes for reader in loaded() for device, nbytes in reader.device_bytes_in_copy().items()}


def segments(device: str) -> list[Segment]:
    return [segment for reader in loaded() for segment in reader.segments(device)]


def refusal() -> str:
    return next(filter(None, (reader.refusal() for reader in READERS)), "")


def pooled_bytes() -> int:
    return sum(reader.pooled_bytes() for reader in loaded())


def failed_allocation(error: BaseException) -> OutOfMemory | None:
    """What the error's message says. None unless it is an out-of-memory error."""
    for message in (part for part in BaseException.__dict__["args"].__get__(error) if type(part) is str):
        for reader in READERS:
            if reader.is_loaded() and any(sign in message for sign in reader.out_of_memory):
                return reader.failed_allocation(message)
    return OutOfMemory(HOST) if issubclass(type(error), MemoryError) else None


def activity(module: str, code: CodeType) -> Activity | None:
    return next(filter(None, (reader.activity(module, code) for reader in READERS)), None)


def records_graph(backward: FrameType) -> bool:
    """Whether this call of backward records a graph of its own, for a higher derivative."""
    return any(value is True for name, value in frames.variables(backward) if name in RECORDING_ARGUMENTS)


def clock() -> Callable[[], int] | None:
    return next(filter(None, (reader.clock() for reader in loaded())), None)


def loaded() -> list[Reader]:
    return [reader() for reader in READERS if reader.is_loaded()]


class Readers:
    """The readers of the frameworks that the program has imported, for the length of one snapshot."""

    def __init__(self) -> None:
        self._readers = loaded()
        self._heaps: list[Heap] = []

    @property
    def limits(self) -> set[str]:
        return {limit for reader in self._readers for limit in reader.limits}

    def meet(self, young: list[object]) -> None:
        for reader in self._readers:
            reader.meet(young)

    def roots(self) -> list[Root]:
        return [root for reader in self._readers for root in reader.roots(AUTHORS)]

    def new_heap(self) -> Heap:
        self._heaps.append(Heap(AUTHORS, self.shape))
        return self._heaps[-1]

    @contextlib.contextmanager
    def reading(self, forked: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for reader in self._readers:
                stack.enter_context(reader.reading())
            if not forked:
                stack.callback(self._leave)
            yield

    def shape(self, cls: type) -> Shape | None:
        return next(filter(None, (reader.shape(cls) for reader in self._readers)), None)

    def _leave(self) -> None:
        while self._heaps:
            heap = self._heaps.pop()
            for reader in self._readers:
                reader.leave(heap)
            heap.release()
