"""A project may have its own `statistics.py`. unleak must get the standard library's, and the project its own."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType

_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def put_standard_library_first() -> None:
    sys.path.sort(key=lambda entry: not _is_standard(entry))


@contextlib.contextmanager
def standard_modules(folders: Sequence[str] = ()) -> Iterator[None]:
    """For unleak's imports in the program's process. `folders` are those that will be put first on its path."""
    earlier = sys.path[: next((index for index, entry in enumerate(sys.path) if entry == _STANDARD_LIBRARY), 0)]
    shadowed = {name for folder in (*folders, *earlier) for name in _modules_in(folder)} & sys.stdlib_module_names
    shadowed -= {name for name in shadowed if _is_standard_module(sys.modules.get(name))}
    if not shadowed:
        yield
        return
    path, projects = sys.path[:], _take_modules(shadowed)
    put_standard_library_first()
    try:
        yield
    finally:
        sys.path[:] = path
        _take_modules(shadowed)
        sys.modules.update(projects)


def _is_standard(entry: object) -> bool:
    return entry in (_STANDARD_LIBRARY, os.path.join(_STANDARD_LIBRARY, "lib-dynload"))


def _is_standard_module(module: object) -> bool:
    """One that is loaded already, and so is what the program gets as well."""
    return module is not None and str(getattr(module, "__file__", _STANDARD_LIBRARY)).startswith(_STANDARD_LIBRARY)


def _modules_in(folder: str) -> list[str]:
    with contextlib.suppress(OSError, TypeError):
        names = [name for name in os.listdir(folder or ".") if name.removesuffix(".py") in sys.stdlib_module_names]
        packages = [name for name in names if os.path.exists(os.path.join(folder, name, "__init__.py"))]
        return packages + [name.removesuffix(".py") for name in names if name.endswith(".py")]
    return []


def _take_modules(packages: set[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}
