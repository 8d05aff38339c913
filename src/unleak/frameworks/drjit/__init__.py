"""Dr.Jit and Mitsuba: arrays, unevaluated expressions, the AD graph and custom operations."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterable
from typing import Any

from unleak.frameworks.drjit.tables import Pending, Recorded, Stored, Tables
from unleak.frameworks.reader import Activity, Reader
from unleak.frameworks.vocabulary import Vocabulary
from unleak.heap.shape import STORAGE, Buffer, Edge, Opaque, Role, Shape, Wording

_WORDING = Wording(detach="dr.detach({})", copy="dr.copy({})", graph="AD graph")
_LAZY_WORDING = Wording(graph="unevaluated expression", evaluate="dr.eval({})")
_INDEX_BITS = 32
# A table entry with its share of Dr.Jit's hash maps.
_VARIABLE_BYTES = 130
_NODE_BYTES = 200


class Array(Shape):
    """The collector does not track these, and `repr` would evaluate them."""

    role = Role.ARRAY
    wording = _WORDING

    def __init__(self, cls: type, reader: "DrJit") -> None:
        super().__init__(cls)
        self._reader = reader
        self._drjit = reader.library

    def edges(self, obj: Any) -> Iterable[Edge]:
        tables = self._reader.tables
        if tables is None:
            return
        for index in self._drjit.detail.collect_indices(obj):
            node, variable = divmod(index, 1 << _INDEX_BITS)
            yield "AD graph", tables.nodes.get(node)
            found = tables.variables.get(variable)
            yield "unevaluated" if isinstance(found, Pending) else STORAGE, found

    def is_scalar(self, obj: Any) -> bool:
        shape = self._drjit.shape(obj)  # None if it is ragged
        return shape is not None and all(extent == 1 for extent in shape)

    def describe(self, obj: Any) -> str:
        return f"Dr.Jit {self.name}{list(self._drjit.shape(obj) or ())}"


class StoredShape(Opaque):
    def __init__(self, cls: type, reader: "DrJit") -> None:
        super().__init__(cls)
        self._reader = reader

    def size(self, obj: Any) -> int:
        return _VARIABLE_BYTES

    def buffer(self, obj: Stored) -> Buffer:
        address = self._reader.address(obj.index) if obj.is_mapped else 0
        return Buffer(obj.device, address or -obj.index, obj.nbytes, borrowed=obj.is_mapped)

    def describe(self, obj: Stored) -> str:
        return f"{'mapped' if obj.is_mapped else 'evaluated'} variable[{obj.size}]"


class PendingShape(Shape):
    role = Role.NODE
    wording = _LAZY_WORDING

    def edges(self, obj: Pending) -> Iterable[Edge]:
        return (("operand", operand) for operand in obj.operands)

    def size(self, obj: Any) -> int:
        return _VARIABLE_BYTES

    def describe(self, obj: Any) -> str:
        return "expression"


class RecordedShape(Shape):
    role = Role.NODE
    wording = _WORDING

    def edges(self, obj: Recorded) -> Iterable[Edge]:
        for label, targets in (("next", obj.inputs), ("edge weight", obj.weights), ("custom op", obj.operations)):
            yield from ((label, target) for target in targets)

    def size(self, obj: Any) -> int:
        return _NODE_BYTES

    def hides_memory(self, obj: Any) -> bool:
        return True

    def describe(self, obj: Recorded) -> str:
        return f"AD node {obj.name}"


class DrJit(Reader):
    module = "drjit"
    title = "Dr.Jit"
    companions = ("mitsuba",)
    is_lazy = True
    # Dr.Jit's own operations and its backward are compiled, so a tracer sees only these. Neither is marked as
    # BACKWARD: that would fork a snapshot in the middle of a traversal of Dr.Jit's graph.
    activities = (
        ("drjit.opt", "step", Activity.MODEL),
        ("mitsuba.python.util", "render", Activity.MODEL),
    )
    vocabulary = Vocabulary(_WORDING, modules={"dr": "drjit"})
    out_of_memory = ("out of memory",)

    def __init__(self) -> None:
        super().__init__()
        self._custom_operations: list[object] = []

    def meet(self, young: list[object]) -> None:
        self._custom_operations = [obj for obj in young if issubclass(type(obj), self.library.CustomOp)]

    def pooled_bytes(self) -> int:
        variables = self.tables.variables.values() if self.tables else ()
        return sum(found.nbytes for found in variables if isinstance(found, Stored) and not found.is_mapped)

    def shape(self, cls: type) -> Shape | None:
        if issubclass(cls, self.library.ArrayBase):
            return Array(cls, self)
        if cls is Stored:
            return StoredShape(cls, self)
        return PendingShape(cls) if cls is Pending else RecordedShape(cls) if cls is Recorded else None

    @functools.cached_property
    def tables(self) -> Tables | None:
        """Read when the first array is met."""
        with contextlib.suppress(AttributeError, TypeError, KeyError):
            self.library.detail.collect_indices(())
            return Tables(self.library, self._custom_operations)
        self.limits.add("This Dr.Jit version does not show what its arrays hold, so unleak cannot look inside them.")
        return None

    def address(self, index: int) -> int:
        """Where an evaluated variable's data is, or 0. The Python API would wait for running kernels to tell."""
        core, pointer = self._core, ctypes.c_void_p()
        if core is None or core._Z16jit_var_is_dirtyj(index):
            return 0
        core._Z20jit_var_dec_ref_implj(core._Z12jit_var_datajPPv(index, ctypes.byref(pointer)))
        return pointer.value or 0

    @functools.cached_property
    def _core(self) -> ctypes.CDLL | None:
        """The mangled names spell out the signatures, so a changed function is simply not found."""
        with contextlib.suppress(OSError):
            core = ctypes.CDLL(os.path.join(os.path.dirname(self.library.__file__), "libdrjit-core.so"), os.RTLD_NOLOAD)
            names = ("_Z16jit_var_is_dirtyj", "_Z20jit_var_dec_ref_implj", "_Z12jit_var_datajPPv")
            if all(hasattr(core, name) for name in names):
                return core
        self.limits.add(
            "This Dr.Jit build does not give the addresses of its arrays, "
            "so unleak cannot trace shared memory back to the framework that it came from."
        )
        return None
