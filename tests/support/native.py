"""For tests of `unleak native`. A test file takes all of this with `import *`, for the sake of the fixtures."""

import ctypes
import errno
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
from conftest import UNLEAK

SOURCES = Path(__file__).parent.parent / "native" / "programs"
STEPS_PER_SECOND = 500


def need(tool, package=None):
    if shutil.which(tool) is None:
        pytest.skip(f"needs the system package {package or tool}")


@pytest.fixture(autouse=True)
def heaptrack_with_step_clock(workspace, step_clock):
    need("heaptrack")
    need("c++filt", "binutils")
    need("gdb")
    workspace.environment["LD_PRELOAD"] = step_clock


@pytest.fixture(scope="session")
def step_clock(build, tmp_path_factory):
    # LD_PRELOAD cannot hold the spaces of the folder that is built in.
    return shutil.copy(build("step_clock.c", "-O2", "-shared", "-fPIC"), tmp_path_factory.mktemp("clock"))


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    folder, built = tmp_path_factory.mktemp("o'brien's données"), {}
    shutil.copytree(SOURCES, folder / "src")

    def compile_once(source, *options, name=None):
        if (source, options) not in built:
            compiler = {".rs": "rustc", ".cpp": "g++", ".c": "gcc"}[Path(source).suffix]
            need(compiler)
            target = folder / "target" / str(len(built)) / (name or Path(source).stem)
            target.parent.mkdir(parents=True)
            subprocess.run([compiler, *options, f"src/{source}", "-o", target], check=True, cwd=folder)
            built[source, options] = str(target)
        return built[source, options]

    return compile_once


@pytest.fixture
def trainer(build):
    return build("trainer.cpp", "-O2", "-g", "-pthread")


@pytest.fixture
def server(build):
    return build("server.rs", "-O", "-g")


def start(workspace, *arguments, **options):
    return workspace.start(*UNLEAK, "native", "--json", "report.json", *arguments, **options)


def native(workspace, *arguments, stdin=""):
    return workspace.finish(start(workspace, *arguments), stdin)


def script(workspace, name, text):
    path = workspace.folder / workspace.write(text, name)
    path.chmod(0o755)
    return str(path)


def assert_leak(outcome, function, line, allocations_per_step, bytes_per_step):
    assert (outcome.status, outcome.verdict, len(outcome.report["findings"])) == (3, "leak", 1), outcome.stderr
    finding = outcome.finding
    assert finding["stack"][0]["function"] == function
    assert finding["blame"]["source"].endswith(f"// the {line}'s line")
    assert finding["allocations_per_second"] == pytest.approx(allocations_per_step * STEPS_PER_SECOND, rel=0.1)
    assert finding["bytes_per_second"] == pytest.approx(bytes_per_step * STEPS_PER_SECOND, rel=0.15)


def assert_clean(outcome):
    assert (outcome.status, outcome.verdict, outcome.report["findings"]) == (0, "clean", []), outcome.stderr
    assert outcome.report["most_bytes_per_second"] > 0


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
