"""`unleak native` follows a wrapper to the program that it starts."""

import shutil
import sys

import pytest
from support.native import *
from support.packages import require

from unleak import event_log
from unleak.native.events import NativeRun


def test_the_leak_of_a_program_behind_a_script_is_found(workspace, trainer):
    text = f'#!/bin/sh\nfor i in $(seq 5); do expr $i >/dev/null; done\n"{trainer}" "$@"\n'
    outcome = native(workspace, "--", script(workspace, "train.sh", text), "map", STEPS)
    assert_leak(outcome, "autodiff::Graph::record", "map", 1, 288)
    assert "in `graph.nodes`" in outcome.finding["explanation"] and "ERROR" not in outcome.stderr
    assert outcome.report["limits"][-1].startswith("This report is about trainer")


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
    outcome = native(workspace, "--log", "run.log", "--", *wrapper, trainer, "map", "260")
    assert outcome.stdout == "started\n" and "ERROR" not in outcome.stderr
    [(_, run)] = event_log.read(workspace.folder / "run.log", [NativeRun])
    [recording] = [program for program in run.programs if program.name == "trainer"]
    assert "autodiff::Graph::record" in {stack.calls[0].function for stack in recording.history.blamed}


def test_cargo_run(workspace):
    require("cargo")
    workspace.write(
        '[package]\nname = "server"\nversion = "0.1.0"\nedition = "2021"\n[profile.release]\ndebug = true\n',
        "Cargo.toml",
    )
    workspace.write("fn main() {}", "build.rs")
    workspace.write((SOURCES / "server.rs").read_text(), "src/main.rs")
    outcome = native(workspace, "--", "cargo", "run", "--release", "--offline", "nodes", STEPS)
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
    """Once the wrapper has stopped itself, a subshell runs ten commands, each of which unleak must let go on."""
    wait = 'until [ -e stopping ] && grep -q "^State:.[tT]" /proc/$$/status; do :; done'
    busy = "for i in 0 1 2 3 4 5 6 7 8 9; do cat /dev/null; done"
    text = f"({wait}; {busy}; echo still stopped; kill -CONT $$) & : > stopping; kill -STOP $$; echo continued; wait"
    outcome = native(workspace, "--", "sh", "-c", text)
    assert (outcome.status, outcome.stdout) == (0, "still stopped\ncontinued\n")
    assert "started no program to record" in outcome.report["reason"]


def test_seconds_stops_the_wrapper_and_its_program(workspace, trainer):
    outcome = native(workspace, "--seconds", "0.4", "--", "sh", "-c", '"$@"; true', "-", trainer, "map", "1000000")
    assert outcome.verdict == "inconclusive" and "--seconds" in outcome.report["ending"]


def test_a_wrapper_that_cannot_be_traced_still_runs(workspace, trainer):
    outcome = workspace.finish(start(workspace, "--", "nice", trainer, "map", "50", preexec_fn=forbid_ptrace))
    assert (outcome.status, outcome.verdict, outcome.stdout) == (0, "inconclusive", "started\n")
    assert "nice could not be traced: Operation not permitted" in outcome.report["reason"]


@pytest.mark.parametrize(
    ("tool", "arguments", "reason"), [("nice", [], "replaced itself with"), ("timeout", ["200"], "left the work")]
)
def test_a_launcher_that_is_not_known_as_one_is_never_clean(workspace, trainer, tool, arguments, reason):
    launcher = shutil.copy(shutil.which(tool), workspace.folder / "launcher")
    outcome = native(workspace, "--", launcher, *arguments, trainer, "map", STEPS)
    assert (outcome.verdict, outcome.stdout) == ("inconclusive", "started\n")
    assert reason in outcome.report["reason"] and "ERROR" not in outcome.stderr
