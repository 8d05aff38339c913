"""The memory outside the heap from which a search starts: statics, thread-locals, stacks and registers."""

import bisect
import contextlib
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from unleak.native import modules
from unleak.native.blocks import LiveBlocks, LoadedModule
from unleak.native.copies import MemoryCopy
from unleak.native.stacks import is_runtime_module
from unleak.session.tracing import WORD, RegisterIndex, StoppedThread

_THREAD_CONTROL_BYTES = 2304  # glibc's `struct pthread`, with the values of `pthread_setspecific`
_VECTOR_ENTRY = 2 * WORD  # in glibc's vector of each module's thread-locals


class Storage(Enum):
    STATIC = "static"
    THREAD_LOCAL = "thread-local"
    STACK = "stack"
    MAPPED = "mapped"


class RootArea(NamedTuple):
    storage: Storage
    start: int  # 0 for registers
    words: Sequence[int]
    module: LoadedModule | None = None
    thread: int = 0

    @property
    def is_doubtful(self) -> bool:
        """The allocator and heaptrack keep addresses that own nothing, and unknown memory may be out of use."""
        return self.storage is Storage.MAPPED or bool(self.module and is_runtime_module(self.module.path))


class NativeRoot(NamedTuple):
    """One word that points to a block."""

    area: RootArea
    place: int  # among its words

    @property
    def address(self) -> int:
        return self.area.start and self.area.start + WORD * self.place

    def symbol(self) -> tuple[str, int]:
        """Its name in the symbol table, if it has one, and the address at which it starts."""
        module, is_local = self.area.module, self.area.storage is Storage.THREAD_LOCAL
        if module is None:
            return "", self.address
        base = self.area.start if is_local else module.base
        name, offset = modules.variable_at(module.path, self.address - base, is_local)
        return name, base + offset


def areas(copy: MemoryCopy, blocks: LiveBlocks) -> list[RootArea]:
    found = [area for module in blocks.modules for area in _statics(copy, module)]
    sizes = [(module, size) for module in blocks.modules if (size := _thread_local_bytes(module.path))]
    for thread in copy.threads:
        own = list(_thread_locals(copy, blocks, thread, sizes))
        found += [*own, *_stack(copy, blocks, thread, own)]
    known = sorted([*(area.start for area in found), *blocks.starts])
    for start, end, path, _ in copy.ranges:
        is_unknown = bisect.bisect_left(known, start) == bisect.bisect_left(known, end) and blocks.at(start) is None
        if is_unknown and (not path or path.startswith("[anon")):
            found.append(RootArea(Storage.MAPPED, start, copy.words(start, end)))
    return found


def _statics(copy: MemoryCopy, module: LoadedModule) -> Iterator[RootArea]:
    for segment in module.segments:
        for copied in copy.ranges:
            start, end = max(segment.start & -WORD, copied.start), min(segment.stop, copied.end)
            if start < end:
                yield RootArea(Storage.STATIC, start, copy.words(start, end), module)


def _thread_local_bytes(path: str) -> int:
    with contextlib.suppress(OSError, ELFError), open(path, "rb") as file:
        return sum(segment["p_memsz"] for segment in ELFFile(file).iter_segments("PT_TLS"))
    return 0


def _thread_locals(
    copy: MemoryCopy, blocks: LiveBlocks, thread: StoppedThread, sizes: list[tuple[LoadedModule, int]]
) -> Iterator[RootArea]:
    """The loader numbers the modules that have any as it loads them. Those of a later one are in a block."""
    control = thread.registers[RegisterIndex.THREAD]
    vector = copy.word(control + WORD)
    for number, (module, size) in enumerate(sizes[: copy.word(vector - _VECTOR_ENTRY)], 1):
        start = copy.word(vector + number * _VECTOR_ENTRY)
        block = blocks.at(start)
        if start % WORD == 0 and start + size <= (control if block is None else blocks.extent(block)[1]):
            yield RootArea(Storage.THREAD_LOCAL, start, copy.words(start, start + size), module, thread.id)
    yield RootArea(Storage.THREAD_LOCAL, control, copy.words(control, control + _THREAD_CONTROL_BYTES), None, thread.id)


def _stack(copy: MemoryCopy, blocks: LiveBlocks, thread: StoppedThread, own: list[RootArea]) -> Iterator[RootArea]:
    top = thread.registers[RegisterIndex.STACK] & -WORD
    if (block := blocks.at(top)) is not None:  # a coroutine's
        end = blocks.extent(block)[1]
    else:
        copied = copy.range_at(top)
        end = min([copied.end if copied else top, *(area.start for area in own if area.start > top)])
    yield RootArea(Storage.STACK, top, copy.words(top, end), thread=thread.id)
    yield RootArea(Storage.STACK, 0, thread.registers[: RegisterIndex.SYSTEM_CALL], thread=thread.id)
