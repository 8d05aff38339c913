"""Reads call stacks: which frames are the program's, and which of them asked for the memory."""

import functools
import itertools
import re
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from unleak.native import modules, sources, symbols
from unleak.native.events import BlamedStack, NativeCall
from unleak.native.modules import Modules
from unleak.native.program import PYTHON
from unleak.native.recording import Recording

_MOST_CALLS = 8
_PYTHON_MODULE = re.compile(rf"(?:^|/)(?:lib)?{PYTHON.pattern}(?:\.so[\d.]*)?$|/lib-dynload/")
_FOREIGN_CALLER = re.compile(r"(?:^|/)(?:libffi|_ctypes|_cffi_backend)[.-][^/]*$")
_RUNTIME_MODULE = re.compile(
    r"(?:^|/)(?:ld-linux|ld-musl|linux-vdso|lib(?:c|m|dl|pthread|gcc_s|gomp|stdc\+\+|c\+\+|c\+\+abi|std|gfortran"
    r"|heaptrack_preload|unwind|jemalloc|mimalloc|tcmalloc\w*)[.-])[^/]*$"
)
_RUNTIME_FILE = re.compile(r"/include/(?:[\w-]+/)?c\+\+/|/lib/gcc/|^/rustc/|^/rust/deps/|/rustlib/src/|/usr/src/rustc-")
_RUNTIME_NAME = re.compile(r"(?:std|__gnu_cxx|__cxxabiv1|__rustc)::|operator new|__r(?:ust|dl|g)_|_start$")
# A path in one of the standard crates, or a method of one of their types or of a primitive type.
_STANDARD_CRATE = r"(?:std|core|alloc|hashbrown)::"
_RUST_RUNTIME_NAME = re.compile(rf"[<&*\[(]*(?:mut |const |dyn )?{_STANDARD_CRATE}|<[^:]*(?: as {_STANDARD_CRATE}|>::)")
_ALLOCATOR_NAME = re.compile(
    r"(?:^|::|_)(?:x?(?:m|c|re)alloc|aligned_alloc)$|[a-z\d](?:Malloc|Calloc|Realloc)$"
    r"|Allocator::(?:raw_)?allocate$|as core::alloc::[\w:]*Alloc\w*>::"
)
_BINDINGS = ("pybind11::", "nanobind::", "pyo3::", "boost::python::", "__Pyx_")
# Whatever lies beyond running Python code, or Rust's `main`, only called it and did not ask for the memory.
_OUTERMOST = ("_PyEval_EvalFrameDefault", "std::rt::lang_start")
_HASH_TABLE = re.compile(r"\bhashbrown::|\bstd::_Hashtable\b")
_COUNTED_POINTER = re.compile(r"\balloc::(?:rc::Rc|sync::Arc)\b|\bstd::(?:make_shared|shared_ptr|__shared_count)\b")


class Owner(Enum):
    PROGRAM = auto()  # or any library but the standard one
    RUNTIME = auto()
    PYTHON = auto()


class _RawFrame(NamedTuple):
    function: str
    module: str
    file: str
    line: int
    owner: Owner
    offset: int | None
    is_rust: bool

    def call(self) -> NativeCall:
        location = sources.locate(self.module, self.file, self.line) if self.file and self.line else None
        return NativeCall(self.function, self.module, location, self.offset, self.is_rust)


class Stacks:
    def __init__(self, recording: Recording, loaded: Modules, stacks: Iterable[int]) -> None:
        """The names in `stacks` are demangled up front, because one call of the demangler is quicker than many."""
        self._recording, self._loaded = recording, loaded
        self._calls_at = functools.cache(self._read_address)
        self._call = functools.cache(_RawFrame.call)
        self._unnamed = functools.cache(self._look_up)
        addresses = {index for stack in stacks for index in recording.addresses_of(stack)}
        names = [*recording.texts, *(self._unnamed(index)[1] for index in addresses)]
        self._readable = dict(zip(names, symbols.readable(names), strict=True))

    def _look_up(self, index: int) -> tuple[int | None, str]:
        """The offset and the symbol of an address that heaptrack did not name."""
        address, module, *numbers = self._recording.addresses[index]
        path = self._recording.texts[module]
        offset = None if any(numbers[:1]) or is_system(path) else self._loaded.offset(path, address)
        return offset, "" if offset is None else modules.symbol_at(path, offset)

    def blamed(self, stack: int) -> BlamedStack:
        calls = [call for address in self._recording.addresses_of(stack) for call in self._calls_at(address)]
        native = list(itertools.takewhile(lambda call: not call.function.startswith(_OUTERMOST), calls))
        own = [call for call in native if call.owner is Owner.PROGRAM]
        allocators = [index for index, call in enumerate(own[:-1]) if _ALLOCATOR_NAME.search(call.function)]
        own = own[allocators[-1] + 1 :] if allocators else own
        own = list(itertools.dropwhile(lambda call: call.function.startswith(_BINDINGS), own)) or own
        own = list(dict.fromkeys(own))  # recursion is shown once
        is_python_object = bool(calls) and calls[0].owner is Owner.PYTHON
        inner = native[: native.index(own[0])] if own else []
        shown = own or [call for call in native if call.function][:1] or calls[:1] or self._calls_at(0)
        return BlamedStack(
            tuple(map(self._call, shown[:_MOST_CALLS])),
            is_python_object,
            is_python_code=is_python_object and not own,
            is_foreign_call=not own and any(_FOREIGN_CALLER.search(call.module) for call in native),
            is_hash_table=any(_HASH_TABLE.search(call.function) for call in inner),
            is_counted=any(_COUNTED_POINTER.search(call.function) for call in inner),
            is_in_python_thread=_is_in_python_thread(calls),
        )

    def _read_address(self, address: int) -> list[_RawFrame]:
        """The frames at one code address: several, if the compiler has inlined calls there."""
        texts = self._recording.texts
        _, module, *numbers = self._recording.addresses[address]
        numbers = numbers if len(numbers) >= 3 else [*numbers, 0, 0, 0][:3]
        calls = []
        for name, file, line in zip(numbers[::3], numbers[1::3], numbers[2::3], strict=False):
            symbol = texts[name] or self._unnamed(address)[1]
            if symbol not in self._readable:
                [self._readable[symbol]] = symbols.readable([symbol])
            is_rust = symbols.is_rust(symbol) or texts[file].endswith(".rs")
            function = self._readable[symbol]
            function = function if is_rust else symbols.without_parameters(function)
            offset = None if function else self._unnamed(address)[0]
            owner = _owner(function, texts[module], texts[file], is_rust)
            calls.append(_RawFrame(function, texts[module], texts[file], line, owner, offset, is_rust))
        return calls


def _is_in_python_thread(calls: list[_RawFrame]) -> bool:
    return any(call.owner is Owner.PYTHON for call in calls) and any(c.function == "start_thread" for c in calls[-3:])


def is_runtime_module(module: str) -> bool:
    return bool(_RUNTIME_MODULE.search(module))


def is_system(module: str) -> bool:
    return _owner("", module, "", is_rust=False) is not Owner.PROGRAM


def _owner(function: str, module: str, file: str, is_rust: bool) -> Owner:
    if _FOREIGN_CALLER.search(module):
        return Owner.RUNTIME
    if _PYTHON_MODULE.search(module):
        return Owner.PYTHON
    is_runtime = _RUNTIME_MODULE.search(module) or _RUNTIME_FILE.search(file) or _RUNTIME_NAME.match(function)
    return Owner.RUNTIME if is_runtime or (is_rust and _RUST_RUNTIME_NAME.match(function)) else Owner.PROGRAM
