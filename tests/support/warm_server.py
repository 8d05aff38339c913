"""Imports the modules that are named on its command line, and then forks a process for each command that it is sent.

A forked process takes on the command's arguments, environment, folder and streams, and then does what Python does
after `exec`: it imports `sitecustomize`, runs the program, and shuts down. For `python -m unleak` it is the real
supervisor, in which only `os.execvpe` is replaced, so that the program's process keeps the imported modules too.
See `warm.py` for the other end.
"""

import atexit
import builtins
import contextlib
import ctypes
import gc
import importlib
import os
import pickle
import runpy
import shutil
import signal
import site
import socket
import struct
import sys
import types
import weakref
from importlib.machinery import BuiltinImporter, SourceFileLoader
from pathlib import Path

# What the supervisor would otherwise import in every run. unleak's own modules are not kept for the program.
SUPERVISOR_IMPORTS = (
    "unleak.__main__",
    "unleak.cli.main",
    "unleak.supervisor.processes",
    "unleak.session.isolation",
    "unleak.report.terminal",
)
_SET_MEMORY_MAP = 35, 14  # PR_SET_MM and PR_SET_MM_MAP, for `prctl`
_WORD = ctypes.sizeof(ctypes.c_void_p)

_libc = ctypes.CDLL(None, use_errno=True)
_libc.sbrk.restype = ctypes.c_void_p
_real_exec = os.execvpe
_kept = [sys.modules[__name__]]  # for good, since `exec` too would run no finalizer of these


class Server:
    def __init__(self, preloads):
        self.path = [entry for entry in sys.path[1:] if entry not in _python_path()]
        del sys.path[0]
        atexit.register(self._spare_frameworks)  # first, so that it runs last
        for name in preloads:
            importlib.import_module(name)
        self.programs_modules = dict(sys.modules)
        self.finalizers = set(weakref.finalize._registry)
        for name in SUPERVISOR_IMPORTS:
            with contextlib.suppress(Exception):  # the command that needs it will show the error
                importlib.import_module(name)
        self.frameworks = {name.partition(".")[0] for name in preloads}
        gc.collect()

    def serve(self, connection):
        """Returns in a forked process, with the arguments of its Python."""
        connection.send(b"ready")
        while True:
            request, streams, *_ = socket.recv_fds(connection, 1 << 20, 3)
            if not request:
                os._exit(0)
            if not (middle := os.fork()):
                if not (pid := os.fork()):
                    return _take_on(streams, *pickle.loads(request))
                connection.send(b"%d" % pid)
                os._exit(0)  # which makes the client its parent
            os.waitpid(middle, 0)
            connection.send(b"adopted")
            for stream in streams:
                os.close(stream)

    def become_supervisor(self, arguments):
        """The supervisor must not find the frameworks loaded, nor spend time on them in collections or at its exit."""
        for name in [name for name in sys.modules if name.partition(".")[0] in self.frameworks]:
            del sys.modules[name]
        sys.path[:] = dict.fromkeys([os.getcwd(), *_python_path(), *self.path])
        sys.orig_argv, sys.argv = [sys.executable, *arguments], arguments[1:]
        if self.frameworks:
            gc.disable()
            os.execvpe = self._exec
        try:
            importlib.import_module("unleak.__main__").main()
        except SystemExit as error:
            status = _exit_status(error)
        if not self.frameworks:
            ctypes.pythonapi.Py_Exit(status)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError):
                stream.flush()
        os._exit(status)

    def _exec(self, executable, command, environment):
        """In the process that the supervisor has forked and prepared for the program."""
        if not (python := as_python([executable, *command[1:]], environment)):
            _real_exec(executable, command, environment)
        os.execvpe = _real_exec
        gc.collect(1)  # now, or the supervisor's garbage would close descriptors that have become the program's
        gc.enable()
        _drop_unwritten_output()
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                if not os.get_inheritable(descriptor):
                    os.close(descriptor)
        for finalizer in set(weakref.finalize._registry) - self.finalizers:  # they remove the supervisor's folders
            _kept.append(finalizer.detach())
        if signal.getsignal(signal.SIGINT) is signal.SIG_DFL:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_IGN)
        _set_command(python, environment)
        sys.executable = python[0]
        self.become_program(python[1:])

    def become_program(self, arguments):
        _kept.append(dict(sys.modules))
        for name in sys.modules.keys() - self.programs_modules.keys():
            if name.partition(".")[0] not in sys.stdlib_module_names:
                del sys.modules[name]
        sys.modules.update(self.programs_modules)
        sys.modules.pop("sitecustomize", None)
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        main.__builtins__, main.__loader__ = builtins, BuiltinImporter
        sys.path[:] = dict.fromkeys([*_python_path(), *self.path])
        sys.dont_write_bytecode = bool(os.environ.get("PYTHONDONTWRITEBYTECODE"))
        sys.orig_argv = [sys.executable, *arguments]
        sys.argv = [arguments[0], *arguments[2 if arguments[0] in ("-m", "-c") else 1 :]]
        _run_program(arguments)

    def _spare_frameworks(self):
        """Python's shutdown would spend half a second on freeing them. It still clears the program's own modules."""
        _kept.append(dict(sys.modules))
        for name in self.programs_modules:
            if name.partition(".")[0] not in (*sys.stdlib_module_names, "__main__"):
                sys.modules.pop(name, None)
        gc.freeze()


def as_python(command, environment):
    """The command as this environment's Python would get it, or None unless that is a program with no options."""
    path, arguments = shutil.which(command[0], path=environment.get("PATH")) or "", command[1:]
    if os.path.dirname(path) != os.path.dirname(sys.executable):
        return None
    if os.path.basename(path).startswith("python"):
        is_plain = arguments and (arguments[0] in ("-m", "-c") or arguments[0].endswith(".py"))
        return [path, *arguments] if is_plain else None
    with open(path, "rb") as console_script:
        python = os.fsdecode(console_script.readline(200)).strip().removeprefix("#!")
    return [python, path, *arguments] if os.path.dirname(python) == os.path.dirname(path) else None


def _run_program(arguments):
    """The one frame below the program's. unleak takes it for Python's own, like those of `runpy`."""
    _forget_callers()
    _import_sitecustomize()
    status = 0
    try:
        if arguments[0] == "-m":
            sys.path.insert(0, os.getcwd())
            runpy._run_module_as_main(arguments[1])
        elif arguments[0] == "-c":
            sys.path.insert(0, "")
            exec(compile(arguments[1], "<string>", "exec"), vars(sys.modules["__main__"]))
        else:
            exec(_open_script(os.path.abspath(arguments[0])), vars(sys.modules["__main__"]))
    except BaseException as error:
        status = _exit_status(error)
    ctypes.pythonapi.Py_Exit(status)


def _import_sitecustomize():
    """An import hook that it adds would never hear of the modules that are loaded already, so it is shown them."""
    finders, loaded = list(sys.meta_path), [module for name, module in sys.modules.items() if "." not in name]
    site.execsitecustomize()
    for finder in [finder for finder in sys.meta_path if finder not in finders]:
        SourceFileLoader.exec_module = lambda loader, module: None
        for module in loaded:
            if spec := finder.find_spec(module.__name__, None):
                spec.loader.exec_module(module)
        del SourceFileLoader.exec_module  # it is inherited


def _open_script(path):
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    sys.audit("cpython.run_file", path)
    vars(sys.modules["__main__"]).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    with open(os.open(path, os.O_RDONLY), "rb") as file:
        return compile(file.read(), path, "exec")


def _exit_status(error):
    """Reports an exception that has ended the program, as Python does."""
    if isinstance(error, SystemExit):
        if isinstance(error.code, int | None):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    error.__traceback__ = error.__traceback__.tb_next
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
    if sys.version_info >= (3, 12):
        sys.last_exc = error
    sys.excepthook(type(error), error, error.__traceback__)
    if type(error) is not KeyboardInterrupt:
        return 1
    _libc.on_exit(_libc["raise"], None)  # it is given the status, so the process dies of that signal after its shutdown
    return int(signal.SIGINT)


def _forget_callers():
    """Makes the calling frame the outermost, so that unleak sees no frame of the server's or the supervisor's."""
    frame = sys._getframe(1)
    own, callers = (ctypes.c_size_t.from_address(id(f) + object.__basicsize__ + _WORD) for f in (frame, frame.f_back))
    words = (ctypes.c_size_t * 9).from_address(own.value)
    words[list(words).index(callers.value)] = 0


def _take_on(streams, arguments, environment, folder, is_new_session):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    os.chdir(folder)
    if is_new_session:
        os.setsid()
    _set_command([sys.executable, *arguments], environment)
    return arguments


def _set_command(command, environment):
    """Also in /proc, where other processes read them."""
    os.environ.clear()
    os.environ.update(environment)
    fields = ["", "", "", *Path("/proc/self/stat").read_text().rpartition(")")[2].split()]  # numbered as in proc(5)
    layout = [*(int(fields[number]) for number in (26, 27, 45, 46, 47)), _libc.sbrk(0), int(fields[28])]
    for strings in (command, map("=".join, environment.items())):
        text = b"".join(os.fsencode(string) + b"\0" for string in strings)
        _kept.append(buffer := ctypes.create_string_buffer(text))
        layout += [ctypes.addressof(buffer), ctypes.addressof(buffer) + len(text)]
    layout = struct.pack("11QQIi", *layout, 0, 0, -1)
    if _libc.prctl(*_SET_MEMORY_MAP, layout, ctypes.c_ulong(len(layout)), ctypes.c_ulong(0)):
        raise OSError(ctypes.get_errno(), "the kernel does not let a process change its command line")


def _drop_unwritten_output():
    saved, null = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 1)
    sys.stdout.flush()
    os.dup2(saved, 1)


def _python_path():
    return [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]


def main():
    descriptor, *preloads = sys.argv[1:]
    _set_command(sys.orig_argv, dict(os.environ))  # so that it fails now, if ever
    # Code from such a file, outside `__main__`, is not taken for the program's.
    globals()["__name__"] = "<warm start>"
    for function in [value for value in globals().values() if getattr(value, "__globals__", None) is globals()]:
        function.__code__ = _relabelled(function.__code__)
    server = Server(preloads)
    _kept.append(connection := socket.socket(fileno=int(descriptor)))
    arguments = server.serve(connection)
    connection.detach()
    (server.become_supervisor if arguments[:2] == ["-m", "unleak"] else server.become_program)(arguments)


def _relabelled(code):
    constants = tuple(_relabelled(c) if isinstance(c, types.CodeType) else c for c in code.co_consts)
    return code.replace(co_filename="<warm start>", co_consts=constants)


if __name__ == "__main__":
    main()
