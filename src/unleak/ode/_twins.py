"""Structural copies of callables, which share parameters and tensor storage with the originals."""

import dataclasses
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

_ATOMS = frozenset({type(None), bool, int, float, str, set})
_MAPPINGS = frozenset({dict, OrderedDict, defaultdict})


class Twin:
    """Stands for some callables without holding the modules and objects that they are made of."""

    def __init__(self, callables: list[Any], convert_tensor: Callable[[Tensor], Tensor]) -> None:
        copier = _Copier(convert_tensor, {})
        self._copies = [copier.copy(function, owned=False) for function in callables]
        self._originals = copier.originals

    def revive(self) -> list[Any]:
        """Rebuild the callables around every original that still lives, so that side effects reach it."""
        living = {id(twin): original for twin, ref in self._originals if (original := ref()) is not None}
        copier = _Copier(lambda tensor: tensor, living)
        return [copier.copy(function, owned=False) for function in self._copies]


class _Copier:
    """One pass over a callable.

    A value is `owned` when it is reached through an object's attributes. A solution may be stored there later, so
    owned containers are always copied. The rest, such as a closure's list of calls, is shared where it can be.
    """

    def __init__(self, convert_tensor: Callable[[Tensor], Tensor], replacements: dict[int, Any]) -> None:
        self.originals: list[tuple[object, weakref.ref[Any]]] = []
        self._convert_tensor = convert_tensor
        self._replacements = replacements

    def copy(self, value: Any, owned: bool) -> Any:
        if type(value) in _ATOMS:
            return value
        key = id(value)
        if key not in self._replacements:
            self._replacements[key] = value  # a value that contains itself ends the recursion here
            self._replacements[key] = self._copy_unseen(value, owned)
        return self._replacements[key]

    def _copy_unseen(self, value: Any, owned: bool) -> Any:
        kind = type(value)  # isinstance would raise on a dead weakref.proxy
        if kind in _MAPPINGS:
            return self._copy_mapping(value, owned)
        if issubclass(kind, Tensor):
            if owned and kind is Tensor and not value.requires_grad:
                return value.detach()  # the original gains a graph if a solution is written into it
            return self._convert_tensor(value)
        if kind in (list, tuple, deque) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
            return self._copy_sequence(value, owned)
        if kind is MethodType:
            return MethodType(value.__func__, self.copy(value.__self__, owned=False))
        if kind is FunctionType:
            return self._copy_function(value)
        if kind is CellType:
            return self._copy_cell(value)
        if kind is partial:
            function, args, keywords = (self.copy(part, False) for part in (value.func, value.args, value.keywords))
            twin = partial(function, *args, **keywords)
            vars(twin).update(self.copy(vars(value), owned=False))
            return twin
        # Other attributes (loggers, optimisers, data loaders) lead to too much of the program to copy.
        if (issubclass(kind, nn.Module) or not owned or dataclasses.is_dataclass(kind)) and _is_plain_class(kind):
            return self._copy_object(value)
        return value

    def _copy_object(self, original: object) -> object:
        twin = self._replacements[id(original)] = object.__new__(type(original))
        self.originals.append((twin, weakref.ref(original)))
        attributes = vars(twin)
        for name, value in vars(original).items():
            kind = type(value)
            if kind in _ATOMS:
                attributes[name] = value
            elif kind is OrderedDict and not value:  # a module has a dozen empty hook tables
                attributes[name] = OrderedDict()
            else:
                attributes[name] = self.copy(value, owned=True)
        return twin

    def _copy_mapping(self, mapping: dict[Any, Any], owned: bool) -> dict[Any, Any]:
        items = {key: self.copy(value, owned) for key, value in mapping.items()}
        if not owned and _same(items.values(), mapping.values()):
            return mapping
        twin = mapping.copy()
        twin.update(items)
        return twin

    def _copy_sequence(self, sequence: Any, owned: bool) -> Any:
        items = [self.copy(item, owned) for item in sequence]
        if not owned and _same(items, sequence):
            return sequence
        kind = type(sequence)
        return deque(items, sequence.maxlen) if kind is deque else getattr(kind, "_make", kind)(items)

    def _copy_cell(self, cell: CellType) -> CellType:
        try:
            contents = cell.cell_contents
        except ValueError:  # the variable has no value yet
            return cell
        twin = self.copy(contents, owned=False)
        return cell if twin is contents else CellType(twin)

    def _copy_function(self, function: FunctionType) -> FunctionType:
        if function.__globals__.get("__name__", "").startswith("torch._dynamo"):
            return function  # its closure is the compiler's state
        parts = (function.__defaults__, function.__kwdefaults__, vars(function), *(function.__closure__ or ()))
        copies = [self.copy(part, owned=False) for part in parts]
        if _same(copies, parts):
            return function
        defaults, keyword_defaults, attributes, *cells = copies
        twin = FunctionType(function.__code__, function.__globals__, function.__name__, defaults, tuple(cells))
        twin.__kwdefaults__ = keyword_defaults
        vars(twin).update(attributes)
        return twin


def _same(copies: Iterable[object], originals: Iterable[object]) -> bool:
    return all(copy is original for copy, original in zip(copies, originals, strict=True))


def _is_plain_class(kind: type[Any]) -> bool:
    """Whether an instance is nothing but its `__dict__`, and a copy can be dropped without side effects."""
    return (
        kind.__basicsize__ == nn.Module.__basicsize__
        and kind.__dictoffset__ != 0
        and kind.__weakrefoffset__ != 0
        and not any("__new__" in vars(base) for base in kind.__mro__[:-1])
        and not hasattr(kind, "__del__")
        and not issubclass(kind, torch.jit.ScriptModule)
    )
