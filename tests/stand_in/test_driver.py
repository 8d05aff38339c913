"""The stand-in for CUDA by itself, called through ctypes. `make test-cuda` runs PyTorch on it."""

import os
import subprocess
import sys
import textwrap

import pytest

from unleak import stand_in

pytestmark = pytest.mark.needs("g++")

PRELUDE = """
import ctypes, os
from ctypes import byref, c_size_t, c_void_p
cuda, MIB = ctypes.CDLL("libcuda.so.1"), 1 << 20
def allocate(mebibytes):
    address = c_void_p()
    return cuda.cudaMalloc(byref(address), c_size_t(mebibytes * MIB)) or address
def free_mebibytes():
    cuda.cudaMemGetInfo(byref(free := c_size_t()), byref(c_size_t()))
    return free.value // MIB
"""


@pytest.fixture(scope="module")
def loading(tmp_path_factory):
    stand_in.build(folder := tmp_path_factory.mktemp("stand-in"))
    return stand_in.loading_from(folder, os.environ)


@pytest.fixture
def run(loading):
    def run(source, **settings):
        variables = os.environ | loading | {f"STAND_IN_{name}": str(value) for name, value in settings.items()}
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(source)]
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)

    return run


def command_line(*command):
    return subprocess.run([sys.executable, "-m", "unleak.stand_in", *command], capture_output=True, text=True)


def test_each_device_has_its_capacity_less_what_other_processes_take(run):
    source = """
        block = allocate(60)
        print(free_mebibytes(), allocate(31), cuda.cudaGetLastError(), cuda.cudaGetLastError())
        cuda.cudaSetDevice(1)
        print(free_mebibytes(), cuda.cudaSetDevice(2))
        cuda.cudaSetDevice(0), cuda.cudaFree(block)
        print(free_mebibytes())
    """
    assert run(source, DEVICES=2, CAPACITY_MIB=100, OTHERS_MIB=10).stdout == "30 2 2 0\n90 101\n90\n"


def test_copies_keep_the_bytes_and_the_host_cannot_read_a_device(run):
    source = """
        first, second, data = allocate(1), allocate(1), os.urandom(200_000)
        back = ctypes.create_string_buffer(len(data))
        for target, source in ((first, data), (second, first), (back, second)):
            cuda.cudaMemcpy(target, source, c_size_t(len(data)))
        print(back.raw == data, flush=True)
        ctypes.string_at(first, 1)
    """
    done = run(source)
    assert (done.stdout, done.returncode) == ("True\n", -11)


def test_waiting_for_a_stream_spoils_only_its_own_capture(run):
    source = """
        captured, other, graph = c_void_p(16), c_void_p(32), c_void_p()
        for waited_for in (other, captured):
            cuda.cudaStreamBeginCapture(captured)
            print(cuda.cudaStreamSynchronize(waited_for), cuda.cudaStreamEndCapture(captured, byref(graph)))
    """
    assert run(source).stdout == "0 0\n900 901\n"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "(1024, 1016, 8, False)"),
        ({"OTHERS_MIB": 100}, "(1024, 916, 8, False)"),
        ({"HIDE_PID": 1}, "(1024, 1016, 8, False)"),
        ({"HIDE_PID": 1, "OTHERS_MIB": 100}, "(1024, 916, None, False)"),
        ({"NO_NVML": 1, "OTHERS_MIB": 100}, "(1024, 916, 108, True)"),
    ],
)
def test_unleak_reads_the_share_of_its_own_process_where_the_driver_tells(run, settings, expected):
    source = """
        from unleak.frameworks.cuda_driver import card_use
        cuda.cudaSetDevice(1), allocate(8)
        capacity, free, own, is_whole_card = card_use("cuda:1")
        print((capacity // MIB, free // MIB, own and own // MIB, is_whole_card))
    """
    assert run(source, DEVICES=2, CAPACITY_MIB=1024, **settings).stdout == f"{expected}\n"


def test_without_nvml_unleak_makes_no_context_to_ask(run, tmp_path):
    log = stand_in.CallLog(tmp_path / "log")
    source = "from unleak.frameworks.cuda_driver import card_use\nprint(card_use('cuda:0'))"
    assert run(source, NO_NVML=1, TRACE=1, LOG=log.variables["STAND_IN_LOG"]).stdout == "None\n"
    assert log.lines() and not any("context on" in line for line in log.lines())


def test_a_trial_that_calls_the_driver_ends_before_the_driver_runs(run, tmp_path):
    log = stand_in.CallLog(tmp_path / "log")
    source = """
        from unleak.proof.spared import forbid_driver
        block = allocate(1)
        if not os.fork():
            forbid_driver()
            os._exit(cuda.cudaFree(block))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert (run(source, LOG=log.variables["STAND_IN_LOG"]).stdout, log.lines()) == ("-11\n", {})


@pytest.mark.parametrize(("in_child", "status"), [("cuda.cuInit(0)", 97), ("0", 0)])
def test_the_command_fails_if_a_forked_child_calls_cuda(in_child, status):
    done = command_line(sys.executable, "-c", f"{PRELUDE}cuda.cuInit(0)\nos.fork() or os._exit({in_child})\nos.wait()")
    assert (done.returncode, "FORKED CHILD CALLED cuInit" in done.stderr) == (status, bool(status))


def test_the_command_passes_on_a_status_and_names_what_is_missing():
    assert command_line("sh", "-c", "exit 5").returncode == 5
    assert "cannot run `no-such-command`" in command_line("no-such-command").stderr
    assert command_line().stderr.startswith("usage:")
