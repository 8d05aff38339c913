"""Starts the agent inside an ordinary `python SCRIPT`, then removes every trace of how it got there.

The supervisor puts this folder first on PYTHONPATH. Python itself then runs the program, so `sys.argv`,
`__main__`, tracebacks and the exit status need no imitation.
"""

import os
import sys


def _start() -> None:
    folder = os.path.dirname(__file__)
    sys.path.remove(folder)
    del os.environ["PYTHONPATH"]
    if (original := os.environ.pop("UNLEAK_PYTHONPATH", None)) is not None:
        os.environ["PYTHONPATH"] = original
    settings = os.environ.pop("UNLEAK_AGENT")

    this = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # type: ignore[import-not-found]  # noqa: F401  (the one that this file hides)
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)
        sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(folder))))
        try:
            from unleak.watcher.agent import start_supervised
        finally:
            sys.path.pop()
        start_supervised(settings)


_start()
