"""The figures in PyTorch's out-of-memory errors. They are those of the very moment, before anything was unwound."""

import re
from typing import Any

from unleak.findings import OutOfMemory
from unleak.heap.shape import HOST

_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
_SIZE = rf"([\d.]+) ({'|'.join(_UNITS)})"
_ON_HOST = "can't allocate memory"
# The native allocator's words, and then those of `backend:cudaMallocAsync`.
_FIGURES = {
    "requested": ("ried to allocate {}", "Requested size: {}", "Requested +: {}"),
    "capacity": ("total capacity of {}", "Device limit +: {}"),
    "free": ("of which {} is free", r"according to CUDA\): {}"),
    "allowed": ("{} allowed;", r"memory fraction\)\s*: {}"),
    "allocated": ("{} is allocated by PyTorch", "Currently allocated +: {}"),
    "driver": ("this process has {} memory",),
    "unallocated": ("{} is reserved by PyTorch but",),
}

SIGNS = ("out of memory", _ON_HOST)


def failed_allocation(message: str) -> OutOfMemory:
    figures: dict[str, Any] = {name: _size(message, patterns) for name, patterns in _FIGURES.items()}
    if _ON_HOST in message:
        return OutOfMemory(HOST, figures["requested"])
    unallocated, allocated = figures.pop("unallocated"), figures["allocated"]
    reserved = None if unallocated is None or allocated is None else allocated + unallocated
    if (figures["allowed"] or 0) >= (figures["capacity"] or 0):  # the async allocator's way to say that there is none
        figures["allowed"] = None
    index = re.search(r"(?:GPU|on device) (\d+)", message)
    kind = "xpu" if message.startswith("XPU") else "cuda" if index or "CUDA" in message else ""
    device = f"{kind}:{index[1]}" if index else kind
    return OutOfMemory(device, reserved=reserved, **figures)


def _size(message: str, patterns: tuple[str, ...]) -> int | None:
    found = next(filter(None, (re.search(pattern.format(_SIZE), message) for pattern in patterns)), None)
    return round(float(found[1]) * _UNITS[found[2]]) if found else None
