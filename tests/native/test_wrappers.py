"""`unleak native` follows a wrapper to the program that it starts."""

import os
import shutil
import signal
import sys
import time

import psutil
import pytest
from support.native import *


def assert_map_leaks(outcome):
    assert_leak(outcome, "autodiff::Graph::record", "map", 1, 288)
    assert "in `graph.nodes`" in outcome.finding["explanation"] and "ERROR" not in outcome.stderr
    assert outcome.report["limits"][-1].startswith("This is about trainer")


@pytest.mark.parametrize(
    "wrapper",
    [
        ["bash", "-c", 'mkdir logs; "$@" | tee logs/out; true', "-"],
        ["sh", "-c", 'cd "$(dirname /tmp/x)"; exec "$@"', "-"],
        ["sh", "-c", '("$@" &  wait)', "-"],
        ["nice"],
        ["timeout", "200", "env", "-u", "HOME"],
    ],
)
def test_the_program_behind_a_wrapper_is_recorded(workspace, trainer, wrapper):
    outcome = native(workspace, "--", *wrapper, trainer, "map")
    assert outcome.stdout == "started\n"
    assert_map_leaks(outcome)


def test_a_healthy_program_behind_a_script(workspace, trainer):
    wrapper = script(
        workspace, "train.sh", f'#!/bin/sh\nfor i in $(seq 40); do expr $i >/dev/null; done\n"{trainer}" "$@"\n'
    )
    assert_clean(native(workspace, "--", wrapper, "map-erased"))


def test_a_healthy_program_that_runs_longer_hides_no_leak(workspace, trainer, server):
    outcome = native(workspace, "--", "sh", "-c", '"$1" map; "$2" queue 1500', "-", trainer, server)
    assert_map_leaks(outcome)
    assert outcome.report["limits"][-1].endswith("It also ran server (clean).")


def test_cargo_run(workspace):
    need("cargo")
    workspace.write(
        '[package]\nname = "server"\nversion = "0.1.0"\nedition = "2021"\n[profile.release]\ndebug = true\n',
        "Cargo.toml",
    )
    workspace.write("fn main() {}", "build.rs")
    workspace.write((SOURCES / "server.rs").read_text(), "src/main.rs")
    outcome = native(workspace, "--", "cargo", "run", "--release", "--offline", "nodes")
    assert "piles up in `server.nodes`" in outcome.finding["explanation"], outcome.stderr
    assert outcome.finding["blame"]["source"].endswith("the node's line")


def test_arguments_variables_signals_and_the_status_are_as_without_unleak(workspace):
    source = """
    import os, signal, sys
    print(sys.argv, sorted((k, v) for k, v in os.environ.items() if k not in ("PYTHONMALLOC", "LD_PRELOAD")))
    sys.exit(9)
    """
    text = 'grep -E "^Sig(Ign|Blk)" /proc/self/status; trap "echo caught" USR1; kill -USR1 $$; A="x y" "$@"; exit $?'
    command = ["sh", "-c", text, "-", sys.executable, workspace.write(source), "", "two words", "\xe9" * 9000]
    outcome, plain = native(workspace, "--", *command), workspace.finish(workspace.start(*command))
    assert (outcome.status, outcome.stdout) == (9, plain.stdout) and "caught" in plain.stdout


def test_a_wrapper_can_be_suspended_and_continued(workspace):
    process = start(workspace, "--", "sh", "-c", "echo $$; kill -STOP $$; echo continued > marker")
    shell = psutil.Process(int(process.stdout.readline()))
    while shell.status() not in (psutil.STATUS_TRACING_STOP, psutil.STATUS_STOPPED):
        time.sleep(0.01)
    time.sleep(1)
    assert not (workspace.folder / "marker").exists()
    os.kill(shell.pid, signal.SIGCONT)
    outcome = workspace.finish(process)
    assert (workspace.folder / "marker").exists() and "started nothing to record" in outcome.report["reason"]


def test_seconds_stops_the_wrapper_and_its_program(workspace, trainer):
    outcome = native(workspace, "--seconds", "2", "--", "sh", "-c", '"$@"; true', "-", trainer, "map", "1000000")
    assert outcome.verdict in ("leak", "inconclusive") and "--seconds" in outcome.report["ending"]


def test_a_wrapper_that_cannot_be_traced_still_runs(workspace, trainer):
    outcome = workspace.finish(start(workspace, "--", "nice", trainer, "map", "50", preexec_fn=forbid_ptrace))
    assert (outcome.status, outcome.verdict, outcome.stdout) == (0, "inconclusive", "started\n")
    assert "nice could not be followed: Operation not permitted" in outcome.report["reason"]


@pytest.mark.parametrize(
    ("tool", "arguments", "reason"), [("nice", [], "handed over"), ("timeout", ["200"], "left the work")]
)
def test_a_launcher_that_is_not_known_as_one_is_never_clean(workspace, trainer, tool, arguments, reason):
    launcher = shutil.copy(shutil.which(tool), workspace.folder / "launcher")
    outcome = native(workspace, "--", launcher, *arguments, trainer, "map", "400")
    assert (outcome.verdict, outcome.stdout) == ("inconclusive", "started\n")
    assert reason in outcome.report["reason"] and "ERROR" not in outcome.stderr
