"""One call across the bridge: it takes the arguments apart, converts the arrays, and puts the result together.

References run one way, from the source's graph to the `Derivative`, the recording and the `Call`. There is no
cycle, so a result that is dropped frees everything at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from unleak.bridge import registry, trees
from unleak.bridge.endpoint import Arrays, Endpoint, Recording


@dataclass(frozen=True, slots=True)
class Bridge:
    function: Callable[..., Any]
    source: Endpoint
    target: Endpoint
    cache: dict[str, Any] = field(default_factory=dict)  # the target's, for as long as the function lives


class Hollow:
    """A tree with its arrays taken out."""

    __slots__ = ("layout", "leaves", "positions")

    def __init__(self) -> None:
        self.layout: trees.Layout = None
        self.leaves: list[Any] = []
        self.positions: list[int] = []

    def take(self, tree: Any, endpoint: Endpoint, role: str) -> Arrays:
        leaves = self.leaves = []
        self.layout, self.positions = trees.flatten(tree, leaves), []
        arrays = []
        for position, leaf in enumerate(leaves):
            if (owner := registry.owner(type(leaf))) is endpoint:  # type: ignore[arg-type]
                arrays.append(leaf)
                self.positions.append(position)
                leaves[position] = None
            elif owner is not None:
                raise TypeError(
                    f"unleak.wrap: {role} is a {owner.name} array, but should be a {endpoint.name} array. "
                    "Convert it or close over it, or check the order of `source` and `target`."
                )
        return arrays

    def filled_leaves(self, arrays: Arrays) -> list[Any]:
        leaves = self.leaves.copy()
        for position, array in zip(self.positions, arrays, strict=True):
            leaves[position] = array
        return leaves

    def fill(self, arrays: Arrays) -> Any:
        return trees.unflatten(self.layout, iter(self.filled_leaves(arrays)))


class Call:
    """Bare arrays in, and one array out, is the usual case. It needs no trees: those are then None."""

    __slots__ = ("arguments", "bridge", "returned")

    def __init__(self, bridge: Bridge) -> None:
        self.bridge = bridge
        self.arguments: Hollow | None = None
        self.returned: Hollow | None = None

    def take_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arrays:
        source = self.bridge.source
        if not kwargs and all([registry.owner(cls) is source for cls in map(type, args)]):  # noqa: C419  (faster)
            return args
        self.arguments = Hollow()
        return self.arguments.take((args, kwargs), source, "an argument")

    def take_result(self, result: Any) -> Arrays:
        if registry.owner(type(result)) is self.bridge.target:  # type: ignore[arg-type]
            return (result,)
        self.returned = Hollow()
        return self.returned.take(result, self.bridge.target, "a result")

    def result(self, outputs: Arrays) -> Any:
        return outputs[0] if self.returned is None else self.returned.fill(outputs)

    def invoke(self, inputs: Arrays) -> Arrays:
        """For the target: run the function on the target's own arrays."""
        if self.arguments is None:
            return self.take_result(self.bridge.function(*inputs))
        args, kwargs = self.arguments.fill(inputs)
        return self.take_result(self.bridge.function(*args, **kwargs))

    def evaluate(self, inputs: Arrays) -> Arrays:
        """For the source: the outputs, with nothing recorded."""
        return self._send_back(self.bridge.target.evaluate(self, self._send(inputs)))

    def record(self, inputs: Arrays, tracked: Sequence[bool]) -> tuple[Arrays, "Derivative | None"]:
        """For the source: the outputs and their derivative, unless there is nothing to differentiate."""
        source, target = self.bridge.source, self.bridge.target
        recording = target.record(self, self._send(inputs), tracked)
        if not any(recording.connected):
            if any(tracked) and any(map(target.is_float, recording.outputs)):
                raise RuntimeError(f"unleak.wrap: no result depends on the tracked arguments. {target.how_to_connect}")
            return self._send_back(recording.outputs), None
        outputs = self._send_back(recording.outputs)
        return outputs, Derivative(self.bridge, recording, list(map(source.describe, inputs)), outputs)

    def _send(self, inputs: Arrays) -> Arrays:
        source, target = self.bridge.source, self.bridge.target
        return [target.adopt(source.export(array, not target.takes_any_strides)) for array in inputs]

    def _send_back(self, outputs: Arrays) -> Arrays:
        source, target = self.bridge.source, self.bridge.target
        return [source.adopt(target.export_result(array, not source.takes_any_strides)) for array in outputs]


class Derivative:
    """A recording that takes and gives the source's arrays."""

    __slots__ = ("_bridge", "_inputs", "_outputs", "_recording", "connected")

    def __init__(self, bridge: Bridge, recording: Recording, inputs: list[Any], outputs: Arrays) -> None:
        self.connected = recording.connected
        self._bridge = bridge
        self._recording = recording
        self._inputs = inputs
        self._outputs = list(map(bridge.source.describe, outputs))

    def pull(self, cotangents: Arrays, retain: bool) -> Arrays:
        source, target = self._bridge.source, self._bridge.target
        likes = [target.describe(output) for output in self._recording.outputs]
        wanted = [cotangent if flows else None for cotangent, flows in zip(cotangents, self.connected, strict=True)]
        gradients = self._recording.pull(_convert(wanted, source, target, likes), retain)
        return _convert(gradients, target, source, self._inputs)

    def push(self, tangents: Arrays) -> Arrays:
        source, target = self._bridge.source, self._bridge.target
        results = self._recording.push(_convert(tangents, source, target, [None] * len(tangents)))
        return _convert(results, target, source, self._outputs)


def _convert(arrays: Arrays, origin: Endpoint, destination: Endpoint, likes: list[Any]) -> Arrays:
    dense = not destination.takes_any_strides
    return [
        None if array is None else destination.adopt(origin.export(array, dense), like)
        for array, like in zip(arrays, likes, strict=True)
    ]
