"""`unleak native` on real programs. Their clock counts their steps, whatever the machine is doing."""

import json
import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest
from conftest import UNLEAK
from support.native import *


@pytest.mark.parametrize(
    ("mode", "expected", "holder"),
    [
        ("map", ("autodiff::Graph::record", "map", 1, 288), "in `graph.nodes`"),
        ("late", ("autodiff::Graph::record", "map", 1, 288), "in `graph.nodes`"),
        ("threads-map", ("autodiff::Graph::record", "map", 3, 3 * 288), "in `graph.nodes`"),
        ("sawtooth-leaking", ("autodiff::Graph::record", "map", 1 / 40, 288 / 40), "in `graph.nodes`"),
        ("cycle", ("autodiff::link", "cycle", 2, 2 * 264), "a cycle"),
        (
            "expressions",
            ("autodiff::express", "expression", 101, 100 * 264),
            "in `expressions`. The rate includes what grows with it at trainer.cpp",
        ),
        ("vector", ("train", "vector", 0, 8 * 248), "never shrinks, in `tape`"),
        ("realloc", ("train", "realloc", 0, 1000), "never shrinks, in"),
    ],
)
def test_cpp_leaks(workspace, trainer, mode, expected, holder):
    outcome = native(workspace, "--", trainer, mode)
    assert_leak(outcome, *expected)
    assert holder in outcome.finding["explanation"]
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
    [
        (["map", "50"], "too little to tell"),
        (["very-late", "1000"], "from trainer.cpp:33 began to grow"),
        (["mmap", "500"], "not through"),
    ],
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
    assert native(workspace, "--", trainer, "expressions-pooled").verdict == "inconclusive"


def test_streams_arguments_and_status_pass_through(workspace, trainer):
    arguments = ["two words", "--json", "'\"$HOME é", "--"]
    outcome = native(workspace, "--", trainer, "echo", "7", *arguments, stdin="typed\n")
    assert (outcome.status, outcome.stdout.splitlines()) == (7, [*arguments, "typed"])
    assert outcome.stderr.startswith("to stderr\n\nunleak: ") and "heaptrack" not in outcome.stderr
    assert outcome.report["command"] == [trainer, "echo", "7", *arguments]
    assert os.listdir(workspace.folder) == []


@pytest.mark.parametrize("mode", ["map", "stubborn"])
def test_seconds_stops_the_program_even_if_it_ignores_the_signal(workspace, trainer, mode):
    outcome = native(workspace, "--strict", "--seconds", "1.2", "--", trainer, mode, "1000000")
    assert outcome.status == 3 and outcome.verdict in ("leak", "inconclusive")  # by how far it came
    assert outcome.report["seconds"] <= 1.2 and "--seconds" in outcome.report["ending"]


def test_an_accepted_leak_is_a_note(workspace, trainer):
    fingerprint = native(workspace, "--", trainer, "map", "400").finding["fingerprint"]
    workspace.write(f"[tool.unleak]\nignore = ['{fingerprint}']", "pyproject.toml")
    outcome = native(workspace, "--", trainer, "map", "400")
    assert (outcome.status, [finding["severity"] for finding in outcome.report["findings"]]) == (0, ["note"])


@pytest.mark.parametrize(
    ("number", "target"), [(signal.SIGINT, "group"), (signal.SIGTERM, "unleak"), (signal.SIGKILL, "program")]
)
def test_a_signal_still_gives_the_report(workspace, trainer, number, target):
    process = start(workspace, "--html", "page.html", "--", trainer, "map", "1000000", start_new_session=True)
    assert [process.stdout.readline() for _ in range(2)] == ["started\n", "working\n"]
    program = next(child for child in psutil.Process(process.pid).children() if child.name() == "trainer")
    os.kill({"group": -process.pid, "unleak": process.pid, "program": program.pid}[target], number)
    outcome = workspace.finish(process)
    assert (outcome.status, outcome.verdict) == (-number, "leak"), outcome.stderr
    assert "exit" not in outcome.finding["explanation"]
    assert "autodiff::Graph::record" in (workspace.folder / "page.html").read_text()


def test_a_signal_that_nohup_ignores_still_reaches_a_program_that_wants_it(workspace):
    source = "import os, signal, time\nsignal.signal(signal.SIGHUP, lambda *_: os._exit(5))\nprint(flush=True)\nwhile True: time.sleep(1)"
    process = workspace.start("nohup", *UNLEAK, "native", "--", sys.executable, workspace.write(source))
    process.stdout.readline()
    process.send_signal(signal.SIGHUP)
    assert workspace.finish(process).status == 5


def test_a_child_that_lives_on_does_not_hold_the_report_back(workspace, trainer):
    process = start(workspace, "--", trainer, "daemon", "500")
    assert process.wait(200) == 3  # the child waits for the end of its input, which comes only now
    assert "in `graph.nodes`" in workspace.finish(process).finding["explanation"]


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
    from unleak.native.progress import reading_bar
    now = 0
    with reading_bar(200, clock=lambda: now) as show:
        show(20)
        now = 1.1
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
