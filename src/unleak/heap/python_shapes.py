"""Shapes of Python's own containers, functions, frames and caches."""

import collections
import functools
import gc
import itertools
import types
from collections.abc import Callable, Iterable
from typing import Any

from unleak.heap import frames, passive
from unleak.heap.shape import (
    GC_HEADER,
    INTERNAL,
    ITEM,
    KEY,
    Bulk,
    Column,
    Edge,
    Opaque,
    Role,
    Shape,
    named_edges,
    unnamed_edges,
)

LOCAL = "local "
CAPTURED = "captures "
TEMPORARY = "<temporary>"
_LONGEST_KEY = 30
_FEW_ITEMS = 4
CACHE_TYPE: Any = type(functools.cache(id))
_flat = itertools.chain.from_iterable


class Text(Opaque):
    """`str`, `bytes` and `bytearray`: bytes, but no references."""

    def __init__(self, cls: type, base: Any) -> None:
        super().__init__(cls)
        self._base = base

    def size(self, obj: Any) -> int:
        return int(self._base.__sizeof__(obj))


class Collection(Shape):
    """A list, tuple, set or deque, read through the built-in class so that a subclass's methods never run."""

    role = Role.CONTAINER

    def __init__(self, cls: type, base: Any) -> None:
        super().__init__(cls)
        self._base = base

    def edges(self, obj: Any) -> Iterable[Edge]:
        return zip(itertools.repeat(ITEM), list(self._base.__iter__(obj)))

    def in_bulk(self, objects: list[Any]) -> Bulk | None:
        if self._has_attributes:
            return None
        lengths = list(map(self._base.__len__, objects))
        columns = [
            Column(label, _flat(map(itertools.repeat, objects, lengths)), list(_flat(map(items, objects))))
            for label, items in self._views()
        ]
        if any(len(column.targets) != sum(lengths) for column in columns):  # another thread has changed one
            return None
        return Bulk(sum(map(self._base.__sizeof__, objects)) + GC_HEADER * len(objects), sum(lengths), columns)

    def _views(self) -> list[tuple[str, Callable[[Any], Iterable[object]]]]:
        return [(ITEM, self._base.__iter__)]

    def spell(self, obj: Any, label: str, target: object) -> str:
        fields = (passive.class_namespace(base).get("_fields") for base in passive.bases(type(obj)))
        if label == ITEM and self._base is tuple and (names := next((f for f in fields if type(f) is tuple), ())):
            named = zip(names, tuple.__iter__(obj), strict=False)
            return next((f".{name}" for name, item in named if item is target and type(name) is str), label)
        if label == ITEM and self._base in (list, tuple) and self.length(obj) <= _FEW_ITEMS:
            return next((f"[{index}]" for index, (_, item) in enumerate(self.edges(obj)) if item is target), label)
        return super().spell(obj, label, target)

    def size(self, obj: Any) -> int:
        return int(self._base.__sizeof__(obj)) + GC_HEADER

    def length(self, obj: Any) -> int:
        return int(self._base.__len__(obj))

    def capacity(self, obj: Any) -> int | None:
        return self._base.maxlen.__get__(obj) if self._base is collections.deque else None


class Dictionary(Collection):
    def edges(self, obj: Any) -> Iterable[Edge]:
        values = zip(itertools.repeat(ITEM), list(dict.values(obj)))
        return itertools.chain(values, zip(itertools.repeat(KEY), list(dict.keys(obj))))

    def _views(self) -> list[tuple[str, Callable[[Any], Iterable[object]]]]:
        return [(ITEM, dict.values), (KEY, dict.keys)]

    def spell(self, obj: Any, label: str, target: object) -> str:
        if label == ITEM:
            for key, value in list(dict.items(obj)):
                if value is target and type(key) is str and len(key) <= _LONGEST_KEY:
                    return f"[{key!r}]"
        return super().spell(obj, label, target)


class Function(Shape):
    """Leads to what the function carries with it, and not on to its module's globals."""

    def edges(self, obj: types.FunctionType) -> Iterable[Edge]:
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
            for value in gc.get_referents(cell):
                yield CAPTURED + name, value
        code = obj.__code__
        for name, value in zip(
            code.co_varnames[: code.co_argcount][::-1], (obj.__defaults__ or ())[::-1], strict=False
        ):
            yield f"default {name}", value
        for name, value in (obj.__kwdefaults__ or {}).items():
            yield f"default {name}", value
        # So that they count as reached, and do not pass for objects that something else holds.
        yield from ((INTERNAL, part) for part in (obj.__closure__, obj.__defaults__, obj.__kwdefaults__))

    def collector_sees(self, obj: Any, target: object) -> bool:
        return True

    def describe(self, obj: types.FunctionType) -> str:
        return f"function {obj.__code__.co_name}"


class Method(Shape):
    def describe(self, obj: types.MethodType) -> str:
        function = obj.__func__
        return f"bound method {function.__name__}" if type(function) is types.FunctionType else "bound method"


class Class(Shape):
    """One of the program's classes, for the caches and registries that hang on it."""

    def namespace(self, obj: Any) -> dict[str, Any]:
        return passive.instance_dict(obj)

    def edges(self, obj: Any) -> Iterable[Edge]:
        return ()

    def describe(self, obj: Any) -> str:
        return f"class {passive.class_name(obj)}"


class Frame(Shape):
    role = Role.FRAME

    def edges(self, obj: types.FrameType) -> Iterable[Edge]:
        yield from ((LOCAL + name, value) for name, value in frames.variables(obj))
        yield ".f_back", obj.f_back
        yield from unnamed_edges(obj)

    def collector_sees(self, obj: Any, target: object) -> bool:
        return True

    def describe(self, obj: types.FrameType) -> str:
        return f"frame of {obj.f_code.co_name}()"


class Generator(Shape):
    """A generator or a coroutine. `prefix` is that of its attributes, as in `gi_frame`."""

    role = Role.FRAME

    def __init__(self, cls: type, prefix: str) -> None:
        super().__init__(cls)
        self._prefix = prefix

    def edges(self, obj: Any) -> Iterable[Edge]:
        if (frame := getattr(obj, f"{self._prefix}_frame")) is not None:
            yield from ((LOCAL + name, value) for name, value in frames.variables(frame))
        yield from ((TEMPORARY, value) for _, value in unnamed_edges(obj) if value is not frame)

    def collector_sees(self, obj: Any, target: object) -> bool:
        return True

    def describe(self, obj: Any) -> str:
        return f"{self.name} {obj.__name__}()"


class Error(Shape):
    def edges(self, obj: Any) -> Iterable[Edge]:
        for name in ("__traceback__", "args", "__cause__", "__context__"):
            yield f".{name}", BaseException.__dict__[name].__get__(obj)
        yield from super().edges(obj)


class Traceback(Shape):
    def edges(self, obj: types.TracebackType) -> Iterable[Edge]:
        return ((".tb_frame", obj.tb_frame), (".tb_next", obj.tb_next))


class FunctionCache(Shape):
    """What `functools.lru_cache` and `functools.cache` return."""

    role = Role.CACHE

    def edges(self, obj: Any) -> Iterable[Edge]:
        namespace = self.namespace(obj)
        return (("<cache>", part) for _, part in unnamed_edges(obj) if part is not namespace)

    def length(self, obj: Any) -> int:
        return int(CACHE_TYPE.cache_info(obj).currsize)

    def capacity(self, obj: Any) -> int | None:
        limit: int | None = CACHE_TYPE.cache_info(obj).maxsize
        return limit

    def describe(self, obj: Any) -> str:
        return "lru_cache"


def all_edges(shape: Shape, obj: object) -> list[Edge]:
    """Attributes and other edges in one list."""
    namespace = shape.namespace(obj)
    others = [edge for edge in shape.edges(obj) if namespace is None or edge[1] is not namespace]
    return named_edges(namespace) + others if namespace else others


_GENERATORS = {types.GeneratorType: "gi", types.CoroutineType: "cr", types.AsyncGeneratorType: "ag"}
_BY_BASE: dict[type, type[Shape]] = {
    types.FunctionType: Function,
    types.MethodType: Method,
    types.FrameType: Frame,
    types.TracebackType: Traceback,
    types.ModuleType: Opaque,
    types.CodeType: Opaque,
    BaseException: Error,
    CACHE_TYPE: FunctionCache,
    type: Class,
}


def python_shape(cls: type) -> Shape:
    if issubclass(cls, dict):
        return Dictionary(cls, dict)
    for collection in (list, tuple, set, frozenset, collections.deque):
        if issubclass(cls, collection):
            return Collection(cls, collection)
    for text in (str, bytes, bytearray):
        if issubclass(cls, text):
            return Text(cls, text)
    for generator, prefix in _GENERATORS.items():
        if cls is generator:
            return Generator(cls, prefix)
    return next((shape for base, shape in _BY_BASE.items() if issubclass(cls, base)), Shape)(cls)
