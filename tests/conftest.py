import json
import os
import signal
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import packages, warm
from support.packages import needs

UNLEAK = [sys.executable, "-m", "unleak"]

# A shell's background job ignores Ctrl-C, and one under `nohup` a hang-up. The programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

os.environ.pop("GITHUB_ACTIONS", None)  # or the leaks of the tests would be annotated

# OpenMP's idle threads would otherwise spin, and take the cores from the other tests.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# Dr.Jit aborts the process with LLVM 15 or 16, which it would find first.
LLVM = os.environ.get("DRJIT_LIBLLVM_PATH") or packages.find("libllvm19")
if LLVM:
    os.environ["DRJIT_LIBLLVM_PATH"] = LLVM
needs_llvm = needs("libllvm19", "libatomic1")

ENVIRONMENT = warm.default_environment()

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None\n"

TORCH = """\
import torch
from torch import nn
torch.manual_seed(0)
torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 8))
def batch():
    return torch.randn(128, 64)
"""

# For a program that must not go on until the snapshots that it has forked so far have been judged.
WAIT_FOR_SNAPSHOTS = """\
def wait_for_snapshots():
    import contextlib, time, psutil
    def is_snapshot(process):
        with contextlib.suppress(psutil.Error):
            return process != me and process.cmdline() == me.cmdline()
    me = psutil.Process()
    while any(map(is_snapshot, me.parent().children(recursive=True))):
        time.sleep(0.02)
"""
HAS_MONITORING = sys.version_info >= (3, 12)


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*packages): skip unless these system packages are installed")
    config.addinivalue_line("markers", "cold: start each program as a new Python, because starting is what is tested")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """One more than the cores, since many tests wait for a program. Each worker keeps gigabytes of warm servers."""
    return min(len(os.sched_getaffinity(0)) + 1, 5)


class BridgeModule(pytest.Module):
    def collect(self):
        packages.require("libatomic1")  # or the module's `import drjit` would fail, before any mark could be read
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return BridgeModule.from_parent(parent, path=module_path) if module_path.parent.name == "bridge" else None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        packages.require(*mark.args)


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    report: dict | None

    @property
    def verdict(self):
        return self.report["verdict"]

    @property
    def finding(self):
        """The one finding that decided the verdict."""
        findings = [f for f in self.report["findings"] if f["severity"] == self.verdict]
        assert len(findings) == 1, self.stderr
        return findings[0]

    @property
    def path(self):
        return " ".join(link["via"] for link in self.finding["chain"])


class Workspace:
    """A folder in which to run programs, plainly or under `unleak run`.

    Unless it `is_cold`, a program that imports a framework is forked from a process that has (see `support/warm.py`).
    """

    def __init__(self, folder: Path, is_cold=False):
        self.folder = folder
        self.is_cold = is_cold
        self.environment = dict(ENVIRONMENT)

    def write(self, source, name="program.py", prelude=""):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(prelude + textwrap.dedent(source).lstrip("\n"))
        return name

    def install(self, name, source):
        """Make a module that counts as a library, because of where it lives."""
        self.write(source, f"site-packages/{name}.py")
        self.environment["PYTHONPATH"] = str(self.folder / "site-packages")

    def start(self, *command, **options):
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        start = subprocess.Popen if self.is_cold else warm.start
        return start(command, cwd=self.folder, env=self.environment, text=True, **options)

    def finish(self, process, stdin=""):
        try:
            stdout, stderr = process.communicate(stdin, timeout=200)
        finally:
            process.kill()
        path = self.folder / "report.json"
        report = json.loads(path.read_text()) if path.exists() else None
        path.unlink(missing_ok=True)
        return Outcome(process.returncode, stdout, stderr, report)

    def python(self, *arguments, stdin=""):
        return self.finish(self.start(sys.executable, *arguments), stdin)

    def unleak(self, *arguments, stdin=""):
        return self.finish(self.start(*UNLEAK, *arguments), stdin)

    def start_run(self, *arguments, **options):
        return self.start(*UNLEAK, "run", "--json", "report.json", *arguments, **options)

    def run(self, *arguments, stdin=""):
        return self.finish(self.start_run(*arguments), stdin)

    def diagnose(self, source, *options, prelude=TORCH):
        outcome = self.run(*options, self.write(source, prelude=prelude))
        assert outcome.status in (0, 3), outcome.stderr
        assert outcome.report["limits"] == [], outcome.stderr
        return outcome


@pytest.fixture
def workspace(tmp_path, request):
    return Workspace(tmp_path, is_cold=bool(request.node.get_closest_marker("cold")))


@pytest.fixture(params=["as it is", "ordinary, without namespaces"])
def user(request, workspace):
    from support.users import User

    return User(workspace, is_confined=request.param != "as it is")


@pytest.fixture
def start_job(workspace):
    """Starts a program by itself, and waits until it is ready to be attached to."""
    from support.jobs import PRELUDE, Job

    jobs = []

    def start(source, prelude="", command=(sys.executable,)):
        jobs.append(
            job := Job(workspace, workspace.start(*command, workspace.write(source, prelude=PRELUDE + prelude)))
        )
        assert "ready" in job.process.stdout.readline(), job.process.stderr.read()
        return job

    yield start
    for job in jobs:
        job.kill()
