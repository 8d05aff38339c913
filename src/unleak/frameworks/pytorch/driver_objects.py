"""PyTorch's objects that only the GPU's driver can free, which a forked copy of the process must never call."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

from unleak.heap.interpreter import libc_function
from unleak.heap.shape import HOST

_CLASSES = ("_CudaEventBase", "Event", "_CUDAGraph", "_MemPool")  # in `torch._C`
_CUDA_LIBRARY = b"libtorch_cuda"
_DATA, _DELETER = 2, 3  # among the words of a `StorageImpl`, after its class and its reference counts
_OWN_REFERENCES = 2  # to a held storage: the closure's, and the argument of `getrefcount`

_library_of = libc_function("dladdr", ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


def needs_driver(torch: Any, cls: type) -> bool:
    return issubclass(cls, tuple(getattr(torch._C, name) for name in _CLASSES if hasattr(torch._C, name)))


def is_pinned(torch: Any, storage: Any) -> bool:
    """`is_pinned()` would ask the driver. A pinned storage is one on the host that PyTorch's CUDA library frees."""
    base = torch._C.StorageBase
    words = (ctypes.c_size_t * (_DELETER + 1)).from_address(base._cdata.__get__(storage))
    is_on_host = base.device.__get__(storage).type == HOST
    return is_on_host and words[_DATA] == base.data_ptr(storage) and _is_in_cuda_library(words[_DELETER])


def hold_storage(torch: Any, address: int) -> Callable[[], bool]:
    """Keep the `StorageImpl` at this address alive. Returns a test of whether anything else still refers to it."""
    storage = torch.UntypedStorage._new_with_weak_ptr(address)
    return lambda: bool(torch._C._storage_Use_Count(address) > 1 or sys.getrefcount(storage) > _OWN_REFERENCES)


@functools.cache
def _is_in_cuda_library(function: int) -> bool:
    description = (ctypes.c_char_p * 4)()  # a `Dl_info`, which begins with the library's path
    return bool(_library_of and _library_of(function, description) and _CUDA_LIBRARY in (description[0] or b""))
