"""`Shape` tells the walk how to read the objects of one class. Python's types and each framework subclass it."""

import functools
import gc
import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from types import MemberDescriptorType
from typing import Any, NamedTuple

from unleak.edits import Edit
from unleak.findings import Advice, Finding
from unleak.heap import passive

Edge = tuple[str, object]

ITEM = "[*]"
KEY = "<key>"
INTERNAL = "<internal>"
LOAN = "memory of"
STORAGE = "storage"  # from an array to what has its buffer, which a chain shows only as a size
HOST = "cpu"
GC_HEADER = 16


class Role(Enum):
    PLAIN = auto()
    CONTAINER = auto()
    ARRAY = auto()  # shows all or part of a buffer
    NODE = auto()  # of a graph that a framework recorded
    TAPE = auto()  # a record for backward that the program holds as an object
    FRAME = auto()
    CACHE = auto()
    ROOT = auto()


class Operation(Enum):
    """What a graph node does, as far as that tells one way of chaining steps together from another."""

    ADD = auto()
    SCALE = auto()
    WRITE = auto()
    JOIN = auto()
    OTHER = auto()


class Buffer(NamedTuple):
    device: str
    address: int
    nbytes: int
    borrowed: bool = False  # some other object may own these bytes


class Column(NamedTuple):
    """The edges of one label from many objects."""

    label: str
    sources: Iterable[object]
    targets: list[object]


class Bulk(NamedTuple):
    """All that the walk needs from many objects of one class, read without a Python call for each."""

    size: int
    length: int
    columns: list[Column]
    namespaces: Sequence[object] = ()


@dataclass(frozen=True)
class Wording:
    """How a fix is spelled in one framework. `{}` stands for an expression of the program."""

    detach: str = "{}.detach()"
    number: str = "{}.item()"
    copy: str = "{}.copy()"
    is_array: str = ""
    no_grad: str = ""
    evaluate: str = ""  # only for a graph of work that has yet to be done
    graph: str = "autograd graph"
    node: str = "node"  # what the program calls a graph node that it puts attributes on
    release: str = ""  # how to make backward release such an attribute
    track: str = "{}"  # makes a detached array one that gradients are taken for again
    after_cut: str = ""  # what else to change, once the history between steps is cut
    gradient_fix: str = "clear the gradients between steps."  # for one that accumulates with its graph
    clear_gradient: str = ""  # a statement
    release_edits: tuple[Edit, ...] = ()  # those that `release` describes


@functools.lru_cache(maxsize=4096)
def attribute_label(name: str) -> str:
    """Digits are folded, so that `layer1` and `layer2`, or attributes named after the step, share one path."""
    return "." + re.sub(r"\d+", "*", name)


class Shape:
    """How to read the objects of one class without running their code. This base class reads ordinary instances."""

    role = Role.PLAIN
    wording = Wording()
    graph_label = ""  # of an array's edge into its graph, if that looks like an attribute
    gradient_label = ""  # of an array's edge that backward makes
    leaf_label = ""  # of a node's edge to an input of the program's

    def __init__(self, cls: type) -> None:
        self.name = passive.class_name(cls)
        self._size = passive.basic_size(cls) + GC_HEADER
        self._has_attributes = passive.has_attributes(cls)
        self._is_all_python = all(base is object or passive.is_python_class(base) for base in passive.bases(cls))
        self._slots = [
            (f".{name}", member)
            for base in passive.bases(cls)
            for name, member in passive.class_namespace(base).items()
            if type(member) is MemberDescriptorType and name not in ("__dict__", "__weakref__")
        ]

    def namespace(self, obj: Any) -> dict[str, Any] | None:
        """The dict that holds the attributes. The walk counts it as a part of the object."""
        return passive.instance_dict(obj) if self._has_attributes else None

    def edges(self, obj: Any) -> Iterable[Edge]:
        """What `obj` keeps alive, apart from its namespace. Of two edges to one target, the first names it."""
        if self._slots:
            yield from self._slot_edges(obj)
        if not self._is_all_python:
            yield from unnamed_edges(obj)

    def _slot_edges(self, obj: Any) -> Iterator[Edge]:
        for label, slot in self._slots:
            try:
                yield label, slot.__get__(obj)
            except AttributeError:
                continue

    def edges_after(self, obj: Any, count: int) -> Iterable[Edge]:
        """Without a container's first `count` items, which are not even touched: a copy would duplicate their pages."""
        return self.edges(obj)

    def in_bulk(self, objects: list[Any]) -> Bulk | None:
        """Reads many objects at once. None if they must be read one by one, as when their attributes differ."""
        if type(self) is not Shape or not self._is_all_python:
            return None
        try:
            columns = [Column(label, objects, list(map(slot.__get__, objects))) for label, slot in self._slots]
        except AttributeError:
            return None
        spaces = passive.instance_dicts(objects) if self._has_attributes else []
        if spaces:
            names, every_name = list(dict.keys(spaces[0])), list(itertools.chain.from_iterable(map(dict.keys, spaces)))
            is_uniform = len(every_name) == len(names) * len(spaces) and set(map(dict.__len__, spaces)) == {len(names)}
            if not (is_uniform and all(map(operator.is_, every_name, itertools.cycle(names)))):
                return None
            values = list(itertools.chain.from_iterable(map(dict.values, spaces)))
            labels = (label for label, _ in named_edges(spaces[0]))
            columns[:0] = [Column(label, objects, values[index :: len(names)]) for index, label in enumerate(labels)]
        return Bulk(self._size * len(objects) + sum(map(dict.__sizeof__, filter(None, spaces))), 0, columns, spaces)

    def spell(self, obj: Any, label: str, target: object) -> str:
        """The edge as the program would write it, with the index or key that `label` leaves out."""
        if "*" in label and label != ITEM:
            for name, value in list((self.namespace(obj) or {}).items()):
                if value is target and type(name) is str:
                    return f".{name}"
        return label

    def size(self, obj: Any) -> int:
        """Bytes of host memory, without buffers and without the objects behind the edges."""
        return self._size

    def buffer(self, obj: Any) -> Buffer | None:
        return None

    def driver_buffer(self, obj: Any) -> tuple[str, int, int] | None:
        """If only a GPU's driver can free its buffer: its framework's module, a handle for that, and its bytes."""
        return None

    def lent_at(self, obj: Any) -> tuple[str, int] | None:
        """The device and address of the data, if another framework may be keeping the object alive to use it."""
        return None

    def shown(self, obj: Any) -> int:
        """For an array, the bytes of its own elements. A view shows fewer than it holds."""
        return 0

    def is_scalar(self, obj: Any) -> bool:
        return False

    def length(self, obj: Any) -> int:
        return 0

    def capacity(self, obj: Any) -> int | None:
        """The length at which a container starts to drop its oldest items."""
        return None

    def birth(self, obj: Any) -> int | None:
        """When the object was made, as the value of the framework's counter of graph nodes."""
        return None

    def call_sites(self, obj: Any) -> Iterable[tuple[str, int]]:
        """The files and lines of the calls that made the object, innermost first, if the framework notes them."""
        return ()

    def operation(self, obj: Any) -> Operation:
        return Operation.OTHER

    def collector_sees(self, obj: Any, target: object) -> bool:
        """Whether Python's collector knows that `obj` refers to `target`."""
        referents = gc.get_referents(obj)
        namespace = self.namespace(obj)
        if any(referent is namespace for referent in referents):
            referents += gc.get_referents(namespace)
        return any(referent is target for referent in referents)

    def is_spent(self, obj: Any) -> bool:
        """For a node, whether backward has run through it for the last time."""
        return False

    def hides_memory(self, obj: Any) -> bool:
        """Whether the object may hold more than its edges show."""
        return False

    def cycle_advice(self, obj: Any, label: str) -> Advice | None:
        """How to break a cycle at this edge, if the framework has its own way. `{value}` is what the line stores."""
        return None

    def diagnose(self, obj: Any) -> Finding | None:
        """Explains a holder that only its framework understands. Untraceable growth is then counted for it too."""
        return None

    def describe(self, obj: Any) -> str:
        return self.name


class Opaque(Shape):
    """Where the walk stops: modules, code, a library's classes, and unleak's own objects."""

    def namespace(self, obj: Any) -> None:
        return None

    def edges(self, obj: Any) -> Iterable[Edge]:
        return ()


def unnamed_edges(obj: object) -> Iterator[Edge]:
    cls = type(obj)
    return ((INTERNAL, referent) for referent in gc.get_referents(obj) if referent is not cls)


def named_edges(namespace: dict[Any, Any]) -> list[Edge]:
    items = list(dict.items(namespace))
    return [(attribute_label(name) if type(name) is str else INTERNAL, value) for name, value in items]
