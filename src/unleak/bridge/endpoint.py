"""What the bridge needs from a framework, as the caller (source) and as the callee (target).

Two rules hold for every endpoint:

- Whatever a target returns (a result, a gradient, a tangent) is *unshared*: nothing else reaches its memory, so the
  caller may keep it and write to it. `passing.py` looks after the arrays that travel the other way.
- The gradient of a loss L for x + iy crosses as dL/dx + i dL/dy.
"""

from collections.abc import Callable, Sequence
from typing import Any

Array = Any
Arrays = Sequence[Array]  # of gradients: None where there is none

_CPU = (1, 0)
SMALL = 65_536  # bytes. Copying less takes hardly any time, and less memory than keeping the exporter's objects alive
REPEAT_TOLERANCE = 1e-5  # of the largest value. Two runs of one function may add their terms in different orders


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
    likes: list[Any]  # for each output, what `Endpoint.describe` says of it

    def check_edits(self, edited: Sequence[bool]) -> None:
        """Raise if the derivative is wrong now that the function has written to these arguments."""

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
    editing: "Editing | None" = None  # None where a write never shows through another array
    copies_cotangents = False  # a recording reads them once, into buffers of its own
    how_to_connect: str

    def export(self, array: Array, dense: bool) -> Any:
        """An object with `__dlpack__` that shares the array's memory and holds no graph."""
        raise NotImplementedError

    def adopt(self, exported: Any, like: Any = None) -> Array:
        """An array of this framework. `like` comes from `describe`, and is the array whose gradient this is."""
        raise NotImplementedError

    def describe(self, array: Array) -> Any:
        raise NotImplementedError

    def is_float(self, array: Array) -> bool:
        """Whether it is of a type that has derivatives, which complex numbers do too."""
        raise NotImplementedError

    def hide_from_compiler(self, function: Callable[..., Any]) -> None:
        """Make a compiler that reads Python's bytecode call the function as it is."""

    def call(self, call: Any, inputs: Arrays) -> Arrays:
        """As the source: make the call, and attach it to the graph if anything is tracked."""
        raise NotImplementedError

    def evaluate(self, call: Any, inputs: Arrays) -> Arrays:
        """As the target: run the function and record nothing."""
        raise NotImplementedError

    def record(self, call: Any, inputs: Arrays, tracked: Sequence[bool]) -> Recording:
        """As the target: run the function so that it can be differentiated."""
        raise NotImplementedError


class Editing:
    """What the bridge needs from a framework whose arrays are written to in place."""

    counts_edits = False  # only then are the methods after `differs` used

    def copy(self, array: Array) -> Array:
        """A dense copy without a graph."""
        raise NotImplementedError

    def differs(self, copy: Array, original: Array) -> bool:
        """Whether any bit does."""
        raise NotImplementedError

    def overwrite(self, original: Array, copy: Array) -> None:
        raise NotImplementedError

    def is_worth_sharing(self, arrays: Arrays) -> bool:
        raise NotImplementedError

    def edit_count(self, array: Array) -> int:
        """It is 0 for a new copy."""
        raise NotImplementedError

    def watch(self, array: Array) -> Callable[[], bool]:
        """A function that tells whether the array's memory has been freed."""
        raise NotImplementedError


def convert(arrays: Arrays, origin: Endpoint, destination: Endpoint, likes: Sequence[Any] | None = None) -> list[Array]:
    """The same memory as the destination's arrays, where their strides allow it."""
    dense, converted = not destination.takes_any_strides, []
    for index, array in enumerate(arrays):
        try:
            if array is not None:
                array = destination.adopt(origin.export(array, dense), likes[index] if likes else None)
        except (BufferError, RuntimeError, TypeError) as error:
            if type(error) not in (BufferError, RuntimeError, TypeError) or str(error).startswith("unleak.wrap"):
                raise
            kind = getattr(array, "dtype", type(array))
            raise type(error)(
                f"unleak.wrap: an array of {getattr(kind, '__name__', kind)} cannot be passed from {origin.name} to "
                f"{destination.name}. Convert it to another dtype first. ({error})"
            ) from error
        converted.append(array)
    return converted


def spread(values: Arrays, mask: Sequence[bool]) -> list[Array]:
    """The values at the places where the mask is true, and None at the others."""
    remaining = iter(values)
    return [next(remaining) if wanted else None for wanted in mask]


def second_order_error() -> RuntimeError:
    return RuntimeError(
        "unleak.wrap gives first derivatives only. Write the function in the calling framework to get higher ones, "
        "or detach the gradient that came through the wrapped function."
    )


def unrepeatable_error(reason: str, remedy: str) -> RuntimeError:
    return RuntimeError(
        f"unleak.wrap: {reason}, so the function had to run again, and it gave a different result. The derivative "
        f"would not match the first result. Pass its random numbers and changing state as arguments, or {remedy}."
    )
