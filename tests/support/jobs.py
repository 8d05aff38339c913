"""A job that runs by itself, to be attached to."""

import contextlib
import shutil
import sys
import time
from pathlib import Path

import psutil
import pytest
from conftest import UNLEAK

needs_gdb = pytest.mark.skipif(not shutil.which("gdb"), reason="needs the system package gdb")

# Its steps end when the test writes the file `stop`. The first line lets a sibling trace it, whatever Yama's scope.
PRELUDE = """\
import ctypes; ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1))
import os, sys, time
def goes_on(pause=0.01):
    time.sleep(pause)
    return not os.path.exists("stop")
def ready():
    print("ready", flush=True)
"""
# With no site-packages, it could not import unleak.
BARE_PYTHON = (sys.executable, "-I", "-S")


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def running(process, name):
    """Those of its descendants that have this name."""
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):  # a snapshot may end at any moment
            found += [child] * (child.name() == name)
    return found


class Job:
    def __init__(self, workspace, process):
        self.workspace, self.process, self.pid = workspace, process, process.pid

    def start_attach(self, *options, pid=None, **popen):
        return self.workspace.start(*UNLEAK, "attach", "--json", "report.json", *options, str(pid or self.pid), **popen)

    def attach(self, *options, pid=None):
        return self.workspace.finish(self.start_attach(*options, pid=pid))

    def traces(self):
        """All that unleak could leave behind, as seen from outside."""
        process, status = psutil.Process(self.pid), Path(f"/proc/{self.pid}/status").read_text()
        descriptors = sorted(path.name for path in Path(f"/proc/{self.pid}/fd").iterdir())
        return (
            process.num_threads(),
            descriptors,
            [child.pid for child in process.children()],
            "TracerPid:\t0" in status,
        )

    def stop(self):
        (self.workspace.folder / "stop").touch()
        return self.workspace.finish(self.process)

    def kill(self):
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(self.pid).children(recursive=True) if self.process.poll() is None else ():
                child.kill()
        self.process.kill()
        self.process.wait()
