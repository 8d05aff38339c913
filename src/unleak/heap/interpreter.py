"""What differs between builds of Python."""

import ctypes
import sys
from collections.abc import Container
from typing import Any

# Why unleak cannot look into this process, if it cannot. Forking and reading the heap both rely on the GIL.
UNSUPPORTED = (
    "This is a free-threaded build of Python, which unleak cannot inspect. Use the default build to find a leak."
    if "t" in sys.abiflags
    else ""
)
IS_KNOWN = sys.version_info < (3, 15) and ctypes.sizeof(ctypes.c_void_p) == 8  # the layout of its frames and lists


def python_function(name: str, result: Any, *arguments: Any) -> Any:
    """A function of the C API. A prototype of our own leaves the shared `ctypes.pythonapi` as the program set it."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def libc_function(name: str, result: Any, *arguments: Any) -> Any:
    """None if the process has no such function. It keeps the GIL. Without `arguments` it takes any."""
    library = ctypes.PyDLL(None)
    function = getattr(library, name, None)
    if function is not None:
        function.restype, function.argtypes = result, arguments or None
    return function


retain, release = (python_function(name, None, ctypes.c_void_p) for name in ("Py_IncRef", "Py_DecRef"))


def forget(address: int, count: int, ids: Container[int]) -> None:
    """In a throw-away copy: put None into each of `count` references at `address` that leads to one of `ids`."""
    words = (ctypes.c_size_t * count).from_address(address)
    for index, word in enumerate(words):
        if word in ids:
            retain(id(None))
            words[index] = id(None)
            release(word)
