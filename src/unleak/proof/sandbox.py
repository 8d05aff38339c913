"""Makes sure that freeing the program's objects in a copy has no effect outside that copy."""

import ctypes
import itertools
import mmap
import operator
import os
import struct
import sys
import types
import weakref
from pathlib import Path
from typing import Any

from unleak.frameworks import AUTHORS
from unleak.heap.authors import Author, package_name
from unleak.heap.interpreter import python_function

# read, write, close, mmap, mprotect, munmap, brk, mremap, madvise, rt_sigprocmask, sched_yield, futex, getpid,
# gettid, clock_gettime, sendto, exit and exit_group. The program's descriptors all lead to /dev/null by now.
_ALLOWED_CALLS = {
    "x86_64": (0, 1, 3, 9, 10, 11, 12, 25, 28, 14, 24, 202, 39, 186, 228, 44, 60, 231),
    "aarch64": (63, 64, 57, 222, 226, 215, 214, 216, 233, 135, 124, 98, 172, 178, 113, 206, 93, 94),
}
_LOAD_NUMBER, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _REFUSE = 0x7FFF0000, 0x00050001  # the second fails the call with EPERM
_NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER = 38, 22, 2
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_FINALIZE_SLOT = 80
_TYPE_WORDS = 56
_MONITORING_TOOLS = range(6)

_libc = ctypes.PyDLL(None)


class _Refused(BaseException):
    pass


def end_tracing() -> None:
    """Removes every trace function: unleak's, and that of a profiler, a debugger or a coverage tool."""
    sys.settrace(None)
    sys.setprofile(None)
    if sys.version_info >= (3, 12):
        for tool, event in itertools.product(_MONITORING_TOOLS, vars(sys.monitoring.events).values()):
            if event:
                sys.monitoring.register_callback(tool, event, None)


def enter() -> None:
    _unshare_memory()
    _silence_finalizers()
    _forbid_system_calls()


def _unshare_memory() -> None:
    """Shared buffers, mapped files and a GPU's queues become private zeros."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        extent, permissions = line.split()[:2]
        if permissions[1:2] + permissions[3:] == b"ws":
            start, end = (int(address, 16) for address in extent.split(b"-"))
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED | _MAP_NORESERVE
            if (
                _libc.mmap(*map(ctypes.c_long, (start, end - start, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)))
                == -1
            ):
                raise OSError("the copy of the process could not be cut off from the program's shared memory")


def _silence_finalizers() -> None:
    """Stops the program's finalizers. The frameworks' own still run, because some free their buffers that way."""
    weakref.finalize._shutdown = True  # type: ignore[attr-defined]
    find_slot = python_function("PyType_GetSlot", ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    for cls in (types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType):  # closing one runs its `finally`
        words = (ctypes.c_size_t * _TYPE_WORDS).from_address(id(cls))
        words[operator.indexOf(words, find_slot(cls, _FINALIZE_SLOT))] = 0
    # Python drops a trace function that raises, and then reports the finalizer's error to this hook.
    sys.unraisablehook = lambda _: sys.settrace(_refuse_programs_code)
    sys.settrace(_refuse_programs_code)
    if _runs_a_finalizer():
        raise OSError("this Python does not let unleak keep `__del__` methods from running in the copy of the process")


def _runs_a_finalizer() -> bool:
    """A self-test. It frees two objects, because the guard must put itself back after stopping the first."""
    ran: list[object] = []
    finalizer = types.FunctionType((lambda self, ran: ran.append(1)).__code__, {"__name__": "__main__"}, None, (ran,))
    probe = type("Probe", (), {"__del__": finalizer})
    for _ in range(2):
        probe()
    return bool(ran)


def _refuse_programs_code(frame: types.FrameType, event: str, argument: Any) -> None:
    author = AUTHORS.of_frame(frame)
    if author in (Author.USER, Author.LIBRARY) or package_name(frame.f_globals) == "__main__":
        raise _Refused


def _forbid_system_calls() -> None:
    """Compiled destructors cannot be stopped, and some delete files or send signals."""
    allowed = _ALLOWED_CALLS[os.uname().machine]
    tests = [(_JUMP_IF_EQUAL, len(allowed) - index, 0, number) for index, number in enumerate(allowed)]
    program = [(_LOAD_NUMBER, 0, 0, 0), *tests, (_RETURN, 0, 0, _REFUSE), (_RETURN, 0, 0, _ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    for arguments in ((_NO_NEW_PRIVILEGES, 1, 0, 0, 0), (_SET_SECCOMP, _FILTER, ctypes.addressof(header), 0, 0)):
        if _libc.prctl(*map(ctypes.c_ulong, arguments)):
            raise OSError("this system cannot confine a process with seccomp")
