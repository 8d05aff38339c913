"""Looks at objects and classes without running any of their code.

`isinstance`, `getattr`, `vars`, `len` and even hashing a class can all end up in the user's methods.
"""

import contextlib
import ctypes
import gc
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from unleak.heap.interpreter import python_function

_MANAGED_DICT = 1 << 4
_IMMUTABLE = 1 << 8
_generic_dict = python_function("PyObject_GenericGetDict", ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p)


def _of_type(name: str) -> Callable[[type], Any]:
    getter: Callable[[type], Any] = type.__dict__[name].__get__
    return getter


class_name: Callable[[type], str] = _of_type("__name__")
class_namespace: Callable[[type], Mapping[str, Any]] = _of_type("__dict__")
bases: Callable[[type], Iterable[type]] = _of_type("__mro__")
basic_size: Callable[[type], int] = _of_type("__basicsize__")
_dict_offset = _of_type("__dictoffset__")
flags: Callable[[type], int] = _of_type("__flags__")
_module = _of_type("__module__")


def module_name(cls: type) -> str:
    try:
        name = _module(cls)
    except AttributeError:
        return ""
    return name if type(name) is str else ""


def has_attributes(cls: type) -> bool:
    return bool(_dict_offset(cls) or flags(cls) & _MANAGED_DICT)


def instance_dict(obj: object) -> dict[str, Any]:
    """The `__dict__` of an object whose class `has_attributes`."""
    # By address: ctypes would ask the object itself how it wants to be passed.
    found: dict[str, Any] = _generic_dict(id(obj), None)
    return found


def instance_dicts(objects: list[object]) -> list[dict[str, Any]]:
    return list(map(_generic_dict, map(id, objects), itertools.repeat(None)))


def attributes(obj: object) -> dict[str, Any]:
    if type(obj) is ModuleType:  # the common case, which needs no slow call through ctypes
        return vars(obj)
    return instance_dict(obj) if has_attributes(type(obj)) else {}


def at(address: int) -> object:
    """The object with this id, which the caller knows to be alive."""
    return ctypes.cast(address, ctypes.py_object).value


def function_name(obj: object) -> str | None:
    return obj.__name__ if type(obj) is FunctionType else None


@contextlib.contextmanager
def collector_off() -> Iterator[None]:
    """A collection would run the program's finalizers, and change what is being looked at."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def is_python_class(cls: type) -> bool:
    """Whether a `class` statement made it, so that its instances hold nothing but their attributes."""
    has_compiled_constructor = type(class_namespace(cls).get("__new__")) is BuiltinFunctionType
    return not (flags(cls) & _IMMUTABLE or has_compiled_constructor)
