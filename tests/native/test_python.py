"""`unleak native` on Python programs: the extension's function, and the Python line that led to it."""

import os
import signal
import sys

import pytest
from support.native import *

from unleak.native import program


@pytest.fixture(scope="module")
def four_leaks(new_workspace, build):
    """One run with every mode of the loop, started through a shim like pyenv's."""
    workspace = new_workspace()
    shim = script(workspace, "shims/python", f'#!/usr/bin/env bash\nexec "{sys.executable}" "$@"\n')
    workspace.environment["PATH"] = f"{os.path.dirname(shim)}:{os.environ['PATH']}"
    workspace.environment["PYTHONPATH"] = os.path.dirname(build(*EXTENSION))
    outcome = native(workspace, "--", "python", SOURCES / "extension_loop.py", "buffer", "object", "list", "ctypes")
    assert (outcome.status, len(outcome.report["findings"]), outcome.report["limits"]) == (3, 4, []), outcome.stderr
    return {
        finding["stack"][0]["function"] if finding["stack"] else None: finding for finding in outcome.report["findings"]
    }


def test_a_buffer_that_an_extension_forgets(four_leaks):
    assert_finding(four_leaks["forward"], "forward", "buffer", 1, 400)
    assert four_leaks["forward"]["stack"][-1]["location"]["source"] == 'extension.forward("buffer" in modes)'


def test_an_object_that_an_extension_forgets(four_leaks):
    assert_finding(four_leaks["loss"], "loss", "object", 1, 233)
    assert "Py_DECREF" in four_leaks["loss"]["fix"] and four_leaks["loss"]["chain"][0]["via"] == "<lost>"


def test_what_python_code_keeps_is_not_blamed_on_the_extension_that_called_it(four_leaks):
    assert four_leaks[None]["severity"] == "growth" and "unleak run" in four_leaks[None]["fix"]


def test_a_call_through_ctypes_is_named_as_one(four_leaks):
    finding = four_leaks["<module>"]
    assert (finding["severity"], finding["blame"]["source"]) == ("leak", "buffer = libc.malloc(300)")
    assert "through ctypes" in finding["explanation"] and "lost" in finding["explanation"]


def test_env_and_the_first_line_of_a_script_are_seen_through(workspace):
    folder, name = os.path.split(sys.executable)
    path = script(workspace, "train", f"#!/usr/bin/env {name}\n")
    found = program.resolve(["env", f"PATH={folder}", path, "--fast"], workspace.environment)
    assert (found.executable, found.arguments, found.environment["PATH"]) == (
        sys.executable,
        (name, path, "--fast"),
        folder,
    )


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
        for step in range(600):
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
    for step in range(500):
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
