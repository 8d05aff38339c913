"""What `unleak native` decides about the recorded runs of real programs. Nothing is compiled or started."""

import gzip
from dataclasses import replace

import pytest
from native.recordings import HEALTHY_CPP, HEALTHY_RUST, path, recorded_run, replayed
from support.native import HOLDER_MODES, REGISTER, assert_leak

from unleak.findings import Verdict
from unleak.native.events import ChildUsage
from unleak.native.judge.assessment import judge

MAP = "autodiff::Graph::record", "map"


@pytest.mark.parametrize(
    ("name", "expected", "holder"),
    [
        ("trainer map", (*MAP, 1, 288), "in `graph.nodes`"),
        ("trainer late", (*MAP, 1, 288), "in `graph.nodes`"),
        ("trainer threads-map", (*MAP, 3, 3 * 288), "in `graph.nodes`"),
        ("trainer sawtooth-leaking", (*MAP, 1 / 40, 288 / 40), "in `graph.nodes`"),
        ("trainer cycle", ("autodiff::link", "cycle", 2, 2 * 264), "a cycle"),
        (
            "trainer expressions",
            ("autodiff::express", "expression", 101, 100 * 264),
            "in `expressions`. The rate includes related allocations in trainer.cpp",
        ),
        ("trainer vector", ("train", "vector", 0, 8 * 248), "enlarging a table or a buffer in `tape`"),
        ("trainer realloc", ("train", "realloc", 0, 1000), "enlarging a table or a buffer in"),
        ("server nodes", (REGISTER, "node", 3, 3 * 228), "in `server.nodes`"),
        ("server table", ("server::remember", "table", 0, 3 * 137 * 8 / 7), "in `table`"),
        ("server cycle", ("server::link", "cycle", 2, 2 * 48), "a cycle"),
        ("stopped", (*MAP, 1, 288), "in `graph.nodes`"),
        ("script two programs", (*MAP, 1, 288), "in `graph.nodes`"),
        ("python thread", ("forward", "buffer", 1, 400), "is lost"),
    ],
)
def test_leak(name, expected, holder):
    outcome = replayed(name)
    assert_leak(outcome, *expected)
    assert holder in outcome.finding["explanation"]
    milliseconds, held = outcome.finding["timeline"][-1]
    assert milliseconds > 1200 and held > 0.4 * outcome.finding["bytes_per_second"]


@pytest.mark.parametrize(
    "name",
    [
        *(f"trainer {mode}" for mode in HEALTHY_CPP),
        *(f"server {mode}" for mode in HEALTHY_RUST),
        *(f"holders {language} {first} fixed" for language, first, *_ in HOLDER_MODES),
        *("script healthy", "python healthy", "burn 0.17"),
    ],
)
def test_healthy_twin(name):
    outcome = replayed(name)
    assert (outcome.status, outcome.verdict, outcome.report["findings"]) == (0, "clean", []), outcome.stderr
    assert outcome.report["most_bytes_per_second"] > 0


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("trainer map 50", "too short to judge"),
        ("trainer very-late 1000", "in trainer.cpp:33 began to grow"),
        ("trainer mmap 500", "not through `malloc`"),
        ("trainer expressions-pooled", "was still growing"),
    ],
)
def test_what_cannot_be_told_is_inconclusive(name, reason):
    outcome = replayed(name, is_strict=True)
    assert (outcome.status, outcome.verdict) == (3, "inconclusive")
    assert reason in outcome.report["reason"]


def test_importing_is_not_work():
    outcome = replayed("python imports")
    assert outcome.report["seconds"] > 1 and "too short to judge" in outcome.report["reason"]


@pytest.mark.parametrize(("mode", "functions"), [("expressions", ["autodiff::express"]), ("map-erased", [])])
def test_a_short_run_still_points_at_what_piled_up(mode, functions):
    outcome = replayed(f"trainer {mode} 150")
    assert (outcome.status, outcome.verdict) == (0, "inconclusive")
    assert [note["stack"][0]["function"] for note in outcome.report["findings"]] == functions


def test_objects_that_python_code_keeps_are_only_growth():
    outcome = replayed("python list")
    assert (outcome.status, outcome.verdict, outcome.finding["stack"]) == (0, "growth", [])


def test_a_healthy_program_that_runs_longer_hides_no_leak():
    assert replayed("script two programs").report["limits"][-1].endswith("It also ran server (clean).")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"write_error": "No space left on device"}, "Set TMPDIR"),
        ({"successor": "/bin/worker"}, "replaced itself with /bin/worker"),
        ({"children": ChildUsage("worker", 1.0, 5.0, 0.1)}, "left the work to worker"),
        ({"was_interrupted": True}, "was interrupted"),
        ({"seconds": 60.0}, "closes heaptrack's file descriptor"),
        ({"seconds": 60.0, "interpreter_status": 1}, "failed with status 1"),
    ],
)
def test_a_gap_in_the_recording_rules_out_clean_but_not_a_leak(change, reason):
    runs = recorded_run("trainer map-erased"), recorded_run("trainer map")
    healthy, leaking = (judge(replace(run, programs=(replace(run.programs[0], **change),))) for run in runs)
    assert healthy.verdict is Verdict.INCONCLUSIVE and reason in healthy.reason and healthy.limits == ()
    assert leaking.verdict is Verdict.LEAK and reason in leaking.limits[-1]


def test_builds_are_compared_by_function(workspace):
    outcome = workspace.unleak("report", *(path(f"server {mode}") for mode in ("nodes", "nodes v0", "nodes-removed")))
    assert outcome.status == 3 and "Leak in 2 of 3 reports" in outcome.stdout


@pytest.mark.parametrize(
    ("old", "new"),
    [(b'"interval_ms":20', b'"interval_ms":0'), (b'"changes":[', b'"changes":[1,'), (b'"blamed":0', b'"blamed":99')],
)
def test_a_damaged_log_is_refused_in_one_line(workspace, old, new):
    content = gzip.decompress(path("trainer map").read_bytes())
    (workspace.folder / "run.log").write_bytes(gzip.compress(content.replace(old, new)))
    outcome = workspace.unleak("report", "run.log")
    assert (outcome.status, outcome.stderr.count("\n")) == (2, 1) and "damaged" in outcome.stderr
