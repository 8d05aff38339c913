"""One call across the bridge: it takes the arguments apart, converts the arrays, and puts the result together.

References run one way, from the source's graph to the `Derivative`, the recording and the `Call`. There is no
cycle, so a result that is dropped frees everything at once.
"""

from collections.abc import Callable, Sequence
from typing import Any

from unleak.bridge import registry, trees
from unleak.bridge.endpoint import Array, Arrays, Endpoint, Recording, convert
from unleak.bridge.passing import Passed, Route


class Bridge:
    __slots__ = ("cache", "function", "route", "source", "target")

    def __init__(self, function: Callable[..., Any], source: Endpoint, target: Endpoint) -> None:
        self.function, self.source, self.target = function, source, target
        self.route = Route(source, target)
        self.cache: dict[str, Any] = {}  # the target's, for as long as the function lives


class Hollow:
    """A tree with its arrays taken out."""

    __slots__ = ("layout", "leaves", "places")

    def __init__(self) -> None:
        self.layout: trees.Layout = None
        self.leaves: list[Any] = []
        self.places: trees.Places = ()

    def take(self, tree: Any, endpoint: Endpoint, role: str, once: bool) -> list[Array]:
        """With `once`, an array that occurs twice is taken once, and so is one array on the other side too."""
        leaves = self.leaves = []
        self.layout = trees.flatten(tree, leaves)
        arrays: list[Array] = []
        indices: dict[int, int] = {}
        places = []
        for position, leaf in enumerate(leaves):
            if (owner := registry.owner(type(leaf))) is endpoint:  # type: ignore[arg-type]
                index = indices.setdefault(id(leaf) if once else position, len(arrays))
                if index == len(arrays):
                    arrays.append(leaf)
                places.append((position, index))
                leaves[position] = None
            elif owner is not None:
                raise TypeError(
                    f"unleak.wrap: {role} is a {owner.name} array, but should be a {endpoint.name} array. "
                    "Convert it or close over it, or check the order of `source` and `target`."
                )
        self.places = tuple(places)
        return arrays

    def fill(self, arrays: Arrays) -> Any:
        return trees.fill(self.layout, self.leaves, self.places, arrays)


class Call:
    """Bare arrays in, and one array out, is the usual case. It needs no trees: those are then None."""

    __slots__ = ("arguments", "bridge", "returned", "shares_arguments")

    def __init__(self, bridge: Bridge) -> None:
        self.bridge = bridge
        self.arguments: Hollow | None = None
        self.returned: Hollow | None = None
        self.shares_arguments = False  # whether the target has the caller's own memory

    def take_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arrays:
        source = self.bridge.source
        are_bare = not kwargs and all([registry.owner(cls) is source for cls in map(type, args)])  # noqa: C419  (faster)
        if are_bare and (len(args) < 2 or len(set(map(id, args))) == len(args)):
            return args
        self.arguments = Hollow()
        return self.arguments.take((args, kwargs), source, "an argument", once=True)

    def take_result(self, result: Any) -> list[Array]:
        if registry.owner(type(result)) is self.bridge.target:  # type: ignore[arg-type]
            return [result]
        self.returned = Hollow()
        return self.returned.take(result, self.bridge.target, "a result", once=False)

    def result(self, outputs: Arrays) -> Any:
        return outputs[0] if self.returned is None else self.returned.fill(outputs)

    def invoke(self, inputs: Arrays) -> list[Array]:
        """For the target: run the function on the target's own arrays."""
        if self.arguments is None:
            return self.take_result(self.bridge.function(*inputs))
        args, kwargs = self.arguments.fill(inputs)
        return self.take_result(self.bridge.function(*args, **kwargs))

    def evaluate(self, inputs: Arrays) -> Arrays:
        """For the source: the outputs, with nothing recorded."""
        source, target = self.bridge.source, self.bridge.target
        passed = self._pass(inputs, ())
        outputs = convert(target.evaluate(self, passed.arrays), target, source)
        passed.write_back(passed.find_edits(), [False] * len(inputs))
        return outputs

    def record(self, inputs: Arrays, tracked: Sequence[bool]) -> tuple[Arrays, "Derivative | None"]:
        """For the source: the outputs and their derivative, unless there is nothing to differentiate."""
        source, target = self.bridge.source, self.bridge.target
        passed = self._pass(inputs, tracked)
        recording = target.record(self, passed.arrays, tracked)
        outputs = convert(recording.outputs, target, source)
        edited = passed.find_edits()
        recording.check_edits(edited)
        passed.write_back(edited, tracked)
        if any(recording.connected):
            return outputs, Derivative(self.bridge.route, recording, inputs, outputs, passed.later_check())
        if any(tracked) and any(map(source.is_float, outputs)):
            raise RuntimeError(
                f"unleak.wrap: no result depends on the arguments that need gradients. {target.how_to_connect}"
            )
        return outputs, None

    def _pass(self, inputs: Arrays, tracked: Sequence[bool]) -> Passed:
        # A flag such as `inplace=True` may change what the function does with its arguments.
        flags = [leaf for leaf in self.arguments.leaves if type(leaf) is bool] if self.arguments else ()
        passed = Passed(self.bridge.route, inputs, (tuple(tracked), *flags))
        self.shares_arguments = passed.is_shared
        return passed


class Derivative:
    """A recording that takes and gives the source's arrays."""

    __slots__ = ("_check_arguments", "_inputs", "_outputs", "_recording", "_route", "connected")

    def __init__(
        self,
        route: Route,
        recording: Recording,
        inputs: Arrays,
        outputs: Arrays,
        check_arguments: Callable[[], None] | None,
    ) -> None:
        self.connected = recording.connected
        self._route = route
        self._recording = recording
        self._inputs = list(map(route.source.describe, inputs))
        self._outputs = list(map(route.source.describe, outputs))
        self._check_arguments = check_arguments

    def pull(self, cotangents: Arrays, retain: bool) -> Arrays:
        source, target, recording = self._route.source, self._route.target, self._recording
        if self._check_arguments is not None:
            self._check_arguments()
        if not all(self.connected):
            cotangents = [seed if flows else None for seed, flows in zip(cotangents, self.connected, strict=True)]
        if target.copies_cotangents:
            gradients = recording.pull(convert(cotangents, source, target, recording.likes), retain)
            return convert(gradients, target, source, self._inputs)
        seeds = Passed(self._route, cotangents, "pull", recording.likes)
        gradients = convert(recording.pull(seeds.arrays, retain), target, source, self._inputs)
        seeds.find_edits()  # a seed stays as the caller made it, so none is written back
        return gradients

    def push(self, tangents: Arrays) -> Arrays:
        seeds = Passed(self._route, tangents, "push")
        pushed = convert(self._recording.push(seeds.arrays), self._route.target, self._route.source, self._outputs)
        seeds.find_edits()
        return pushed
