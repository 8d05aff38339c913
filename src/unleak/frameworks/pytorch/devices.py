"""The counters and the segments of PyTorch's allocators on accelerators."""

import contextlib
import functools
import gc
import itertools
import sys
from typing import Any

from unleak.device_memory import DeviceUse, Segment
from unleak.frameworks.pytorch import statistics

_KINDS = ("cuda", "xpu")
_HARMLESS_FRACTION = (2, 14)  # older versions may switch the thread's device to answer


def device_use(torch: Any, with_shares: bool) -> dict[str, DeviceUse]:
    found: dict[str, DeviceUse] = {}
    for kind in _KINDS:
        if (devices := getattr(torch, kind, None)) and devices.is_initialized():
            uses = _without_lock(torch) if kind == "cuda" else None
            for index, use in (_with_lock(torch, kind) if uses is None else uses).items():
                share = _share(torch, index) if with_shares and kind == "cuda" else 1
                found[f"{kind}:{index}"] = use._replace(capacity=int(share * _capacity(devices, index)))
    return found


def cached_pinned_bytes(torch: Any) -> int:
    """PyTorch's own function, which answers without the driver. Older versions lack it, or the active bytes."""
    answer: dict[str, Any] = getattr(torch.cuda, "host_memory_stats_as_nested_dict", dict)()
    if "active_bytes" not in answer:
        return 0
    return max(int(answer["allocated_bytes"]["current"] - answer["active_bytes"]["current"]), 0)


def device_bytes_in_copy(torch: Any) -> dict[str, int]:
    uses = _without_lock(torch) if torch.cuda.is_initialized() else None
    return {f"cuda:{index}": use.allocated - use.rounding for index, use in (uses or {}).items()}


def segments(torch: Any, device: str) -> list[Segment]:
    """For a snapshot only, since it takes the allocator's lock. The native allocator answers without the driver."""
    if not (torch.cuda.is_initialized() and _is_native(torch)):
        return []
    found = []
    for segment in (each for each in torch.cuda.memory_snapshot() if f"cuda:{each['device']}" == device):
        blocks = {block["address"]: block["size"] for block in segment["blocks"] if block["state"] != "inactive"}
        free = segment["total_size"] - segment["active_size"]
        found.append(Segment(free, blocks, segment["stream"], any(segment["segment_pool_id"])))
    return found


def _is_native(torch: Any) -> bool:
    return bool(torch.cuda.get_allocator_backend() == "native")


def _without_lock(torch: Any) -> dict[int, DeviceUse] | None:
    with contextlib.suppress(statistics.UnknownLayout):
        if _is_native(torch):
            return statistics.read()
    return None


def _with_lock(torch: Any, kind: str) -> dict[int, DeviceUse]:
    """For other allocators. Only that of a `MemPool` can want the GIL while it has the lock, so none may exist."""
    devices, ask = getattr(torch, kind), getattr(torch._C, f"_{kind}_memoryStats")
    indices, pools = range(devices.device_count()), _pool_classes(devices)
    references = sum(map(sys.getrefcount, pools))
    if pools and _has_instances(devices, references):
        raise RuntimeError("that could deadlock with the program's `MemPool`")
    # Iterators drive the second count of the references and the calls, so no thread can make a pool in between.
    is_unchanged = map(references.__eq__, map(sum, [map(sys.getrefcount, pools) for _ in indices]))
    answers = list(map(ask, itertools.compress(indices, is_unchanged)))
    if len(answers) < len(indices):
        return _with_lock(torch, kind)
    return {index: _use(answer) for index, answer in enumerate(answers) if answer["allocated_bytes"]["all"]["peak"]}


def _use(answer: dict[str, Any]) -> DeviceUse:
    names = ("allocated", "reserved", "active", "requested", "inactive_split")
    allocated, reserved, active, requested, fragments = (
        answer.get(f"{name}_bytes", {}).get("all", {}).get("current", 0) for name in names
    )
    return DeviceUse(allocated, 0, active - requested if requested else 0, reserved - allocated, fragments)


@functools.cache
def _pool_classes(devices: Any) -> list[type]:
    """One list for all threads. Each thread's own would change the count of references, and set off a search."""
    return [devices.MemPool] if hasattr(devices, "MemPool") else []


@functools.lru_cache(maxsize=len(_KINDS))
def _has_instances(devices: Any, references: int) -> bool:
    """Each instance adds to the `references` of its class, so the heap is searched only when those have changed."""
    return any(issubclass(type(obj), devices.MemPool) for obj in gc.get_referrers(*_pool_classes(devices)))


@functools.cache
def _capacity(devices: Any, index: int) -> int:
    return int(devices.get_device_properties(index).total_memory)


def _share(torch: Any, index: int) -> float:
    """What `set_per_process_memory_fraction` allows. PyTorch tells since 2.6."""
    ask = getattr(torch._C, "_cuda_getMemoryFraction", None)
    if ask is None or not (torch.__version__ >= _HARMLESS_FRACTION or _is_at_work_on(torch, index)):
        return 1
    return float(ask(index))


def _is_at_work_on(torch: Any, index: int) -> bool:
    return bool(index == torch.cuda.current_device() and not torch.cuda.is_current_stream_capturing())
