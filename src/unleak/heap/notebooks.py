"""What IPython puts among the program's own variables."""

import re
from typing import Any

PACKAGES = ("IPython", "ipykernel")
_NAMES = re.compile(r"_{1,3}|_\d+|_i(i{0,2}|\d+)|_[oid]h|In|Out|get_ipython|exit|quit")


def is_shell(namespace: dict[str, Any]) -> bool:
    return type(dict.get(namespace, "_oh")) is dict and dict.__contains__(namespace, "get_ipython")


def is_shells_name(name: str) -> bool:
    return _NAMES.fullmatch(name) is not None


def outputs(namespace: dict[str, Any]) -> list[tuple[int, object]]:
    return [pair for pair in list(dict.__getitem__(namespace, "_oh").items()) if type(pair[0]) is int]
