"""`unleak native` on Python programs: the extension's function, and the Python line that led to it."""

import os
import signal
import sys
import sysconfig
from pathlib import Path

import pytest
from support.native import *

LOOP = """
import sys, time
import asyncio, ctypes, decimal, unittest, xml.dom.minidom
import extension
mode, kept = sys.argv[1], []
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
for step in range(600):
    extension.forward(mode == "buffer")
    extension.loss(mode == "object")
    extension.call(lambda: kept.append(bytes(300)) if mode == "list" else None)
    buffer = libc.malloc(300)
    if mode != "ctypes":
        libc.free(ctypes.c_void_p(buffer))
    time.sleep(1 / 500)
"""


@pytest.fixture
def python_loop(workspace, build):
    include = sysconfig.get_path("include")
    library = build("extension.c", "-O2", "-g", "-shared", "-fPIC", f"-I{include}", name="extension.so")
    (workspace.folder / "extension.so").symlink_to(library)
    return workspace.write(LOOP)


def test_a_buffer_that_an_extension_forgets_behind_a_shim(workspace, python_loop):
    shim = script(workspace, "shims/python", f'#!/usr/bin/env bash\nexec "{sys.executable}" "$@"\n')
    workspace.environment["PATH"] = f"{os.path.dirname(shim)}:{os.environ['PATH']}"
    outcome = native(workspace, "--", "python", python_loop, "buffer")
    assert_leak(outcome, "forward", "buffer", 1, 400)
    assert outcome.finding["stack"][-1]["location"]["source"] == 'extension.forward(mode == "buffer")'


def test_an_object_that_an_extension_forgets_in_a_script_run_through_env(workspace, python_loop):
    program = script(workspace, "train", f"#!/usr/bin/env {os.path.basename(sys.executable)}\n{LOOP}")
    outcome = native(workspace, "--", "env", f"PATH={os.path.dirname(sys.executable)}", program, "object")
    assert_leak(outcome, "loss", "object", 1, 233)
    assert "Py_DECREF" in outcome.finding["fix"] and outcome.finding["chain"][0]["via"] == "<lost>"


def test_what_python_code_keeps_is_not_blamed_on_the_extension_that_called_it(workspace, python_loop):
    outcome = native(workspace, "--", sys.executable, python_loop, "list")
    assert (outcome.status, outcome.verdict, outcome.finding["stack"]) == (0, "growth", [])
    assert "unleak run" in outcome.finding["fix"]


def test_a_call_through_ctypes_is_named_as_one(workspace, python_loop):
    outcome = native(workspace, "--", sys.executable, python_loop, "ctypes")
    assert (outcome.verdict, outcome.report["limits"]) == ("leak", [])
    assert "through ctypes" in outcome.finding["explanation"] and "lost" in outcome.finding["explanation"]
    assert outcome.finding["blame"]["source"] == "buffer = libc.malloc(300)"


def test_a_healthy_extension(workspace, python_loop):
    assert_clean(native(workspace, "--", sys.executable, python_loop, "healthy"))


def test_importing_is_not_work(workspace):
    source = """
    import sys, time
    sys.addaudithook(lambda event, _: event == "import" and time.sleep(0.004))
    import numpy, rich.markdown, jinja2
    """
    outcome = native(workspace, "--", sys.executable, workspace.write(source))
    assert outcome.report["seconds"] > 1
    assert outcome.verdict == "inconclusive", outcome.stderr


def test_the_line_is_the_one_whose_buffers_stay_and_the_users_own(workspace):
    library = """
    import ctypes
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    def size():
        return 300
    def allocate():
        return ctypes.c_void_p(libc.malloc(size()))
    """
    workspace.install("buffers", library)
    source = """
    # coding: latin-1
    import time, buffers
    def batches():
        for step in range(900):
            yield [buffers.allocate() for _ in range(3)]
    for batch in batches():
        gradient = buffers.allocate()  # perdu, h\xe9las
        for buffer in batch:
            buffers.libc.free(buffer)
        time.sleep(1 / 500)
    """
    path = workspace.folder / workspace.write(source, "mod\xe8le 1.py")
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("latin-1"))
    outcome = native(workspace, "--", sys.executable, path.name)
    assert outcome.finding["blame"]["source"] == "gradient = buffers.allocate()  # perdu, h\xe9las", outcome.stderr
    assert [(frame["function"], frame["location"]["line"]) for frame in outcome.finding["stack"]] == [
        ("allocate", 7),
        ("<module>", 7),
    ]


def test_the_main_threads_line_is_not_blamed_for_another_thread(workspace):
    source = """
    import ctypes, threading, time
    malloc, turn, done = ctypes.CDLL(None).malloc, threading.Semaphore(0), threading.Semaphore(0)
    def work():
        while turn.acquire():
            malloc(300)
            done.release()
    threading.Thread(target=work, daemon=True).start()
    for step in range(700):
        turn.release(), done.acquire()
        time.sleep(1 / 500)
    """
    outcome = native(workspace, "--", sys.executable, workspace.write(source))
    assert (outcome.verdict, outcome.finding["blame"]) == ("leak", None), outcome.stderr


@pytest.mark.parametrize("flags", [[], ["-I"]])
def test_the_program_sees_nothing_of_the_marks(workspace, flags):
    source = """
    import os, sys, time, weakref
    print(sorted(name for name in os.environ if "UNLEAK" in name), os.environ.get("PYTHONPATH"), sys.path)
    class Batch: pass
    def step():
        batch = Batch()
        alive = weakref.ref(batch)
        del batch
        assert alive() is None
        time.sleep(1 / 500)
    for index in range(300):
        step()
    lines = []
    sys.settrace(tracer := lambda frame, event, argument: lines.append(frame.f_code.co_name))
    for index in range(300):
        step()
    print(sys.gettrace() is tracer, lines.count("step"))
    """
    program = workspace.write(source)
    outcome = native(workspace, "--", sys.executable, *flags, program)
    assert (outcome.status, outcome.stdout) == (0, workspace.python(*flags, program).stdout), outcome.stderr


def test_ctrl_c_reaches_a_program_that_is_being_marked(workspace):
    source = """
    import os, signal, sys, time
    while sys.gettrace() is None:
        time.sleep(1 / 500)
    os.kill(os.getpid(), signal.SIGINT)
    while True:
        time.sleep(1 / 500)
    """
    outcome = native(workspace, "--", sys.executable, workspace.write(source))
    assert outcome.status == -signal.SIGINT and "KeyboardInterrupt" in outcome.stderr


def test_burn_0_13_leaks_into_its_server(workspace):
    outcome = native(workspace, "--", sys.executable, SOURCES / "burn_training.py", "100", "0.04")
    assert (outcome.stdout, outcome.status, outcome.verdict) == ("trained\n", 3, "leak"), outcome.stderr
    root, table, nodes = outcome.finding["chain"]
    assert root["via"] == "static burn_autodiff::runtime::mutex::SERVER"
    assert table["object"] == "block made in GraphMemoryManagement::register"
    count, what = nodes["object"].split(" ", 1)
    assert what == "blocks made in AutodiffTensor::new" and 20 < int(count) < 210
    names = [frame["function"] for frame in outcome.finding["stack"]]
    assert not [name for name in names if "$" in name or name.startswith("_")]


def test_burn_0_17_is_clean(workspace):
    newer = Path(sys.prefix, "newer-burn")
    assert newer.is_dir(), "`make test` installs it"
    workspace.environment["PYTHONPATH"] = str(newer)
    # The step clock counts only the pauses. If the work took far longer, the recording would seem to be cut short.
    outcome = native(workspace, "--", sys.executable, SOURCES / "burn_training.py", "100", "0.2")
    assert (outcome.stdout, outcome.status, outcome.verdict) == ("trained\n", 0, "clean"), outcome.stderr
