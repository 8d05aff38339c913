"""Tells the program's own code from the code of its libraries."""

import contextlib
import functools
import linecache
import os
import re
import sys
from collections.abc import Iterator
from enum import Enum, auto
from types import FrameType, TracebackType
from typing import Any

from unleak.heap import passive

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DROP_INS = ("autograd", "ode", "bridge")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALLED = tuple(f"{os.sep}{name}{os.sep}" for name in ("site-packages", "dist-packages"))
_CONSOLE_SCRIPT = re.compile(r"^from (\w+)\S* import (\w+)\n.*^    sys\.exit\(\2\b", re.MULTILINE | re.DOTALL)


class Author(Enum):
    USER = auto()
    LIBRARY = auto()  # installed code that may well contain the loop, such as a trainer
    PLATFORM = auto()  # Python itself, a framework, or generated code
    UNLEAK = auto()


_NOT_PROGRAM = (Author.UNLEAK, Author.PLATFORM)


class Authors:
    def __init__(self, frameworks: frozenset[str], runners: frozenset[str]) -> None:
        self._runners = runners
        self._frameworks = frameworks

    def of_code(self, file: str, namespace: dict[str, Any]) -> Author:
        """Who wrote the code in `file`, which runs with `namespace` as its globals."""
        package = package_name(namespace)
        if file.startswith(_PACKAGE):  # the drop-ins hold the program's data, as a framework does
            return Author.PLATFORM if file.startswith(_DROP_INS, len(_PACKAGE)) else Author.UNLEAK
        is_cell = package == "__main__" and file in linecache.cache
        if (file.startswith("<") and not is_cell) or package in self._frameworks:
            return Author.PLATFORM
        if package in ("__main__", _main_package()):
            installed_as = file.rpartition(f"-packages{os.sep}")[2].partition(os.sep)[0]
            return Author.LIBRARY if installed_as in self._runners else Author.USER
        if any(folder in file for folder in _INSTALLED):
            return Author.LIBRARY
        return Author.PLATFORM if file.startswith(_STANDARD_LIBRARY) else Author.USER

    def of_frame(self, frame: FrameType) -> Author:
        return self.of_code(frame.f_code.co_filename, frame.f_globals)

    def of_namespace(self, namespace: dict[str, Any]) -> Author:
        file = dict.get(namespace, "__file__")
        if type(file) is str:
            return self.of_code(file, namespace)
        return Author.USER if package_name(namespace) == "__main__" else Author.PLATFORM

    def program_frames(self, error: BaseException) -> TracebackType | None:
        """The part of a traceback that is the program's.

        unleak calls none of the program's code, but a signal handler can run anywhere. An error that has such a
        part came from one, and must never be swallowed.
        """
        entry = error.__traceback__
        while entry and self.of_frame(entry.tb_frame) in _NOT_PROGRAM:
            entry = entry.tb_next
        return entry

    @contextlib.contextmanager
    def suppress(self, *kinds: type[Exception]) -> Iterator[None]:
        """Like `contextlib.suppress`, but lets through an error from a signal handler, such as a timeout."""
        try:
            yield
        except kinds as error:
            if self.program_frames(error):
                raise

    def of_class(self, cls: type) -> Author:
        return self.of_namespace(passive.attributes(sys.modules.get(passive.module_name(cls))))


def package_name(namespace: dict[str, Any]) -> str:
    name = dict.get(namespace, "__name__")
    return name.partition(".")[0] if type(name) is str else ""


def _main_package() -> str | None:
    """The package behind `python -m` or a console script. It is the user's program even when it is installed."""
    main = passive.attributes(sys.modules.get("__main__"))
    package, file = main.get("__package__"), main.get("__file__")
    if type(package) is str and package:
        return package.partition(".")[0]
    return _started_by(file) if type(file) is str and not file.endswith(".py") else None


@functools.cache
def _started_by(script: str) -> str | None:
    found = _CONSOLE_SCRIPT.search("".join(linecache.getlines(script)))
    return found[1] if found else None
