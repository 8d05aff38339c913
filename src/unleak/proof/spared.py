"""Keeps a trial from calling a GPU's driver, which does not work in a forked process and could harm the parent's work.

Whatever is known to need the driver stays alive, and a buffer counts as freed once nothing else refers to it.
"""

import ctypes
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

from unleak import frameworks
from unleak.frameworks.cuda_driver import DRIVER_LIBRARY
from unleak.heap import passive
from unleak.heap.interpreter import libc_function, retain
from unleak.protocol import Trial

_DRIVER_NAME = os.fsencode(DRIVER_LIBRARY.removesuffix("1"))  # the file has the driver's whole version

_protect = libc_function("mprotect", ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class Spared:
    def __init__(self, trial: Trial) -> None:
        readers = {reader.module: reader for reader in frameworks.loaded()}
        self._objects = list(map(passive.at, trial.spared))
        self._buffers = [(readers[module].hold_buffer(handle), nbytes) for module, handle, nbytes in trial.counted]
        retain(id(self))  # also after the trial, which has yet to answer

    def referenced_bytes(self) -> int:
        return sum(nbytes for is_referenced, nbytes in self._buffers if is_referenced())


def has_driver() -> bool:
    return any(_driver_code())


def forbid_driver() -> None:
    """Whatever else calls the driver then ends the trial, before the driver has run one instruction."""
    for start, end in _driver_code():
        if _protect(start, end - start, mmap.PROT_READ):
            raise OSError("the copy of the process could not be cut off from the GPU's driver")


def _driver_code() -> Iterator[tuple[int, int]]:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        extent, permissions, *_ = line.split()
        if b"x" in permissions and line.rpartition(b"/")[2].startswith(_DRIVER_NAME):
            start, end = (int(address, 16) for address in extent.split(b"-"))
            yield start, end
