"""`unleak native` names what holds a leak, in optimised builds. The healthy twins are in test_replays.py."""

import functools
import re
import shutil
import subprocess
import sys

import psutil
import pytest
from support.native import *
from support.reports import Document

HELD = [
    ("rs", "static", "holders::SERVER.graph.nodes", "static holders::SERVER", "holders::shared"),
    ("rs", "tree", "holders::ORDERED", "static holders::ORDERED", "holders::order"),
    ("rs", "thread-local", "holders::TAPE", "thread-local holders::TAPE", "holders::taped"),
    ("rs", "local", "history", "local of holders::main", "holders::boxed"),
    ("rs", "list", None, "local of holders::main", "holders::main"),
    ("cpp", "static", "engine::session.graph.nodes", "static engine::session", "engine::shared"),
    ("cpp", "thread-local", "engine::tape", "thread-local engine::tape", "engine::record"),
    ("cpp", "worker", "engine::tape", "thread-local engine::tape", "engine::record"),
    ("cpp", "list", "queue", "local of main", "engine::enqueue"),
    ("cpp", "local", "cache", "local of main", "engine::unique"),
    ("cpp", "stale", "cache", "local of main", "engine::unique"),
]


@pytest.fixture(scope="module")
def run_with(build, new_workspace):
    """Gives the outcome of the run that has a mode, and its HTML page."""

    @functools.cache
    def run(language, modes, options):
        workspace = new_workspace()
        outcome = native(workspace, "--html", "page.html", "--", build(*HOLDERS[language], *options), *modes)
        return outcome, (workspace.folder / "page.html").read_text()

    def find(language, mode, options=("-g",)):
        [modes] = [tuple(modes) for own, *modes in HOLDER_MODES if own == language and mode in modes]
        return run(language, modes, options)

    return find


def blaming(outcome, function):
    found = [finding for finding in outcome.report["findings"] if finding["stack"][0]["function"] == function]
    assert [finding["severity"] for finding in found] == ["leak"], outcome.stderr
    return found[0]


def head(finding):
    return " ".join(finding["chain"][0][part] for part in ("via", "object", "remark"))


@pytest.mark.parametrize(("language", "mode", "holder", "root", "maker"), HELD)
def test_a_root_and_its_fields_are_named(run_with, language, mode, holder, root, maker):
    outcome, _ = run_with(language, mode)
    finding = blaming(outcome, maker)
    assert root in head(finding) and not finding["cycle"] and "uncertain" not in finding["explanation"], outcome.stderr
    assert holder is None or f"piles up in `{holder}`" in finding["explanation"], outcome.stderr
    count, function = re.fullmatch(r"(\d+) blocks made in (.*)", finding["chain"][-1]["object"]).groups()
    assert function == maker and 30 < int(count) <= (900 if maker == "engine::enqueue" else 530)
    assert len(outcome.report["limits"]) == ("mapped" in outcome.report["command"])


@pytest.mark.parametrize(("language", "mode", "holder", "root", "maker"), [HELD[i] for i in (0, 2, 3, 5, 6, 9)])
def test_a_root_is_named_without_debug_information(run_with, language, mode, holder, root, maker):
    outcome, _ = run_with(language, mode, ())
    finding = blaming(outcome, maker)
    assert root in head(finding) and finding["chain"][-1]["object"].endswith(maker), outcome.stderr


@pytest.mark.parametrize("modes", HOLDER_MODES, ids=" ".join)
def test_leaks_on_neighbouring_lines_are_one_finding_each(run_with, modes):
    outcome, _ = run_with(*modes[:2])
    assert (outcome.status, len(outcome.report["findings"])) == (3, len(modes[1:])), outcome.stderr


def assert_cycle(outcome, weak, lines):
    [finding] = [finding for finding in outcome.report["findings"] if finding["cycle"]]
    members = [link["made_at"]["source"] for link in finding["chain"][1:]]
    assert f"back to its owner a {weak}" in finding["fix"] and "back to the start" in outcome.stderr
    assert sorted(next(line for line in lines if member.endswith(line)) for member in members) == sorted(lines)


@pytest.mark.parametrize(
    ("language", "weak", "lines"),
    [
        ("rs", "`Weak`", ["the layer's line", "outputs.push(output);", "Arc::downgrade(&layer) });"]),
        ("cpp", "`std::weak_ptr`", ["the shared's line", "the closure's line"]),
    ],
)
def test_a_cycle_is_one_finding_with_each_member_and_its_line(run_with, language, weak, lines):
    outcome, page = run_with(language, "cycle")
    assert_cycle(outcome, weak, lines)
    assert "back to the start" in Document(page).texts("span")


def test_a_cycle_whose_members_come_from_one_line(workspace, build):
    assert_cycle(native(workspace, "--", build(*SERVER), "cycle", STEPS), "`Weak`", ["the cycle's line"] * 2)


@pytest.mark.parametrize(("language", "maker"), [("rs", "holders::boxed"), ("cpp", "engine::lose")])
def test_memory_that_nothing_points_to_is_lost(run_with, language, maker):
    finding = blaming(run_with(language, "lost")[0], maker)
    assert (finding["chain"][0]["via"], finding["cycle"]) == ("<lost>", False) and "is lost" in finding["explanation"]


def test_memory_that_is_freed_at_exit_is_never_called_lost(run_with):
    outcome, _ = run_with("cpp", "mapped")
    finding = blaming(outcome, "engine::fill")
    assert finding["chain"] == [] and "It is freed then" in finding["explanation"]
    assert "in shared memory" in outcome.report["limits"][0]


def test_a_chain_through_an_unlikely_word_is_called_uncertain(run_with):
    finding = blaming(run_with("cpp", "inside")[0], "engine::point_inside")
    assert "static" in head(finding) and "is uncertain" in finding["explanation"]


def test_a_program_that_outgrows_its_copies_is_searched_in_an_earlier_one(workspace, build):
    def run(most_bytes):
        setting = f"from unleak.native import copier as c; c.free_memory = lambda: {most_bytes} / c.thresholds.COPY_ROOM_SHARE"
        return native_after(workspace, setting, "--", build(*HOLDERS["cpp"], "-g"), "large")

    assert "local of main" in head(run(40_000_000).finding)
    never_whole = run(10)
    assert never_whole.finding["chain"] == [] and "too much memory to copy" in never_whole.report["limits"][0]


def test_a_stripped_program_gives_offsets_that_the_full_one_can_place(workspace, build):
    program = build(*HOLDERS["cpp"], "-g")
    subprocess.run(["strip", "-o", workspace.folder / "stripped", program], check=True)
    outcome = native(workspace, "--", "./stripped", "static")
    offsets = [hex(frame["offset"]) for frame in outcome.finding["stack"]]
    assert f"stripped+{offsets[0]}" in outcome.stderr and "no symbols" in outcome.stderr
    assert b"engine::shared" in subprocess.check_output(["addr2line", "-Cfie", program, *offsets])
    offset = int(head(outcome.finding).split("stripped+")[1], 16)
    start, size = re.search(r"(\w+) (\w+) . engine::session\n", subprocess.getoutput(f'nm -CS "{program}"')).groups()
    assert 0 <= offset - int(start, 16) < int(size, 16)


def test_without_gdb_a_local_is_placed_on_its_thread(workspace, build):
    program = build(*HOLDERS["cpp"], "-g")
    for tool in ("heaptrack", "c++filt", "nm", "readelf"):
        (workspace.folder / tool).symlink_to(shutil.which(tool))
    workspace.environment["PATH"] = str(workspace.folder)
    outcome = native(workspace, "--", program, "local")
    assert "on the stack of thread" in head(outcome.finding) and "gdb is missing" in outcome.report["limits"][0]


def test_where_the_program_may_not_be_stopped_the_report_stands_and_says_why(workspace, trainer):
    outcome = workspace.finish(start(workspace, "--", trainer, "map", STEPS, preexec_fn=forbid_ptrace))
    assert_leak(outcome, "autodiff::Graph::record", "map", 1, 288)
    assert outcome.finding["chain"] == [] and "It is freed then" in outcome.finding["explanation"]
    assert "could not be paused to copy its memory (Operation not permitted)" in outcome.report["limits"][0]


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
    assert psutil.Process(program.pid).status() == psutil.STATUS_TRACING_STOP
    stopper.kill()
    workspace.finish(stopper)
    assert workspace.finish(program, "alive\n").stdout == "alive\n"
