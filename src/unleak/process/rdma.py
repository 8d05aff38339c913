"""Tells whether a fork would corrupt memory that is registered with a network card for RDMA.

Libraries such as libfabric refuse such a fork in a fork handler, but unleak's fork runs no handlers.
"""

import contextlib
import ctypes
import os

from unleak.heap.interpreter import libc_function

_DISABLED = 0  # of `ibv_is_fork_initialized`. Otherwise the kernel copies such pages, or the library hides them
_open = libc_function("dlopen", ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int)
_find = libc_function("dlsym", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)
_close = libc_function("dlclose", ctypes.c_int, ctypes.c_void_p)


def forbids_fork() -> bool:
    if not (_open and (verbs := _open(b"libibverbs.so.1", os.RTLD_NOLOAD | os.RTLD_LAZY))):
        return False
    address = _find(verbs, b"ibv_is_fork_initialized")
    is_safe = address and ctypes.PYFUNCTYPE(ctypes.c_int)(address)() != _DISABLED
    _close(verbs)
    return not is_safe and any(map(_is_card, os.listdir("/proc/self/fd")))


def _is_card(descriptor: str) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return "/infiniband/uverbs" in os.readlink(f"/proc/self/fd/{descriptor}")
    return False
