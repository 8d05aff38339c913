"""In a trial of `unleak fix`: has Python read the edited files in place of the user's, and notes the results."""

from __future__ import annotations

import builtins
import io
import json
import os
import sys
import threading
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

from unleak.frameworks.probes import PROBES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

    from unleak.frameworks.probes import Figure

SUBSTITUTES, RESULTS = "substitutes.json", "results"  # in the trial's folder
_DENSE_EVENTS, _SPARSE_SHARE = 64, 16  # of each kind: all the first, and then ever fewer


def begin(folder: str) -> None:
    with open(os.path.join(folder, SUBSTITUTES), encoding="ascii") as file:
        substitutes = json.load(file)
    if substitutes:
        _substitute(substitutes)
    sys.meta_path.insert(0, _ProbingFinder(ResultLog(os.path.join(folder, RESULTS)).note))


def _substitute(substitutes: dict[str, str]) -> None:
    """They go by the real paths of the user's files. Compilers read the source too, through `open`."""
    real_open, open_code, get_code = builtins.open, io.open_code, SourceFileLoader.get_code

    def substitute(path: Any) -> Any:
        is_source = isinstance(path, str | os.PathLike) and os.fsdecode(path).endswith(names)
        return substitutes.get(os.path.realpath(path), path) if is_source else path

    def compiled(path: str) -> Any:
        with real_open(substitute(path), "rb") as file:
            return compile(file.read(), path, "exec", dont_inherit=True)

    def open_substitute(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        return real_open(substitute(file) if mode in ("r", "rb", "rt") else file, mode, *arguments, **options)

    def code_of(loader: SourceFileLoader, name: str) -> Any:
        return get_code(loader, name) if substitute(loader.path) is loader.path else compiled(loader.path)

    def run_script(event: str, arguments: tuple[Any, ...]) -> None:
        """Python reads the main script in C, and this is its last word before that."""
        if event == "cpython.run_file" and substitute(path := arguments[0]) is not path:
            main = vars(sys.modules["__main__"])
            main.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
            exec(compiled(path), main)
            raise SystemExit

    names = (".py", *map(os.path.basename, substitutes))
    sys.dont_write_bytecode = True
    for module, name in ((builtins, "open"), (io, "open"), (sys.modules.get("tokenize"), "_builtin_open")):
        if module:
            setattr(module, name, open_substitute)
    vars(io)["open_code"] = lambda path: open_code(substitute(path))
    setattr(SourceFileLoader, "get_code", code_of)  # noqa: B010
    # The agent must trace the script, and so must not take the frame below it for unleak's own.
    run_script.__code__ = run_script.__code__.replace(co_filename="<edited script>")
    vars(run_script)["__cantrace__"] = True
    sys.addaudithook(run_script)


class ResultLog:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._counts: dict[tuple[int, str, str], int] = {}

    def note(self, kind: str, figure: Callable[[], Figure]) -> None:
        series = os.getpid(), threading.current_thread().name, kind
        self._counts[series] = count = self._counts.get(series, 0) + 1
        if count > _DENSE_EVENTS and count % ((1 << count.bit_length()) // _SPARSE_SHARE):
            return
        try:
            line = json.dumps([os.environ.get("RANK", ""), *series[1:], count, figure()])
            with open(os.path.join(self._folder, str(series[0])), "a", encoding="ascii") as file:
                file.write(line + "\n")
        except Exception:  # such as a sparse or a batched array. The other figures remain
            pass


class _ProbingFinder:
    def __init__(self, note: Callable[[str, Callable[[], Figure]], None]) -> None:
        self._note = note

    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        if name not in PROBES or (spec := PathFinder.find_spec(name, path)) is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_probe(module: ModuleType) -> None:
            execute(module)
            try:  # noqa: SIM105
                PROBES[name](module, self._note)
            except (AttributeError, TypeError):  # another version. Its results must then show in what it prints
                pass

        vars(spec.loader)["exec_module"] = execute_and_probe
        return spec
