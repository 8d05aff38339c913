"""Finds the executable behind a command, and tells a wrapper from the program that does the work.

What can be seen through is left out: `env`, the first line of a script, and a shim that stands for Python.
"""

import itertools
import json
import os
import re
import shutil
import struct
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from unleak.native import CannotRecord

PYTHON = re.compile(r"python[\d.]*[dt]?")
_WRAPPER = re.compile(
    r"(?:ba|c|da|fi|k|tc|z)?sh|busybox|env|nice|nohup|time|timeout|taskset|numactl|chrt|ionice|setsid|stdbuf|flock"
    r"|xargs|g?make|just|cargo(?:-.*)?|rustup|uvx?|pixi|micromamba"
)
# A wrapper runs these on the side. Recording them would only slow it down.
_TOOL = re.compile(
    r"(?:.*-)?(?:gcc|g\+\+|cc|c\+\+|clang(?:\+\+)?|ld|as|ar)(?:-[\d.]+)?|rustc|rustdoc|build[-_]script[-_].*|nvcc"
    r"|cmake|ninja|s?ccache|git|cat|tee|tail|sleep|grep|sed|[gm]?awk|cp|rm|tar|gzip|curl|wget|rsync|nvidia-smi"
)
_IGNORING_FLAGS = re.compile(r"-[bBdEiIOPqRsSuvx]*[EIS]")
_MOST_WRAPPERS = 8
_LOADER_SEGMENT = 3  # PT_INTERP
_ASK_PYTHON = "import json, os, sys; print(); print(json.dumps([sys.executable, dict(os.environ)]))"


@dataclass(frozen=True)
class Program:
    executable: str
    arguments: tuple[str, ...]  # with the name that it is called by
    environment: Mapping[str, str]

    @property
    def name(self) -> str:
        return os.path.basename(os.path.realpath(self.executable))

    @property
    def label(self) -> str:
        """With the script, where the executable says little."""
        scripts = [argument for argument in self.arguments[1:] if self.is_python and argument.endswith(".py")]
        return " ".join(map(os.path.basename, (self.name, *scripts[:1])))

    @property
    def is_wrapper(self) -> bool:
        return _WRAPPER.fullmatch(self.name) is not None

    @property
    def is_tool(self) -> bool:
        return _TOOL.fullmatch(self.name) is not None

    @property
    def ignores_python_path(self) -> bool:
        flags = itertools.takewhile(lambda argument: argument.startswith("-"), self.arguments[1:])
        return any(map(_IGNORING_FLAGS.match, flags))

    @property
    def is_python(self) -> bool:
        return PYTHON.fullmatch(self.name) is not None


def resolve(command: Sequence[str], environment: Mapping[str, str]) -> Program:
    arguments, environment = list(command), dict(environment)
    for _ in range(_MOST_WRAPPERS):
        path = _find(arguments[0], environment)
        name = os.path.basename(path)
        interpreter = _interpreter(path)
        if interpreter and PYTHON.fullmatch(name):
            arguments[0], environment = _ask_python(path, environment)
        elif interpreter:
            arguments[:1] = [*interpreter, path]
        elif name == "env" and (start := _command_of_env(arguments)):
            environment.update(setting.partition("=")[::2] for setting in arguments[1:start])
            del arguments[:start]
        else:
            found = Program(path, tuple(arguments), environment)
            if not found.is_wrapper:
                check_linking(path, arguments[0])
            return found
    raise CannotRecord(f"cannot run {command[0]}: its #! lines lead from one script to another without end")


def _find(name: str, environment: Mapping[str, str]) -> str:
    if path := shutil.which(name, path=environment.get("PATH", os.defpath)):
        return path
    if os.path.isdir(name):
        fault = "it is a directory"
    elif not os.path.exists(name):
        fault = "no such file" if os.sep in name else "no such command"
    elif name.endswith(".py"):
        fault = "name the interpreter too, as in `unleak native -- python SCRIPT`"
    else:
        fault = "permission denied" if os.sep in name else f"no such command. Write ./{name} for the file here"
    raise CannotRecord(f"cannot run {name}: {fault}")


def _interpreter(path: str) -> list[str]:
    """What the first line of a script names, split as the kernel splits it."""
    try:
        with open(path, "rb") as file:
            line = file.readline(256)
    except OSError as error:
        raise CannotRecord(f"cannot read {path}: {error.strerror}") from None
    return os.fsdecode(line[2:]).strip().split(maxsplit=1) if line.startswith(b"#!") else []


def _command_of_env(arguments: list[str]) -> int | None:
    """The index at which it starts, unless `env` has options."""
    for index, argument in enumerate(arguments[1:], 1):
        if argument.startswith("-"):
            return None
        if "=" not in argument:
            return index
    return None


def _ask_python(shim: str, environment: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """The interpreter that the shim starts, and the environment that it gives it."""
    answer = subprocess.run([shim, "-c", _ASK_PYTHON], env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    try:
        executable, given = json.loads(answer.stdout.splitlines()[-1])
    except (IndexError, ValueError, TypeError):
        raise CannotRecord(f"{shim} is a script that did not start Python. Name the interpreter itself") from None
    return executable, given


def check_linking(path: str, name: str) -> None:
    with open(path, "rb") as file:
        header = file.read(64)
        if len(header) < 64 or not header.startswith(b"\x7fELF"):
            raise CannotRecord(f"cannot run {name}: it is neither a Linux executable nor a script with a #! line")
        if header[4] != 2:
            raise CannotRecord(f"{name} is a 32-bit program, which heaptrack cannot record. Build it for 64 bits")
        table, entry_size, entries = struct.unpack_from("=32xQ14xHH", header)
        file.seek(min(table, os.path.getsize(path)))
        segments = [file.read(entry_size)[:4] for _ in range(entries)]
    if struct.pack("=I", _LOADER_SEGMENT) not in segments:
        raise CannotRecord(
            f"{name} is linked statically, so heaptrack cannot see its allocations. "
            "Link it dynamically: without -static, or for Rust's gnu target without crt-static"
        )
