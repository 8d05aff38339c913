"""Turns the names in a recording into those of the source.

heaptrack decodes C++. It leaves Rust's v0 names alone, and takes its legacy names for C++, which leaves their escapes
and their hash. Those are put back as they were, so that the demangler can decode them properly.
"""

import os
import re
import subprocess
from collections.abc import Sequence

DEMANGLER = "c++filt"
_HALF_DECODED = re.compile(r"([\w$.:]+::h[0-9a-f]{16})(?: \[clone .*\]|\..*)?", re.ASCII)
_RUST = re.compile(r"_ZN[\w$.]+17h[0-9a-f]{16}E|_R\w+", re.ASCII)  # up to any suffix
_CPP_DECORATION = re.compile(r" \[clone [^\]]*\]|\[abi:\w+\]")
_C_CLONE = re.compile(r"^(\w+)(?:\.(?:cold|constprop|isra|llvm|lto_priv|part|\d+))+$")


def is_rust(name: str) -> bool:
    return bool(_mangled(name))


def readable(names: Sequence[str]) -> list[str]:
    symbols = {name: symbol for name in names if (symbol := _mangled(name))}
    # A session of its own, since Ctrl-C asks for the report sooner and must not cost it its names.
    answer = subprocess.run(
        [DEMANGLER, "--no-verbose"],
        input="\n".join(symbols.values()).encode(),
        capture_output=True,
        start_new_session=True,
    )
    decoded = dict(zip(symbols, os.fsdecode(answer.stdout).splitlines(), strict=False))
    return [_C_CLONE.sub(r"\1", _CPP_DECORATION.sub("", decoded.get(name, name))) for name in names]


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
