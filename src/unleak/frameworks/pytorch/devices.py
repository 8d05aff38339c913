"""The counters of PyTorch's allocators on accelerators."""

import contextlib
import functools
import gc
import sys
from typing import Any

from unleak.frameworks.reader import DeviceUse

_KINDS = ("cuda", "xpu")


def device_use(torch: Any) -> dict[str, DeviceUse]:
    found: dict[str, DeviceUse] = {}
    for kind in _KINDS:
        if (devices := getattr(torch, kind, None)) and devices.is_initialized():
            # An allocator that calls Python takes the GIL under the lock that the counters need, and they keep the GIL.
            if (pools := getattr(devices, "MemPool", None)) and _has_instances(pools, sys.getrefcount(pools)):
                raise RuntimeError("that could deadlock with the program's `MemPool`")
            # Asking the driver would count other processes too, but makes a context where there is none.
            capacity = devices.get_device_properties
            found |= {f"{kind}:{i}": DeviceUse(used, capacity(i).total_memory) for i, used in _used(devices).items()}
    return found


def device_bytes_in_copy(torch: Any) -> dict[str, int]:
    """Only the native allocator counts without the driver."""
    with contextlib.suppress(RuntimeError):
        if torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native":
            return {f"cuda:{index}": used for index, used in _used(torch.cuda).items()}
    return {}


def page_locked_bytes(torch: Any) -> int:
    """What `pin_memory` has taken. PyTorch counts it since 2.7."""
    is_counted = hasattr(torch.cuda, "host_memory_stats") and torch.cuda.is_initialized()
    return int(torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)) if is_counted else 0


def _used(devices: Any) -> dict[int, int]:
    statistics = {index: devices.memory_stats_as_nested_dict(index) for index in range(devices.device_count())}
    counts = {index: found["allocated_bytes"]["all"] for index, found in statistics.items() if found}
    return {index: count["current"] for index, count in counts.items() if count["peak"]}


@functools.lru_cache(maxsize=1)
def _has_instances(cls: type, references: int) -> bool:
    """Each instance adds to the `references` of its class, so the heap is searched only when those have changed."""
    return any(issubclass(type(obj), cls) for obj in gc.get_referrers(cls))
