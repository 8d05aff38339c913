"""Where a walk starts: the program's globals and running frames, or its libraries."""

import os
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from types import FrameType, ModuleType
from typing import Any

from unleak.heap import frames, notebooks, passive
from unleak.heap.authors import Author, Authors, package_name
from unleak.heap.exit_handlers import exit_handlers
from unleak.heap.python_shapes import TEMPORARY
from unleak.heap.shape import Edge, Role, Shape

EXIT_HANDLERS, SIGNAL_HANDLERS = "atexit", "signal"  # the names of their roots
_get_handler = sys.modules["_signal"].getsignal  # `signal.getsignal` would compare the handler with numbers


class Anchor(Enum):
    """What keeps a root's objects alive."""

    GLOBAL = auto()
    LOCAL = auto()
    ELSEWHERE = auto()  # something that the walk has not visited, or cannot see
    WAITING_CYCLE = auto()
    HIDDEN_CYCLE = auto()


@dataclass(eq=False)
class Root:
    """A start of the walk, such as the globals of a module or the locals of a frame. Its edges are the variables."""

    anchor: Anchor
    name: str
    edges: list[Edge]
    library: str | None = None
    hint: str = ""  # how to make it let go, where that is not obvious
    kept_by: str = ""  # who keeps these objects, if the program has no variable for them
    filled_by: str = ""  # the compiled function that stores into it, with its module
    emptied_by: str = ""  # and the one that makes it let go
    frame: FrameType | None = None  # whose variables these are
    innermost: FrameType | None = None  # of that frame's thread

    @property
    def is_library_call(self) -> bool:
        return self.frame is not None and self.library is not None

    @property
    def place(self) -> str:
        if self.kept_by:
            return f"kept by {self.kept_by}"
        return f"local of {self.name}()" if self.anchor is Anchor.LOCAL else f"global of {self.name}"


class RootShape(Shape):
    role = Role.ROOT

    def namespace(self, obj: Any) -> None:
        return None

    def edges(self, obj: Root) -> Iterable[Edge]:
        return obj.edges

    def size(self, obj: Any) -> int:
        return 0


def module_namespaces() -> list[dict[str, Any]]:
    modules = [module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)]
    return [passive.attributes(module) for module in modules]


def program_roots(
    authors: Authors, paused: list[FrameType], running: list[FrameType], subjects: Sequence[Root]
) -> Iterator[list[Root]]:
    """The program's roots, in tiers from the longest-lived to the shortest-lived.

    An object belongs to the first tier that reaches it. Its path then stays the same from one snapshot to the
    next, whichever functions happen to be running. `paused` and `running` hold each thread's innermost frame.
    `subjects` are what the program has handed to unleak. They come first if their names are its own.
    """
    by_author: dict[Author, list[tuple[FrameType, bool, FrameType]]] = {author: [] for author in Author}
    for index, top in enumerate(paused + running):
        for frame in reversed(list(frames.stack(top))):
            author = authors.of_frame(frame)
            by_author[author].append((frame, index < len(paused), top))

    namespaces = [space for space in module_namespaces() if authors.of_namespace(space) is Author.USER]
    namespaces += [frame.f_globals for frame, *_ in by_author[Author.USER]]
    unique = list({id(space): space for space in namespaces}.values())
    yield from ([subject] for subject in subjects if not (subject.kept_by or subject.library))
    yield [_globals(space) for space in unique if package_name(space) == "__main__"]
    yield [_globals(space) for space in unique if package_name(space) != "__main__"]
    yield from ([frame_root(authors, *found)] for found in by_author[Author.USER])
    yield from ([subject] for subject in subjects if subject.kept_by or subject.library)
    yield from ([root] for root in _left_at_the_prompt(unique))
    yield from ([frame_root(authors, *found)] for found in by_author[Author.LIBRARY] + by_author[Author.PLATFORM])
    yield _handlers(alone=not running)


def frame_root(authors: Authors, frame: FrameType, is_paused: bool = False, innermost: FrameType | None = None) -> Root:
    edges: list[Edge] = list(frames.variables(frame))
    if is_paused:
        edges += [(TEMPORARY, value) for value in frames.temporaries(frame)]
    is_users = authors.of_frame(frame) is Author.USER
    library = None if is_users else package_name(frame.f_globals)
    return Root(Anchor.LOCAL, frame.f_code.co_name, edges, library, frame=frame, innermost=innermost)


def _handlers(alone: bool) -> list[Root]:
    """What the interpreter will call at exit, or when a signal comes."""
    at_exit: list[Edge] = [(EXIT_HANDLERS, exit_handlers(alone))]
    of_signals = [(f"signal.getsignal({number.name})", _get_handler(number)) for number in signal.Signals]
    keeper = "the interpreter"
    return [
        Root(
            Anchor.GLOBAL,
            EXIT_HANDLERS,
            at_exit,
            kept_by=keeper,
            filled_by="atexit.register",
            emptied_by="atexit._clear",
        ),
        Root(Anchor.GLOBAL, SIGNAL_HANDLERS, of_signals, kept_by=keeper, filled_by="signal.signal"),
    ]


def _left_at_the_prompt(namespaces: list[dict[str, Any]]) -> Iterator[Root]:
    """Results and errors, which an interactive session keeps without being asked."""
    shells = list(filter(notebooks.is_shell, namespaces))
    for number, result in (output for namespace in shells for output in notebooks.outputs(namespace)):
        hint = f"`%xdel _{number}` frees it."
        yield Root(Anchor.GLOBAL, f"cell {number}", [(f"Out[{number}]", result)], hint=hint, kept_by="IPython")
    if (last := vars(sys).get("last_traceback")) is not None:
        hint = "The next error replaces it, so run `1/0` and then `gc.collect()` to free it."
        yield Root(Anchor.GLOBAL, "sys", [("sys.last_traceback", last)], hint=hint, kept_by="the last error")
    for namespace in shells:
        edges = [edge for edge in _variables(namespace) if notebooks.is_shells_name(edge[0])]
        yield Root(Anchor.GLOBAL, "IPython", edges, "IPython")


def library_namespaces(authors: Authors) -> list[dict[str, Any]]:
    return [space for space in module_namespaces() if authors.of_namespace(space) in (Author.LIBRARY, Author.PLATFORM)]


def library_root(namespace: dict[str, Any]) -> Root:
    return _globals(namespace, package_name(namespace))


def _globals(namespace: dict[str, Any], library: str | None = None) -> Root:
    name, file = dict.get(namespace, "__name__"), dict.get(namespace, "__file__")
    if name == "__main__" and type(file) is str:
        name = os.path.basename(file)
    edges = _variables(namespace)
    if notebooks.is_shell(namespace):
        name, edges = "the notebook", [edge for edge in edges if not notebooks.is_shells_name(edge[0])]
    return Root(Anchor.GLOBAL, name if type(name) is str else "a module", edges, library)


def _variables(namespace: dict[str, Any]) -> list[Edge]:
    return [
        (label, value)
        for label, value in list(dict.items(namespace))
        if type(label) is str and not (label.startswith("__") and label.endswith("__"))
    ]
