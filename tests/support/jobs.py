"""A job that runs by itself, to be attached to."""

import contextlib
import signal
import sys
import time
from pathlib import Path

import psutil
from conftest import UNLEAK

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
OBSERVED = Path(__file__).parents[1] / "attach" / "programs" / "observed.py"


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

    def start_attach(self, *options, pid=None, unleak=UNLEAK, **popen):
        return self.workspace.start(*unleak, "attach", "--json", "report.json", *options, str(pid or self.pid), **popen)

    def attach(self, *options, **keywords):
        return self.workspace.finish(self.start_attach(*options, **keywords))

    def start_watch(self, *options, steps=40, processes=1, **keywords):
        """Returns once unleak has seen that many steps in that many processes, or has ended by itself."""
        (seen := self.workspace.folder / "seen").unlink(missing_ok=True)
        observed = sys.executable, OBSERVED, str(steps), str(processes)
        attach = self.start_attach("--seconds", "200", *options, unleak=observed, **keywords)
        wait_until(lambda: seen.exists() or attach.poll() is not None, seconds=200)
        return attach

    def end_watch(self, attach):
        attach.send_signal(signal.SIGINT)
        return self.workspace.finish(attach)

    def watch(self, *options, **keywords):
        return self.end_watch(self.start_watch(*options, **keywords))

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
