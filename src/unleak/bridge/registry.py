"""The frameworks that have an endpoint. Each is imported when it is first named."""

import functools
import importlib
import sys
from types import ModuleType

from unleak.bridge.endpoint import Endpoint

_PACKAGES = {"torch": "torch", "drjit": "drjit", "warp": "warp-lang", "jax": "jax"}


def endpoint(framework: str | ModuleType, role: str) -> Endpoint:
    name = framework.__name__ if isinstance(framework, ModuleType) else framework
    if not isinstance(name, str) or name not in _PACKAGES:
        raise ValueError(f"unleak.wrap: {role}={name!r} is unknown. Use one of: {', '.join(map(repr, _PACKAGES))}.")
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        message = f"unleak.wrap: {role}={name!r} is not installed. Run `pip install {_PACKAGES[name]}`."
        raise ModuleNotFoundError(message, name=name) from None
    return _load(name)


@functools.lru_cache(maxsize=256)
def owner(cls: type) -> Endpoint | None:
    """The endpoint whose arrays are of this class."""
    packages = {base.__module__.partition(".")[0].removesuffix("lib") for base in cls.__mro__}
    candidates = (_load(name) for name in _PACKAGES if name in packages and sys.modules.get(name))
    return next((candidate for candidate in candidates if issubclass(cls, candidate.array_classes)), None)


@functools.cache
def _load(name: str) -> Endpoint:
    found: Endpoint = importlib.import_module(f"unleak.bridge.{name}_endpoint").ENDPOINT
    return found
