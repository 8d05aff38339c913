"""Warp: arrays and tapes. Both are ordinary Python objects, so only their memory needs explaining."""

from typing import Any

from unleak.frameworks.reader import Activity, Reader
from unleak.heap import passive
from unleak.heap.shape import Buffer, Dialect, Role, Shape

_DIALECT = Dialect(detach="{}.numpy().copy()", number="float({}.numpy()[0])", copy="wp.clone({})", graph="tape")


class Array(Shape):
    """A view reaches its owner through `_ref` or `_tensor`, and an array its gradient through `_grad`."""

    role = Role.ARRAY
    dialect = _DIALECT

    def __init__(self, cls: type, limits: set[str]) -> None:
        super().__init__(cls)
        self._limits = limits

    def buffer(self, obj: Any) -> Buffer | None:
        fields = passive.instance_dict(obj)
        if "deleter" not in fields:
            self._limits.add("This Warp version does not say which array owns its memory, so only the meters count it.")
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
    dialect = _DIALECT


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

    def shape(self, cls: type) -> Shape | None:
        if issubclass(cls, self.library.array):
            return Array(cls, self.limits)
        return Tape(cls) if issubclass(cls, self.library.Tape) else None
