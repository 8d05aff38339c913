"""A second line of defence: if the tracer lets a write to one of the user's files through, the kernel refuses it."""

import contextlib
import ctypes
import fcntl
import os
import stat
import struct
from collections.abc import Iterable

from unleak.session.tracing import last_error

_CREATE, _ADD_RULE, _RESTRICT = map(ctypes.c_long, (444, 445, 446))
_ASK_VERSION, _BENEATH = 1, 1
_WRITE, _TRUNCATE = 1 << 1, 1 << 14  # the second came with version 3
_CHANGE_FOLDERS = 0x3FF0  # to remove, make and move anything. Version 1 lacks the last, and so forbids it

_syscall = ctypes.CDLL(None, use_errno=True).syscall


def restrict(writable: Iterable[bytes]) -> None:
    """Let this process and its children write only below `writable`. Does nothing without Landlock (Linux 5.19)."""
    if (version := _call(_CREATE, None, 0, _ASK_VERSION)) < 2:
        return
    content = _WRITE | (_TRUNCATE if version > 2 else 0)
    if (rules := _call(_CREATE, struct.pack("Q", content | _CHANGE_FOLDERS), 8, 0)) < 0:
        raise last_error()
    rights = dict.fromkeys((b"/dev", b"/proc", *_open_for_writing()), content)
    for path, allowed in (rights | dict.fromkeys(writable, content | _CHANGE_FOLDERS)).items():
        place = os.open(path, os.O_PATH)
        _call(_ADD_RULE, rules, _BENEATH, struct.pack("=Qi", allowed, place), 0)
        os.close(place)
    if _call(_RESTRICT, rules, 0) < 0:
        raise last_error()
    os.close(rules)


def _open_for_writing() -> list[bytes]:
    """Paths of the files that are already open for writing, such as a log to which stdout is redirected."""
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            is_writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            if is_writable and stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFREG, stat.S_IFIFO):
                found.append(b"/proc/self/fd/%d" % descriptor)
    return found


def _call(number: ctypes.c_long, *arguments: int | bytes | None) -> int:
    return int(_syscall(number, *(ctypes.c_long(given) if isinstance(given, int) else given for given in arguments)))
