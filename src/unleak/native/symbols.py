"""Turns the names in a recording into those of the source.

heaptrack decodes C++. It leaves Rust's v0 names alone, and takes its legacy names for C++, which leaves their escapes
and their hash. Those are put back as they were, so that the demangler can decode them properly.
"""

import os
import re
import subprocess
from collections.abc import Iterable, Sequence

DEMANGLER = "c++filt"
_HALF_DECODED = re.compile(r"([\w$.:]+::h[0-9a-f]{16})(?: \[clone .*\]|\..*)?", re.ASCII)
_RUST = re.compile(r"_ZN[\w$.]+17h[0-9a-f]{16}E|_R\w+", re.ASCII)  # up to any suffix
_CPP_DECORATION = re.compile(r" \[clone [^\]]*\]|\[abi:\w+\]")
_TRAIT_METHOD = re.compile(r"^<([\w:]+).*?(?: as [\w:]+.*)?>::(?=\w)")
_ARGUMENTS = r"<(?:[^<>]|<(?:[^<>]|<(?:[^<>]|<[^<>]*>)*>)*>)*>"
_DEFAULT_ARGUMENT = re.compile(
    rf", (?:std::(?:allocator|less|hash|equal_to|char_traits|default_delete){_ARGUMENTS}"
    r"|[\w:]+::(?:Global|RandomState)\b)"
)
_C_CLONE = re.compile(r"^(\w+)(?:\.(?:cold|constprop|isra|llvm|lto_priv|part|\d+))+$")


def is_rust(name: str) -> bool:
    return bool(_mangled(name))


def readable(names: Sequence[str]) -> list[str]:
    symbols = {name: symbol for name in names if (symbol := _mangled(name))}
    decoded = dict(zip(symbols, _demangled(symbols.values()) if symbols else (), strict=False))
    return [_C_CLONE.sub(r"\1", _CPP_DECORATION.sub("", decoded.get(name, name))) for name in names]


def _demangled(symbols: Iterable[str]) -> list[str]:
    # In a session of its own, so that Ctrl-C, which only asks for the report sooner, does not kill it.
    command, text = [DEMANGLER, "--no-verbose"], "\n".join(symbols).encode()
    return os.fsdecode(
        subprocess.run(command, input=text, capture_output=True, start_new_session=True).stdout
    ).splitlines()


def readable_variable(symbol: str) -> str:
    """heaptrack has not seen it, so it may be C++'s too."""
    command = [DEMANGLER, "--no-verbose", "--", _mangled(symbol) or _C_CLONE.sub(r"\1", symbol)]
    name = os.fsdecode(subprocess.run(command, capture_output=True, start_new_session=True).stdout).strip()
    return _CPP_DECORATION.sub("", name)


def short_function(name: str) -> str:
    """With its type or module, but no path before that and no generic arguments."""
    name = _TRAIT_METHOD.sub(r"\1::", name)
    if name == "operator()":  # all that is left of an inlined one's name
        return "a lambda"
    parts = re.sub(r"::\{.*", "", without_parameters(name)).split("::")
    return "::".join(filter(None, parts[-2:])) or name


def short_type(name: str) -> str:
    """As the source has it: without paths, and without the arguments that have defaults."""
    while (shorter := _DEFAULT_ARGUMENT.sub("", name)) != name:
        name = shorter
    name = re.sub(r"(?:\w+|\(anonymous namespace\))::|\b(?:struct|class|union|enum) ", "", name).replace(" >", ">")
    name = re.sub(r"^Storage<(.*), (?:!|\(\))>$", r"\1", name)  # what `thread_local!` adds
    return name.replace("basic_string<char>", "string")


def _mangled(name: str) -> str:
    if match := _HALF_DECODED.fullmatch(name):
        return "_ZN" + "".join(f"{len(part)}{part}" for part in match[1].split("::")) + "E"
    return match[0] if (match := _RUST.match(name)) else ""


def without_parameters(name: str) -> str:
    """A C++ name as one would say it: with no return type, template arguments or parameters."""
    name = name.replace("(anonymous namespace)::", "")
    name = re.sub(r"\boperator(?:\(\)|[<>=-]+|(?: [\w:]+)+)", lambda match: match[0].translate(_HIDE), name)
    while (shorter := re.sub(r"<[^<>]*>|\([^()]*\)(?: const)?(?: &&?)?", "", name)) != name:
        name = shorter
    return name.strip().rpartition(" ")[2].translate(_SHOW)


# The brackets and spaces of an operator's name are not those of its arguments.
_HIDE = str.maketrans("<>() ", "\x01\x02\x03\x04\x05")
_SHOW = {hidden: shown for shown, hidden in _HIDE.items()}
