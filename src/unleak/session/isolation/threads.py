"""A thread of the job that is stopped at a system call: its arguments, its memory, and what to run in its place."""

import ctypes
import errno
import functools
import mmap
import os
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from unleak.session import tracing
from unleak.session.isolation.syscalls import NAMES, NUMBERS
from unleak.session.tracing import WORD, TraceRequest

# Bytes are passed by their address. So is a list, as an array of words.
Argument: TypeAlias = "int | bytes | list[Argument]"

_LONGEST_PATH = 4096
_GENERAL_REGISTERS, _ARM_CALL_NUMBER = 1, 0x404  # NT_PRSTATUS and NT_ARM_SYSTEM_CALL


class _RegisterLayout(NamedTuple):
    count_: int
    arguments: tuple[int, ...]
    number: int
    result: int
    counter: int  # the address of the next instruction
    call_length: int  # of the instruction that makes a system call


_IS_ARM = os.uname().machine == "aarch64"
_LAYOUT = (
    _RegisterLayout(34, (0, 1, 2, 3, 4, 5), 8, 0, 32, 4)
    if _IS_ARM
    else _RegisterLayout(27, (14, 13, 12, 7, 9, 8), 15, 10, 16, 2)
)
_REGISTERS = struct.Struct(f"{_LAYOUT.count_}q")

# The tracer has one thread, and makes a few of these calls for each of the job's, so all share these buffers.
_libc = ctypes.CDLL(None, use_errno=True)
_buffer = ctypes.create_string_buffer(mmap.PAGESIZE)
_Vector = ctypes.c_size_t * 2
_ours, _theirs = _Vector(ctypes.addressof(_buffer)), _Vector()
_ONE, _NO_FLAGS = ctypes.c_ulong(1), ctypes.c_ulong(0)


class ChangedCall(NamedTuple):
    """A call to run in place of the thread's own. `finish` turns its result into the one that the thread gets."""

    name: str
    arguments: Sequence[Argument]
    finish: Callable[[int], int] = int


def answer(result: int) -> ChangedCall:
    """Skip the thread's call, and give it `result`. An error is a negative errno."""
    return ChangedCall("getpid", (), lambda _: result)


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def int32(argument: int) -> int:
    """The upper half of the register is arbitrary for a C `int`."""
    return ctypes.c_int(argument).value


class JobThread:
    def __init__(self, thread: int, sees_lookups: bool) -> None:
        self.id = thread
        self.has_lookup_filter = sees_lookups
        self.is_in_call = False  # so its next stop at a system call is the end of one
        self.at_end: Callable[[], None] | None = None  # of that call

    @functools.cached_property
    def process(self) -> int:
        with open(f"/proc/{self.id}/status", "rb") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(b"Tgid:"))

    def descriptor(self, number: int) -> bytes:
        """The link to one of its open files."""
        return b"/proc/%d/fd/%d" % (self.id, int32(number))

    def read(self, address: int, size: int) -> bytes:
        data = b""
        while len(data) < size:
            data += self._read_in_page(address + len(data), size - len(data))
        return data

    def read_text(self, address: int) -> bytes:
        data = b""
        while len(data) < _LONGEST_PATH:
            text, end, _ = self._read_in_page(address + len(data), 256).partition(b"\0")
            data += text
            if end:
                return data
        raise failure(errno.ENAMETOOLONG)

    def read_word(self, address: int) -> int:
        return int.from_bytes(self.read(address, WORD), "little", signed=True)

    def write(self, address: int, data: bytes) -> None:
        source = ctypes.create_string_buffer(data, len(data))
        ours, theirs = _Vector(ctypes.addressof(source), len(data)), _Vector(address, len(data))
        if data and _libc.process_vm_writev(self.id, ours, _ONE, theirs, _ONE, _NO_FLAGS) != len(data):
            raise failure(errno.EFAULT)

    def _read_in_page(self, address: int, size: int) -> bytes:
        """The next page may not be mapped."""
        _theirs[0] = address
        _ours[1] = _theirs[1] = size = min(size, mmap.PAGESIZE - address % mmap.PAGESIZE)
        if _libc.process_vm_readv(self.id, _ours, _ONE, _theirs, _ONE, _NO_FLAGS) < 0:
            raise tracing.last_error()
        return ctypes.string_at(_buffer, size)


class SystemCall:
    """A system call that a stopped thread is about to make."""

    def __init__(self, thread: JobThread) -> None:
        self.thread = thread
        self._registers = registers = _registers_of(thread)
        self.name = NAMES.get(registers[_LAYOUT.number], "")
        self.arguments = [registers[index] for index in _LAYOUT.arguments]

    def changed(self, arguments: dict[int, Argument], finish: Callable[[int], int] = int) -> ChangedCall:
        return ChangedCall(self.name, [arguments.get(i, own) for i, own in enumerate(self.arguments)], finish)

    def run_instead(self, name: str, arguments: Sequence[int], finish: Callable[[int], int | None]) -> None:
        """The thread gets its registers back afterwards. If `finish` gives None, it then makes its own call again."""
        changed, thread = list(self._registers), self.thread
        for index, argument in zip(_LAYOUT.arguments, arguments, strict=False):
            changed[index] = argument
        if _IS_ARM:
            _set_register_set(thread, _ARM_CALL_NUMBER, struct.pack("i", NUMBERS[name]))
        else:
            changed[_LAYOUT.number] = NUMBERS[name]
        _set_register_set(thread, _GENERAL_REGISTERS, _REGISTERS.pack(*changed))
        thread.at_end = lambda: self._restore(finish(_registers_of(thread)[_LAYOUT.result]))

    def _restore(self, result: int | None) -> None:
        restored = list(self._registers)
        if result is not None:
            restored[_LAYOUT.result] = result
        else:
            restored[_LAYOUT.counter] -= _LAYOUT.call_length
            if not _IS_ARM:  # one register has the call's number before it, and the result after
                restored[_LAYOUT.result] = restored[_LAYOUT.number]
        _set_register_set(self.thread, _GENERAL_REGISTERS, _REGISTERS.pack(*restored))


def lay_out(arguments: Sequence[Argument], address: int) -> tuple[list[int], bytes]:
    """The arguments as numbers, and the data that those point to, which is to be put at `address`."""
    data = bytearray()

    def word(argument: Argument) -> int:
        if isinstance(argument, int):
            return argument
        content = argument if isinstance(argument, bytes) else struct.pack(f"{len(argument)}q", *map(word, argument))
        start = address + len(data)
        data.extend(content + bytes(WORD - len(content) % WORD))  # which also ends a string
        return start

    return list(map(word, arguments)), bytes(data)


def _registers_of(thread: JobThread) -> tuple[int, ...]:
    _ours[1] = _REGISTERS.size
    tracing.request(TraceRequest.GET_REGISTER_SET, thread.id, _ours, _GENERAL_REGISTERS)
    return _REGISTERS.unpack_from(_buffer)


def _set_register_set(thread: JobThread, kind: int, content: bytes) -> None:
    _buffer.raw, _ours[1] = content, len(content)
    tracing.request(TraceRequest.SET_REGISTER_SET, thread.id, _ours, kind)
