"""NumPy arrays, which the collector does not track."""

from collections.abc import Iterable, Iterator
from typing import Any

from unleak.frameworks.reader import Reader
from unleak.heap.shape import HOST, ITEM, Buffer, Edge, Role, Shape


class Array(Shape):
    role = Role.ARRAY

    def __init__(self, cls: type, ndarray: Any) -> None:
        super().__init__(cls)
        self._ndarray = ndarray

    def _get(self, obj: Any, name: str) -> Any:
        return self._ndarray.__dict__[name].__get__(obj)

    def edges(self, obj: Any) -> Iterable[Edge]:
        yield ".base", self._get(obj, "base")
        if self._get(obj, "dtype").hasobject:
            yield from ((ITEM, item) for item in _objects(self._ndarray.view(obj, type=self._ndarray)))

    def buffer(self, obj: Any) -> Buffer | None:
        if not self._get(obj, "flags").owndata:
            return None
        return Buffer(HOST, self._get(obj, "__array_interface__")["data"][0], self.shown(obj))

    def shown(self, obj: Any) -> int:
        return int(self._get(obj, "nbytes"))

    def is_scalar(self, obj: Any) -> bool:
        return bool(self._get(obj, "size") == 1)

    def describe(self, obj: Any) -> str:
        return f"{self.name} {self._get(obj, 'dtype').name}{list(self._get(obj, 'shape'))}"


def _objects(array: Any) -> Iterator[object]:
    if array.dtype.kind == "O":
        yield from array.flat
    for name in array.dtype.names or ():
        yield from _objects(array[name])


class NumPy(Reader):
    module = "numpy"
    title = "NumPy"
    is_plain = True

    def shape(self, cls: type) -> Shape | None:
        return Array(cls, self.library.ndarray) if issubclass(cls, self.library.ndarray) else None
