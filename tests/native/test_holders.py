"""`unleak native` names what holds a leak, in optimised builds."""

import re
import shutil
import subprocess
import sys
import time

import psutil
import pytest
from support.native import *
from support.reports import Document

BUILDS = {"rs": ("holders.rs", "-O"), "cpp": ("holders.cpp", "-O2", "-pthread")}
HELD = [
    ("rs", "static", "holders::SERVER.graph.nodes", "static holders::SERVER", "holders::shared"),
    ("rs", "tree", "holders::ORDERED", "static holders::ORDERED", "holders::boxed"),
    ("rs", "thread-local", "holders::TAPE", "thread-local holders::TAPE", "holders::boxed"),
    ("rs", "local", "history", "local of holders::main", "holders::boxed"),
    ("rs", "list", None, "local of holders::main", "holders::main"),
    ("cpp", "static", "engine::session.graph.nodes", "static engine::session", "engine::shared"),
    ("cpp", "thread-local", "engine::tape", "thread-local engine::tape", "engine::unique"),
    ("cpp", "worker", "engine::tape", "thread-local engine::tape", "engine::unique"),
    ("cpp", "list", "queue", "local of main", "engine::shared"),
    ("cpp", "local", "cache", "local of main", "engine::unique"),
    ("cpp", "stale", "cache", "local of main", "engine::unique"),
]


def head(outcome):
    return " ".join(outcome.finding["chain"][0][part] for part in ("via", "object", "remark"))


@pytest.mark.parametrize(("language", "mode", "holder", "root", "maker"), HELD)
def test_a_root_and_its_fields_are_named(workspace, build, language, mode, holder, root, maker):
    outcome = native(workspace, "--", build(*BUILDS[language], "-g"), mode)
    finding = outcome.finding
    assert root in head(outcome) and not finding["cycle"] and "uncertain" not in finding["explanation"], outcome.stderr
    assert holder is None or f"piles up in `{holder}`" in finding["explanation"], outcome.stderr
    count, function = re.fullmatch(r"(\d+) blocks made in (.*)", finding["chain"][-1]["object"]).groups()
    assert function == maker and 30 < int(count) <= 600 and outcome.report["limits"] == []


@pytest.mark.parametrize(("language", "mode", "holder", "root", "maker"), [HELD[i] for i in (0, 2, 3, 5, 6, 9)])
def test_a_root_is_named_without_debug_information(workspace, build, language, mode, holder, root, maker):
    outcome = native(workspace, "--", build(*BUILDS[language]), mode)
    assert root in head(outcome) and outcome.finding["chain"][-1]["object"].endswith(maker), outcome.stderr


@pytest.mark.parametrize(
    ("language", "mode"), [case[:2] for case in HELD[:-1]] + [(k, m) for k in BUILDS for m in ("cycle", "lost")]
)
def test_healthy_twin(workspace, build, language, mode):
    assert_clean(native(workspace, "--", build(*BUILDS[language], "-g"), mode, "fixed"))


@pytest.mark.parametrize(
    ("source", "weak", "lines"),
    [
        (("server.rs", "-O"), "`Weak`", ["the cycle's line"] * 2),
        (BUILDS["rs"], "`Weak`", ["the layer's line", "outputs.push(output);", "Arc::downgrade(&layer) });"]),
        (BUILDS["cpp"], "`std::weak_ptr`", ["the shared's line", "the closure's line"]),
    ],
)
def test_a_cycle_is_one_finding_with_each_member_and_its_line(workspace, build, source, weak, lines):
    outcome = native(workspace, "--html", "page.html", "--", build(*source, "-g"), "cycle")
    members = [link["made_at"]["source"] for link in outcome.finding["chain"][1:]]
    assert outcome.finding["cycle"] and f"back to its owner a {weak}" in outcome.finding["fix"], outcome.stderr
    assert sorted(next(line for line in lines if member.endswith(line)) for member in members) == sorted(lines)
    assert "back to the start" in outcome.stderr
    assert "back to the start" in Document((workspace.folder / "page.html").read_text()).texts("span")


@pytest.mark.parametrize("language", BUILDS)
def test_memory_that_nothing_points_to_is_lost(workspace, build, language):
    finding = native(workspace, "--", build(*BUILDS[language], "-g"), "lost").finding
    assert (finding["chain"][0]["via"], finding["cycle"]) == ("<lost>", False) and "is lost" in finding["explanation"]


def test_memory_that_is_freed_at_exit_is_never_called_lost(workspace, build):
    outcome = native(workspace, "--", build(*BUILDS["cpp"], "-g"), "mapped")
    assert outcome.finding["chain"] == [] and "It is freed then" in outcome.finding["explanation"]
    assert "outside the copied memory" in outcome.report["limits"][0]


def test_a_chain_through_an_unlikely_word_is_called_uncertain(workspace, build):
    outcome = native(workspace, "--", build(*BUILDS["cpp"], "-g"), "inside")
    assert "static" in head(outcome) and "The chain is uncertain" in outcome.finding["explanation"], outcome.stderr


def test_a_program_that_outgrows_its_copies_is_searched_in_an_earlier_one(workspace, build):
    def run(most_bytes):
        source = f"from unleak.thresholds import native; native.MOST_COPY_BYTES = {most_bytes}\nfrom unleak.__main__ import main; main()"
        arguments = ["native", "--json", "report.json", "--", build(*BUILDS["cpp"], "-g"), "large"]
        return workspace.finish(workspace.start(sys.executable, "-c", source, *arguments))

    assert "local of main" in head(run(30_000_000))
    never_whole = run(1)
    assert never_whole.finding["chain"] == [] and "more memory than is copied" in never_whole.report["limits"][0]


def test_a_stripped_program_gives_the_place_of_its_static(workspace, build):
    program = build(*BUILDS["cpp"], "-g")
    subprocess.run(["strip", "-o", workspace.folder / "stripped", program], check=True)
    offset = int(head(native(workspace, "--", "./stripped", "static")).split("stripped+")[1], 16)
    start, size = re.search(r"(\w+) (\w+) . engine::session\n", subprocess.getoutput(f'nm -CS "{program}"')).groups()
    assert 0 <= offset - int(start, 16) < int(size, 16)


def test_without_gdb_a_local_is_placed_on_its_thread(workspace, build):
    program = build(*BUILDS["cpp"], "-g")
    for tool in ("heaptrack", "c++filt", "nm", "readelf"):
        (workspace.folder / tool).symlink_to(shutil.which(tool))
    workspace.environment["PATH"] = str(workspace.folder)
    outcome = native(workspace, "--", program, "local")
    assert "on the stack of thread" in head(outcome) and "gdb, which is missing" in outcome.report["limits"][0]


def test_where_the_program_may_not_be_stopped_the_report_stands_and_says_why(workspace, trainer):
    outcome = workspace.finish(start(workspace, "--", trainer, "map", preexec_fn=forbid_ptrace))
    assert_leak(outcome, "autodiff::Graph::record", "map", 1, 288)
    assert outcome.finding["chain"] == [] and "It is freed then" in outcome.finding["explanation"]
    assert "could not be stopped and copied (Operation not permitted)" in outcome.report["limits"][0]


def test_a_stop_interrupts_no_wait_and_loses_no_signal(workspace, build):
    del workspace.environment["LD_PRELOAD"]
    outcome = native(workspace, "--", build("waiter.c", "-O2", "-pthread"))
    assert (outcome.status, outcome.stdout) == (0, "0 interruptions, 0 signals too few\n")


def test_the_program_goes_on_if_unleak_is_killed_while_it_is_stopped(workspace):
    source = """
    import sys, time
    from unleak.supervisor.stopping import while_stopped
    while_stopped(int(sys.argv[1]), lambda threads: (print(len(threads), flush=True), time.sleep(200)))
    """
    allow_anyone = "import ctypes; ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)"
    program = workspace.start(sys.executable, "-c", f"{allow_anyone}; print(flush=True); print(input())")
    program.stdout.readline()
    stopper = workspace.start(sys.executable, workspace.write(source), str(program.pid))
    assert stopper.stdout.readline() == "1\n"
    time.sleep(0.1)
    assert psutil.Process(program.pid).status() == psutil.STATUS_TRACING_STOP
    stopper.kill()
    workspace.finish(stopper)
    assert workspace.finish(program, "alive\n").stdout == "alive\n"
