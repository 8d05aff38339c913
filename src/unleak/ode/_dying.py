"""Reads an object from its weak reference's callback, where only its address is left.

CPython calls back before it clears or frees the object. None of this is valid after the callback returns.
"""

import ctypes
from typing import Any

_TYPE_OFFSET = object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)
_GETTERS = [
    ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)((name, ctypes.pythonapi))
    for name in ("PyFunction_GetCode", "PyFunction_GetDefaults", "PyFunction_GetKwDefaults")
]


def class_at(address: int) -> Any:
    return ctypes.py_object.from_address(address + _TYPE_OFFSET).value


def definition_at(address: int) -> tuple[int | None, ...]:
    """The identities of a function's code and defaults."""
    code, defaults, keyword_defaults = (getter(address) for getter in _GETTERS)
    values: Any = ctypes.cast(defaults, ctypes.py_object).value if defaults else ()
    return (code, keyword_defaults, *map(id, values))
