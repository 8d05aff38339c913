"""Nodes of the autograd graph, and the tensors that they save."""

import contextlib
import operator
import re
from collections.abc import Iterable, Iterator
from typing import Any

from unleak.edits import Action, Edit
from unleak.findings import Advice
from unleak.frameworks.pytorch.internals import NodeInternals, Read
from unleak.frameworks.pytorch.pins import PIN_KEY
from unleak.frameworks.pytorch.vocabulary import RELEASING_FUNCTION, WORDING
from unleak.frameworks.pytorch.volatile import saved_tensors
from unleak.heap import passive
from unleak.heap.shape import Edge, Operation, Role, Shape

NEXT = "next"
SAVED = "saved "

NODE_BYTES = 620  # a built-in node with its edge list and input metadata, as the allocator sees it
_NEVER = 2**64 - 1  # the sequence number of AccumulateGrad
_OPERATIONS = {
    Operation.ADD: re.compile(r"(Add|Sub|Rsub)Backward"),
    Operation.SCALE: re.compile(r"(Mul|Div|Lerp|Maximum|Minimum|Addcmul|Addcdiv|Clone|ToCopy)Backward"),
    Operation.WRITE: re.compile(r"CopySlices|CopyBackwards|Index(Put|Copy|Add|Fill)|(Masked)?Scatter|PutBackward"),
    Operation.JOIN: re.compile(r"(Cat|Stack)Backward"),
}
_ATTRIBUTE_ADVICE = Advice(
    "stores a value on `ctx` that refers back to the Function's own output",
    "Pass tensors to `ctx.save_for_backward(...)`, which can save an output without making a cycle, and build any "
    "other value from a detached tensor. Or derive from `unleak.autograd.Function`, which clears `ctx` after backward.",
    (Edit(Action.WRAP, WORDING.detach), RELEASING_FUNCTION),
)
_SAVED_VIEW_ADVICE = Advice(
    "saves a tensor for backward, and that tensor's graph refers back to the Function that saved it",
    "Save `{value}.detach()`, or save the output itself and take the view in `backward`.",
    (Edit(Action.WRAP, WORDING.detach),),
)
_SAVED_INPUT_ADVICE = Advice(
    "links a tensor to a graph that has saved that same tensor for backward",
    "Write the update out of place (`x = x + y`, not `x += y`), or run it under `torch.no_grad()`. "
    "If you use `saved_tensors_hooks`, its pack hook must return a detached tensor.",
    (Edit(Action.OUT_OF_PLACE), Edit(Action.UNDER, WORDING.no_grad)),
)


def is_node_class(cls: type, torch: Any) -> bool:
    if issubclass(cls, torch._C._FunctionBase):
        return True
    # Built-in nodes share no base class.
    members = passive.class_namespace(cls)
    return passive.module_name(cls) == "builtins" and "next_functions" in members and "_sequence_nr" in members


def _saved_edges(label: str, saved: Any, internals: NodeInternals, read: Read = operator.call) -> Iterator[Edge]:
    yield label, internals.saved_data(saved, read)
    if internals.shows_packed and (hook := read(operator.attrgetter("unpack_hook"), saved)) is not None:
        yield "unpack hook", hook


class Node(Shape):
    """A built-in node, or the `ctx` of a custom Function, which is its node."""

    role = Role.NODE
    wording = WORDING
    leaf_label = ".variable"

    def __init__(self, cls: type, torch: Any, internals: NodeInternals) -> None:
        super().__init__(cls)
        self._internals = internals
        self._is_custom = issubclass(cls, torch._C._FunctionBase)
        self._base: Any = torch._C._FunctionBase if self._is_custom else cls
        members = passive.class_namespace(self._base)
        self._next = members["next_functions"].__get__
        self._variable = members.get("variable")
        self._saved = [
            (SAVED + ("tensor" if self._is_custom else name.removeprefix("_raw_saved_")), member.__get__)
            for name, member in members.items()
            if name.startswith("_raw_saved_")
        ]

    def edges(self, obj: Any) -> Iterable[Edge]:
        for child, _ in self._next(obj):
            yield NEXT, child
        if self._variable is not None:
            yield self.leaf_label, self._variable.__get__(obj)
        for label, get in self._saved:
            with contextlib.suppress(RuntimeError):  # backward has released it
                handles, read = saved_tensors(obj, get)
                for saved in handles:
                    yield from _saved_edges(label, saved, self._internals, read)
        for hooks in self._internals.hook_dicts(obj):
            yield "hooks", hooks
        if self._is_custom:
            yield from (edge for edge in super().edges(obj) if not (type(edge[1]) is dict and PIN_KEY in edge[1]))

    def size(self, obj: Any) -> int:
        return NODE_BYTES

    def birth(self, obj: Any) -> int | None:
        try:
            if self._is_custom:
                self._next(obj)  # this checks that the node lives. `_sequence_nr` of 2.5 would crash instead
            number: int = self._base._sequence_nr(obj)
        except RuntimeError:  # in older versions a `ctx` can outlive its node
            return None
        return None if number == _NEVER else number

    def operation(self, obj: Any) -> Operation:
        return next((operation for operation, names in _OPERATIONS.items() if names.match(self.name)), Operation.OTHER)

    def is_spent(self, obj: Any) -> bool:
        try:
            for _, get in self._saved if self._is_custom else ():
                get(obj)
        except RuntimeError:
            return True
        return False

    def hides_memory(self, obj: Any) -> bool:
        return self.name in ("CppFunction", "CopySlices") or not self._internals.shows_packed

    def cycle_advice(self, obj: Any, label: str) -> Advice | None:
        if label.startswith(SAVED):
            return _SAVED_VIEW_ADVICE if self._is_custom else _SAVED_INPUT_ADVICE
        return _ATTRIBUTE_ADVICE if self._is_custom and label.startswith(".") else None

    def describe(self, obj: Any) -> str:
        return self._base.name(obj).rpartition("::")[2] if self.name == "CppFunction" else self.name


class SavedTensor(Shape):
    """A saved tensor outside any node, as a non-reentrant checkpoint keeps its inputs."""

    def __init__(self, cls: type, internals: NodeInternals) -> None:
        super().__init__(cls)
        self._internals = internals

    def edges(self, obj: Any) -> Iterable[Edge]:
        return _saved_edges(SAVED + "tensor", obj, self._internals)
