"""Starts the agent inside an ordinary Python, then removes every trace of how it got there.

The supervisor puts this folder first on PYTHONPATH. Python itself then runs the program, so `sys.argv`,
`__main__`, tracebacks and the exit status need no imitation. Any version of Python must be able to run this file.
"""

import os
import sys

_folder = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _folder]
_this = sys.modules.pop("sitecustomize")
try:
    import sitecustomize  # type: ignore[import-not-found]  # noqa: F401  (the one that this file hides)
except ImportError as error:
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this)
    if sys.version_info >= (3, 11) and not {"UNLEAK_AGENT", "UNLEAK_CALLS", "UNLEAK_PEAK"}.isdisjoint(os.environ):
        # This unleak, whichever other the interpreter may have.
        _parent = os.path.dirname(os.path.dirname(os.path.dirname(_folder)))
        sys.path.insert(0, _parent)
        try:
            import unleak.agent.startup
        finally:
            sys.path.remove(_parent)
        unleak.agent.startup.begin()
