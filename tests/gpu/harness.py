"""Runs the programs, plainly and under `unleak run`. It imports neither unleak nor a framework."""

import contextlib
import functools
import importlib.util
import json
import math
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import packages

PROGRAMS = Path(__file__).resolve().parent / "programs"
SOURCE = PROGRAMS.parents[2] / "src"

# After this long a program counts as hung. The ordinary suite shares its cores with other tests.
PATIENCE = {"cuda": 60, "cpu": 200}
IS_STAND_IN = "STAND_IN_LOG" in os.environ  # as under `python -m unleak.stand_in`
deadline = math.inf  # of the whole suite, on the monotonic clock. `make test-gpu` sets it

# Each check chooses its own allocator, and NCCL's log would put process ids into stdout.
_NOT_INHERITED = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "NCCL_DEBUG")
_HAS_GPU = """
import ctypes
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
assert driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value
"""
# PyTorch aborts if Python exits while its device thread is still cleaning up after backward, and nothing tells when that
# is over. On the stand-in no kernel is there to wait for, so a plain run often gets to its exit that soon.
_UNHURRIED = """
import runpy, sys, time, torch
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
time.sleep(0.3)
"""
_USES_GPU = {
    "torch": "import torch; assert torch.cuda.is_available()",
    "jax": "import jax; assert jax.devices('cuda')",
    "warp": "import warp; assert warp.is_cuda_available()",
    "drjit": "import drjit; assert drjit.has_backend(drjit.JitBackend.CUDA)",
}


def environment():
    inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    if llvm := packages.find("libllvm19"):  # Dr.Jit aborts with the older ones that it would find first
        inherited.setdefault("DRJIT_LIBLLVM_PATH", llvm)
    ours = {
        "PYTHONPATH": os.pathsep.join(filter(None, (str(SOURCE), os.environ.get("PYTHONPATH")))),
        "PYTHONFAULTHANDLER": "1",
        "OMP_NUM_THREADS": "1",
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # the same bits in every run
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # several runs share the GPU
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    return inherited | ours


def _seconds_for(device):
    if (left := deadline - time.monotonic()) <= 0:
        pytest.fail("not run: the suite is out of time", pytrace=False)
    return min(PATIENCE[device], left)


@functools.cache
def _error_of(code):
    """The last line of it, or nothing. It gets a process of its own, so that pytest's never starts CUDA."""
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=_seconds_for("cuda"))
    return (done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}") if done.returncode else ""


def has_gpu():
    return not _error_of(_HAS_GPU)


@pytest.fixture(params=["cuda"])
def bench(request, tmp_path):
    if request.param == "cuda" and not has_gpu():
        pytest.skip("no GPU")
    with contextlib.closing(Bench(request.param, tmp_path)) as bench:
        yield bench
    assert [call for run in bench.runs for call in run.driver_calls if "FORKED" in call] == []


# For the checks that the stand-in cannot make in full: those of other frameworks, and of computed values.
on_cpu_too = pytest.mark.parametrize("bench", ["cpu", "cuda"], indirect=True)


def needs_stand_in():
    if not IS_STAND_IN:
        pytest.skip("only the stand-in can show this")


class Run:
    """A process in a group of its own, so that its workers and snapshots can be ended with it."""

    def __init__(self, arguments, folder, variables, popen):
        folder.mkdir()
        self.folder = folder
        self.name = folder.name
        with open(folder / "calls", "wb") as log:
            log.truncate(1 << 24)
        variables = variables | {"STAND_IN_LOG": log.name}
        with open(folder / "stdout", "w") as stdout, open(folder / "stderr", "w") as stderr:
            self.process = popen(
                [sys.executable, *arguments],
                cwd=folder,
                env=environment() | variables,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        with contextlib.suppress(OSError):
            resource.prlimit(self.process.pid, resource.RLIMIT_CORE, (0, 0))

    @property
    def status(self):
        return self.process.poll()

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text(errors="replace")

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text(errors="replace")

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    @property
    def driver_calls(self):
        """The stand-in's log, without its length at the start and the pid on each line."""
        with open(self.folder / "calls", "rb") as log:
            text = log.read(int.from_bytes(log.read(8), "little")).rstrip(b"\0").decode()
        return [line.removeprefix("cuda-stand-in: ").partition(" (")[0] for line in text.splitlines()]

    def end(self):
        if self.status is None:
            self._signal(signal.SIGABRT)  # faulthandler then prints where each thread is
            time.sleep(1)
        self._signal(signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(3)

    def _signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


class Bench:
    """Runs programs on one device. Each gets that device as its first argument."""

    def __init__(self, device, folder):
        self.device = device
        self.on_gpu = device == "cuda"
        self.reported_device = "cuda:0" if self.on_gpu else "cpu"
        self.variables = {}
        self.popen = subprocess.Popen
        self._folder = folder
        self.runs = []

    def needs(self, *frameworks):
        for name in frameworks:
            if self.on_gpu and IS_STAND_IN and name != "torch":
                pytest.skip(f"no GPU, and {name} does not run on the stand-in")
            if importlib.util.find_spec(name) is None:
                pytest.skip(f"{name} is not installed")
            if self.on_gpu and (error := _error_of(_USES_GPU[name])):
                pytest.skip(f"{name} cannot use the GPU ({error})")
            if name == "drjit" and not self.on_gpu:
                packages.require("libllvm19", "libatomic1")

    def start(self, name, program, *arguments, watched, subcommand="run", options=()):
        _seconds_for(self.device)
        saving = [] if subcommand == "fix" else ["--json", "report.json"]
        launcher = ["-m", "unleak", subcommand, *saving, *options] if watched else []
        launcher = launcher or ["-c", _UNHURRIED] * IS_STAND_IN
        command = [*launcher, str(PROGRAMS / program), self.device, *map(str, arguments)]
        self.runs.append(Run(command, self._folder / name, self.variables, self.popen))
        return self.runs[-1]

    def wait(self, *runs, meanwhile=lambda: None):
        seconds = _seconds_for(self.device)
        give_up = time.monotonic() + seconds
        while running := [run.name for run in runs if run.status is None]:
            if time.monotonic() > give_up:
                reason = "hung" if seconds == PATIENCE[self.device] else "cut short, as the suite is out of time"
                pytest.fail(f"{reason}: {', '.join(running)}", pytrace=False)
            meanwhile()
            time.sleep(0.03)

    def close(self):
        """pytest shows what this prints if the test has failed."""
        for run in self.runs:
            run.end()
            print(f"--- {run.name}: status {run.status}\n{run.stderr[-6000:]}")
