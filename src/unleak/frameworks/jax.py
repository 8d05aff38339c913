"""JAX: arrays, pullbacks, and the code that it compiles and caches."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from unleak.findings import Finding, Kind, Link, Location, Severity
from unleak.frameworks.reader import Reader
from unleak.heap import passive
from unleak.heap.authors import Author, Authors
from unleak.heap.roots import Anchor, Root
from unleak.heap.shape import Buffer, Dialect, Edge, Opaque, Role, Shape

_DIALECT = Dialect(detach="{}", copy="{}.copy()", graph="pullback")
_CACHED = "JAX keeps every executable in its caches"
_ARRAY_BYTES = 600  # the C++ objects behind an array
_EXECUTABLE_BYTES = 50_000  # the least that one takes. The meters give the rest


def _call_sites(obj: Any) -> Iterator[tuple[str, int]]:
    """JAX notes where each array and executable was made, innermost call first."""
    return ((frame.file_name, frame.line_num) for frame in (obj.traceback.frames if obj.traceback else ()))


class Array(Shape):
    role = Role.ARRAY
    dialect = _DIALECT

    def edges(self, obj: Any) -> Iterable[Edge]:
        return (("._npy_value", obj._npy_value),)

    def size(self, obj: Any) -> int:
        return _ARRAY_BYTES

    def buffer(self, obj: Any) -> Buffer | None:
        if obj.is_deleted():
            return None
        devices = obj.sharding.addressable_devices
        first = min(devices, key=lambda device: device.id)
        device = "cpu" if first.platform == "cpu" else f"cuda:{first.id}" if first.platform == "gpu" else first.platform
        # Asking for the address of a result that is still being computed would wait for it.
        address = obj.unsafe_buffer_pointer() if len(devices) == 1 and obj.is_ready() else -id(obj)
        return Buffer(device, address, self.shown(obj), borrowed=address > 0)

    def shown(self, obj: Any) -> int:
        return int(obj.aval.size * obj.aval.dtype.itemsize)

    def is_scalar(self, obj: Any) -> bool:
        return bool(obj.aval.size == 1)

    def call_sites(self, obj: Any) -> Iterable[tuple[str, int]]:
        return _call_sites(obj)

    def describe(self, obj: Any) -> str:
        return f"JAX array {obj.aval.dtype.name}{list(obj.aval.shape)}"


class Pullback(Shape):
    role = Role.TAPE
    dialect = _DIALECT

    def describe(self, obj: Any) -> str:
        return "pullback"


@dataclass
class Compiled:
    """The live executables that were compiled on behalf of one line of the program."""

    site: tuple[str, int] | None
    executables: list[Any]


class CompiledShape(Opaque):
    role = Role.CONTAINER

    def length(self, obj: Compiled) -> int:
        return len(obj.executables)

    def size(self, obj: Compiled) -> int:
        return _EXECUTABLE_BYTES * len(obj.executables)

    def diagnose(self, obj: Compiled) -> Finding:
        name = obj.executables[0].hlo_modules()[0].name.removeprefix("jit_")
        chain = [Link(name, "jitted function")]
        if (static := _changing_static_argument(name)) is not None:
            kind = passive.class_name(type(static))
            chain += [Link("static argument", kind), *_largest_array(static)]
            explanation = (
                f"compiles `{name}` anew for each `{kind}` that it gets as a static argument. {_CACHED}, "
                "together with that argument and all that it holds."
            )
            fix = "Pass what changes as ordinary array arguments, or as a pytree. Keep static only what has few values."
        else:
            explanation = f"compiles `{name}` anew at every step, for new input shapes or a new function. {_CACHED}."
            fix = "Pad the inputs to a few fixed shapes, with a mask, and define jitted functions outside the loop."
        chain.insert(1, Link("<compiled>", "executables"))
        blame = Location(*obj.site) if obj.site else None
        return Finding(Severity.LEAK, Kind.RECOMPILATION, explanation, fix, blame, tuple(chain), library="jax")


def _changing_static_argument(name: str) -> object:
    """One of the static arguments of the function `name`, if they differ between most of its traces."""
    with contextlib.suppress(AttributeError, KeyError, IndexError):
        keys = sys.modules["jax._src.pjit"]._infer_params_cached.cache_keys()
        traces = [key[2][1].static_args for key in keys if passive.function_name(key[0]()) == name]
        for arguments in zip(*traces, strict=False):
            if len(set(map(id, arguments))) > max(len(traces) / 2, 2):
                return arguments[0]
    return None


def _largest_array(obj: object) -> list[Link]:
    array_class = sys.modules["jax._src.array"].ArrayImpl
    shape = Array(array_class)
    arrays = [
        (shape.shown(value), name, value)
        for name, value in passive.attributes(obj).items()
        if type(value) is array_class
    ]
    return [
        Link(f".{name}", shape.describe(value), bytes=size)
        for size, name, value in sorted(arrays, key=lambda a: a[0])[-1:]
    ]


class Jax(Reader):
    module = "jax"
    title = "JAX"
    companions = ("jaxlib",)
    out_of_memory = ("RESOURCE_EXHAUSTED",)

    def shape(self, cls: type) -> Shape | None:
        if cls is Compiled:
            return CompiledShape(cls)
        if passive.module_name(cls).partition(".")[0] not in ("jax", "jaxlib"):
            return None
        name = passive.class_name(cls)
        return Array(cls) if name == "ArrayImpl" else Pullback(cls) if name in ("VJP", "Partial") else None

    def roots(self, authors: Authors) -> list[Root]:
        try:  # only the back ends that the program has started: asking for one would start it
            backends = list(sys.modules["jax._src.xla_bridge"]._backends.values())
            by_site: dict[tuple[str, int] | None, list[Any]] = defaultdict(list)
            for executable in (found for backend in backends for found in backend.live_executables()):
                sites = (site for site in _call_sites(executable) if authors.of_code(site[0], {}) is Author.USER)
                by_site[next(sites, None)].append(executable)
        except (AttributeError, KeyError):
            self.limits.add("This JAX version does not list its compiled code, so only the meters count it.")
            return []
        edges: list[Edge] = [(f"compiled at {site}", Compiled(site, found)) for site, found in by_site.items()]
        return [Root(Anchor.GLOBAL, "jax", edges, "jax")]

    def clear_caches(self) -> None:
        self.library.clear_caches()
