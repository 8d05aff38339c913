"""`unleak native` on real programs."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import psutil
import pytest
from conftest import UNLEAK

SOURCES = Path(__file__).parent / "native"
STEPS_PER_SECOND = 500


def need(tool, package=None):
    if shutil.which(tool) is None:
        pytest.skip(f"needs the system package {package or tool}")


@pytest.fixture(autouse=True)
def heaptrack():
    need("heaptrack")
    need("c++filt", "binutils")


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
    assert finding["allocations_per_second"] == pytest.approx(allocations_per_step * STEPS_PER_SECOND, rel=0.25)
    assert finding["bytes_per_second"] == pytest.approx(bytes_per_step * STEPS_PER_SECOND, rel=0.3)


def assert_clean(outcome):
    assert (outcome.status, outcome.verdict, outcome.report["findings"]) == (0, "clean", []), outcome.stderr


@pytest.mark.parametrize(
    ("mode", "expected", "fate"),
    [
        ("map", ("autodiff::Graph::record", "map", 1, 288), "It is freed then"),
        ("late", ("autodiff::Graph::record", "map", 1, 288), "It is freed then"),
        ("threads-map", ("autodiff::Graph::record", "map", 3, 3 * 288), "It is freed then"),
        ("sawtooth-leaking", ("autodiff::Graph::record", "map", 1 / 40, 288 / 40), "It is freed then"),
        ("cycle", ("autodiff::link", "cycle", 2, 2 * 264), "a cycle"),
        ("expressions", ("autodiff::express", "expression", 101, 100 * 264), "what grows with it at trainer.cpp"),
        ("vector", ("train", "vector", 0, 8 * 248), "never shrinks"),
        ("realloc", ("train", "realloc", 0, 1000), "never shrinks"),
    ],
)
def test_cpp_leaks(workspace, trainer, mode, expected, fate):
    outcome = native(workspace, "--", trainer, mode)
    assert_leak(outcome, *expected)
    assert fate in outcome.finding["explanation"]
    milliseconds, held = outcome.finding["timeline"][-1]
    assert milliseconds > 1200 and held > 0.4 * outcome.finding["bytes_per_second"]


@pytest.mark.parametrize(
    "mode",
    [
        *("map-erased", "warm-up", "threads-map-erased", "sawtooth", "cycle-weak", "vector-cleared"),
        *("realloc-bounded", "jump", "cache", "slow-cache", "turnover", "munmap", "expressions-dropped"),
    ],
)
def test_healthy_cpp(workspace, trainer, mode):
    assert_clean(native(workspace, "--", trainer, mode, "600"))


REGISTER = "<server::Server<[u64; 24]> as server::Register>::register"


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("nodes", (REGISTER, "node", 3, 3 * 228)),
        ("table", ("server::remember", "table", 0, 3 * 137 * 8 / 7)),
        ("cycle", ("server::link", "cycle", 2, 2 * 48)),
    ],
)
def test_rust_leaks(workspace, server, mode, expected):
    assert_leak(native(workspace, "--", server, mode), *expected)


@pytest.mark.parametrize("mode", ["nodes-removed", "nodes-bounded", "table-cleared", "cycle-weak", "queue"])
def test_healthy_rust(workspace, server, mode):
    assert_clean(native(workspace, "--", server, mode, "600"))


@pytest.mark.parametrize(
    ("options", "mode", "functions"),
    [
        (["-Csymbol-mangling-version=v0"], "nodes", [REGISTER, "server::main"]),
        ([], "table", ["server::main"]),
    ],
)
def test_rust_names_without_debug_information(workspace, build, options, mode, functions):
    outcome = native(workspace, "--", build("server.rs", "-O", *options), mode)
    assert [frame["function"] for frame in outcome.finding["stack"]][: len(functions)] == functions
    assert outcome.finding["blame"] is None
    assert "no line numbers" in outcome.stderr


def test_a_stripped_program_gives_offsets_that_the_full_one_can_place(workspace, trainer):
    subprocess.run(["strip", "-o", workspace.folder / "stripped", trainer], check=True)
    outcome = native(workspace, "--", "./stripped", "map", "500")
    offsets = [hex(frame["offset"]) for frame in outcome.finding["stack"]]
    assert f"stripped+{offsets[0]}" in outcome.stderr and "no symbols" in outcome.stderr
    assert b"Graph<long>::record" in subprocess.check_output(["addr2line", "-Cfie", trainer, *offsets])


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [(["map", "50"], "too little to tell"), (["very-late", "1000"], "began to grow"), (["mmap", "500"], "not through")],
)
def test_what_cannot_be_told_is_inconclusive(workspace, trainer, arguments, reason):
    outcome = native(workspace, "--strict", "--", trainer, *arguments)
    assert (outcome.status, outcome.verdict) == (3, "inconclusive")
    assert reason in outcome.report["reason"]


@pytest.mark.parametrize(("mode", "functions"), [("expressions", ["autodiff::express"]), ("map-erased", [])])
def test_a_short_run_still_points_at_what_piled_up(workspace, trainer, mode, functions):
    outcome = native(workspace, "--", trainer, mode, "150")
    assert (outcome.status, outcome.verdict) == (0, "inconclusive")
    assert [note["stack"][0]["function"] for note in outcome.report["findings"]] == functions


def test_a_pool_that_is_still_filling_is_no_leak(workspace, trainer):
    assert native(workspace, "--", trainer, "expressions-pooled").verdict in ("inconclusive", "clean")


def test_streams_arguments_and_status_pass_through(workspace, trainer):
    arguments = ["two words", "--json", "'\"$HOME é", "--"]
    outcome = native(workspace, "--", trainer, "echo", "7", *arguments, stdin="typed\n")
    assert (outcome.status, outcome.stdout.splitlines()) == (7, [*arguments, "typed"])
    assert outcome.stderr.startswith("to stderr\n\nunleak: ") and "heaptrack" not in outcome.stderr
    assert outcome.report["command"] == [trainer, "echo", "7", *arguments]
    assert os.listdir(workspace.folder) == []


def test_seconds_stops_the_program(workspace, trainer):
    outcome = native(workspace, "--seconds", "1.2", "--html", "page.html", "--", trainer, "map", "1000000")
    assert_leak(outcome, "autodiff::Graph::record", "map", 1, 288)
    assert 1 < outcome.report["seconds"] <= 1.2 and "--seconds" in outcome.report["ending"]
    assert "exit" not in outcome.finding["explanation"]
    assert "autodiff::Graph::record" in (workspace.folder / "page.html").read_text()


def test_an_accepted_leak_is_a_note(workspace, trainer):
    fingerprint = native(workspace, "--", trainer, "map", "400").finding["fingerprint"]
    workspace.write(f"[tool.unleak]\nignore = ['{fingerprint}']", "pyproject.toml")
    outcome = native(workspace, "--", trainer, "map", "400")
    assert (outcome.status, [finding["severity"] for finding in outcome.report["findings"]]) == (0, ["note"])


def test_seconds_stops_a_program_that_ignores_the_signal(workspace, trainer):
    assert native(workspace, "--seconds", "1", "--", trainer, "stubborn", "1000000").status == 3


@pytest.mark.parametrize(
    ("number", "target"), [(signal.SIGINT, "group"), (signal.SIGTERM, "unleak"), (signal.SIGKILL, "program")]
)
def test_a_signal_still_gives_the_report(workspace, trainer, number, target):
    process = start(workspace, "--", trainer, "map", "1000000", start_new_session=True)
    assert process.stdout.readline() == "started\n"
    time.sleep(1.2)
    program = next(child for child in psutil.Process(process.pid).children() if child.name() == "trainer")
    os.kill({"group": -process.pid, "unleak": process.pid, "program": program.pid}[target], number)
    outcome = workspace.finish(process)
    assert (outcome.status, outcome.verdict) == (-number, "leak"), outcome.stderr


def test_a_signal_that_nohup_ignores_still_reaches_a_program_that_wants_it(workspace):
    source = "import os, signal, time\nsignal.signal(signal.SIGHUP, lambda *_: os._exit(5))\nprint(flush=True)\ntime.sleep(60)"
    process = workspace.start("nohup", *UNLEAK, "native", "--", sys.executable, workspace.write(source))
    process.stdout.readline()
    process.send_signal(signal.SIGHUP)
    assert workspace.finish(process).status == 5


def test_a_child_that_lives_on_does_not_hold_the_report_back(workspace, trainer):
    process = start(workspace, "--", trainer, "daemon", "500")
    assert process.wait(60) == 3  # the child waits for the end of its input, which comes only now
    assert "It is freed then" in workspace.finish(process).finding["explanation"]


@pytest.mark.parametrize(
    ("wrapper", "reason"),
    [
        (["bash", "-c", '"$@"; true', "-"], "is a shell"),
        (["nice"], "handed over"),
        (["timeout", "60"], "left the work"),
    ],
)
def test_a_wrapper_that_hides_the_program_is_never_clean(workspace, trainer, wrapper, reason):
    outcome = native(workspace, "--", *wrapper, trainer, "map", "400")
    assert (outcome.verdict, outcome.stdout) == ("inconclusive", "started\n")
    assert reason in outcome.report["reason"] and "ERROR" not in outcome.stderr


LOOP = """
import sys, time
import asyncio, ctypes, decimal, unittest, xml.dom.minidom
import extension
mode, kept = sys.argv[1], []
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
started = time.monotonic()
for step in range(600):
    extension.forward(mode == "buffer")
    extension.loss(mode == "object")
    extension.call(lambda: kept.append(bytes(300)) if mode == "list" else None)
    buffer = libc.malloc(300)
    if mode != "ctypes":
        libc.free(ctypes.c_void_p(buffer))
    time.sleep(max(0, started + step / 500 - time.monotonic()))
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
    assert_leak(native(workspace, "--", "python", python_loop, "buffer"), "forward", "buffer", 1, 400)


def test_an_object_that_an_extension_forgets_in_a_script_run_through_env(workspace, python_loop):
    program = script(workspace, "train", f"#!/usr/bin/env {os.path.basename(sys.executable)}\n{LOOP}")
    outcome = native(workspace, "--", "env", f"PATH={os.path.dirname(sys.executable)}", program, "object")
    assert_leak(outcome, "loss", "object", 1, 233)


def test_what_python_code_keeps_is_not_blamed_on_the_extension_that_called_it(workspace, python_loop):
    outcome = native(workspace, "--", sys.executable, python_loop, "list")
    assert (outcome.status, outcome.verdict, outcome.finding["stack"]) == (0, "growth", [])
    assert "unleak run" in outcome.finding["fix"]


def test_a_call_through_ctypes_is_named_as_one(workspace, python_loop):
    outcome = native(workspace, "--", sys.executable, python_loop, "ctypes")
    assert (outcome.verdict, outcome.report["limits"]) == ("leak", [])
    assert "through ctypes" in outcome.finding["explanation"]


def test_a_healthy_extension(workspace, python_loop):
    assert_clean(native(workspace, "--", sys.executable, python_loop, "healthy"))


def test_importing_is_not_work(workspace):
    outcome = native(workspace, "--", sys.executable, "-c", "import numpy, rich.markdown, jinja2")
    assert outcome.verdict == "inconclusive", outcome.stderr


def test_burn_levels_off(workspace):
    outcome = native(workspace, "--", sys.executable, SOURCES / "burn_training.py", "100")
    assert (outcome.stdout, outcome.status, outcome.verdict) == ("trained\n", 0, "clean"), outcome.stderr
    # Burn keeps two small allocations of each training, which shows that it was watched, and its names read.
    names = [frame["function"] for note in outcome.report["findings"] for frame in note["stack"]]
    assert "burn_autodiff::tensor::AutodiffTensor<B,_>::new" in names
    assert not [name for name in names if "$" in name or name.startswith("_")]


def test_builds_are_compared_by_function(workspace, build, server):
    builds = {"a": (server, "nodes"), "b": (build("server.rs", "-O", "-Csymbol-mangling-version=v0"), "nodes")}
    for name, command in (builds | {"fixed": (server, "nodes-removed")}).items():
        (workspace.folder / f"{name}.json").write_text(json.dumps(native(workspace, *command, "400").report))
    outcome = workspace.unleak("report", "a.json", "b.json", "fixed.json")
    assert outcome.status == 3 and "Leak in 2 of 3 reports" in outcome.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the program"),
        (["--", "no-such-command"], "cannot run no-such-command: no such command"),
        (["--", "./missing\n"], "cannot run ./missing?: no such file"),
        (["--", "."], "it is a directory"),
        (["--", "program.py"], "unleak native -- python SCRIPT"),
        (["--", "text"], "Write ./text"),
        (["--", "./text"], "neither a Linux executable nor"),
        (["--", "./circle"], "without end"),
        (["--", "./python3"], "did not start Python"),
        (["--seconds", "0", "--", "echo"], "above 0"),
        (["--seconds", "nan", "--", "echo"], "above 0"),
        (["--seconds", "5s", "--", "echo"], "above 0"),
        (["--html", "missing/page.html", "--", "echo"], "cannot write the report"),
        (["--html", "program.py", "--", sys.executable, "program.py"], "would overwrite program.py"),
    ],
)
def test_wrong_usage_is_one_line_before_the_program_starts(workspace, arguments, message):
    workspace.write("print('started')")
    for name, text in {"text": "echo\n", "circle": "#!./circle\n", "python3": "#!/bin/false\n"}.items():
        script(workspace, name, text)
    outcome = native(workspace, *arguments)
    assert (outcome.status, outcome.stdout, outcome.stderr.count("\n")) == (2, "", 1)
    assert message in outcome.stderr


def test_a_static_program_is_refused(workspace, build):
    outcome = native(workspace, "--", build("trainer.cpp", "-static", "-pthread"), "map")
    assert (outcome.status, outcome.stdout) == (2, "") and "Link it dynamically" in outcome.stderr


def test_a_missing_heaptrack_is_named(workspace, trainer):
    workspace.environment["PATH"] = str(workspace.folder)
    outcome = native(workspace, "--", trainer, "map")
    assert (outcome.status, outcome.stdout) == (2, "") and "apt install heaptrack" in outcome.stderr


@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_progress_bar_shows_only_on_a_terminal(workspace, is_terminal):
    source = """
    import time
    from unleak.cli.progress import reading_bar
    with reading_bar(200) as show:
        show(20)
        time.sleep(1.1)
        show(100)
    """
    workspace.environment["TERM"] = "xterm"
    reader, writer = pty.openpty() if is_terminal else os.pipe()
    workspace.finish(workspace.start(sys.executable, workspace.write(source), stderr=writer))
    os.write(writer, b"end")
    shown = os.read(reader, 10_000).decode()
    os.close(reader)
    os.close(writer)
    assert ("50%" in shown, "10%" in shown) == (is_terminal, False)
