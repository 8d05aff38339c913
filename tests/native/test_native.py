"""`unleak native` launches and records real programs. Their clock counts their steps, whatever the machine is doing."""

import gzip
import json
import os
import pty
import signal
import sys

import psutil
import pytest
from conftest import UNLEAK
from native.recordings import replayed
from support.native import *

from unleak.cli.replay import replay


def test_a_leak_is_found_and_its_log_replays_to_the_same_report(workspace, trainer):
    outcome = native(workspace, "--log", "run.log", "--", trainer, "threads-map", STEPS)
    assert_leak(outcome, "autodiff::Graph::record", "map", 3, 3 * 288)
    assert "in `graph.nodes`" in outcome.finding["explanation"]
    assert json.loads(replay(str(workspace.folder / "run.log"), "native").to_json()) == outcome.report | {"command": []}
    shown = workspace.unleak("report", "run.log")
    assert shown.status == 3 and "`graph.nodes`" in shown.stdout


def test_its_healthy_twin_is_clean_and_its_log_has_none_of_its_data(workspace, trainer):
    workspace.environment["TOKEN"] = "x" * 20
    outcome = native(workspace, "--log", "run.log", "--", trainer, "cache", STEPS)
    assert (outcome.status, outcome.verdict, outcome.report["findings"]) == (0, "clean", []), outcome.stderr
    assert b"x" * 20 not in gzip.decompress((workspace.folder / "run.log").read_bytes())


@pytest.mark.parametrize(
    ("options", "mode", "functions"),
    [
        (["-Csymbol-mangling-version=v0"], "nodes", [REGISTER, "server::main"]),
        ([], "table", ["server::main"]),
    ],
)
def test_rust_names_without_debug_information(workspace, build, options, mode, functions):
    outcome = native(workspace, "--", build("server.rs", "-O", *options), mode, STEPS)
    assert [frame["function"] for frame in outcome.finding["stack"]][: len(functions)] == functions
    assert outcome.finding["blame"] is None
    assert "no line numbers" in outcome.stderr


def test_streams_arguments_and_status_pass_through(workspace, trainer):
    arguments = ["two words", "--json", "'\"$HOME é", "--"]
    outcome = native(workspace, "--", trainer, "echo", "7", *arguments, stdin="typed\n")
    assert (outcome.status, outcome.stdout.splitlines()) == (7, [*arguments, "typed"])
    assert outcome.stderr.startswith("to stderr\n\nunleak: ") and "heaptrack" not in outcome.stderr
    assert outcome.report["command"] == [trainer, "echo", "7", *arguments]
    assert os.listdir(workspace.folder) == []


@pytest.mark.parametrize("mode", ["map", "stubborn"])
def test_seconds_stops_the_program_even_if_it_ignores_the_signal(workspace, trainer, mode):
    impatient = "from unleak.thresholds import stopping; stopping.QUIET_SECONDS = 0.5"
    outcome = native_after(workspace, impatient, "--strict", "--seconds", "0.4", "--", trainer, mode, "1000000")
    assert (outcome.status, outcome.verdict) == (3, "inconclusive")  # too short
    assert outcome.report["seconds"] <= 0.4 and "--seconds" in outcome.report["ending"]


def test_an_argument_with_several_lines_does_not_corrupt_the_recording(workspace, trainer):
    outcome = native(workspace, "--", trainer, "map", STEPS, "\nimport sys\nt = 1\nc ffff\n")
    assert_leak(outcome, "autodiff::Graph::record", "map", 1, 288)


def test_a_leak_that_pyproject_accepts_is_a_note(workspace, trainer):
    workspace.write(f"[tool.unleak]\nignore = ['{replayed('trainer map').finding['fingerprint']}']", "pyproject.toml")
    outcome = native(workspace, "--", trainer, "map", STEPS)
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
    process = start(workspace, "--", trainer, "daemon", STEPS)
    assert process.wait(200) == 3  # the child waits for the end of its input, which comes only now
    assert "in `graph.nodes`" in workspace.finish(process).finding["explanation"]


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
    outcome = native(workspace, "--", build("waiter.c", "-static", "-pthread"))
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
