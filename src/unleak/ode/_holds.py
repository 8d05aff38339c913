"""References that give backward the latest state of a callable, without keeping its objects alive.

What the program can still edit is never copied. A container is taken apart (its items replaced by holds) only when
nothing else refers to it, as happens to an object's `__dict__` when the object dies. Backward puts it together again.
"""

import contextlib
import copy
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import TensorWeakRef

from ._closures import is_bound_once
from ._dying import class_at, definition_at
from ._graphs import follows_solve
from ._shapes import MAPPINGS, Shape, owns_parts, parts_of, shape_of

# Makes a tensor from the values of a solution that has been freed.
Substitute = Callable[[Tensor], Tensor]

lock = threading.RLock()
# One hold for each value, by id, so that a reference count tells whether the program has the value too.
holds: "weakref.WeakValueDictionary[int, Hold]" = weakref.WeakValueDictionary()
# The containers and tensors that the program may still edit.
_shared: "weakref.WeakValueDictionary[int, _Strong]" = weakref.WeakValueDictionary()


class Collection:
    """Whether the collector is running, and whether it has found a held object dead."""

    running = False
    found_dead = False


def hold(value: Any, owned: bool = False) -> Any:
    """A hold on `value`, or the value itself if it is of a kind that is kept as it is."""
    known = holds.get(id(value))
    if known is not None and known.peek() is value:
        return known
    shape = shape_of(value, owned)
    return value if shape is None else _HOLD_CLASSES[shape](value, owns_parts(value, shape, owned))


def settle(parts: Iterable[Any]) -> None:
    for part in parts:
        if issubclass(type(part), Hold):
            part.settle()


def restore(parts: Iterable[Any], substitute: Substitute) -> list[Any]:
    return [part.restore(substitute) if issubclass(type(part), Hold) else part for part in parts]


def sweep() -> None:
    """Settle the containers and tensors that the program has let go of, which no callback reports."""
    for ref in _shared.valuerefs():
        if (candidate := ref()) and candidate.other_references() == 0:
            candidate.settle()


def run_quietly(action: Callable[[], None]) -> None:
    """For callbacks, which must neither raise nor wait. An unsettled hold costs memory, and is still correct."""
    if not sys.is_finalizing() and lock.acquire(blocking=False):
        try:
            with contextlib.suppress(Exception):
                action()
        finally:
            lock.release()


class Hold:
    def peek(self) -> Any:
        """The value, if it exists."""
        return None

    def settle(self) -> None:
        """Let go of as much as can be let go without missing a later change."""

    def restore(self, substitute: Substitute) -> Any:
        """The value, rebuilt if need be."""
        raise NotImplementedError


class _Strong(Hold):
    def __init__(self, value: Any, owned: bool) -> None:
        self.owned = owned
        self._keep(value)

    def peek(self) -> Any:
        return self._value

    def other_references(self) -> int:
        return sys.getrefcount(self._value) - 2  # the attribute and the argument

    def _keep(self, value: Any) -> None:
        self._value = value
        holds[id(value)] = self
        _shared[id(self)] = self

    def _forget(self) -> None:
        holds.pop(id(self._value), None)
        _shared.pop(id(self), None)


class ContainerHold(_Strong):
    """A dict, list, deque or closure cell."""

    bound_once = False
    _apart = False

    def settle(self, dying_references: int = 0) -> None:
        if not self._apart and self.other_references() <= dying_references:
            self.take_apart(self.hold_items(), in_place=type(self._value) is not CellType)
            self.settle_items()

    def is_whole(self) -> bool:
        return not self._apart

    def hold_items(self) -> list[Any]:
        return [hold(item, self.owned) for item in parts_of(self._value)]

    def take_apart(self, items: list[Any], in_place: bool) -> None:
        self._forget()
        if not in_place:
            self._value = CellType() if type(self._value) is CellType else copy.copy(self._value)
        self._apart = True
        _replace_items(self._value, items)

    def settle_items(self) -> None:
        settle(parts_of(self._value))

    def restore(self, substitute: Substitute) -> Any:
        container = self._value
        if self._apart:
            self._apart = False  # a container that contains itself ends the recursion here
            try:
                _replace_items(container, restore(parts_of(container), substitute))
            except BaseException:
                self._apart = True
                raise
            self._keep(container)
        return container


class _TensorHold(_Strong):
    """Weak for a tensor that comes from a solve, because its graph leads back here."""

    _original: TensorWeakRef | None = None

    def settle(self) -> None:
        if self._original is not None:
            return
        if follows_solve(self._value, set()):
            with torch.inference_mode(False):
                values = self._value.detach()
            self._forget()
            self._original, self._value = TensorWeakRef(self._value), values
        elif self.other_references() == 0:  # so no solution can be written into it later
            _shared.pop(id(self), None)

    def restore(self, substitute: Substitute) -> Any:
        if self._original is None:
            return self._value
        original = self._original()
        return substitute(self._value) if original is None else original


class _ImmutableHold(Hold):
    """A tuple or a bound method."""

    def __init__(self, value: Any, owned: bool) -> None:
        kind = type(value)
        self._build: Callable[[list[Any]], Any] = (
            partial(_build_method, value.__func__) if kind is MethodType else getattr(kind, "_make", kind)
        )
        self._parts = [hold(part, owned) for part in parts_of(value)]

    def settle(self) -> None:
        settle(self._parts)

    def restore(self, substitute: Substitute) -> Any:
        return self._build(restore(self._parts, substitute))


class ObjectHold(Hold):
    """A module, plain object, function or partial: weak on the object, and strong on its parts while it lives."""

    _ref: "weakref.ref[Any] | None"

    def __init__(self, value: Any, owned: bool) -> None:
        self._kind = type(value)
        self._lost = False
        self._watch(value)
        self._parts = [hold(part, owned) for part in parts_of(value)]
        if self._kind is FunctionType:
            self._definition = (value.__code__, value.__globals__, value.__name__)
            # Asked now, because the frame that owns a variable may be gone when the function dies.
            for name, cell in zip(value.__code__.co_freevars, self._parts[3:], strict=True):
                if not cell.bound_once and parts_of(cell.peek()):
                    cell.bound_once = is_bound_once(value.__code__, name)

    def peek(self) -> Any:
        return self._ref and self._ref()

    def restore(self, substitute: Substitute) -> Any:
        if (living := self.peek()) is not None:
            return living
        if self._lost:
            replaced = "__dict__, code or defaults" if self._kind is FunctionType else "__dict__"
            raise RuntimeError(
                f"A {self._kind.__name__} had its {replaced} replaced after an ODE solve and has since been freed, "
                "so its last state is unknown. Keep it alive until backward."
            )
        parts = restore(self._parts, substitute)
        if (living := self.peek()) is not None:  # one of its parts refers to it
            return living
        twin = self._build(*parts)
        self._watch(twin)  # what backward writes to it counts for the next backward pass
        return twin

    def abandon(self, value: Any) -> None:
        """Treat an object as dead, because the collector is about to free it."""
        self._note_last_state(same_dict=vars(value) is self._parts[0].peek())
        self._ref = None

    def _watch(self, value: Any) -> None:
        self._address = id(value)
        self._identities = self._read_identities()
        self._ref = weakref.ref(value, partial(self._on_death, weakref.ref(self)))
        holds[id(value)] = self

    @staticmethod
    def _on_death(
        hold_ref: "weakref.ref[ObjectHold]", ref: "weakref.ref[Any]", _ending: Any = sys.is_finalizing
    ) -> None:
        self = hold_ref()
        if self is None or self._ref is not ref or _ending():  # at exit, this module's globals may be gone
            return
        self._note_last_state(same_dict=self._parts[0].other_references() > 0)
        if Collection.running:
            Collection.found_dead = True  # finalizers may yet read the object, so its parts have to stay whole
        else:
            run_quietly(self._settle_parts)

    def _note_last_state(self, same_dict: bool) -> None:
        holds.pop(self._address, None)
        self._kind = class_at(self._address)  # it may have been swapped, as torch's parametrizations do
        self._lost = not same_dict or self._identities != self._read_identities()

    def _read_identities(self) -> tuple[int | None, ...]:
        return definition_at(self._address) if self._kind is FunctionType else ()

    def _settle_parts(self) -> None:
        for part in self._parts:
            if type(part) is not ContainerHold:
                settle([part])
            elif part.bound_once and part.is_whole():
                part.take_apart(part.hold_items(), in_place=False)
                part.settle_items()
            else:
                part.settle(dying_references=1)

    def _build(self, attributes: dict[str, Any], *parts: Any) -> Any:
        twin: Any
        if self._kind is partial:
            twin = partial(parts[0])
            twin.__setstate__((*parts, attributes))  # unlike the constructor, adopts the two dicts
            return twin
        if self._kind is FunctionType:
            defaults, keyword_defaults, *cells = parts
            twin = FunctionType(*self._definition, defaults, tuple(cells))
            twin.__kwdefaults__ = keyword_defaults
        else:
            twin = object.__new__(self._kind)
        object.__setattr__(twin, "__dict__", attributes)
        return twin


_HOLD_CLASSES: dict[Shape, Callable[[Any, bool], Hold]] = {
    Shape.OBJECT: ObjectHold,
    Shape.CONTAINER: ContainerHold,
    Shape.IMMUTABLE: _ImmutableHold,
    Shape.TENSOR: _TensorHold,
}


def _build_method(function: Any, parts: list[Any]) -> MethodType:
    return MethodType(function, *parts)


def _replace_items(container: Any, items: list[Any]) -> None:
    # Freeing an old item runs callbacks, which must not find the container half done.
    _old_items = parts_of(container)
    if type(container) in MAPPINGS:
        container.update(zip(list(container), items, strict=True))  # the keys stay, so a hook can still be removed
    elif type(container) is not CellType:
        container.clear()
        container.extend(items)
    elif items:
        container.cell_contents = items[0]
