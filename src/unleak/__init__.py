"""Finds, fixes and prevents memory leaks in programs that use automatic differentiation.

PYTEST_DONT_REWRITE: `unleak run` imports this package before pytest starts. Without that word here, pytest warns that
it cannot rewrite the assertions of its plugin.
"""

import importlib

TYPE_CHECKING = False  # `typing` is slow to load

__all__ = ["assert_no_leak", "check", "collect", "held", "step", "top", "watch", "watch_process", "why", "wrap"]

# Each name is imported on first use, because every pytest run and every watched program imports this package.
_HOMES = {
    "assert_no_leak": "api.assertions",
    "check": "api.steps",
    "collect": "collector",
    "held": "api.questions",
    "load_ipython_extension": "api.magic",
    "step": "api.marks",
    "top": "api.questions",
    "watch": "api.steps",
    "watch_process": "api.process",
    "why": "api.questions",
    "wrap": "bridge",
}

if TYPE_CHECKING:
    from unleak.api.assertions import assert_no_leak
    from unleak.api.marks import step
    from unleak.api.process import watch_process
    from unleak.api.questions import held, top, why
    from unleak.api.steps import check, watch
    from unleak.bridge import wrap
    from unleak.collector import collect
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'unleak' has no attribute {name!r}")
        with importlib.import_module("unleak.shadowing").standard_modules():
            found = globals()[name] = getattr(importlib.import_module(f"unleak.{_HOMES[name]}"), name)
        return found

    def __dir__() -> list[str]:
        return __all__
