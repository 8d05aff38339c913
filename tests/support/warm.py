"""Starts a test's Python by forking a process that has already imported its frameworks, which saves seconds each time.

The result is a real child process behind a `subprocess.Popen`. Whatever a fork could not imitate is started cold:
another executable, options for the interpreter, or a variable that Python or a framework reads while it loads.
"""

import ast
import contextlib
import ctypes
import os
import pickle
import re
import socket
import subprocess
import sys

from support import warm_server

# Dr.Jit is not among them: it starts threads when imported, which a fork would lose, and it loads quickly.
_PRELOADED = ("numpy", "torch", "torchdiffeq", "pytorch_lightning", "jax", "warp")
_IMPLIED = {
    "torch": ["numpy"],
    "torchdiffeq": ["numpy", "torch"],
    "pytorch_lightning": ["numpy", "torch", "torch._dynamo"],
    "jax": ["numpy"],
    "warp": ["numpy"],
    "drjit": ["numpy"],
    "mitsuba": ["numpy"],
    "unleak.ode": ["numpy", "torch", "torchdiffeq"],
    "unleak.autograd": ["numpy", "torch"],
}
_IMPORTS_DYNAMO = re.compile(r"\boptim\b|torch\.compile|_dynamo|\bcheckpoint\(")  # which takes as long as torch itself
_CHANGES_IMPORTS = re.compile(r"environ|sys\.modules|meta_path")
# These are read only after the imports, so they may differ from the server's.
_LATE_VARIABLES = re.compile(r"PYTEST_|UNLEAK_|TEST_|(PYTHONPATH|PATH|COLUMNS|GITHUB_ACTIONS|GLOO_SOCKET_IFNAME)$")
_OPTIONS = {"stdin", "stdout", "stderr", "start_new_session"}
_SET_SUBREAPER = 36  # for `prctl`


class WarmStarter:
    """Keeps one server for each set of imports. A server ends when this process does."""

    def __init__(self, environment):
        self._environment = environment
        self._servers = {}

    def start(self, command, folder, environment, options):
        """None if the command has to start cold."""
        executable, *arguments = map(os.fspath, command)
        changed = {name for name, _ in environment.items() ^ self._environment.items()}
        if executable != sys.executable or not warm_server.is_plain(arguments) or not options.keys() <= _OPTIONS:
            return None
        if not all(map(_LATE_VARIABLES.match, changed)) or _replaces_a_module(folder):
            return None
        if arguments[:2] == ["-m", "unleak"] and (arguments[2:3] == ["native"] or _names_command(arguments[2:])):
            return None
        if not (preloads := _preloads(arguments, folder)) or not (server := self._server(preloads)):
            return None
        return _Forked(server, [executable, *arguments], cwd=folder, env=environment, text=True, **options)

    def _server(self, preloads):
        """None if it cannot start, as where a framework is not installed."""
        if preloads not in self._servers:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                command = [sys.executable, warm_server.__file__, str(theirs.fileno()), *preloads]
                streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)  # and so not seekable
                process = subprocess.Popen(command, env=self._environment, pass_fds=[theirs.fileno()], **streams)
            self._servers[preloads] = ours if ours.recv(64) else None, process
        return self._servers[preloads][0]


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


def _names_command(arguments):
    return "--" in arguments[:-1] and arguments[arguments.index("--") + 1] != sys.executable


def _replaces_a_module(folder):
    names = {path.stem for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.suffix in ("", ".py")}
    return not names.isdisjoint({*sys.stdlib_module_names, *_PRELOADED, "sitecustomize", "unleak"})


def _preloads(arguments, folder):
    """The slow imports that the program would make in any case."""
    if arguments[0] == "-c":
        sources = [arguments[1]]
    else:
        scripts = (folder / argument for argument in arguments if argument.endswith(".py"))
        sources = [script.read_text(errors="replace") for script in scripts if script.is_file()][-1:]
    names = set()
    for source in sources:  # it grows by the program's own modules
        for name in set(_first_imports(source)) - names:
            names |= {name, name.partition(".")[0]}
            modules = (folder / place / f"{name.replace('.', '/')}.py" for place in (".", "site-packages"))
            sources += [module.read_text(errors="replace") for module in modules if module.is_file()]
    found = names.intersection(_PRELOADED).union(*(_IMPLIED.get(name, ()) for name in names))
    if "torch" in found and any(map(_IMPORTS_DYNAMO.search, sources)):
        found.add("torch._dynamo")
    return tuple(sorted(found))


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
