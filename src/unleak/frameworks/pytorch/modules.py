"""`nn.Module`s, with their children, parameters and buffers named as the program names them."""

from collections.abc import Iterable
from typing import Any

from unleak.heap import passive
from unleak.heap.shape import Edge, Shape, named_edges

_REGISTRIES = ("_modules", "_parameters", "_buffers")


def registry(owner: object, name: str) -> list[tuple[str, Any]]:
    """The items of a dict attribute such as `_modules`, read without running the owner's `__getattr__`."""
    found = passive.attributes(owner).get(name)
    return list(dict.items(found)) if issubclass(type(found), dict) else []  # type: ignore[arg-type]


class Module(Shape):
    def _members(self, obj: Any) -> dict[str, Any]:
        return {key: value for name in _REGISTRIES for key, value in registry(obj, name)}

    def edges(self, obj: Any) -> Iterable[Edge]:
        return [*named_edges(self._members(obj)), *super().edges(obj)]

    def spell(self, obj: Any, label: str, target: object) -> str:
        for name, member in self._members(obj).items():
            if member is target:
                return f"[{name}]" if name.isdigit() else f".{name}"
        return super().spell(obj, label, target)

    def collector_sees(self, obj: Any, target: object) -> bool:
        return True


class ScriptModule(Module):
    """A TorchScript module, whose attributes live in C++."""

    def __init__(self, cls: type, torch: Any) -> None:
        super().__init__(cls)
        self._torch = torch
        self._read: dict[int, dict[str, Any]] = {}  # each read would make new lists and dicts

    def _members(self, obj: Any) -> dict[str, Any]:
        if id(obj) not in self._read:
            compiled = passive.instance_dict(obj).get("_c")
            pairs = () if compiled is None else self._torch._C._jit_debug_module_iterators(compiled)["named_attributes"]
            self._read[id(obj)] = {name: value for name, value in pairs if type(value) is not self._torch.ScriptObject}
        return super()._members(obj) | self._read[id(obj)]
