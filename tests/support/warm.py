"""Starts a test's Python by forking a process that has already imported its frameworks, which saves seconds each time.

The result is a real child process behind a `subprocess.Popen`. Whatever a fork could not imitate is started cold:
another executable, options for the interpreter, or a variable that Python or a framework reads while it loads.
"""

import ast
import contextlib
import ctypes
import functools
import os
import pickle
import re
import socket
import subprocess
import sys
from pathlib import Path

from support import warm_server

# For each import of a program's, what is loaded in advance. Each combination costs a server, so there are few.
# Dr.Jit itself must never be: it starts threads when it is imported, and a fork would lose them.
_PRELOADS = {
    "numpy": ["numpy"],
    "warp": ["numpy"],
    "drjit": ["numpy"],
    "mitsuba": ["numpy"],
    "jax": ["numpy", "jax"],
    "torch": ["numpy", "torch"],
    "accelerate": ["numpy", "torch"],
    "unleak.autograd": ["numpy", "torch"],
    "torchdiffeq": ["numpy", "torch", "torchdiffeq"],
    "unleak.ode": ["numpy", "torch", "torchdiffeq"],
    "pytorch_lightning": ["numpy", "torch", "torch._dynamo"],
}
_IMPORTS_DYNAMO = re.compile(r"\boptim\b|torch\.compile|_dynamo|\bcheckpoint\(|DataParallel")  # as slow as torch
_CHANGES_IMPORTS = re.compile(r"environ|meta_path|sys\.modules(?!\[\S+\] = None)")
_FORBIDS_IMPORT = re.compile(r"sys\.modules\[.(\w+).\] = None")
# These are read only after the imports, so they may differ from the server's.
_LATE_VARIABLES = re.compile(
    r"PYTEST_|UNLEAK_|TEST_|SLURM_|STAND_IN_|(PYTHONPATH|PATH|COLUMNS|GITHUB_ACTIONS|GLOO_SOCKET_IFNAME)$"
)
_OPTIONS = {"stdin", "stdout", "stderr", "start_new_session", "text"}
_SET_SUBREAPER = 36  # for `prctl`


def start(command, cwd, env, **options):
    """Like `subprocess.Popen`."""
    command, folder = list(map(os.fspath, command)), Path(cwd)
    preloads = _preloads(command, folder, env) if _can_fork(command, folder, env, options) else None
    if preloads is None or not (server := _server(preloads)[0]):
        return subprocess.Popen(command, cwd=cwd, env=env, **options)
    return _Forked(server, command, cwd=cwd, env=env, **options)


@functools.cache
def default_environment():
    return {k: v for k, v in os.environ.items() if k not in ("PYTHONUNBUFFERED", "FORCE_COLOR")} | {"COLUMNS": "80"}


@functools.cache
def _server(preloads):
    """Its socket, or None if it cannot start, and its process. It ends when this process does."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, warm_server.__file__, str(theirs.fileno()), *preloads]
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)  # and so not seekable
        process = subprocess.Popen(command, env=default_environment(), pass_fds=[theirs.fileno()], **streams)
    return ours if ours.recv(64) else None, process


class _Forked(subprocess.Popen):
    def __init__(self, server, command, **options):
        self._server, self._options = server, options
        super().__init__(command, **options)

    def _execute_child(self, command, executable, preexec_fn, close_fds, pass_fds, cwd, env, *others):
        pipes = stdin, _, _, stdout, _, stderr = others[3:9]
        request = pickle.dumps((command[1:], env, os.fspath(cwd), self._options.get("start_new_session")))
        streams = [number if stream < 0 else stream for number, stream in enumerate((stdin, stdout, stderr))]
        with _adopting_orphans():
            socket.send_fds(self._server, [request], streams)
            self.pid, self._child_created = int(self._server.recv(64)), True
            self._server.recv(64)
        self._close_pipe_fds(*pipes)


@contextlib.contextmanager
def _adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    prctl(_SET_SUBREAPER, ctypes.c_ulong(1))
    try:
        yield
    finally:
        prctl(_SET_SUBREAPER, ctypes.c_ulong(0))


def _can_fork(command, folder, environment, options):
    changed = {name for name, _ in environment.items() ^ default_environment().items()}
    added = environment.get("PYTHONPATH", "").split(os.pathsep) if "PYTHONPATH" in changed else []
    files = [*folder.glob("*/*"), *(file for place in (".", *added) for file in (folder / place).glob("*"))]
    names = {file.stem for file in files if file.suffix in ("", ".py")}  # each could hide a module that is loaded
    return (
        not os.environ.get("COLD_STARTS")
        and command[0] == sys.executable
        and warm_server.as_python(command, environment)
        and options.keys() <= _OPTIONS
        and all(map(_LATE_VARIABLES.match, changed))
        and names.isdisjoint({*sys.stdlib_module_names, *_PRELOADS, "sitecustomize", "unleak"})
    )


def _preloads(command, folder, environment):
    """None to start cold. With no preloads, only the supervisor is forked, and it starts the program as usual."""
    if command[1:3] != ["-m", "unleak"]:
        return _slow_imports(command[1:], folder) or None
    if not {"run", "peak", "fix", "report"}.intersection(command[3:4]):
        return None
    if "--" not in command[:-1]:
        return _slow_imports(command[3:], folder)
    python = warm_server.as_python(command[command.index("--") + 1 :], environment)
    return _slow_imports(python[1:], folder) if python else ()


def _slow_imports(arguments, folder):
    """Those that the program would make in any case. An argument may name a script, or a module as in `app:api`."""
    if arguments[0] == "-c":
        sources = [arguments[1]]
    elif arguments[:2] == ["-m", "torch.distributed.run"]:
        sources = ["import torch"]
    else:
        named = [argument.partition(":")[0] for argument in arguments if re.search(r"\.py$|:\w+$|/bin/", argument)]
        sources = _read(folder / f"{name}{suffix}" for name in named for suffix in ("", ".py"))
    names = set()
    for source in sources:  # it grows by the program's own modules
        for name in set(_first_imports(source)) - names:
            names |= {name, name.partition(".")[0]}
            sources += _read(folder / place / f"{name.replace('.', '/')}.py" for place in (".", "site-packages"))
    found, text = {module for name in names for module in _PRELOADS.get(name, ())}, "\n".join(sources)
    if "torch" in found:
        found = found - {"jax"} | ({"torch._dynamo"} if _IMPORTS_DYNAMO.search(text) else set())
    return tuple(sorted(found)) if found.isdisjoint(_FORBIDS_IMPORT.findall(text)) else ()


def _read(paths):
    return [path.read_text(errors="replace") for path in paths if os.path.isfile(path)]


def _first_imports(source):
    """Those at the top level, up to the first statement that could change what an import does."""
    with contextlib.suppress(SyntaxError, ValueError):
        for statement in ast.parse(source).body:
            if isinstance(statement, ast.Import):
                yield from (alias.name for alias in statement.names)
            elif isinstance(statement, ast.ImportFrom):
                yield from (f"{statement.module}.{alias.name}" for alias in statement.names)
                yield statement.module or ""
            elif _CHANGES_IMPORTS.search(ast.unparse(statement)):
                return
