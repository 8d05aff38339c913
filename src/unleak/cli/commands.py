"""Tells whether what `unleak run` was given is a script, a module or a command, and checks that it can be run."""

import os
import shutil
from importlib.machinery import PathFinder
from importlib.util import find_spec

from unleak.cli.errors import UsageError

_PYTHON_SUFFIXES = (".py", ".pyc", ".pyw", ".pyz", ".zip")


def is_command(name: str) -> bool:
    """Whether the word after `--` is a command. A file that Python can run is a script, unless it is in a `bin/`."""
    if name.endswith(_PYTHON_SUFFIXES):
        return False
    if not os.path.isfile(name):
        return not os.path.exists(name) or PathFinder.find_spec("__main__", [name]) is None
    if not os.access(name, os.R_OK):
        return True
    with open(name, "rb") as file:
        first = file.readline(200)
    is_installed = os.path.basename(os.path.dirname(name)) == "bin" and os.access(name, os.X_OK)
    return first.startswith(b"\x7fELF") or (first.startswith(b"#!") and (is_installed or b"python" not in first))


def check_command(name: str) -> None:
    if shutil.which(name):
        return
    if not os.path.isfile(name):
        raise UsageError(f"cannot run {name}: no such file or command")
    cause = f"it is not on PATH. Write ./{name} instead" if os.access(name, os.X_OK) else "it is not executable"
    raise UsageError(f"cannot run {name}: {cause}")


def check_script(script: str) -> None:
    if not os.path.exists(script):
        hint = ". Put `--` before a command that is not a Python script" if shutil.which(script) else ""
        raise UsageError(f"cannot run {script}: no such file{hint}")
    if not os.access(script, os.R_OK):
        raise UsageError(f"cannot run {script}: permission denied")
    if os.path.isdir(script) and PathFinder.find_spec("__main__", [script]) is None:
        raise UsageError(f"cannot run {script}: it is a directory with no __main__.py")


def check_module(name: str) -> None:
    """Look for the module without importing its packages, which would run the user's code in the supervisor."""
    package, *inner = name.split(".")
    spec = PathFinder.find_spec(package, [os.getcwd()]) or (find_spec(package) if package else None)
    for part in inner:
        if spec is None or spec.submodule_search_locations is None:
            break
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))
    if spec is None:
        raise UsageError(f"cannot run {name}: no such module")
