"""The environment variables that bring the agent into a Python. Its children get them, though `os.environ` has none."""

from __future__ import annotations

import _posixsubprocess
import os
import sys

TYPE_CHECKING = False  # every Python under `unleak run` loads this, and `typing` is slow to
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

BOOT_FOLDER = os.path.join(os.path.dirname(__file__), "boot")
SETTINGS, BOOT = "UNLEAK_AGENT", "UNLEAK_BOOT"
PARENT = "UNLEAK_PARENT"  # set by a watched Python
DESCRIPTOR, FOLDER = "UNLEAK_DESCRIPTOR", "UNLEAK_SCRIPT_FOLDER"  # only for a script that the supervisor starts itself
CALLS = "UNLEAK_CALLS"  # under `unleak native`: the file for the calls of `line_marks`
TRIAL = "UNLEAK_TRIAL"  # under `unleak fix`: the folder of `trials`. It stays, for the children
PEAK = "UNLEAK_PEAK"  # under `unleak peak`: the folder for the recordings, in place of `SETTINGS`
STOP_BOARD = "UNLEAK_STOP_BOARD"  # its folder, if the job may have to be stopped
WITHHELD = "UNLEAK_WITHHELD_"  # before the name of a variable that the program is to see, but Python not

_FORK_EXEC_ENVIRONMENT, _SPAWN_ENVIRONMENT = 5, 2  # among their arguments


def with_agent(environment: dict[str, str], ours: dict[str, str]) -> dict[str, str]:
    if SETTINGS in environment or PEAK in environment:  # the program is itself `unleak run`, or has copied ours from C
        return environment
    path = [BOOT_FOLDER, *filter(None, [environment.get("PYTHONPATH")])]
    if environment.get("PYTHONPATH") == "":  # an empty entry would stand for the working folder
        ours = ours | {f"{WITHHELD}PYTHONPATH": ""}
    return environment | ours | {BOOT: BOOT_FOLDER, "PYTHONPATH": os.pathsep.join(path)}


def take() -> dict[str, str]:
    """Remove ours from the environment."""
    path = [entry for entry in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if entry != BOOT_FOLDER]
    if path and path != [""]:
        os.environ["PYTHONPATH"] = os.pathsep.join(path)
    for name in [name for name in os.environ if name.startswith(WITHHELD)]:
        os.environ[name.removeprefix(WITHHELD)] = os.environ.pop(name)
    names = SETTINGS, BOOT, PARENT, DESCRIPTOR, FOLDER, CALLS, PEAK, STOP_BOARD
    return {name: os.environ.pop(name, "") for name in names}


def this_rank() -> str:
    """A process whose rank is not its parent's is a program of its own, and no worker or helper."""
    return f"rank {os.environ.get('RANK')}"


def pass_on(settings: dict[str, str]) -> None:
    """To a program that inherits C's environment, and to one that is given another."""
    ours, path = settings | {PARENT: this_rank()}, os.environ.get("PYTHONPATH", "")
    for name, value in with_agent({name: path for name in os.environ if name == "PYTHONPATH"}, ours).items():
        os.putenv(name, value)

    def as_mapping(given: Any) -> Any:
        if given is None and os.environ.get("PYTHONPATH", "") == path:
            return None
        pairs = (os.environ if given is None else given).items()
        return with_agent({os.fsdecode(name): os.fsdecode(value) for name, value in pairs}, ours)

    def as_list(given: Any) -> Any:
        found = as_mapping(None if given is None else dict(entry.partition(b"=")[::2] for entry in given))
        return found and [os.fsencode(f"{name}={value}") for name, value in found.items()]

    fork_exec = _changing(_posixsubprocess.fork_exec, _FORK_EXEC_ENVIRONMENT, as_list)
    vars(_posixsubprocess)["fork_exec"] = fork_exec
    if "subprocess" in sys.modules:
        vars(sys.modules["subprocess"])["_fork_exec"] = fork_exec
    for name in ("execve", "posix_spawn", "posix_spawnp"):
        vars(os)[name] = _changing(vars(os)[name], _SPAWN_ENVIRONMENT, as_mapping)


def _changing(function: Callable[..., Any], position: int, change: Callable[[Any], Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        given = list(arguments)
        try:  # noqa: SIM105
            given[position] = change(given[position])
        except (AttributeError, IndexError, TypeError):  # a mistake, which the real function will name
            pass
        return function(*given, **options)

    call.__name__ = call.__qualname__ = function.__name__
    call.__module__, call.__doc__ = "os" if function.__name__ in vars(os) else function.__module__, function.__doc__
    if function in os.supports_fd:
        os.supports_fd.add(call)
    return call
