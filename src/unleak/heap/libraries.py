"""Finds which library holds an object. It follows the collector's references only, as a full walk takes seconds."""

import gc
import itertools
from collections.abc import Callable, Iterator
from typing import Any

_ATOMS = frozenset(map(id, (int, float, str, bool, type(None))))
_CONTAINERS = frozenset(map(id, (list, dict, set)))
_CHUNK = 512


class LibraryIndex:
    """The objects that the libraries' globals reach without passing `walked`, by their distance from those."""

    def __init__(self, namespaces: list[dict[str, Any]], walked: set[int]) -> None:
        self._levels: list[list[object]] = [list(namespaces)]
        seen = self.ids = walked | set(map(id, namespaces))
        while level := self._levels[-1]:
            referents = gc.get_referents(*level)
            is_atom = map(_ATOMS.__contains__, map(id, map(type, referents)))
            others = list(itertools.compress(referents, map((False).__eq__, is_atom)))
            by_id = dict(zip(map(id, others), others, strict=True))
            fresh = by_id.keys() - seen
            seen |= fresh
            self._levels.append(list(map(by_id.__getitem__, fresh)))

    def containers(self) -> Iterator[Any]:
        """Every plain list, dict and set that has a few items."""
        everything: Iterator[Any] = itertools.chain.from_iterable(self._levels[1:])
        return (obj for obj in everything if id(type(obj)) in _CONTAINERS and len(obj) >= 3)

    def namespace_holding(self, obj: object) -> Any:
        """The globals of the module from which the way to `obj` is shortest, or None."""
        depth = next((depth for depth, level in enumerate(self._levels) if id(obj) in map(id, level)), None)
        if depth is None:
            return None
        for level in reversed(self._levels[:depth]):
            if (holder := _holder(level, obj, gc.get_referents)) is None:
                holder = _holder(level, obj, _through_dicts)
            if (obj := holder) is None:
                break
        return obj


def _holder(level: list[object], obj: object, referents: Callable[..., list[Any]]) -> object:
    chunks = (level[start : start + _CHUNK] for start in range(0, len(level), _CHUNK))
    chunk = next((chunk for chunk in chunks if id(obj) in map(id, referents(*chunk))), [])
    return next((holder for holder in chunk if id(obj) in map(id, referents(holder))), None)


def _through_dicts(*holders: object) -> list[Any]:
    """An instance refers to its attributes itself until a walk asks for its `__dict__`."""
    return gc.get_referents(*(part for part in gc.get_referents(*holders) if type(part) is dict))
