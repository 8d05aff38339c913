"""The first code of `unleak attach` in a job, in a thread of its own. It fetches unleak's source over a socket.

So the job reads none of unleak's files, and need not be able to. The request that brings this text calls `load`.
"""

import _frozen_importlib
import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import sys
from _frozen_importlib_external import MAGIC_NUMBER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any


class SourceFinder:
    """It stays, since the job may come to import unleak itself."""

    def __init__(self, folder: str, sources: dict[str, bytes], compiled: dict[str, bytes]) -> None:
        self.folder = folder  # in which the files seem to be
        self.unleak_sources = sources  # by their paths from there
        self._compiled = compiled  # by their whole paths. Compiling holds the GIL, so it is done here only if it must

    def find_spec(self, name: str, path: object = None, target: object = None) -> _frozen_importlib.ModuleSpec | None:
        if (file := self.file_of(name)) is None:
            return None
        origin, loader = os.path.join(self.folder, file), self
        spec = _frozen_importlib.ModuleSpec(name, loader, origin=origin)  # type: ignore[arg-type]
        spec.has_location = True
        spec.submodule_search_locations = [] if file.endswith("__init__.py") else None
        return spec

    def file_of(self, name: str) -> str | None:
        files = (name.replace(".", "/") + ending for ending in (".py", "/__init__.py"))
        return next((file for file in files if file in self.unleak_sources), None)

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        path, source = str(module.__file__), self.unleak_sources[self.file_of(module.__name__) or ""]
        compiled = self._compiled.pop(path, None)
        exec(marshal.loads(compiled) if compiled else compile(source, path, "exec", dont_inherit=True), vars(module))


def load(address: str) -> None:
    _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    descriptor = -1
    try:
        descriptor = connect(address)
        with open(descriptor, "rb", closefd=False) as stream:
            folder, sources, compiled, settings = marshal.loads(stream.read(int.from_bytes(stream.read(8))))
        install(SourceFinder(folder, sources, compiled.get(MAGIC_NUMBER, {})))
        from unleak.shadowing import standard_modules

        with standard_modules():
            from unleak.agent.attached import serve
    except BaseException as error:
        if descriptor >= 0:
            refuse(descriptor, error)
    else:
        serve(descriptor, settings)


def connect(address: str) -> int:
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.settimeout(None)
        connection.connect("\0" + address)
        credentials = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        if int.from_bytes(credentials[4:8], sys.byteorder) != os.geteuid():
            raise ConnectionRefusedError
        return connection.detach()
    finally:
        connection.close()


def install(finder: SourceFinder) -> None:
    """What an earlier attach has loaded is replaced if it differs. What the job has imported must be the same."""
    earlier: Any = next((other for other in sys.meta_path if hasattr(other, "unleak_sources")), None)
    if getattr(earlier, "unleak_sources", None) == finder.unleak_sources:
        return
    modules = {name: module for name, module in sys.modules.copy().items() if name.partition(".")[0] == "unleak"}
    if "unleak" in modules and modules["unleak"].__loader__ is not earlier:
        finder.folder = os.path.dirname(os.path.dirname(str(modules["unleak"].__file__)))
        for name, module in modules.items():
            with open(str(module.__file__), "rb") as file:
                if file.read() != finder.unleak_sources.get(finder.file_of(name) or ""):
                    raise ImportError(f"it has imported another unleak, from {finder.folder}. Attach with that one")
    else:
        for name in modules:
            del sys.modules[name]
    if earlier is not None:
        sys.meta_path.remove(earlier)
    sys.meta_path.insert(0, finder)


def refuse(descriptor: int, error: BaseException) -> None:
    try:  # noqa: SIM105
        os.write(descriptor, f"{error or type(error).__name__}\n".encode(errors="replace"))
    except OSError:
        pass
    os.close(descriptor)
