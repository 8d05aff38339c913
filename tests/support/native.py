"""For live tests of `unleak native`. A test file takes all of this with `import *`, for the sake of the fixtures."""

import ctypes
import errno
import functools
import shutil
import struct
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from conftest import UNLEAK, Workspace
from support.packages import require

SOURCES = Path(__file__).parent.parent / "native" / "programs"
STEPS_PER_SECOND = 500
STEPS = "400"  # enough for a verdict
TRAINER, SERVER = ("trainer.cpp", "-O2", "-g", "-pthread"), ("server.rs", "-O", "-g")
EXTENSION = ("extension.c", "-O2", "-g", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}")
REGISTER = "<server::Server<[u64; 24]> as server::Register>::register"
HOLDERS = {"rs": ("holders.rs", "-O"), "cpp": ("holders.cpp", "-O2", "-pthread")}
# The modes of those two programs that share a run.
HOLDER_MODES = [
    ("rs", "static", "thread-local", "local"),
    ("rs", "list", "tree", "cycle", "lost"),
    ("cpp", "static", "thread-local", "list", "local", "lost"),
    ("cpp", "worker", "stale", "cycle", "inside", "mapped"),
]


class Builder:
    """Compiles each program once."""

    def __init__(self, folder):
        self._folder, self._built = folder, {}
        shutil.copytree(SOURCES, folder / "src")

    def __call__(self, source, *options):
        if (source, options) not in self._built:
            compiler = {".rs": "rustc", ".cpp": "g++", ".c": "gcc"}[Path(source).suffix]
            require("cargo" if compiler == "rustc" else "g++")
            name = Path(source).stem + (".so" if "-shared" in options else "")
            target = self._folder / "target" / str(len(self._built)) / name
            target.parent.mkdir(parents=True, exist_ok=True)
            subprocess.run([compiler, *options, f"src/{source}", "-o", target], check=True, cwd=self._folder)
            self._built[source, options] = str(target)
        return self._built[source, options]

    def step_clock(self):
        return self("step_clock.c", "-O2", "-shared", "-fPIC")


@functools.cache  # each test file that imports a fixture gets a fixture of its own
def _tools(base):
    require("heaptrack", "binutils", "gdb")
    builder = Builder(base / "o'brien's données")
    # LD_PRELOAD cannot hold the spaces of that folder's name.
    return builder, shutil.copy(builder.step_clock(), str(base))


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    return _tools(tmp_path_factory.getbasetemp())[0]


@pytest.fixture(scope="session")
def new_workspace(tmp_path_factory):
    """Makes a workspace whose programs run on the step clock."""

    def make():
        workspace = Workspace(tmp_path_factory.mktemp("native"), is_cold=True)
        workspace.environment["LD_PRELOAD"] = _tools(tmp_path_factory.getbasetemp())[1]
        return workspace

    return make


@pytest.fixture
def workspace(new_workspace):
    return new_workspace()


@pytest.fixture
def trainer(build):
    return build(*TRAINER)


def start(workspace, *arguments, **options):
    return workspace.start(*UNLEAK, "native", "--json", "report.json", *arguments, **options)


def native(workspace, *arguments, stdin=""):
    return workspace.finish(start(workspace, *arguments), stdin)


def native_after(workspace, setting, *arguments):
    """With `setting`, a statement that changes one of unleak's limits, run first."""
    source = f"{setting}\nfrom unleak.__main__ import main\nmain()"
    command = [sys.executable, "-c", source, "native", "--json", "report.json", *arguments]
    return workspace.finish(workspace.start(*command))


def script(workspace, name, text):
    path = workspace.folder / workspace.write(text, name)
    path.chmod(0o755)
    return str(path)


def assert_leak(outcome, *expected):
    assert (outcome.status, outcome.verdict, len(outcome.report["findings"])) == (3, "leak", 1), outcome.stderr
    assert_finding(outcome.finding, *expected)


def assert_finding(finding, function, line, allocations_per_step, bytes_per_step):
    assert (finding["severity"], finding["stack"][0]["function"]) == ("leak", function)
    assert finding["blame"]["source"].endswith(f"// the {line}'s line")
    assert finding["allocations_per_second"] == pytest.approx(allocations_per_step * STEPS_PER_SECOND, rel=0.1)
    assert finding["bytes_per_second"] == pytest.approx(bytes_per_step * STEPS_PER_SECOND, rel=0.15)


def forbid_ptrace():
    """As an old container does. It is for `preexec_fn`."""
    load_call, jump_if_equal, answer, ptrace, allow, fail = 0x20, 0x15, 0x06, 101, 0x7FFF0000, 0x50000
    steps = [
        (load_call, 0, 0, 0),
        (jump_if_equal, 0, 1, ptrace),
        (answer, 0, 0, fail | errno.EPERM),
        (answer, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, no_new_privileges, seccomp, with_filter = ctypes.CDLL(None).prctl, 38, 22, 2
    assert prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert prctl(seccomp, with_filter, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
