"""Exactly which references an object owns, in Python and in native code, for `collect`.

The walk may name an edge twice or miss one. Here a reference that is counted must exist, because counts decide
what may be freed. One that is missed only leaves its target looking alive.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from unleak.heap.shape import Role


class Owned(NamedTuple):
    python: list[object]
    native: list[object]
    addresses: list[int]  # native references to nodes that may have no wrapper


class Ownership:
    """Of one framework's objects."""

    obstacle = ""  # why nothing can be counted, if so

    def role(self, cls: type) -> Role | None:
        """None if Python's collector knows all that its objects own."""
        raise NotImplementedError

    def references(self, obj: Any) -> Owned:
        raise NotImplementedError

    def read_in_full(self, unused: set[int]) -> set[int]:
        """No thread can be using the objects with these ids. The result has those that now show more references."""
        raise NotImplementedError

    def native_count(self, obj: Any) -> int:
        """References from native code, apart from that of the object's own wrapper."""
        raise NotImplementedError

    def address(self, node: object) -> int:
        raise NotImplementedError

    def protect(self, nodes: list[Any]) -> set[int]:
        """Keep nodes that have been looked at safe to free. The result has the ids of those that now own more."""
        raise NotImplementedError

    def is_protection(self, obj: object) -> bool:
        """Whether `protect` made it. It must stay whole."""
        raise NotImplementedError

    def survives_cut(self, obj: Any) -> Callable[[object], bool]:
        """For an array: a test for the targets that it will still refer to after `Reader.cut`."""
        raise NotImplementedError

    def watch(self, garbage: Iterable[object]) -> Callable[[], int]:
        """A function to call once, which tells how many of their bytes have been freed by then."""
        raise NotImplementedError
