"""What the bridge needs from a framework, as the caller (source) and as the callee (target)."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unleak.bridge.call import Call

Array = Any
Arrays = Sequence[Array]  # of gradients: None where there is none

_CPU = (1, 0)
SMALL = 65_536  # bytes. A smaller result is copied, which takes less memory than keeping the exporter's objects alive


class HostMemory:
    """A DLPack capsule for memory on the host. With no stream to agree on, an importer may take it directly.

    Memory on a device travels as the array itself, so that `__dlpack__` puts the two streams in order.
    """

    __slots__ = ("capsule",)

    def __init__(self, capsule: object) -> None:
        self.capsule = capsule

    def __dlpack__(self, **_: object) -> object:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU


def is_on_host(exported: Any) -> bool:
    return bool(exported.__dlpack_device__()[0] == _CPU[0])


class Recording:
    """One call of the function, as the target recorded it. Dropping it frees all that was saved."""

    outputs: Arrays
    connected: list[bool]  # for each output, whether a gradient can flow back from it

    def pull(self, cotangents: Arrays, retain: bool) -> Arrays:
        """The inputs' gradients. With `retain` it can be asked again."""
        raise NotImplementedError

    def push(self, tangents: Arrays) -> Arrays:
        """The outputs' tangents."""
        raise NotImplementedError


class Endpoint:
    name: str
    array_classes: tuple[type, ...]
    has_parameters = False  # a function may close over arrays that want gradients although no argument does
    takes_any_strides = True
    how_to_connect: str

    def export(self, array: Array, dense: bool) -> Any:
        """An object with `__dlpack__` that shares the array's memory and holds no graph."""
        raise NotImplementedError

    def export_result(self, array: Array, dense: bool) -> Any:
        """The same, holding nothing but its own elements."""
        return self.export(array, dense)

    def adopt(self, exported: Any, like: Any = None) -> Array:
        """An array of this framework. `like` comes from `describe`, and is the array whose gradient this is."""
        raise NotImplementedError

    def describe(self, array: Array) -> Any:
        raise NotImplementedError

    def is_float(self, array: Array) -> bool:
        raise NotImplementedError

    def call(self, call: "Call", inputs: Arrays) -> Arrays:
        """As the source: make the call, and attach it to the graph if anything is tracked."""
        raise NotImplementedError

    def evaluate(self, call: "Call", inputs: Arrays) -> Arrays:
        """As the target: run the function and record nothing."""
        raise NotImplementedError

    def record(self, call: "Call", inputs: Arrays, tracked: Sequence[bool]) -> Recording:
        """As the target: run the function so that it can be differentiated."""
        raise NotImplementedError


def second_order_error() -> RuntimeError:
    return RuntimeError(
        "unleak.wrap gives first derivatives only. Write the function in the calling framework to get higher ones, "
        "or detach the gradient that came through the bridge."
    )
