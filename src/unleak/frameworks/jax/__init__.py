"""JAX: arrays, pullbacks, and the code that it compiles and caches."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from unleak.device_memory import DeviceUse
from unleak.edits import Action, Edit
from unleak.findings import Advice, Finding, Kind, Link, Location
from unleak.frameworks.jax.traces import Change, find_cause
from unleak.frameworks.reader import UNLISTED_CODE, Reader
from unleak.heap import passive
from unleak.heap.authors import Author, Authors
from unleak.heap.roots import Anchor, Root
from unleak.heap.shape import HOST, Buffer, Edge, Opaque, Role, Shape, Wording

_WORDING = Wording(detach="{}", copy="{}.copy()", graph="pullback")
_CAUSES = {
    Change.FUNCTION: ("because each step defines the function again", "Define and jit it once, outside the loop."),
    Change.STATIC_ARGUMENT: (
        "for each new value of its static argument `{0}`",
        "Pass `{0}` as an ordinary argument, or as a pytree. Make an argument static only if it takes few values.",
    ),
    Change.STATIC_FIELD: (
        "for each new `{0}`, since a pytree's static fields are part of the cache's key",
        "Make `{0}` once, outside the loop, and keep what changes in arrays.",
    ),
    Change.STRUCTURE: ("for each new structure of `{0}`", "Give `{0}` the same keys and length at every call."),
    Change.SHAPE: ("for each new shape of `{0}`", "Pad `{0}` to a few fixed shapes, with a mask."),
    None: (
        "at every step, for new input shapes or a new function",
        "Pad the inputs to a few fixed shapes, with a mask, and define jitted functions outside the loop.",
    ),
}
_ARRAY_BYTES = 600  # the C++ objects behind an array
_EXECUTABLE_BYTES = 50_000  # a lower bound. The rest of its size comes from the measured growth


def _call_sites(obj: Any) -> Iterator[tuple[str, int]]:
    """JAX notes where each array and executable was made, innermost call first."""
    return ((frame.file_name, frame.line_num) for frame in (obj.traceback.frames if obj.traceback else ()))


def _device_name(device: Any) -> str:
    return (
        HOST if device.platform == "cpu" else f"{'cuda' if device.platform == 'gpu' else device.platform}:{device.id}"
    )


def _backends() -> list[Any]:
    """Only those that the program has started: asking for one would start it."""
    return list(sys.modules["jax._src.xla_bridge"]._backends.values())


def _use(counters: dict[str, int]) -> DeviceUse:
    in_use = counters["bytes_in_use"]
    return DeviceUse(in_use, counters.get("bytes_limit", 0), cached=counters.get("pool_bytes", in_use) - in_use)


class Array(Shape):
    role = Role.ARRAY
    wording = _WORDING

    def edges(self, obj: Any) -> Iterable[Edge]:
        return (("._npy_value", obj._npy_value),)

    def size(self, obj: Any) -> int:
        return _ARRAY_BYTES

    def buffer(self, obj: Any) -> Buffer | None:
        if obj.is_deleted():
            return None
        devices = obj.sharding.addressable_devices
        device = _device_name(min(devices, key=lambda device: device.id))
        # Asking for the address of an unfinished result would wait for it, and only a driver knows of one on a device.
        address = obj.unsafe_buffer_pointer() if device == HOST and len(devices) == 1 and obj.is_ready() else -id(obj)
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
    wording = _WORDING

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
        cause = find_cause(name)
        why, fix = (text.format(cause and cause.name) for text in _CAUSES[cause and cause.change])
        chain = [Link(name, "jitted function"), Link("<compiled>", "executables")]
        if cause and cause.change in (Change.STATIC_ARGUMENT, Change.STATIC_FIELD):
            static = Link("static argument", passive.class_name(type(cause.example)), cause.name)
            chain += [static, *_largest_array(cause.example)]
        explanation = f"recompiles `{name}` {why}. JAX caches every compiled version, with its static arguments."
        blame = Location(*obj.site) if obj.site else None
        is_static = cause and cause.change is Change.STATIC_ARGUMENT
        advice = Advice(explanation, fix, (Edit(Action.DROP_KEYWORD, "static_arg.*", name),) if is_static else ())
        return Finding.of(Kind.RECOMPILATION, advice, blame, chain=tuple(chain), library="jax")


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
    # No `activities`: a jitted call runs no Python, and JAX has no counter of them. Marking only the calls that do run
    # Python would rank a warm-up loop, which traces, above the training loop.
    out_of_memory = ("RESOURCE_EXHAUSTED",)

    def shape(self, cls: type) -> Shape | None:
        if cls is Compiled:
            return CompiledShape(cls)
        if passive.module_name(cls).partition(".")[0] not in ("jax", "jaxlib"):
            return None
        name = passive.class_name(cls)
        return Array(cls) if name == "ArrayImpl" else Pullback(cls) if name in ("VJP", "Partial") else None

    def device_use(self, with_shares: bool) -> dict[str, DeviceUse]:
        devices = [device for backend in _backends() if backend.platform != "cpu" for device in backend.local_devices()]
        counters = {_device_name(device): device.memory_stats() for device in devices}
        return {name: _use(found) for name, found in counters.items() if found}

    def roots(self, authors: Authors) -> list[Root]:
        try:
            by_site: dict[tuple[str, int] | None, list[Any]] = defaultdict(list)
            for executable in (found for backend in _backends() for found in backend.live_executables()):
                sites = (site for site in _call_sites(executable) if authors.of_code(site[0], {}) is Author.USER)
                by_site[next(sites, None)].append(executable)
        except (AttributeError, KeyError):
            self.limits.add(UNLISTED_CODE.format(self.title))
            return []
        edges: list[Edge] = [(f"compiled at {site}", Compiled(site, found)) for site, found in by_site.items()]
        return [Root(Anchor.GLOBAL, "jax", edges, "jax", emptied_by="jax.clear_caches")]
