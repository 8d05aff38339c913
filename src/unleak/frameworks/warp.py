"""Warp: arrays and tapes. Both are ordinary Python objects, so only their memory needs explaining."""

import sys
from typing import Any, ClassVar

from unleak.device_memory import DeviceUse
from unleak.frameworks.reader import Activity, Reader
from unleak.heap import passive
from unleak.heap.shape import Buffer, Role, Shape, Wording

_WORDING = Wording(detach="{}.numpy().copy()", number="float({}.numpy()[0])", copy="wp.clone({})", graph="tape")


class Array(Shape):
    """A view reaches its owner through `_ref` or `_tensor`, and an array its gradient through `_grad`."""

    role = Role.ARRAY
    wording = _WORDING

    def __init__(self, cls: type, limits: set[str]) -> None:
        super().__init__(cls)
        self._limits = limits

    def buffer(self, obj: Any) -> Buffer | None:
        fields = passive.instance_dict(obj)
        if "deleter" not in fields:
            self._limits.add(
                "This Warp version does not say which array owns its memory, so unleak measured only the total."
            )
            return None
        is_owner = fields["deleter"] is not None
        if not fields["ptr"] or not (is_owner or fields.get("_dlpack_tensor_holder")):
            return None
        return Buffer(fields["device"].alias, fields["ptr"], fields["capacity"], borrowed=not is_owner)

    def lent_at(self, obj: Any) -> tuple[str, int] | None:
        buffer = self.buffer(obj)
        return buffer[:2] if buffer and not buffer.borrowed else None

    def shown(self, obj: Any) -> int:
        fields = passive.instance_dict(obj)
        is_dense = fields["is_contiguous"] and fields["strides"]
        return int(fields["size"] * (fields["strides"][-1] if is_dense else min(map(abs, fields["strides"]))))

    def is_scalar(self, obj: Any) -> bool:
        return bool(passive.instance_dict(obj)["size"] == 1)

    def describe(self, obj: Any) -> str:
        fields = passive.instance_dict(obj)
        device = fields["device"].alias
        where = "" if device == "cpu" else f" on {device}"
        return f"Warp array {passive.class_name(fields['dtype'])}{list(fields['shape'])}{where}"


class Tape(Shape):
    role = Role.TAPE
    wording = _WORDING


class Warp(Reader):
    module = "warp"
    title = "Warp"
    activities = (
        ("warp._src.context", "launch", Activity.MODEL),
        ("warp.context", "launch", Activity.MODEL),
        ("warp._src.tape", "backward", Activity.BACKWARD),
        ("warp.tape", "backward", Activity.BACKWARD),
    )
    out_of_memory = ("Failed to allocate",)
    _latest_use: ClassVar[dict[str, DeviceUse]] = {}

    def device_use(self, with_shares: bool) -> dict[str, DeviceUse]:
        """Reads the memory pools. Listing the devices would start Warp, and CUDA graph capture forbids the call."""
        context = sys.modules.get("warp._src.context") or sys.modules.get("warp.context")
        runtime, read = (
            passive.attributes(context).get("runtime"),
            getattr(self.library, "get_mempool_used_mem_current", None),
        )
        devices = getattr(runtime, "cuda_devices", ()) if read else ()
        pooled = [device for device in devices if device.has_context and device.is_mempool_enabled]
        if any(device.captures for device in pooled):
            return Warp._latest_use
        Warp._latest_use = {device.alias: DeviceUse(read(device)) for device in pooled if read}
        return Warp._latest_use

    def shape(self, cls: type) -> Shape | None:
        if issubclass(cls, self.library.array):
            return Array(cls, self.limits)
        return Tape(cls) if issubclass(cls, self.library.Tape) else None
