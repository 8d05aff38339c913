"""The `ptrace` call, and the registers of x86-64."""

import ctypes
import os
import platform
import struct
from enum import IntEnum
from typing import Any, NamedTuple

IS_SUPPORTED = platform.machine() == "x86_64"
WORD = 8
ANY_THREAD = 0x40000000  # __WALL, for `waitpid`

_ptrace = ctypes.CDLL(None, use_errno=True).ptrace
_ptrace.argtypes, _ptrace.restype = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p], ctypes.c_long
_REGISTERS = struct.Struct("=27q")  # `struct user_regs_struct`


class TraceRequest(IntEnum):
    CONTINUE = 7
    GET_REGISTERS = 12
    SET_REGISTERS = 13
    DETACH = 17
    NEXT_SYSCALL = 24  # continue, until a system call begins or ends
    GET_EVENT = 0x4201
    GET_REGISTER_SET = 0x4204
    SET_REGISTER_SET = 0x4205
    SEIZE = 0x4206
    INTERRUPT = 0x4207
    LISTEN = 0x4208


class TraceEvent(IntEnum):
    FORK = 1
    VFORK = 2
    CLONE = 3
    EXEC = 4
    SECCOMP = 7
    STOP = 128


BIRTHS = (TraceEvent.FORK, TraceEvent.VFORK, TraceEvent.CLONE)
FOLLOW_ALL = sum(1 << event for event in (*BIRTHS, TraceEvent.EXEC))  # options for `SEIZE`


class RegisterIndex(IntEnum):
    FRAME = 4
    FOURTH_ARGUMENT = 7
    RESULT = 10
    SYSTEM_CALL = 15  # those before it are the general ones
    STACK = 19
    THREAD = 21


class StoppedThread(NamedTuple):
    id: int
    registers: tuple[int, ...]


def request(what: TraceRequest, thread: int, data: "int | ctypes.Array[Any]" = 0, address: int = 0) -> None:
    if _ptrace(what, thread, address, data) < 0:
        raise last_error()


def last_error() -> OSError:
    """The `errno` of the latest call through ctypes, as an exception."""
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def event_thread(thread: int) -> int:
    """After a fork or clone, the new thread's id. After an `exec`, the id that the thread had before."""
    message = (ctypes.c_ulong * 1)()
    request(TraceRequest.GET_EVENT, thread, message)
    return int(message[0])


def stopped_thread(thread: int) -> StoppedThread:
    """Raises `ProcessLookupError` while it still runs."""
    buffer = ctypes.create_string_buffer(_REGISTERS.size)
    request(TraceRequest.GET_REGISTERS, thread, buffer)
    return StoppedThread(thread, _REGISTERS.unpack(buffer))


def set_register(thread: StoppedThread, index: RegisterIndex, value: int) -> None:
    packed = _REGISTERS.pack(*thread.registers[:index], value, *thread.registers[index + 1 :])
    request(TraceRequest.SET_REGISTERS, thread.id, ctypes.create_string_buffer(packed))
