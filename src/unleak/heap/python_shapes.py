"""Shapes of Python's own containers, functions, frames and caches."""

import _thread
import collections
import contextvars
import ctypes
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
_MOST_KEYS = 20_000  # that are searched for the one to show
CACHE_TYPE: Any = type(functools.cache(id))
_flat = itertools.chain.from_iterable


class Text(Opaque):
    """`str`, `bytes` and `bytearray`: bytes, but no references."""

    def __init__(self, cls: type, base: Any) -> None:
        super().__init__(cls)
        self._base = base

    def size(self, obj: Any) -> int:
        return int(self._base.__sizeof__(obj))


def _filled_places(items: tuple[object, ...]) -> Iterable[object]:
    """`tuple(generator)` has empty slots while the generator runs, and to iterate over those is a segfault."""
    return gc.get_referents(items)[::-1]


def _is_filled(items: tuple[object, ...]) -> bool:
    """Whether a tuple is complete. It reads only the last slot, so that no item's page is written to."""
    end = id(items) + tuple.__basicsize__ + tuple.__itemsize__ * tuple.__len__(items)
    return bool(ctypes.c_size_t.from_address(end - tuple.__itemsize__).value)


class Container(Shape):
    """A list, tuple, set or deque, read through the built-in class so that a subclass's methods never run."""

    role = Role.CONTAINER

    def __init__(self, cls: type, base: Any) -> None:
        super().__init__(cls)
        self._base = base
        self._items = _filled_places if cls is tuple else base.__iter__

    def edges(self, obj: Any) -> Iterable[Edge]:
        return zip(itertools.repeat(ITEM), list(self._items(obj)))

    def edges_after(self, obj: Any, count: int) -> Iterable[Edge]:
        wanted = max(self.length(obj) - count, 0)
        return [(label, item) for label, items in self._last_first(obj) for item in _oldest_first(items, wanted)]

    def _last_first(self, obj: Any) -> list[tuple[str, Iterable[object]]]:
        if self._base is tuple:
            places = range(self.length(obj) if _is_filled(obj) else 0)
            return [(ITEM, map(tuple.__getitem__, itertools.repeat(obj), reversed(places)))]
        is_ordered = self._base not in (set, frozenset)
        return [(ITEM, self._base.__reversed__(obj) if is_ordered else self._base.__iter__(obj))]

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
        for obj in objects if self._slots and self._base is dict else ():  # such as a `default_factory`
            columns += [Column(label, [obj], [target]) for label, target in self._slot_edges(obj)]
        return Bulk(sum(map(self._base.__sizeof__, objects)) + GC_HEADER * len(objects), sum(lengths), columns)

    def _views(self) -> list[tuple[str, Callable[[Any], Iterable[object]]]]:
        return [(ITEM, self._items)]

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


class Dictionary(Container):
    def edges(self, obj: Any) -> Iterable[Edge]:
        values = zip(itertools.repeat(ITEM), list(dict.values(obj)))
        return itertools.chain(values, zip(itertools.repeat(KEY), list(dict.keys(obj))), self._slot_edges(obj))

    def _views(self) -> list[tuple[str, Callable[[Any], Iterable[object]]]]:
        return [(ITEM, dict.values), (KEY, dict.keys)]

    def _last_first(self, obj: Any) -> list[tuple[str, Iterable[object]]]:
        return [(ITEM, reversed(dict.values(obj))), (KEY, reversed(dict.keys(obj)))]

    def spell(self, obj: Any, label: str, target: object) -> str:
        if label == ITEM:
            for key, value in _oldest_first(reversed(dict.items(obj)), _MOST_KEYS):
                if value is target and type(key) is str and len(key) <= _LONGEST_KEY:
                    return f"[{key!r}]"
        return super().spell(obj, label, target)


class FunctionShape(Shape):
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


class FrameShape(Shape):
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


class ThreadLocal(Shape):
    """Its attributes are in one dict for each thread."""

    def _namespaces(self, obj: Any) -> list[dict[str, Any]]:
        tables = [table for table in gc.get_referents(obj) if type(table) is dict and table is not self.namespace(obj)]
        return [space for table in tables for space in list(table.values()) if type(space) is dict]

    def edges(self, obj: Any) -> Iterable[Edge]:
        return [*_flat(map(named_edges, self._namespaces(obj))), *super().edges(obj)]

    def collector_sees(self, obj: Any, target: object) -> bool:
        return True

    def describe(self, obj: Any) -> str:
        return "threading.local" if type(obj) is _thread._local else self.name


class ContextVariable(Shape):
    """Its value is really kept by the running thread's context, which the program never names."""

    def edges(self, obj: contextvars.ContextVar[object]) -> Iterable[Edge]:
        return [(".get()", obj.get(None)), *(("<default>", default) for _, default in unnamed_edges(obj))]


class Context(Shape):
    """The `contextvars` context of a task or of another thread."""

    def edges(self, obj: contextvars.Context) -> Iterable[Edge]:
        return [*((f"<{variable.name}>", value) for variable, value in obj.items()), *unnamed_edges(obj)]

    def collector_sees(self, obj: Any, target: object) -> bool:
        return True


def _oldest_first(last_first: Iterable[Any], count: int) -> list[Any]:
    return list(itertools.islice(last_first, count))[::-1]


def all_edges(shape: Shape, obj: object, skipped: int = 0) -> list[Edge]:
    """Attributes and other edges in one list."""
    namespace = shape.namespace(obj)
    edges = shape.edges_after(obj, skipped) if skipped else shape.edges(obj)
    others = [edge for edge in edges if namespace is None or edge[1] is not namespace]
    return named_edges(namespace) + others if namespace else others


_GENERATORS = {types.GeneratorType: "gi", types.CoroutineType: "cr", types.AsyncGeneratorType: "ag"}
_BY_BASE: dict[type, type[Shape]] = {
    types.FunctionType: FunctionShape,
    types.MethodType: Method,
    types.FrameType: FrameShape,
    types.TracebackType: Traceback,
    types.ModuleType: Opaque,
    types.CodeType: Opaque,
    BaseException: Error,
    CACHE_TYPE: FunctionCache,
    _thread._local: ThreadLocal,
    contextvars.ContextVar: ContextVariable,
    contextvars.Context: Context,
    type: Class,
}


def python_shape(cls: type) -> Shape:
    if issubclass(cls, dict):
        return Dictionary(cls, dict)
    for collection in (list, tuple, set, frozenset, collections.deque):
        if issubclass(cls, collection):
            return Container(cls, collection)
    for text in (str, bytes, bytearray):
        if issubclass(cls, text):
            return Text(cls, text)
    for generator, prefix in _GENERATORS.items():
        if cls is generator:
            return Generator(cls, prefix)
    return next((shape for base, shape in _BY_BASE.items() if issubclass(cls, base)), Shape)(cls)
