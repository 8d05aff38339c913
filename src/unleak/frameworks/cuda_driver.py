"""What NVIDIA's driver counts on a card. Nothing here makes a context, waits for a stream or disturbs a capture."""

import ctypes
import functools
import os
import struct
from typing import Any, NamedTuple

DRIVER_LIBRARY, KIND = "libcuda.so.1", "cuda"

_NVML_LIBRARY = "libnvidia-ml.so.1"
_MOST_PROCESSES = 256
_NOT_AVAILABLE = 2**64 - 1
_IS_INTEGRATED = 18  # among a device's attributes
_RELAXED_CAPTURE = 2


class CardUse(NamedTuple):
    capacity: int
    free: int
    own: int | None  # this process's bytes. None if the driver lists several processes, and not under our pid
    is_whole_card: bool = False  # it lists none, so `own` is all that is in use


class _Process(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_uint), ("bytes", ctypes.c_ulonglong), ("instances", ctypes.c_uint * 2))


_Processes, _Memory = _Process * _MOST_PROCESSES, ctypes.c_ulonglong * 3


def card_use(device: str) -> CardUse | None:
    """For a device such as `cuda:0`, which a framework has already started. None if the driver cannot be asked now."""
    kind, _, number = device.partition(":")
    if kind != KIND or _driver() is None:
        return None
    handle = _nvml_handle(int(number), os.getpid())
    return (handle and _from_nvml(handle)) or _from_runtime(int(number))


def current_device() -> str:
    number = ctypes.c_int()
    if _driver() and _runtime():
        _runtime().cudaGetDevice(ctypes.byref(number))
    return f"{KIND}:{number.value}"


@functools.cache
def _driver() -> Any:
    try:
        return ctypes.PyDLL(DRIVER_LIBRARY, os.RTLD_NOLOAD)
    except OSError:  # AMD's cards are called `cuda` too
        return None


@functools.cache
def _nvml() -> Any:
    """Its calls keep the GIL, so the program never forks while one holds NVML's lock. Only starting it is slow."""
    return None if ctypes.CDLL(_NVML_LIBRARY).nvmlInit_v2() else ctypes.PyDLL(_NVML_LIBRARY)


@functools.cache
def _nvml_handle(number: int, pid: int) -> ctypes.c_void_p | None:
    """NVML numbers the cards in its own way, so it is asked by UUID. A forked child, with its own `pid`, asks anew."""
    identity, handle = ctypes.create_string_buffer(16), ctypes.c_void_p()
    try:
        if _driver().cuDeviceGetUuid_v2(identity, number) or _nvml() is None:
            return None
        uuid = "-".join(part.hex() for part in struct.unpack("4s2s2s2s6s", identity.raw))
        names = (f"{kind}-{uuid}".encode() for kind in ("GPU", "MIG"))
        return next(
            (handle for name in names if not _nvml().nvmlDeviceGetHandleByUUID(name, ctypes.byref(handle))), None
        )
    except (OSError, AttributeError):  # a container without NVML, or an old driver
        return None


def _from_nvml(handle: ctypes.c_void_p) -> CardUse | None:
    memory, listed, count = _Memory(), _Processes(), ctypes.c_uint(_MOST_PROCESSES)
    if _nvml().nvmlDeviceGetMemoryInfo(handle, memory):
        return None
    capacity, free, in_use = memory
    if _nvml().nvmlDeviceGetComputeRunningProcesses_v2(handle, ctypes.byref(count), listed):
        count.value = 0
    processes = [process for process in listed[: count.value] if process.bytes != _NOT_AVAILABLE]
    if not processes:
        return CardUse(capacity, free, in_use, is_whole_card=True)
    # In a container the driver may list the pids that the host knows. A lone process can only be this one.
    ours = processes if len(processes) == 1 else [process for process in processes if process.pid == os.getpid()]
    return CardUse(capacity, free, ours[0].bytes if ours else None)


def _from_runtime(number: int) -> CardUse | None:
    """This would make a context in a thread that has none, so it is asked only about the thread's current device."""
    runtime, context, current, is_integrated = _runtime(), ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
    if runtime is None or _driver().cuCtxGetCurrent(ctypes.byref(context)) or not context:
        return None
    _driver().cuDeviceGetAttribute(ctypes.byref(is_integrated), _IS_INTEGRATED, number)
    if is_integrated or runtime.cudaGetDevice(ctypes.byref(current)) or current.value != number:
        return None  # an integrated GPU reports the host's memory
    mode, free, capacity = ctypes.c_int(_RELAXED_CAPTURE), ctypes.c_size_t(), ctypes.c_size_t()
    runtime.cudaThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        error = runtime.cudaMemGetInfo(ctypes.byref(free), ctypes.byref(capacity))
    finally:
        runtime.cudaThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    return None if error else CardUse(capacity.value, free.value, capacity.value - free.value, is_whole_card=True)


@functools.cache
def _runtime() -> Any:
    everything = ctypes.CDLL(None)
    return everything if hasattr(everything, "cudaMemGetInfo") else None
