"""Where a walk starts: the program's globals and running frames, or its libraries."""

import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from types import FrameType, ModuleType
from typing import Any

from unleak.heap import frames, passive
from unleak.heap.authors import Author, Authors, package_name
from unleak.heap.python_shapes import TEMPORARY
from unleak.heap.shape import Edge, Role, Shape


class Anchor(Enum):
    """What keeps a root's objects in memory."""

    GLOBAL = auto()
    LOCAL = auto()
    ELSEWHERE = auto()  # something that the walk has not visited, or cannot see
    WAITING_CYCLE = auto()
    HIDDEN_CYCLE = auto()


@dataclass(eq=False)
class Root:
    anchor: Anchor
    name: str
    edges: list[Edge]
    library: str | None = None

    @property
    def place(self) -> str:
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
    return [passive.instance_dict(module) for module in modules]


def program_roots(authors: Authors, paused: list[FrameType], running: list[FrameType]) -> Iterator[list[Root]]:
    """The program's roots, in tiers from the longest-lived to the shortest-lived.

    An object belongs to the first tier that reaches it. Its path then stays the same from one snapshot to the
    next, whichever functions happen to be running. `paused` and `running` hold each thread's innermost frame.
    """
    stacks = [(frame, top in paused) for top in paused + running for frame in reversed(list(frames.stack(top)))]
    by_author: dict[Author, list[tuple[FrameType, bool]]] = {author: [] for author in Author}
    for frame, is_paused in stacks:
        by_author[authors.of_code(frame.f_code.co_filename, frame.f_globals)].append((frame, is_paused))

    namespaces = [space for space in module_namespaces() if authors.of_namespace(space) is Author.USER]
    namespaces += [frame.f_globals for frame, _ in by_author[Author.USER]]
    unique = list({id(space): space for space in namespaces}.values())
    yield [_globals(space) for space in unique if package_name(space) == "__main__"]
    yield [_globals(space) for space in unique if package_name(space) != "__main__"]

    for author in (Author.USER, Author.LIBRARY, Author.PLATFORM):
        for frame, is_paused in by_author[author]:
            edges: list[Edge] = list(frames.variables(frame))
            if is_paused:
                edges += [(TEMPORARY, value) for value in frames.temporaries(frame)]
            library = None if author is Author.USER else package_name(frame.f_globals)
            yield [Root(Anchor.LOCAL, frame.f_code.co_name, edges, library)]


def library_namespaces(authors: Authors) -> list[dict[str, Any]]:
    return [space for space in module_namespaces() if authors.of_namespace(space) in (Author.LIBRARY, Author.PLATFORM)]


def library_root(namespace: dict[str, Any]) -> Root:
    return _globals(namespace, package_name(namespace))


def _globals(namespace: dict[str, Any], library: str | None = None) -> Root:
    name, file = dict.get(namespace, "__name__"), dict.get(namespace, "__file__")
    if name == "__main__" and type(file) is str:
        name = os.path.basename(file)
    edges: list[Edge] = [
        (label, value)
        for label, value in list(dict.items(namespace))
        if type(label) is str and not (label.startswith("__") and label.endswith("__"))
    ]
    return Root(Anchor.GLOBAL, name if type(name) is str else "a module", edges, library)
